//! The interface that the guards of all lock primitives share.

use std::time::Duration;

use crate::{
    backend::errors::UNRESPONSIVE_AFTER,
    engine::run_with_timeout,
    error::{Error, ErrorKind, Result},
};

/// Prevents implementations outside this crate, from which it is not reachable.
pub trait Sealed {}

/// The guard of some [`Target`](crate::target::Target). It cannot be implemented outside this crate.
pub trait Held: Sealed + Send + Sync + 'static {
    /// The argument that [`Request::run`](crate::Request::run) passes to its work.
    type Hold: Clone + Send + Sync + 'static;

    /// Returns a view of the hold that does not extend its lifetime.
    fn hold(&self) -> Self::Hold;

    #[doc(hidden)]
    fn check_held(&self) -> Result<()>;

    #[doc(hidden)]
    fn wait_for_loss(&self) -> impl Future<Output = Error> + Send;

    #[doc(hidden)]
    fn release_guard(self) -> impl Future<Output = Result<()>> + Send;
}

/// Runs `work` until it finishes or the hold is lost.
pub(crate) async fn run_while_held<G: Held, F: Future>(
    guard: &G,
    work: impl FnOnce(G::Hold) -> F,
) -> Result<F::Output> {
    tokio::select! {
        biased;
        error = guard.wait_for_loss() => Err(error),
        output = work(guard.hold()) => Ok(output),
    }
}

/// Releases `guard` after its work has finished, and fails only if the hold was lost. The engine
/// has logged any other error, which must not replace the result of the work.
pub(crate) async fn finish_hold(guard: impl Held, request_timeout: Option<Duration>) -> Result<()> {
    // With several names, a release that times out would hide the loss of another name.
    guard.check_held()?;
    match limit_wait(request_timeout, guard.release_guard()).await {
        Some(Err(error)) if error.kind() == ErrorKind::Lost => Err(error),
        _ => Ok(()),
    }
}

/// Awaits `cleanup` for at most `request_timeout`, but long enough for a responsive store.
pub(crate) async fn limit_wait<F: Future>(
    request_timeout: Option<Duration>,
    cleanup: F,
) -> Option<F::Output> {
    match request_timeout {
        Some(duration) => run_with_timeout(duration.max(UNRESPONSIVE_AFTER), cleanup).await,
        None => Some(cleanup.await),
    }
}
