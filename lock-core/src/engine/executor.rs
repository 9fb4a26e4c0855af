//! Runs the engine's futures where the backend's [`Scheduling`] specifies.

use std::{
    pin::{Pin, pin},
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::{BoxFuture, poll_immediate};
use tokio::{
    runtime::Handle,
    task::JoinHandle,
    time::{Timeout, timeout},
};

use crate::{
    backend::{Scheduling, runtime},
    clock::Clock,
    fork::ForkDetector,
};

#[derive(Clone)]
pub(crate) struct Executor {
    pub(super) scheduling: Scheduling,
    pub(crate) fork_detector: ForkDetector,
}

impl Executor {
    pub(super) fn new(scheduling: Scheduling) -> Self {
        Self {
            scheduling,
            fork_detector: ForkDetector::default(),
        }
    }

    pub(crate) fn clock(&self) -> Clock {
        match self.scheduling {
            Scheduling::Background | Scheduling::Inline => Clock::System,
            Scheduling::Caller => Clock::Tokio,
        }
    }

    /// Runs `future` in a new task. If no runtime can be started, drops it.
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Task<T> {
        self.spawn_on(runtime::get_handle, future)
    }

    /// Like [`spawn`](Self::spawn), on the background runtime that `get_handle` returns.
    pub(super) fn spawn_on<T: Send + 'static>(
        &self,
        get_handle: runtime::GetHandle,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Task<T> {
        let join_handle = if self.scheduling == Scheduling::Caller
            && let Ok(handle) = Handle::try_current()
        {
            Some(handle.spawn(future))
        } else {
            get_handle().ok().map(|handle| handle.spawn(future))
        };
        Task(TaskState::Spawned(join_handle))
    }

    /// Like tokio's `timeout`, for use inside [`run_inline`](Self::run_inline). Such a future moves
    /// to the background runtime if its caller is dropped, so its timers must be there too.
    pub(super) fn apply_timeout<F: Future>(&self, duration: Duration, future: F) -> Timeout<F> {
        let background_handle = (self.scheduling == Scheduling::Inline).then(runtime::get_handle);
        let _runtime_context = background_handle.and_then(Result::ok).map(Handle::enter);
        timeout(duration, future)
    }

    /// Runs `future` in the task that awaits it if the backend permits that, and otherwise in a new
    /// task.
    pub(super) fn run_inline<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Task<T> {
        if self.scheduling == Scheduling::Background {
            return self.spawn(future);
        }
        Task(TaskState::Inline(Some(Box::pin(future)), self.clone()))
    }
}

/// A future that runs to completion even if this handle is dropped, so it need not be cancel safe.
/// The output is `None` if its task panicked or its runtime shut down.
pub(crate) struct Task<T: Send + 'static>(TaskState<T>);

enum TaskState<T> {
    /// Polled through the handle, and spawned if the handle is dropped first.
    Inline(Option<BoxFuture<'static, T>>, Executor),
    Spawned(Option<JoinHandle<T>>),
}

impl<T: Send + 'static> Future for Task<T> {
    type Output = Option<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<T>> {
        match &mut self.0 {
            TaskState::Spawned(Some(handle)) => Pin::new(handle).poll(context).map(Result::ok),
            TaskState::Spawned(None) => Poll::Ready(None),
            TaskState::Inline(slot, _) => {
                // Taken for the poll, so that a future which panics is not spawned while unwinding.
                let Some(mut future) = slot.take() else {
                    return Poll::Ready(None);
                };
                let poll = future.as_mut().poll(context);
                if poll.is_pending() {
                    *slot = Some(future);
                }
                poll.map(Some)
            }
        }
    }
}

impl<T: Send + 'static> Drop for Task<T> {
    fn drop(&mut self) {
        if let TaskState::Inline(slot, executor) = &mut self.0
            && let Some(future) = slot.take()
        {
            if executor.fork_detector.is_forked() {
                std::mem::forget(future);
            } else {
                executor.spawn(future);
            }
        }
    }
}

/// Awaits `future` for at most `duration`. Creates no timer if it is ready on the first poll.
pub(crate) async fn run_with_timeout<F: Future>(
    duration: Duration,
    future: F,
) -> Option<F::Output> {
    let mut future = pin!(future);
    match poll_immediate(&mut future).await {
        None => timeout(duration, future).await.ok(),
        output => output,
    }
}
