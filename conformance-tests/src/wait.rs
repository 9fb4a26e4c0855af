//! Timeouts and retry loops.

use std::{panic::Location, time::Duration};

use anyhow::{Result, anyhow, bail};
use futures_util::{FutureExt, TryFutureExt};
use leasehold_core::ErrorKind;
use tokio::time::{Instant, sleep, timeout_at};

/// The timeout for an event that must occur eventually, even on a heavily loaded machine.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Retries `attempt` until it succeeds. After [`WAIT_TIMEOUT`], returns an error that contains
/// `description` and the last error of `attempt`.
pub async fn wait_until<T, F>(description: &str, mut attempt: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let deadline = Instant::now() + WAIT_TIMEOUT;
    let mut last_error = "the first attempt did not complete".to_owned();
    let mut retry_delay = Duration::from_millis(5);
    while Instant::now() < deadline {
        match timeout_at(deadline, attempt()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => last_error = format!("{error:#}"),
            Err(_) => break,
        }
        sleep(retry_delay).await;
        retry_delay = (retry_delay * 2).min(Duration::from_millis(100));
    }
    bail!("timed out after {WAIT_TIMEOUT:?} waiting for {description}: {last_error}")
}

/// Awaits `future`. After `timeout`, returns an error that contains `description` and the caller's
/// source location.
#[track_caller]
pub(crate) fn with_timeout<F: IntoFuture>(
    timeout: Duration,
    description: &str,
    future: F,
) -> impl Future<Output = Result<F::Output>> {
    let caller = Location::caller();
    tokio::time::timeout(timeout, future).map_err(move |_| {
        anyhow!("{caller}: timed out after {timeout:?} waiting for {description}")
    })
}

/// Retries `request` while it fails with [`ErrorKind::Unavailable`].
pub(crate) async fn retry_while_unavailable<T, F>(
    description: &str,
    mut request: impl FnMut() -> F,
) -> Result<T>
where
    F: Future<Output = leasehold_core::Result<T>>,
{
    let classify_result = |result: leasehold_core::Result<T>| match result {
        Err(error) if error.kind() == ErrorKind::Unavailable => Err(error.into()),
        result => Ok(result),
    };
    Ok(wait_until(description, || request().map(classify_result)).await??)
}
