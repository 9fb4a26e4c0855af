//! The exit status of the command, and the way in which the wrapper propagates it.

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use super::signals::SignalTarget;

/// The exit code of a process, or the number of the signal that terminated it.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum ExitStatus {
    Exited(u8),
    Signaled(u8),
}

impl ExitStatus {
    pub(super) const SUCCESS: Self = Self::Exited(0);

    pub(super) fn from_signal(signal: Signal) -> Self {
        Self::Signaled(signal as u8)
    }

    /// Returns the code that a shell would report in `$?`.
    pub(super) fn to_code(self) -> u8 {
        match self {
            Self::Exited(exit_code) => exit_code,
            Self::Signaled(signal_number) => signal_number.saturating_add(128),
        }
    }
}

/// The wrapper's last action when it has no error to report.
#[derive(Clone, Copy)]
pub(super) enum ExitAction {
    /// Exit with the code for this status.
    Exit(ExitStatus),
    /// Terminate by SIGINT. After Ctrl-C, a shell aborts a loop or script only if the signal itself
    /// terminated the child.
    RaiseSigint(SignalTarget),
}
