//! One interface to the async and the blocking API, so that a scenario is written once for both.

use std::{fmt, ops::Deref, thread, time::Duration};

use anyhow::Context as _;
use futures_util::FutureExt;
use leasehold_core::{Claimant, Guard, Hold, Inspection, Locks, Request, Result, blocking};
use tokio::sync::oneshot;

/// The retention period of [`WorkMethod::Once`].
const ONCE_RETENTION: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Api {
    Async,
    Blocking,
}

impl Api {
    pub(crate) const ALL: [Self; 2] = [Self::Async, Self::Blocking];

    pub(crate) fn parse_name(name: &str) -> anyhow::Result<Self> {
        (Self::ALL.into_iter().find(|api| api.to_string() == name))
            .with_context(|| format!("expected `async` or `blocking`, actual {name:?}"))
    }

    /// Returns a client that shares the state of `locks`.
    pub(crate) fn wrap_client(self, locks: &Locks) -> Result<ApiClient> {
        Ok(match self {
            Self::Async => ApiClient::Async(locks.clone()),
            Self::Blocking => ApiClient::Blocking(create_blocking_client(locks)?),
        })
    }
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Async => "async",
            Self::Blocking => "blocking",
        })
    }
}

/// A method of a request that runs a closure under the lock.
#[derive(Clone, Copy, Debug)]
pub(crate) enum WorkMethod {
    Run,
    TryRun,
    Once,
}

impl WorkMethod {
    pub(crate) const ALL: [Self; 3] = [Self::Run, Self::TryRun, Self::Once];
}

/// A client of either API. With the blocking API, each future blocks the thread that polls it, so
/// a case measures the elapsed time instead of relying on a timer.
#[derive(Clone)]
pub(crate) enum ApiClient {
    Async(Locks),
    Blocking(blocking::Locks),
}

impl ApiClient {
    pub(crate) fn lock(&self, name: &str) -> ApiRequest {
        match self {
            Self::Async(locks) => ApiRequest::Async(locks.lock(name)),
            Self::Blocking(locks) => ApiRequest::Blocking(locks.lock(name)),
        }
    }

    pub(crate) async fn inspect(&self, name: &str) -> Result<Inspection> {
        match self {
            Self::Async(locks) => locks.inspect(name).await,
            Self::Blocking(locks) => locks.inspect(name),
        }
    }

    pub(crate) async fn force_release(&self, name: &str) -> Result<Vec<Claimant>> {
        match self {
            Self::Async(locks) => locks.force_release(name).await,
            Self::Blocking(locks) => locks.force_release(name),
        }
    }

    pub(crate) async fn close(&self) {
        match self {
            Self::Async(locks) => locks.close().await,
            Self::Blocking(locks) => locks.close(),
        }
    }
}

pub(crate) enum ApiRequest {
    Async(Request),
    Blocking(blocking::Request),
}

impl ApiRequest {
    pub(crate) fn timeout(self, timeout: Duration) -> Self {
        match self {
            Self::Async(request) => Self::Async(request.timeout(timeout)),
            Self::Blocking(request) => Self::Blocking(request.timeout(timeout)),
        }
    }

    pub(crate) async fn acquire(self) -> Result<ApiGuard> {
        match self {
            Self::Async(request) => request.await.map(ApiGuard::Async),
            Self::Blocking(request) => request.acquire().map(ApiGuard::Blocking),
        }
    }

    pub(crate) async fn try_acquire(self) -> Result<Option<ApiGuard>> {
        Ok(match self {
            Self::Async(request) => request.try_acquire().await?.map(ApiGuard::Async),
            Self::Blocking(request) => request.try_acquire()?.map(ApiGuard::Blocking),
        })
    }

    /// Passes `work` to `method`, and returns true if it ran. `work` has no await point, so neither
    /// API can cancel it.
    pub(crate) async fn run_work(
        self,
        method: WorkMethod,
        work: impl FnOnce(Hold),
    ) -> Result<bool> {
        let work = |hold| {
            work(hold);
            Ok::<(), std::convert::Infallible>(())
        };
        Ok(match self {
            Self::Async(request) => {
                let work = |hold| async { work(hold) };
                match method {
                    WorkMethod::Run => request.run(work).await?.is_ok(),
                    WorkMethod::TryRun => request.try_run(work).await?.is_some(),
                    WorkMethod::Once => request.once(ONCE_RETENTION, work).await? == Ok(Some(())),
                }
            }
            Self::Blocking(request) => match method {
                WorkMethod::Run => request.run(work)?.is_ok(),
                WorkMethod::TryRun => request.try_run(work)?.is_some(),
                WorkMethod::Once => request.once(ONCE_RETENTION, work)? == Ok(Some(())),
            },
        })
    }
}

pub(crate) enum ApiGuard {
    Async(Guard),
    Blocking(blocking::Guard),
}

impl ApiGuard {
    pub(crate) async fn release(self) -> Result<()> {
        match self {
            Self::Async(guard) => guard.release().await,
            Self::Blocking(guard) => guard.release(),
        }
    }
}

impl Deref for ApiGuard {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        match self {
            Self::Async(guard) => guard,
            Self::Blocking(guard) => guard,
        }
    }
}

/// Returns a blocking client that shares the state of `locks`.
pub(crate) fn create_blocking_client(locks: &Locks) -> Result<blocking::Locks> {
    blocking::Locks::start(async { Ok(locks.clone()) })
}

/// Starts `body` immediately on a new thread with no runtime context, and returns its result.
pub(crate) fn run_on_thread<T: Send + 'static>(
    body: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> impl Future<Output = anyhow::Result<T>> + Send + Unpin + 'static {
    let (result_sender, result_receiver) = oneshot::channel();
    thread::spawn(move || drop(result_sender.send(body())));
    result_receiver.map(|result| result.context("the thread panicked")?)
}
