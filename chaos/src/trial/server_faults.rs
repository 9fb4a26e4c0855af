//! Server faults. The `Store` injects them, and this module verifies their effect independently.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use leasehold::{Namespace, Settings};
use leasehold_conformance::{Fault as ServerFault, client_url, wait_until};
use tokio::time::sleep;

use super::{
    harness::{FaultObservation, Harness},
    probe::{BackgroundProbes, count_refused_connections},
};
use crate::{format::format_duration, plan::InjectionPlan};

/// A detached lock in a namespace that no worker uses. Its absence after a fault proves data loss.
struct CanaryLock {
    namespace: Namespace,
    entry_count: usize,
}

pub(super) async fn inject_server_fault(
    harness: &Harness<'_>,
    fault: ServerFault,
    plan: &InjectionPlan,
) -> Result<FaultObservation> {
    if fault == ServerFault::Rollback {
        // The snapshot must predate the canary lock and the pinned holds.
        harness.store.inject(fault).await?;
    }
    let canary = match harness.spec.fault.causes_data_loss() {
        true => Some(create_canary(harness, plan).await?),
        false => None,
    };
    let started_at = harness.pin_locks(plan).await?;
    let mut evidence = Vec::new();
    if fault != ServerFault::Rollback {
        harness.store.inject(fault).await?;
        evidence.extend(observe_fault(harness, fault, plan.min_duration).await?);
    }
    // The recovery time starts here, because a store may be available long before `recover`
    // returns.
    let cleared_at = match fault {
        ServerFault::Flush => started_at,
        _ => harness.clock.now(),
    };
    harness.store.recover(fault).await?;
    if let Some(canary) = canary {
        evidence.push(verify_canary_deleted(harness, canary).await?);
    }
    Ok(FaultObservation {
        started_at,
        cleared_at,
        evidence: evidence.join(" "),
    })
}

/// Waits for `duration` with `fault` active, and returns the evidence from probing the servers.
async fn observe_fault(
    harness: &Harness<'_>,
    fault: ServerFault,
    duration: Duration,
) -> Result<Option<String>> {
    let endpoints = harness.store.endpoints();
    let server_count = endpoints.len();
    let (affected_count, symptom) = match fault {
        ServerFault::Flush | ServerFault::Rollback => return Ok(None),
        ServerFault::Freeze => {
            let probes = BackgroundProbes::spawn(&endpoints);
            sleep(duration).await;
            (probes.count_pending(), "had not responded to a probe")
        }
        _ => {
            sleep(duration).await;
            (
                count_refused_connections(&endpoints).await,
                "rejected connections",
            )
        }
    };
    let mut evidence = format!(
        "{affected_count} of {server_count} servers {symptom} after {}.",
        format_duration(duration)
    );
    let min_affected_count = match fault {
        ServerFault::Freeze | ServerFault::Crash | ServerFault::Wipe => server_count,
        ServerFault::MajorityDown => server_count.min(2),
        _ => 1,
    };
    ensure!(
        affected_count >= min_affected_count,
        "fault not observed: {evidence}"
    );
    if !harness.spec.fault.is_outage() {
        let start_time = harness.clock.now();
        let is_granted = || {
            harness.has_recent_hold(|hold| {
                hold.requested_at > start_time && hold.confirmed_at.is_some()
            })
        };
        let timeout_message = format!("{evidence} The remaining servers granted no lock.");
        harness.wait_for_grant(is_granted, timeout_message).await?;
        evidence += " The remaining servers continued to grant locks.";
    }
    Ok(Some(evidence))
}

async fn create_canary(harness: &Harness<'_>, plan: &InjectionPlan) -> Result<CanaryLock> {
    let mut settings = Settings::default();
    settings.namespace = format!("canary-{:x}", plan.seed).parse()?;
    settings.grace = Duration::ZERO;
    let url = client_url(&*harness.store, &harness.store.endpoints(), &settings);
    wait_until("a canary lock to be stored", || async {
        let locks = harness.spec.subject.connect_client(&url).await?;
        let guard = locks.lock(rand::random::<u64>().to_string()).await?;
        guard.detach(Duration::from_hours(24)).await?;
        locks.close().await;
        Ok(())
    })
    .await?;
    let namespace = settings.namespace;
    let entry_count = count_entries(harness, &namespace).await?;
    ensure!(
        entry_count > 0,
        "`Store::stored` returned 0 entries after the canary lock was created"
    );
    Ok(CanaryLock {
        namespace,
        entry_count,
    })
}

/// Returns the evidence of data loss, or an error if any entry of `canary` remains.
async fn verify_canary_deleted(harness: &Harness<'_>, canary: CanaryLock) -> Result<String> {
    let CanaryLock {
        namespace,
        entry_count,
    } = canary;
    let remaining_count = count_entries(harness, &namespace).await?;
    ensure!(
        remaining_count == 0,
        "fault not observed: {remaining_count} of the canary lock's {entry_count} entries remain"
    );
    Ok(format!(
        "A lock stored before the fault was deleted: its entry count changed from {entry_count} to 0."
    ))
}

async fn count_entries(harness: &Harness<'_>, namespace: &Namespace) -> Result<usize> {
    let entry_count = harness.store.stored(namespace).await?;
    entry_count.context("data-loss faults require the store to implement `Store::stored`")
}
