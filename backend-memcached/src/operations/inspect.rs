//! The operations that do not modify a queue.

use std::{collections::HashSet, slice};

use futures_util::FutureExt;
use leasehold_core::{
    Caution, Name, Result,
    backend::{Answer, Claim, Place, Standing, only},
};

use super::{
    executor::{Executor, OperationKind},
    pipeline::Pipeline,
    queue::{LoadScope, load_queue},
};

pub(crate) async fn poll_claims(executor: &Executor, claims: &[Claim]) -> Vec<Result<Answer>> {
    executor
        .execute_claim_batch(OperationKind::Poll, claims, |pipeline, name, claims| {
            poll_group(pipeline, name, claims).boxed()
        })
        .await
}

pub(crate) async fn inspect_queue(executor: &Executor, name: &Name) -> Result<Vec<Place>> {
    read_entries(executor, OperationKind::Inspect, name).await
}

/// Returns the error that an acquire would return now, if any.
pub(crate) async fn check_readiness(executor: &Executor) -> Result<()> {
    // The name is arbitrary. `OperationKind::Acquire` applies the same checks as an acquire.
    let name = Name::new("ready")?;
    read_entries(executor, OperationKind::Acquire, &name).await?;
    Ok(())
}

/// Probes the server, and returns its eviction risk, if any.
pub(crate) async fn fetch_cautions(executor: &Executor) -> Result<Vec<Caution>> {
    let eviction_risk = executor.refresh_incarnation().await?.eviction_risk.clone();
    let prepend_endpoint = |Caution { risk, fix }| Caution {
        risk: format!("{} {risk}", executor.config().endpoint),
        fix,
    };
    Ok(Vec::from_iter(eviction_risk.map(prepend_endpoint)))
}

async fn poll_group(
    pipeline: &Pipeline<'_>,
    name: &Name,
    claims: &[&Claim],
) -> Result<Vec<Standing>> {
    let ids: HashSet<_> = claims.iter().map(|claim| claim.id).collect();
    let key = pipeline.incarnation.keyspace.build_queue_key(name);
    let snapshot = load_queue(pipeline, &key, LoadScope::Statuses(&ids)).await?;
    snapshot.compute_statuses(claims)
}

async fn read_entries(executor: &Executor, kind: OperationKind, name: &Name) -> Result<Vec<Place>> {
    let output = executor.execute_batch(
        kind,
        slice::from_ref(name),
        |name| name,
        |pipeline, name, _| {
            Box::pin(async move {
                let key = pipeline.incarnation.keyspace.build_queue_key(name);
                let snapshot = load_queue(pipeline, &key, LoadScope::All).await?;
                Ok(vec![snapshot.into_entries()])
            })
        },
    );
    only(output.await.results)
}
