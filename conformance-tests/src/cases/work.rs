//! Work that blocks its thread under a lock, and the threads and runtimes that run it.

use std::sync::mpsc;

use anyhow::{Result, bail};
use futures_util::{FutureExt, future::BoxFuture};
use leasehold_core::Hold;
use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
};

use crate::api::{ApiRequest, WorkMethod, run_on_thread};

/// A closure that blocks its thread until its [`RunningWork`] is finished or dropped.
pub(super) type Work = Box<dyn FnOnce(Hold) + Send>;

/// A call whose [`Work`] has started.
pub(super) struct RunningWork {
    pub(super) hold: Hold,
    finish_sender: mpsc::Sender<()>,
    call: BoxFuture<'static, Result<leasehold_core::Result<bool>>>,
}

impl RunningWork {
    /// Calls `method` of `request` on a new thread, and waits for the work to start.
    pub(super) async fn start(request: ApiRequest, method: WorkMethod) -> Result<Self> {
        Self::start_with(|work| poll_on_thread(request.run_work(method, work))).await
    }

    /// Waits for the work to start. `spawn_call` must run it on another thread.
    pub(super) async fn start_with<F>(spawn_call: impl FnOnce(Work) -> F) -> Result<Self>
    where
        F: Future<Output = Result<leasehold_core::Result<bool>>> + Send + 'static,
    {
        let (hold_sender, hold_receiver) = oneshot::channel();
        let (finish_sender, finish_receiver) = mpsc::channel();
        let call = spawn_call(Box::new(move |hold| {
            let _ = hold_sender.send(hold);
            let _ = finish_receiver.recv();
        }));
        let Ok(hold) = hold_receiver.await else {
            bail!("the work did not start: {:?}", call.await?);
        };
        Ok(Self {
            hold,
            finish_sender,
            call: call.boxed(),
        })
    }

    /// Lets the work return, and returns the result of the call.
    pub(super) async fn finish(self) -> Result<leasehold_core::Result<bool>> {
        drop(self.finish_sender);
        self.call.await
    }
}

/// Starts `future` on a new thread in the context of the case's runtime, so that it may block.
pub(super) fn poll_on_thread<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> impl Future<Output = Result<T>> + Send + 'static {
    let runtime = Handle::current();
    run_on_thread(move || Ok(runtime.block_on(future)))
}

/// Starts `future` on a new current-thread runtime, which is shut down before the result is returned.
pub(super) fn run_on_new_runtime<T: Send + 'static>(
    future: impl Future<Output = Result<T>> + Send + 'static,
) -> impl Future<Output = Result<T>> + Send + 'static {
    run_on_thread(|| (Builder::new_current_thread().enable_all().build()?).block_on(future))
}

/// Like [`run_on_new_runtime`], in a task of a multi-thread runtime whose other workers are idle.
pub(super) fn run_on_new_worker<T: Send + 'static>(
    future: impl Future<Output = Result<T>> + Send + 'static,
) -> impl Future<Output = Result<T>> + Send + 'static {
    run_on_thread(|| {
        let runtime = (Builder::new_multi_thread().worker_threads(4).enable_all()).build()?;
        runtime.block_on(runtime.spawn(future))?
    })
}
