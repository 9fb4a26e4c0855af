//! The retry loop that acquire and renew share.

use leasehold_core::{
    Result,
    backend::{Claim, Standing},
};

use super::{
    load::{LoadScope, load_queue},
    save::{SaveOutcome, save_queue},
    snapshot::QueueSnapshot,
};
use crate::operations::pipeline::Pipeline;

/// Loads the queue at `key`, calls `apply_claim` for each of `claims`, and saves the queue. Repeats
/// until all claims are saved without a CAS conflict or a clock stall, and returns their statuses.
pub(crate) async fn update_leases(
    pipeline: &Pipeline<'_>,
    key: &str,
    claims: &[&Claim],
    apply_claim: fn(&mut QueueSnapshot<'_>, &Claim) -> Result<()>,
) -> Result<Vec<Standing>> {
    let ids = claims.iter().map(|claim| claim.id).collect();
    let mut conflict_count = 0;
    loop {
        let stall_count = pipeline.stall_count();
        let mut snapshot = load_queue(pipeline, key, LoadScope::Statuses(&ids)).await?;
        let mut remaining_claims = claims.iter();
        while snapshot.can_enqueue()
            && let Some(claim) = remaining_claims.next()
        {
            apply_claim(&mut snapshot, claim)?;
        }
        if save_queue(&mut snapshot).await == SaveOutcome::Conflict {
            conflict_count += 1;
            pipeline.schedule_backoff(conflict_count);
        } else if remaining_claims.len() == 0 && pipeline.stall_count() == stall_count {
            return snapshot.compute_statuses(claims);
        }
    }
}
