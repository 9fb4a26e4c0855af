//! Acquires and releases large numbers of locks with bounded concurrency.

use std::future::ready;

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use leasehold::{Guard, Locks};
use tokio::task::JoinSet;

use crate::names::generate_name;

const MAX_CONCURRENT_REQUESTS: usize = 256;

/// Acquires `lock_count` unique names that start with `prefix`.
pub(crate) async fn acquire_locks(
    locks: &Locks,
    prefix: &str,
    lock_count: usize,
) -> Result<Vec<Guard>> {
    let requests = (0..lock_count).map(|_| {
        locks
            .lock(prefix.to_owned() + &generate_name())
            .into_future()
    });
    let mut grants = stream::iter(requests).buffer_unordered(MAX_CONCURRENT_REQUESTS);
    let mut guards = Vec::with_capacity(lock_count);
    while let Some(guard) = grants.try_next().await? {
        guards.push(guard);
    }
    Ok(guards)
}

/// Releases `guards`. Returns the number of failed releases, which are counted as lost locks.
pub(crate) async fn release_locks(guards: Vec<Guard>) -> usize {
    stream::iter(guards)
        .map(Guard::release)
        .buffer_unordered(MAX_CONCURRENT_REQUESTS)
        .filter(|result| ready(result.is_err()))
        .count()
        .await
}

/// Acquires and immediately releases `lock_count` unique names.
pub(crate) async fn cycle_locks(locks: &Locks, lock_count: usize) -> Result<()> {
    let tasks = (0..MAX_CONCURRENT_REQUESTS).map(|task_index| {
        let locks = locks.clone();
        async move {
            for _ in (task_index..lock_count).step_by(MAX_CONCURRENT_REQUESTS) {
                locks.lock(generate_name()).await?.release().await?;
            }
            anyhow::Ok(())
        }
    });
    let results = JoinSet::from_iter(tasks).join_all().await;
    results.into_iter().collect()
}
