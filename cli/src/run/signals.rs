//! Receives the wrapper's signals, and raises signals with their default action.

#![expect(unsafe_code, reason = "signal dispositions have no safe interface")]

use std::{future::poll_fn, io, mem::MaybeUninit, ptr, task::Poll};

use nix::{
    libc,
    sys::signal::{
        SaFlags, SigAction, SigHandler, SigSet,
        Signal::{self, *},
        killpg, raise, sigaction,
    },
    sys::signalfd::{SfdFlags, SignalFd},
    unistd::getpgrp,
};
use tokio::signal::unix;

/// These signals cancel the wait for the lock. Once the command runs, they are forwarded to it.
pub(super) const TERMINATION_SIGNALS: [Signal; 7] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
/// These signals keep their default action until the command starts.
const JOB_CONTROL_SIGNALS: [Signal; 4] = [SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH];

pub(super) struct SignalListener {
    streams: Vec<(Signal, unix::Signal)>,
}

impl SignalListener {
    /// Creates a listener for [`TERMINATION_SIGNALS`].
    pub(super) fn new() -> io::Result<Self> {
        let mut listener = Self {
            streams: Vec::new(),
        };
        listener.install_handlers(&TERMINATION_SIGNALS)?;
        Ok(listener)
    }

    pub(super) fn add_job_control_signals(&mut self) -> io::Result<()> {
        self.install_handlers(&JOB_CONTROL_SIGNALS)
    }

    /// Waits for the next signal. This method is cancel safe.
    pub(super) async fn receive(&mut self) -> Signal {
        poll_fn(|cx| {
            self.streams
                .iter_mut()
                .find_map(|(signal, stream)| stream.poll_recv(cx).is_ready().then_some(*signal))
                .map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Handles `signals`, except those inherited as ignored, such as SIGHUP under `nohup`.
    fn install_handlers(&mut self, signals: &[Signal]) -> io::Result<()> {
        for &signal in signals.iter().filter(|&&signal| !is_ignored(signal)) {
            let stream = unix::signal(unix::SignalKind::from_raw(signal as i32))?;
            self.streams.push((signal, stream));
        }
        Ok(())
    }
}

pub(super) fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with a null new action, `sigaction` only writes to `action`. An all-zero `action` is
    // valid, so it is initialized even if the call fails.
    let action = unsafe {
        libc::sigaction(signal as i32, ptr::null(), action.as_mut_ptr());
        action.assume_init()
    };
    action.sa_sigaction == libc::SIG_IGN
}

/// The recipients of a signal that the wrapper raises.
#[derive(Clone, Copy)]
pub(super) enum SignalTarget {
    /// The wrapper only.
    Process,
    /// The wrapper's process group. Its pipeline or script did not receive the terminal's signal,
    /// because the command was in the foreground.
    ProcessGroup,
}

/// Sends `signal` to `target` with the wrapper's disposition temporarily reset to the default.
///
/// Must be called on the main thread, because that thread receives a signal for the process group
/// before `killpg` returns.
pub(super) fn raise_with_default_action(signal: Signal, target: SignalTarget) -> nix::Result<()> {
    let default_action = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: the default action runs no handler in this process.
    let previous_action = unsafe { sigaction(signal, &default_action) }?;
    let result = match target {
        SignalTarget::Process => raise(signal),
        SignalTarget::ProcessGroup => killpg(getpgrp(), signal),
    };
    // SAFETY: `previous_action` is the action that was installed before this call.
    unsafe { sigaction(signal, &previous_action) }?;
    result
}

/// Blocks SIGCONT, so that it stays pending for [`stop_until_continued`] to read. Must be called
/// before any thread is spawned.
pub(super) fn block_sigcont() -> nix::Result<()> {
    SigSet::from(SIGCONT).thread_block()
}

/// Stops `target` with `signal`, and returns true after SIGCONT. Returns false if the kernel
/// discarded `signal`, which it does for an orphaned process group that no shell could continue.
pub(super) fn stop_until_continued(signal: Signal, target: SignalTarget) -> nix::Result<bool> {
    // Sending a stop signal discards any pending SIGCONT.
    raise_with_default_action(signal, target)?;
    let sigcont_fd = SignalFd::with_flags(&SIGCONT.into(), SfdFlags::SFD_NONBLOCK)?;
    Ok(sigcont_fd.read_signal()?.is_some())
}
