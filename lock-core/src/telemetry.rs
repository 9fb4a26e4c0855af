//! Every log event and metric. No metric has a label per lock name.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    backend::Answer,
    error::{Error, ErrorKind, Result},
    name::Name,
    token::Token,
};

/// Records the `result` of an acquire of `name` that began at `started_at`.
pub(crate) fn record_acquire<T>(
    name: &Name,
    started_at: Instant,
    result: &Result<Option<T>>,
    contended: bool,
) {
    let error = result.as_ref().err().map(tracing::field::display);
    let result = match result {
        Ok(Some(_)) => "granted",
        Ok(None) => "busy",
        Err(error) if error.kind() == ErrorKind::TimedOut => "timed_out",
        Err(_) => "failed",
    };
    tracing::debug!(?name, result, contended, error, wait = ?started_at.elapsed(), "acquire finished");
    #[cfg(feature = "metrics")]
    {
        metrics::histogram!("leasehold_wait_seconds", "result" => result)
            .record(started_at.elapsed());
        if contended {
            metrics::counter!("leasehold_contended_total").increment(1);
        }
    }
}

/// Records that a guard was released or dropped. `get_duration` is called only if needed.
pub(crate) fn record_release(name: &Name, token: Token, get_duration: impl Fn() -> Duration) {
    tracing::debug!(?name, %token, held_for = ?get_duration(), "released a lock");
    #[cfg(feature = "metrics")]
    metrics::histogram!("leasehold_hold_seconds").record(get_duration());
}

/// Records the `responses` to one batch of renewals.
pub(crate) fn record_renewals(responses: &[Result<Answer>]) {
    let mut errors = responses.iter().filter_map(|result| result.as_ref().err());
    let error_count = errors.clone().count();
    if let Some(error) = errors.next() {
        tracing::info!(claims = error_count, %error, "a renewal failed, and is retried until the deadline");
    }
    #[cfg(feature = "metrics")]
    for (result, count) in [
        ("answered", responses.len() - error_count),
        ("failed", error_count),
    ] {
        metrics::counter!("leasehold_renewals_total", "result" => result).increment(count as u64);
    }
}

/// Records that a hold ended while its guard existed.
pub(crate) fn record_loss(name: &Name, reason: &str, error: Option<&Error>) {
    let error = error.map(tracing::field::display);
    tracing::warn!(?name, error, "lost a lock: {reason}");
    #[cfg(feature = "metrics")]
    metrics::counter!("leasehold_lost_total").increment(1);
}

/// Logs a release that failed with `error`, or whose task was dropped.
pub(crate) fn log_abandoned_release(name: &Name, error: Option<&Error>) {
    match error {
        Some(error) => {
            tracing::warn!(?name, %error, "a release failed, so the lock stays taken until its lease expires")
        }
        None => tracing::warn!(
            ?name,
            "the runtime shut down before a release, so the lock stays taken until its lease \
             expires: await Locks::close before exiting"
        ),
    }
}

/// Logs that `close` timed out with `release_count` releases pending.
pub(crate) fn log_close_timeout(release_count: usize) {
    tracing::warn!(
        releases = release_count,
        "closed with pending releases, so those locks stay taken until their leases expire"
    );
}

/// Logs that `connect` is waiting for the grace period that `error` describes.
pub(crate) fn log_grace_wait(error: &Error) {
    tracing::warn!("waiting: {}", error.message());
}

/// Logs that `once` could not store its completion record.
pub(crate) fn log_once_record_failure(name: &Name, error: &Error) {
    tracing::error!(?name, %error, "the work succeeded but its completion record was not stored, so it may run again");
}
