//! Extends leases.

use futures_util::FutureExt;
use leasehold_core::{
    Name, Result,
    backend::{Answer, Claim, Standing},
};

use super::{
    executor::{Executor, OperationKind},
    pipeline::Pipeline,
    queue::update_leases,
};

pub(crate) async fn renew_claims(executor: &Executor, claims: &[Claim]) -> Vec<Result<Answer>> {
    executor
        .execute_claim_batch(OperationKind::Renew, claims, |pipeline, name, claims| {
            renew_group(pipeline, name, claims).boxed()
        })
        .await
}

async fn renew_group(
    pipeline: &Pipeline<'_>,
    name: &Name,
    claims: &[&Claim],
) -> Result<Vec<Standing>> {
    let key = pipeline.incarnation.keyspace.build_queue_key(name);
    update_leases(pipeline, &key, claims, |snapshot, claim| {
        snapshot.renew_claim(claim);
        Ok(())
    })
    .await
}
