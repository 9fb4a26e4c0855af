//! Acquires and releases the lock that the arguments describe.

use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt, future::LocalBoxFuture};
use leasehold::{Error, ErrorKind, Guard, Hold, Name, Request, target::Target};
use tokio::sync::oneshot;

use super::{progress::describe_current_holders, wait_timeout::WaitTimeout};
use crate::{
    args::RunArgs,
    failure::{Failure, FailureKind},
    format::format_duration,
    output,
    store::Store,
};

/// The extra time after `--wait` in which a request can return its own, more specific error.
const TIMEOUT_MARGIN: Duration = Duration::from_millis(300);

type RequestFuture = LocalBoxFuture<'static, leasehold::Result<()>>;

/// A lock that is held until this value is released or dropped.
pub(super) struct HeldLock {
    pub(super) hold: Hold,
    /// This future owns the guard. It is not polled while the command runs, so that it cannot
    /// release the lock early when the hold is lost or reaches `--max-hold`.
    request: RequestFuture,
    success_sender: oneshot::Sender<bool>,
    is_once: bool,
}

impl HeldLock {
    /// Returns `None` if `--once` is set and the command has already succeeded.
    pub(super) async fn acquire(
        store: &Store,
        args: &RunArgs,
        wait_timeout: WaitTimeout,
    ) -> Result<Option<Self>, Failure> {
        let (hold_sender, hold_receiver) = oneshot::channel();
        let (success_sender, success_receiver) = oneshot::channel();
        let critical_section = async move |hold| {
            let _ = hold_sender.send(hold);
            let succeeded = success_receiver.await.unwrap_or(false);
            succeeded.then_some(()).ok_or(())
        };
        let mut request = build_request(store, args, wait_timeout, critical_section);
        let is_once = args.once.is_some();
        let result = tokio::select! {
            biased;
            result = &mut request => result,
            Ok(hold) = hold_receiver => {
                return Ok(Some(Self { hold, request, success_sender, is_once }));
            }
            // `Request::once` applies the timeout to its wait in the queue, but its reads of the
            // completion record can end later. Those reads wait for no holder, so a delay means
            // that the store is unavailable.
            duration = wait_timeout.wait_for_expiry(TIMEOUT_MARGIN), if is_once => {
                Err(Error::unavailable(format_args!(
                    "{} did not return the --once record of {:?} within {}",
                    store.locks.guarantees().store,
                    args.name,
                    format_duration(duration)
                )))
            }
        };
        drop(request);
        match result {
            Ok(()) => Ok(None),
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                Err(build_busy_failure(store, &args.name, wait_timeout).await)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Releases the lock. With `--once`, first writes the completion record if `succeeded`.
    pub(super) async fn release(self, succeeded: bool) {
        let _ = self.success_sender.send(succeeded);
        if self.request.await.is_err() && self.is_once && succeeded {
            output::print_diagnostic(
                "the command succeeded, but the lock was lost before the --once record was written",
            );
        }
    }
}

fn build_request<F: Future<Output = Result<(), ()>> + 'static>(
    store: &Store,
    args: &RunArgs,
    wait_timeout: WaitTimeout,
    critical_section: impl FnOnce(Hold) -> F + 'static,
) -> RequestFuture {
    let (locks, name) = (&store.locks, &args.name);
    if let Some(limit) = args.limit {
        let request = apply_options(locks.semaphore(name, limit), args, wait_timeout);
        return request.run(critical_section).map_ok(drop).boxed_local();
    }
    let request = if args.shared {
        locks.read(name)
    } else {
        locks.lock(name)
    };
    let request = apply_options(request, args, wait_timeout);
    match args.once {
        Some(retention) => request
            .once(retention, critical_section)
            .map_ok(drop)
            .boxed_local(),
        None => request.run(critical_section).map_ok(drop).boxed_local(),
    }
}

fn apply_options<T: Target<Guard = Guard>>(
    mut request: Request<T>,
    args: &RunArgs,
    wait_timeout: WaitTimeout,
) -> Request<T> {
    if let Some(remaining) = wait_timeout.remaining() {
        request = request.timeout(remaining);
    }
    if let Some(min_hold) = args.min_hold {
        request = request.min_hold(min_hold);
    }
    if let Some(max_hold) = args.max_hold {
        request = request.max_hold(max_hold);
    }
    if let Some(label) = &args.label {
        request = request.label(label);
    }
    // Local hand-off has no benefit, because no other task in this process requests the lock.
    request.fair()
}

async fn build_busy_failure(store: &Store, name: &Name, wait_timeout: WaitTimeout) -> Failure {
    let holders = describe_current_holders(store, name).await;
    let reason = match wait_timeout.nonzero_duration() {
        Some(duration) => format!("timed out after {}", format_duration(duration)),
        None => "busy".to_owned(),
    };
    let message = format_args!("{reason}: {name:?} is held by {holders}");
    Failure::new(FailureKind::Busy, message)
}
