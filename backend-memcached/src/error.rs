//! Converts I/O and protocol failures to Leasehold errors.

use std::{error::Error as StdError, fmt::Display};

use leasehold_core::Error;

/// The maximum number of characters of a response that an error message includes.
const MAX_EXCERPT_LEN: usize = 100;

/// Builds an `Unavailable` error that names `endpoint` and `cause`.
pub(crate) fn build_unavailable_error(endpoint: impl Display, cause: impl Display) -> Error {
    Error::unavailable(format_args!("{endpoint}: {cause}"))
}

/// Builds an `Unavailable` error that names `endpoint` and has the I/O or driver error as `source`.
pub(crate) fn wrap_driver_error(
    endpoint: impl Display,
    source: impl StdError + Send + Sync + 'static,
) -> Error {
    build_unavailable_error(endpoint, &source).with_source(source)
}

/// Builds the error for a response `line` that is not valid for its command.
pub(crate) fn build_unexpected_response_error(endpoint: impl Display, line: &[u8]) -> Error {
    let line = String::from_utf8_lossy(line.trim_ascii_end());
    let excerpt: String = line.chars().take(MAX_EXCERPT_LEN).collect();
    if excerpt.starts_with("SERVER_ERROR") || excerpt.contains("Too many open connections") {
        build_unavailable_error(endpoint, format_args!("the server returned {excerpt:?}"))
    } else if excerpt.contains("unauthenticated") {
        Error::config(format_args!(
            "{endpoint} requires a password, and this backend does not support authentication: \
             start the server without -Y, on a private network"
        ))
    } else {
        Error::config(format_args!(
            "{endpoint} returned the unexpected response {excerpt:?}: the address must be that \
             of a memcached server, not of a proxy or another service"
        ))
    }
}
