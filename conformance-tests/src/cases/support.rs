//! Timeouts, assertions and task helpers that the cases share.

use std::{panic::Location, time::Duration};

use anyhow::{Result, anyhow};
use futures_util::{FutureExt, TryStreamExt, stream::FuturesUnordered};
use leasehold_core::{Error, ErrorKind, Guard};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::{client::Client, context::Context, skip::Skip, wait::with_timeout};

/// The margin that an upper time bound adds for a heavily loaded machine. Checks of ordering and
/// safety have no margin.
pub(super) const STALL_ALLOWANCE: Duration = Duration::from_secs(2);

/// The timeout for an operation that should complete immediately. It is shorter than the first
/// heartbeat of a client [with a long ttl](Context::with_long_ttl), so no heartbeat or expiry can
/// complete the operation in time.
pub(super) const SHORT_TIMEOUT: Duration = Duration::from_secs(8);

/// How long a request may exceed its timeout, to get a response and to release its claim. After
/// that, the store counts as unresponsive.
pub(super) const RESPONSE_ALLOWANCE: Duration = Duration::from_millis(500);

/// How long a case waits to confirm that an event does not occur.
pub(super) const OBSERVATION_PERIOD: Duration = Duration::from_millis(300);

/// Returns an error with the source location if the condition is false.
macro_rules! check {
    ($condition:expr $(,)?) => {
        check!($condition, "check failed: {}", stringify!($condition))
    };
    ($condition:expr, $($message:tt)+) => {
        anyhow::ensure!($condition, "{}:{}: {}", file!(), line!(), format_args!($($message)+))
    };
}

/// Returns an error with both values if they are not equal.
macro_rules! check_eq {
    ($actual:expr, $expected:expr $(,)?) => {
        match (&$actual, &$expected) {
            (actual, expected) => {
                check!(
                    actual == expected,
                    "expected {expected:?}, actual {actual:?}"
                )
            }
        }
    };
}

/// Like [`cases!`](crate::cases!), for functions that also take an [`Api`](crate::api::Api). Each
/// becomes the cases `FUNCTION_async` and `FUNCTION_blocking`.
macro_rules! api_cases {
    ($($body:ident $(: $need:expr)?),* $(,)?) => {{
        let topic = module_path!().rsplit("::").next().unwrap_or_default();
        [$(
            $crate::api::Api::ALL.map(|api| {
                let name = format!("{topic}::{}_{api}", stringify!($body));
                $crate::Case::new(&name, move |cx| $body(cx, api))$(.needs($need))?
            })
        ),*].concat()
    }};
}

pub(super) use {api_cases, check, check_eq};

/// Creates a client, or skips the case if the backend does not implement `inspect`.
pub(super) async fn create_inspecting_client(cx: &Context) -> Result<Client> {
    let client = cx.client().await?;
    match client.inspect("x").await {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            Err(Skip::MissingMethod("inspect").into())
        }
        result => Ok(result.map(|_| client)?),
    }
}

/// Awaits `future`, which must succeed within [`SHORT_TIMEOUT`].
#[track_caller]
pub(super) fn expect_success<T, E>(
    future: impl IntoFuture<Output = Result<T, E>>,
) -> impl Future<Output = Result<T>>
where
    anyhow::Error: From<E>,
{
    let caller = Location::caller();
    with_timeout(SHORT_TIMEOUT, "the operation to complete", future)
        .map(move |result| result?.map_err(|error| anyhow::Error::from(error).context(caller)))
}

/// Returns the error in `result`, which must be of `expected_kind`.
#[track_caller]
pub(super) fn expect_error<T>(result: Result<T, Error>, expected_kind: ErrorKind) -> Result<Error> {
    let caller = Location::caller();
    match result {
        Err(error) if error.kind() == expected_kind => Ok(error),
        Err(error) => Err(anyhow!(
            "{caller}: expected {expected_kind:?}, actual {:?}: {error}",
            error.kind()
        )),
        Ok(_) => Err(anyhow!(
            "{caller}: expected {expected_kind:?}, but the request succeeded"
        )),
    }
}

/// Returns true if `try_lock(name)` finds the lock held. Otherwise, releases the acquired lock.
pub(super) async fn is_locked(client: &Client, name: &str) -> Result<bool> {
    match client.try_lock(name).await? {
        Some(guard) => Ok(guard.release().await.map(|()| false)?),
        None => Ok(true),
    }
}

/// Spawns `future` as a task that is aborted when its handle is dropped.
pub(super) fn spawn_task<T: Send + 'static>(
    future: impl IntoFuture<Output = T, IntoFuture: Send + 'static>,
) -> AbortOnDropHandle<T> {
    AbortOnDropHandle::new(tokio::spawn(future.into_future()))
}

/// Waits for all `tasks`, and returns early with the first error.
pub(super) async fn join_tasks<T>(
    tasks: impl IntoIterator<Item = AbortOnDropHandle<Result<T>>>,
) -> Result<Vec<T>> {
    let results = tasks.into_iter().map(|task| async { task.await? });
    results.collect::<FuturesUnordered<_>>().try_collect().await
}

/// A lock request that runs in a background task and has been enqueued.
pub(super) struct Waiter<T = Guard>(AbortOnDropHandle<Result<T, Error>>);

impl<T: Send + 'static> Waiter<T> {
    /// Spawns `request`, and waits until `client` has enqueued one more claim.
    pub(super) async fn enqueue(
        client: &Client,
        request: impl IntoFuture<Output = Result<T, Error>, IntoFuture: Send + 'static>,
    ) -> Result<Self> {
        let expected_count = client.enqueue_count() + 1;
        let task = spawn_task(request);
        client.wait_for_enqueued(expected_count).await?;
        Ok(Self(task))
    }

    /// Returns true if the request is still pending after [`OBSERVATION_PERIOD`].
    pub(super) async fn is_still_waiting(&self) -> bool {
        sleep(OBSERVATION_PERIOD).await;
        !self.0.is_finished()
    }

    pub(super) async fn wait_for_result(self) -> Result<T> {
        Ok(self.0.await??)
    }

    /// Waits for the request, which must succeed within [`SHORT_TIMEOUT`].
    #[track_caller]
    pub(super) fn wait_for_grant(self) -> impl Future<Output = Result<T>> {
        expect_success(self.wait_for_result())
    }
}
