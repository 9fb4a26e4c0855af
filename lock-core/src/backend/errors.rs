//! Errors that every backend reports with the same text.
//!
//! An `endpoint` is the store's kind and address, as in `Redis at localhost:6379`. A `location` is
//! a key, row or node with its endpoint. Neither may contain a password.

use std::{fmt::Display, time::Duration};

use super::runtime;
use crate::error::{Error, ErrorKind, Result};

/// How long a request may go without a response before the store counts as unresponsive.
pub(crate) const UNRESPONSIVE_AFTER: Duration = Duration::from_millis(500);

/// Builds the `Unavailable` error for a request that got no response within `timeout`.
pub fn build_timeout_error(endpoint: impl Display, timeout: Duration) -> Error {
    Error::unavailable(format_args!(
        "{endpoint} did not respond within {timeout:.1?}"
    ))
}

/// Awaits `request`, or drops it after `timeout` and returns [the error](build_timeout_error). The
/// timer is on the [background runtime](runtime), so the future can outlive its caller's runtime.
pub async fn with_timeout<T>(
    endpoint: impl Display,
    timeout: Duration,
    request: impl Future<Output = Result<T>>,
) -> Result<T> {
    let request = {
        let _runtime_context = runtime::get_handle()?.enter();
        tokio::time::timeout(timeout, request)
    };
    (request.await).unwrap_or_else(|_| Err(build_timeout_error(endpoint, timeout)))
}

/// Builds the `Config` error for data at `location` that Leasehold did not write.
pub fn build_foreign_data_error(location: impl Display) -> Error {
    Error::config(format_args!(
        "{location} contains data that Leasehold did not write: delete it, or use another namespace"
    ))
}

/// Builds the `Config` error for data at `location` whose layout version is not supported.
pub fn build_layout_version_error(location: impl Display, actual_version: &str) -> Error {
    Error::config(format_args!(
        "{location} has layout version {actual_version:?}, and this release supports version 1: \
         upgrade Leasehold"
    ))
}

/// Builds the `Config` error for a server that is older than `minimum_version`.
pub fn build_server_version_error(
    endpoint: impl Display,
    actual_version: &str,
    minimum_version: &str,
) -> Error {
    Error::config(format_args!(
        "{endpoint} has server version {actual_version:?}, and Leasehold requires \
         {minimum_version} or later"
    ))
}

/// Returns true if `error`, received `latency` after its request, can be from a connection that the
/// server or a gateway closed while it was idle. A request on a new connection may then succeed.
pub(crate) fn may_be_stale_connection(error: &Error, latency: Duration) -> bool {
    error.kind() == ErrorKind::Unavailable
        && error.grace_left().is_none()
        && latency < UNRESPONSIVE_AFTER
}
