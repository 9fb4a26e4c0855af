//! The background runtimes, on which connections, batches and renewals run.
//!
//! An application can block or shut down its own tokio runtime. A socket, timer or task that was
//! created there then stops too, and a hold that depends on it expires. A backend therefore opens
//! its connections and spawns its tasks inside [`run`]. Nothing on these runtimes may block.
//!
//! Each process has a runtime for requests, and a [separate thread](get_renewal_handle) for
//! renewals, so that they do not queue behind other requests.

use std::{io, num::NonZero, sync::OnceLock, thread};

use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    error::{Error, Result},
    fork::ForkDetector,
};

/// The maximum number of threads of the request runtime.
const MAX_REQUEST_THREADS: usize = 4;

/// [`get_handle`] or [`get_renewal_handle`].
pub type GetHandle = fn() -> Result<&'static Handle>;

/// Where the engine polls a backend's futures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scheduling {
    /// Everything runs on the background runtimes. This is safe for any backend.
    Background,
    /// An acquire or release is polled in the caller's task, or if it is batched, possibly on the
    /// caller's runtime. That saves two thread switches. Everything else runs on the background runtimes.
    ///
    /// The caller can stop polling at any await point, so those futures must not hold a mutex, a
    /// permit or a pooled connection across one. They must also outlive the caller's runtime, as
    /// the timer of [`with_timeout`](super::errors::with_timeout) does.
    Inline,
    /// Everything runs on the caller's runtime and uses its clock, which a test can pause. Holds
    /// expire while that runtime is blocked, so this is only for test doubles.
    Caller,
}

/// The runtimes of one process. A forked child inherits the list without the threads, and appends
/// its own entry. Reading the list takes no lock, which a fork could leave locked.
struct ProcessRuntimes {
    fork_detector: ForkDetector,
    requests: BackgroundRuntime,
    renewals: BackgroundRuntime,
    child: OnceLock<Box<ProcessRuntimes>>,
}

/// A runtime that can be dropped in async code, as the loser of an initialization race is.
struct BackgroundRuntime {
    handle: Handle,
    runtime: Option<Runtime>,
}

impl BackgroundRuntime {
    fn start(thread_name: &str, thread_count: usize) -> io::Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(thread_count)
            .thread_name(thread_name)
            .enable_all()
            .build()?;
        Ok(Self {
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
        })
    }
}

impl Drop for BackgroundRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl ProcessRuntimes {
    fn get_or_start() -> Result<&'static Self> {
        static FIRST_PROCESS: OnceLock<Box<ProcessRuntimes>> = OnceLock::new();
        let mut slot = &FIRST_PROCESS;
        loop {
            match slot.get() {
                Some(runtimes) if runtimes.fork_detector.is_forked() => slot = &runtimes.child,
                Some(runtimes) => return Ok(runtimes),
                None => {
                    let runtimes = Self::start().map_err(|error| {
                        Error::unavailable(format_args!(
                            "cannot start a background runtime: {error}"
                        ))
                        .with_source(error)
                    })?;
                    slot.get_or_init(|| Box::new(runtimes));
                }
            }
        }
    }

    fn start() -> io::Result<Self> {
        let cpu_count = thread::available_parallelism().map_or(1, NonZero::get);
        Ok(Self {
            fork_detector: ForkDetector::default(),
            requests: BackgroundRuntime::start("leasehold", cpu_count.min(MAX_REQUEST_THREADS))?,
            renewals: BackgroundRuntime::start("leasehold-renew", 1)?,
            child: OnceLock::new(),
        })
    }
}

/// Returns the handle of the request runtime. The first use starts both runtimes.
///
/// # Errors
///
/// `Unavailable` if the operating system cannot create a runtime.
pub fn get_handle() -> Result<&'static Handle> {
    Ok(&ProcessRuntimes::get_or_start()?.requests.handle)
}

/// Returns the handle of the runtime on which the heartbeat calls
/// [`renew_all`](super::Backend::renew_all). A connection for renewals belongs there.
///
/// # Errors
///
/// As for [`get_handle`].
pub fn get_renewal_handle() -> Result<&'static Handle> {
    Ok(&ProcessRuntimes::get_or_start()?.renewals.handle)
}

/// Runs `future` on the request runtime. Dropping the returned future aborts it.
///
/// # Errors
///
/// The error of `future`, or `Unavailable` if the runtime cannot be started.
pub async fn run<T: Send + 'static>(
    future: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    run_on(get_handle, future).await
}

/// Like [`run`], on the runtime that `get_handle` returns.
pub async fn run_on<T: Send + 'static>(
    get_handle: GetHandle,
    future: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let handle = get_handle()?;
    if Handle::try_current().is_ok_and(|current| current.id() == handle.id()) {
        return future.await;
    }
    (AbortOnDropHandle::new(handle.spawn(future)).await)
        .map_err(|error| Error::unavailable(format_args!("a background task failed: {error}")))?
}
