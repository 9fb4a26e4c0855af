//! Enqueues claims.

use futures_util::FutureExt;
use leasehold_core::{
    Name, Result,
    backend::{Answer, Claim, Standing},
};

use super::{
    executor::{Executor, OperationKind},
    pipeline::Pipeline,
    queue::{QueueSnapshot, SaveOutcome, save_queue, update_leases},
};

pub(crate) async fn acquire_claims(executor: &Executor, claims: &[Claim]) -> Vec<Result<Answer>> {
    executor
        .execute_claim_batch(OperationKind::Acquire, claims, |pipeline, name, claims| {
            acquire_group(pipeline, name, claims).boxed()
        })
        .await
}

async fn acquire_group(
    pipeline: &Pipeline<'_>,
    name: &Name,
    claims: &[&Claim],
) -> Result<Vec<Standing>> {
    let key = pipeline.incarnation.keyspace.build_queue_key(name);
    // Fast path: most queues are empty, and then one `add` is the only round trip.
    if let [claim] = claims {
        let stall_count = pipeline.stall_count();
        let mut snapshot = QueueSnapshot::new(pipeline, &key);
        snapshot.acquire_claim(claim)?;
        if save_queue(&mut snapshot).await == SaveOutcome::Complete
            && pipeline.stall_count() == stall_count
        {
            return snapshot.compute_statuses(claims);
        }
    }
    update_leases(pipeline, &key, claims, |snapshot, claim| {
        snapshot.acquire_claim(claim)
    })
    .await
}
