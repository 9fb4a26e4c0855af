//! Classifies driver errors, and converts them to Leasehold errors.

use std::{fmt::Display, io};

use leasehold_core::{Error, ErrorKind};
use sqlx::error::DatabaseError;

/// The category of a failed request, which determines the retry policy and the [`ErrorKind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorClass {
    /// The request conflicted with another transaction and left none open, so it can be retried.
    Contention,
    /// The server aborted the statement because it waited too long for a lock. The connection still
    /// works, but may have an open transaction.
    LockTimeout,
    Outage,
    /// The URL, the permissions or the table are invalid.
    Config,
}

/// Classifies `error`, with `classify_database_error` if the database returned it.
pub(crate) fn classify_error(
    error: &sqlx::Error,
    classify_database_error: impl FnOnce(&dyn DatabaseError) -> ErrorClass,
) -> ErrorClass {
    match error {
        sqlx::Error::Database(source) => classify_database_error(&**source),
        sqlx::Error::Configuration(_) | sqlx::Error::Tls(_) => ErrorClass::Config,
        // rustls reports an untrusted certificate as `InvalidData`.
        sqlx::Error::Io(source) if source.kind() == io::ErrorKind::InvalidData => {
            ErrorClass::Config
        }
        _ => ErrorClass::Outage,
    }
}

/// Converts a driver `error` to a Leasehold error whose message starts with `location`.
pub(crate) fn convert_error(
    location: impl Display,
    error: sqlx::Error,
    class: ErrorClass,
) -> Error {
    let kind = match class {
        ErrorClass::Config => ErrorKind::Config,
        ErrorClass::Contention | ErrorClass::LockTimeout | ErrorClass::Outage => {
            ErrorKind::Unavailable
        }
    };
    let cause: &dyn Display = match &error {
        sqlx::Error::Database(source) => &source.message(),
        sqlx::Error::Configuration(source) => source,
        sqlx::Error::Io(source) => source,
        other => other,
    };
    Error::new(kind, format_args!("{location}: {cause}")).with_source(error)
}

/// Builds the `Config` error for a URL that the driver could not parse.
pub(crate) fn build_url_error(error: sqlx::Error) -> Error {
    Error::config(format_args!("invalid database URL: {error}")).with_source(error)
}
