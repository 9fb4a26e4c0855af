//! The controlling terminal and its foreground process group.

use std::{fs::File, io};

use nix::{
    errno::Errno,
    sys::{
        signal::{SigSet, SigmaskHow, Signal, killpg},
        termios::{SetArg, Termios, tcgetattr, tcsetattr},
    },
    unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp},
};

/// A handle to `/dev/tty`. Its job control methods return no errors, because a terminal can hang up
/// at any time and then has no foreground process group.
pub(crate) struct Terminal {
    device: File,
    /// The process group of the wrapper, which is the process that opened the terminal.
    wrapper_group: Pid,
}

impl Terminal {
    /// Returns `None` if the process has no controlling terminal, for example under cron.
    pub(crate) fn open() -> Option<Self> {
        Some(Self {
            device: File::open("/dev/tty").ok()?,
            wrapper_group: getpgrp(),
        })
    }

    pub(crate) fn try_clone(&self) -> io::Result<Self> {
        let device = self.device.try_clone()?;
        Ok(Self { device, ..*self })
    }

    pub(crate) fn is_wrapper_in_foreground(&self) -> bool {
        self.is_in_foreground(self.wrapper_group)
    }

    fn is_in_foreground(&self, group: Pid) -> bool {
        tcgetpgrp(&self.device) == Ok(group)
    }

    /// Moves `group` to the foreground if the wrapper is in the foreground, so that the shell or
    /// another job never loses the terminal. Returns true on success.
    pub(crate) fn delegate_foreground(&self, group: Pid) -> bool {
        self.transfer_foreground(self.wrapper_group, group)
    }

    /// Moves the wrapper to the foreground if `group` is in the foreground. Returns true on success.
    pub(crate) fn reclaim_foreground(&self, group: Pid) -> bool {
        self.transfer_foreground(group, self.wrapper_group)
    }

    /// Moves the wrapper to the foreground if the foreground group has no processes. A command
    /// whose `exec` fails leaves such a group, and its ID is never reported to the wrapper.
    pub(crate) fn reclaim_foreground_from_empty_group(&self) {
        if let Ok(group) = tcgetpgrp(&self.device)
            && killpg(group, None) == Err(Errno::ESRCH)
        {
            self.reclaim_foreground(group);
        }
    }

    pub(crate) fn get_attributes(&self) -> Option<Termios> {
        tcgetattr(&self.device).ok()
    }

    pub(crate) fn set_attributes(&self, attributes: &Termios) {
        let _ = with_sigttou_blocked(|| tcsetattr(&self.device, SetArg::TCSANOW, attributes));
    }

    fn transfer_foreground(&self, from_group: Pid, to_group: Pid) -> bool {
        self.is_in_foreground(from_group)
            && with_sigttou_blocked(|| tcsetpgrp(&self.device, to_group)).is_ok()
    }
}

/// Runs `operation` with SIGTTOU blocked, so that a background process can write to or configure
/// the terminal without being stopped.
pub(crate) fn with_sigttou_blocked<T>(operation: impl FnOnce() -> T) -> T {
    let previous_mask = SigSet::from(Signal::SIGTTOU).thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let result = operation();
    let _ = previous_mask.and_then(|mask| mask.thread_set_mask());
    result
}
