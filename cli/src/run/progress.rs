//! Reports why the lock has not been acquired yet.

use std::{convert::Infallible, process, time::Duration};

use leasehold::{Claimant, Name};
use tokio::time::{sleep, timeout};

use crate::{format::format_claimant, output, store::Store};

/// No progress message is printed for a wait shorter than this.
const INITIAL_DELAY: Duration = Duration::from_millis(300);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The timeout for fetching the holders that an error message names.
const INSPECT_TIMEOUT: Duration = Duration::from_secs(1);

/// The reason for a wait. It excludes remaining times, so that consecutive polls compare equal.
#[derive(PartialEq)]
enum WaitReason {
    GracePeriod,
    StoreUnavailable,
    /// The host and PID of each holder.
    HeldBy(Vec<(Option<String>, Option<u32>)>),
}

/// Prints the reason for the wait on `name`, and prints it again whenever it changes.
pub(super) async fn report_progress(store: &Store, name: &Name) -> Infallible {
    let mut last_reason = None;
    sleep(INITIAL_DELAY).await;
    loop {
        if let Some((reason, description)) = fetch_wait_reason(store, name).await
            && last_reason.as_ref() != Some(&reason)
        {
            output::print_diagnostic(format_args!("waiting for {name:?}: {description}"));
            last_reason = Some(reason);
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Describes the holders of `name`, or returns a generic description if the store does not return
/// them within [`INSPECT_TIMEOUT`].
pub(super) async fn describe_current_holders(store: &Store, name: &Name) -> String {
    match timeout(INSPECT_TIMEOUT, fetch_other_holders(store, name)).await {
        Ok(Some(holders)) => format_holders(&holders),
        _ => "another client".to_owned(),
    }
}

async fn fetch_wait_reason(store: &Store, name: &Name) -> Option<(WaitReason, String)> {
    Some(match store.backend.ready().await {
        Err(error) if error.grace_left().is_some() => {
            (WaitReason::GracePeriod, error.message().to_owned())
        }
        Err(error) => (WaitReason::StoreUnavailable, error.to_string()),
        Ok(()) => {
            let holders = fetch_other_holders(store, name).await?;
            let processes = holders
                .iter()
                .map(|holder| (holder.host.clone(), holder.pid));
            let description = format!("held by {}", format_holders(&holders));
            (WaitReason::HeldBy(processes.collect()), description)
        }
    })
}

/// Returns `None` if the inspection fails, the lock is free, or this process has just acquired it.
async fn fetch_other_holders(store: &Store, name: &Name) -> Option<Vec<Claimant>> {
    let lock = store.locks.inspect(name).await.ok()?;
    let has_own_pid = |claimant: &Claimant| claimant.pid == Some(process::id());
    // A holder in another container can have the same PID as this process.
    let is_held_by_self =
        lock.holders.iter().any(has_own_pid) && !lock.waiters.iter().any(has_own_pid);
    (!lock.holders.is_empty() && !is_held_by_self).then_some(lock.holders)
}

fn format_holders(holders: &[Claimant]) -> String {
    match holders {
        [first, others @ ..] if others.len() > 1 => {
            format!("{} and {} others", format_claimant(first), others.len())
        }
        _ => Vec::from_iter(holders.iter().map(format_claimant)).join(" and "),
    }
}
