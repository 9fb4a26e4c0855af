//! The wrapper process: connects, acquires the lock, supervises the command and releases the lock.

use std::time::Duration;

use leasehold::backend::StoreUrl;
use tokio::time::timeout;

use super::{
    context::WrapperContext,
    exit::{ExitAction, ExitStatus},
    lock::HeldLock,
    progress::report_progress,
    supervisor::Supervisor,
    wait_timeout::WaitTimeout,
};
use crate::{
    failure::{Failure, FailureKind},
    format::format_duration,
    output,
    store::Store,
};

/// The timeout for closing the client when the store is already known to be unavailable.
const UNAVAILABLE_CLOSE_TIMEOUT: Duration = Duration::from_millis(200);

pub(super) async fn run_wrapper(
    mut context: WrapperContext<'_>,
    url: StoreUrl,
) -> Result<ExitAction, Failure> {
    let wait_timeout = WaitTimeout::start(context.args.wait_timeout());
    let store = tokio::select! {
        result = connect_with_timeout(url, wait_timeout) => result?,
        signal = context.signals.receive() => return Ok(context.choose_exit_action(signal)),
    };
    let result = acquire_and_run_command(&mut context, &store, wait_timeout).await;
    match &result {
        Err(failure) if failure.kind() == FailureKind::Unavailable => {
            let _ = timeout(UNAVAILABLE_CLOSE_TIMEOUT, store.locks.close()).await;
        }
        _ => store.locks.close().await,
    }
    result
}

async fn connect_with_timeout(
    url: StoreUrl,
    wait_timeout: WaitTimeout,
) -> leasehold::Result<Store> {
    let scheme = url.scheme().to_owned();
    tokio::select! {
        result = Store::connect(url) => result,
        duration = wait_timeout.wait_for_expiry(Duration::ZERO) => {
            Err(leasehold::Error::unavailable(format_args!(
                "could not connect to the {scheme} store within {}",
                format_duration(duration)
            )))
        }
    }
}

async fn acquire_and_run_command(
    context: &mut WrapperContext<'_>,
    store: &Store,
    wait_timeout: WaitTimeout,
) -> Result<ExitAction, Failure> {
    let name = &context.args.name;
    let held_lock = tokio::select! {
        biased;
        signal = context.signals.receive() => return Ok(context.choose_exit_action(signal)),
        result = HeldLock::acquire(store, context.args, wait_timeout) => result?,
        never = report_progress(store, name), if context.show_progress => match never {},
    };
    let Some(held_lock) = held_lock else {
        if context.show_progress {
            output::print_diagnostic(format_args!("skipped: {name:?} has already succeeded"));
        }
        return Ok(ExitAction::Exit(ExitStatus::SUCCESS));
    };
    let exit_action = Supervisor::new(context, &store.locks, &held_lock.hold)
        .run_command()
        .await?;
    let succeeded = matches!(exit_action, ExitAction::Exit(ExitStatus::SUCCESS));
    held_lock.release(succeeded).await;
    Ok(exit_action)
}
