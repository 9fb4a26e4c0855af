//! Awaits futures on the calling thread.

use tokio::{runtime::Handle, task::coop::unconstrained};

/// The background runtime, which provides the timers and sockets of the awaited futures.
#[derive(Clone, Copy, Debug)]
pub(super) struct BlockingRuntime(pub(super) &'static Handle);

impl BlockingRuntime {
    /// Runs `future` on the calling thread. Unlike tokio's `block_on`, this may be nested and may be
    /// called from async code, as happens when a guard is dropped there.
    pub(super) fn block_on<F: Future>(self, future: F) -> F::Output {
        let mut future = std::pin::pin!(unconstrained(future));
        pollster::block_on(std::future::poll_fn(|context| {
            let _runtime_context = self.0.enter();
            future.as_mut().poll(context)
        }))
    }
}
