//! The error type of the subcommands, and its mapping to exit codes.

use std::{fmt, io, process::ExitCode};

use leasehold::ErrorKind;
use nix::errno::Errno;

/// Each discriminant is the default exit code. The values follow `sysexits.h` and the shell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailureKind {
    Usage = 2,
    Unavailable = 69,
    System = 71,
    Busy = 75,
    Lost = 76,
    Config = 78,
    NotExecutable = 126,
    NotFound = 127,
}

/// An error that `main` prints before it exits with [`exit_code`](Self::exit_code).
#[derive(Debug)]
pub(crate) struct Failure {
    kind: FailureKind,
    exit_code: u8,
    message: String,
}

impl Failure {
    pub(crate) fn new(kind: FailureKind, message: impl fmt::Display) -> Self {
        Self {
            kind,
            exit_code: kind as u8,
            message: message.to_string(),
        }
    }

    /// Overrides the default exit code of the failure's kind.
    pub(crate) fn with_exit_code(self, exit_code: u8) -> Self {
        Self { exit_code, ..self }
    }

    pub(crate) fn kind(&self) -> FailureKind {
        self.kind
    }

    pub(crate) fn exit_code(&self) -> ExitCode {
        self.exit_code.into()
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl From<leasehold::Error> for Failure {
    fn from(error: leasehold::Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::TimedOut => FailureKind::Busy,
            ErrorKind::Lost => FailureKind::Lost,
            ErrorKind::InvalidInput => FailureKind::Usage,
            ErrorKind::Config | ErrorKind::Unsupported => FailureKind::Config,
            _ => FailureKind::Unavailable,
        };
        Self::new(kind, error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(FailureKind::System, format_args!("system error: {error}"))
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        io::Error::from(errno).into()
    }
}
