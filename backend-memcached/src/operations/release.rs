//! Removes claims from their queues, immediately or after a linger.

use futures_util::FutureExt;
use leasehold_core::{Error, Name, Result, backend::Release};

use super::{
    executor::{Executor, OperationKind},
    pipeline::Pipeline,
    queue::{LoadScope, SaveOutcome, delete_queue, load_queue, save_queue},
};
use crate::layout::MAX_LINGER;

/// The maximum number of attempts to remove a released claim's index entry. Readers ignore an entry
/// that remains, because its lease is deleted.
const MAX_CLEANUP_ATTEMPTS: u32 = 3;

/// A release whose linger exceeds [`MAX_LINGER`] fails and does not modify its claim. The engine
/// checks that limit too, unless a wrapper hides the backend's guarantees from it.
pub(crate) async fn release_claims(executor: &Executor, releases: &[Release]) -> Vec<Result<bool>> {
    let is_valid = |release: &&Release| release.linger <= MAX_LINGER;
    let valid_releases: Vec<_> = releases.iter().filter(is_valid).cloned().collect();
    let mut results = send_releases(executor, &valid_releases).await;
    for (index, release) in releases.iter().enumerate() {
        if !is_valid(&release) {
            let error = Error::invalid_input(format_args!(
                "the linger of {:?} is {:?}: on {} it must be at most {} days",
                release.claim.name,
                release.linger,
                executor.config().endpoint,
                MAX_LINGER.as_secs() / (24 * 60 * 60),
            ));
            results.insert(index, Err(error));
        }
    }
    results
}

async fn send_releases(executor: &Executor, releases: &[Release]) -> Vec<Result<bool>> {
    let kind = match releases.iter().all(|release| release.linger.is_zero()) {
        true => OperationKind::Release,
        false => OperationKind::Linger,
    };
    let output = executor.execute_batch(
        kind,
        releases,
        |release| &release.claim.name,
        |pipeline, name, releases| release_group(pipeline, name, releases).boxed(),
    );
    output.await.results
}

/// Returns true for each release whose claim was in the queue.
async fn release_group(
    pipeline: &Pipeline<'_>,
    name: &Name,
    releases: &[&Release],
) -> Result<Vec<bool>> {
    let key = pipeline.incarnation.keyspace.build_queue_key(name);
    for Release { claim, linger } in releases {
        let cached_cas = (pipeline.incarnation.claim_cache.lock()).remove_claim(claim.id);
        // Fast path: if the cached CAS id still matches, the queue contains only this claim, and
        // one delete is the only round trip.
        if let Some(cas) = cached_cas
            && releases.len() == 1
            && linger.is_zero()
            && delete_queue(pipeline, &key, cas).await
        {
            return Ok(vec![true]);
        }
    }
    let ids = releases.iter().map(|release| release.claim.id).collect();
    let mut results = vec![false; releases.len()];
    let mut attempt_count = 0;
    loop {
        let stall_count = pipeline.stall_count();
        let mut snapshot = load_queue(pipeline, &key, LoadScope::Leases(&ids)).await?;
        for (Release { claim, linger }, was_queued) in releases.iter().zip(&mut results) {
            // An earlier attempt may have removed the claim, so its result is preserved.
            *was_queued =
                snapshot.release_claim(claim.id, *linger) || *was_queued && linger.is_zero();
        }
        attempt_count += 1;
        match save_queue(&mut snapshot).await {
            SaveOutcome::Conflict => pipeline.schedule_backoff(attempt_count),
            SaveOutcome::StaleIndex if attempt_count < MAX_CLEANUP_ATTEMPTS => {}
            _ if pipeline.stall_count() != stall_count => {}
            _ => return Ok(results),
        }
    }
}
