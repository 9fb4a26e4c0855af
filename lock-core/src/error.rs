//! The error type: a kind to match on, a message that names the cause, and the driver's error.

use std::{error::Error as StdError, fmt, sync::Arc, time::Duration};

/// The result of a lock operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The category of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Another claim held the lock until the timeout elapsed.
    TimedOut,
    /// The hold ended before its guard released it.
    Lost,
    /// The store is temporarily unusable. This is the only kind that the engine retries.
    Unavailable,
    /// A name, duration, count or receipt is invalid.
    InvalidInput,
    /// The URL, the credentials, the permissions, or the store's settings or data are invalid.
    Config,
    /// The backend does not implement the operation, or the client is used in a forked child.
    Unsupported,
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TimedOut => "timed out",
            Self::Lost => "lock lost",
            Self::Unavailable => "store unavailable",
            Self::InvalidInput => "invalid input",
            Self::Config => "bad configuration",
            Self::Unsupported => "unsupported",
        })
    }
}

/// A failed lock operation. The message names the cause, and the endpoint if a store is involved.
/// [`source`](StdError::source) returns the driver's error, if there is one.
///
/// Cloning is cheap, so one failure can be the result of every request in a batch.
#[derive(Clone, Debug)]
pub struct Error(Arc<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    source: Option<Arc<dyn StdError + Send + Sync>>,
    grace_left: Option<Duration>,
    ends_claim: bool,
}

impl Error {
    /// Creates an error of the given `kind`. `message` must not contain a password.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new(Details {
            kind,
            message: message.to_string(),
            source: None,
            grace_left: None,
            ends_claim: false,
        }))
    }

    /// Creates an [`ErrorKind::Unavailable`] error.
    pub fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    /// Creates an [`ErrorKind::InvalidInput`] error.
    pub fn invalid_input(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// Creates an [`ErrorKind::Config`] error.
    pub fn config(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    /// Creates an [`ErrorKind::Unsupported`] error.
    pub fn unsupported(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// Creates the `Unavailable` error of a store whose [grace period](crate::backend::grace) ends
    /// after `remaining`.
    pub fn in_grace(endpoint: impl fmt::Display, remaining: Duration) -> Self {
        let error = Self::unavailable(format_args!(
            "{endpoint} is in its grace period after a restart, flush or failover: acquire is \
             rejected for {remaining:.1?} more (grace=0s disables this for tests)"
        ));
        error.with_details(|details| details.grace_left = Some(remaining))
    }

    /// Creates the `Unavailable` error of an acquire whose claim was not enqueued, although the
    /// lock may be free. The engine retries with a new claim id.
    pub fn unplaced(message: impl fmt::Display) -> Self {
        Self::unavailable(message).with_details(|details| details.ends_claim = true)
    }

    /// Attaches the driver's error. Neither its `Display` nor its `Debug` output may contain a
    /// password.
    #[must_use]
    pub fn with_source(self, source: impl StdError + Send + Sync + 'static) -> Self {
        self.with_details(|details| details.source = Some(Arc::new(source)))
    }

    pub(crate) fn lost(name: &str) -> Self {
        Self::new(
            ErrorKind::Lost,
            format_args!("the hold on {name:?} ended before its guard released it"),
        )
    }

    pub(crate) fn timed_out(name: &str, timeout: Duration) -> Self {
        Self::new(
            ErrorKind::TimedOut,
            format_args!(
                "{name:?} was still locked by another claim after the timeout of {timeout:?}"
            ),
        )
    }

    pub(crate) fn busy() -> Self {
        Self::new(
            ErrorKind::TimedOut,
            "the lock is held by another claim, and the timeout is zero",
        )
    }

    /// Returns the category of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Returns the message without the kind prefix.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Returns the remaining grace period, if that is why the store rejected the request.
    pub fn grace_left(&self) -> Option<Duration> {
        self.0.grace_left
    }

    pub(crate) fn ends_claim(&self) -> bool {
        self.0.ends_claim
    }

    fn with_details(mut self, update: impl FnOnce(&mut Details)) -> Self {
        update(Arc::make_mut(&mut self.0));
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind(), self.message())
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

// An `Error` is immutable, so a panic cannot leave it partly updated.
impl std::panic::UnwindSafe for Error {}
impl std::panic::RefUnwindSafe for Error {}
