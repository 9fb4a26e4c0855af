//! Runs one trial (one backend, fault and seed), from server start-up to the completed history.
//!
//! Every step waits for a condition instead of a fixed time, so a system stall only delays a trial.

mod client_faults;
mod harness;
mod probe;
mod recorder;
mod server_faults;
mod worker_handle;

use std::{mem, time::Duration};

use anyhow::{Result, bail, ensure};
use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, sleep_until};

use self::harness::{FaultObservation, Harness, POLL_INTERVAL};
use crate::{
    fault::Fault,
    history::{History, Hold, Injection, Lock, Micros},
    matrix::TrialSpec,
    options::Timing,
    plan::{InjectionPlan, MIN_INJECTIONS, WORKER_COUNT, plan_injections},
    worker::protocol::{Request, Response},
};

/// The output of a trial, before its history is checked.
#[derive(Default)]
pub(crate) struct TrialRecord {
    pub(crate) history: History,
    /// The reason that the trial did not complete, or could not confirm its fault.
    pub(crate) error: Option<String>,
    /// The combined logs of the servers and workers.
    pub(crate) log: String,
}

impl TrialRecord {
    pub(crate) fn from_setup_error(error: &anyhow::Error) -> Self {
        let mut record = Self::default();
        (record.error, record.history.is_aborted) = (Some(format!("{error:#}")), true);
        record
    }
}

/// Runs the trial for `spec`. Returns `None` if its fault does not apply to its store.
pub(crate) async fn run_trial(spec: &TrialSpec, timing: Timing) -> Option<TrialRecord> {
    let mut harness = match Harness::start_store(spec, timing).await {
        Ok(harness) => harness?,
        Err(error) => return Some(TrialRecord::from_setup_error(&error)),
    };
    let result = run_workload(&mut harness).await;
    let mut history = mem::take(&mut harness.recorder.lock().history);
    if history.ended_at == 0 {
        (history.ended_at, history.is_aborted) = (harness.clock.now(), true);
    }
    Some(TrialRecord {
        history,
        error: result.err().map(|error| format!("{error:#}")),
        log: harness.collect_logs(),
    })
}

async fn run_workload(harness: &mut Harness<'_>) -> Result<()> {
    let (spec, timing) = (harness.spec, harness.timing);
    for worker_index in 0..WORKER_COUNT {
        let worker = harness.spawn_worker(worker_index)?;
        harness.workers.push(worker);
    }
    receive_all_responses(harness, Duration::ZERO).await?;
    let ttl = timing.ttl.as_micros().try_into()?;
    harness.update_history(|history| {
        (history.worker_count, history.ttl) = (WORKER_COUNT, ttl);
        history.started_at = harness.clock.now();
    });
    for worker in &harness.workers {
        worker.send_request(Request::Start);
    }

    let deadline = Instant::now() + timing.duration;
    let mut has_progress = wait_for_progress(harness, 0).await?;
    for (injection_count, plan) in plan_injections(spec.fault, spec.seed, timing.ttl).enumerate() {
        if !has_progress || injection_count >= MIN_INJECTIONS && Instant::now() >= deadline {
            break;
        }
        if spec.fault == Fault::None {
            sleep_until(deadline).await;
            break;
        }
        sleep(plan.start_delay).await;
        has_progress = inject_fault(harness, &plan).await?;
    }
    harness.update_history(|history| history.ended_at = harness.clock.now());
    record_orphans(harness).await?;
    ensure!(
        has_progress,
        "locking did not resume within the grant timeout of {:?}",
        timing.grant_timeout
    );
    Ok(())
}

/// Runs one injection. Returns true if locking resumed afterwards.
async fn inject_fault(harness: &mut Harness<'_>, plan: &InjectionPlan) -> Result<bool> {
    let FaultObservation {
        started_at,
        cleared_at,
        evidence,
    } = match harness.spec.fault {
        Fault::None => bail!("fault \"none\" cannot be injected"),
        Fault::HolderKilled => client_faults::kill_holder(harness, plan).await,
        Fault::HolderFrozen => client_faults::freeze_holder(harness, plan).await,
        Fault::Partition => client_faults::partition_holder(harness, plan).await,
        Fault::BadNetwork => client_faults::degrade_network(harness, plan).await,
        Fault::ClockSkew => client_faults::skew_clocks(harness, plan).await,
        Fault::Server(fault) => server_faults::inject_server_fault(harness, fault, plan).await,
    }?;
    // The holds stay pinned for up to ttl / 3 more, so that a store that lost their claims and
    // grants again produces an overlap.
    let unpin_deadline = Instant::now() + harness.timing.ttl / 3;
    while Instant::now() < unpin_deadline
        && harness.has_recent_hold(|hold| hold.is_pinned && hold.end.is_none())
    {
        sleep(POLL_INTERVAL).await;
    }
    harness.workers[plan.target_worker].send_request(Request::Unpin);
    let ended_at = harness.clock.now();
    let has_progress = wait_for_progress(harness, ended_at).await?;
    let injection = Injection {
        started_at,
        cleared_at,
        ended_at,
        recovered_at: harness.clock.now(),
        evidence,
    };
    harness.recorder.lock().record_injection(injection);
    Ok(has_progress)
}

/// Waits until every lock and every worker has a grant after `start_time`. Returns false on
/// timeout, which the checker reports as `NoProgress`.
async fn wait_for_progress(harness: &Harness<'_>, start_time: Micros) -> Result<bool> {
    let has_grant = |predicate: &dyn Fn(&Hold) -> bool| {
        harness.has_recent_hold(|hold| {
            hold.granted_at > start_time && hold.confirmed_at.is_some() && predicate(hold)
        })
    };
    let has_all_grants = || {
        (Lock::ALL.iter()).all(|&lock| has_grant(&|hold| hold.lock == lock))
            && (0..WORKER_COUNT).all(|worker| has_grant(&|hold| hold.worker == worker))
    };
    harness.wait_until(has_all_grants).await
}

/// Stops the workload tasks, and records the locks that a new worker cannot acquire while the
/// existing clients remain connected.
async fn record_orphans(harness: &mut Harness<'_>) -> Result<()> {
    let Timing {
        ttl, grant_timeout, ..
    } = harness.timing;
    for worker in &harness.workers {
        worker.send_request(Request::Stop);
    }
    receive_all_responses(harness, ttl).await?;
    let mut new_worker = harness.spawn_worker(WORKER_COUNT)?;
    new_worker.receive_response(ttl).await?;
    new_worker.send_request(Request::FindOrphans(grant_timeout));
    match new_worker.receive_response(grant_timeout).await? {
        Response::Orphans(locks) => {
            harness.update_history(|history| history.orphaned_locks = locks)
        }
        response => bail!("unexpected response to FindOrphans: {response:?}"),
    }
    harness.check_workers()
}

async fn receive_all_responses(harness: &mut Harness<'_>, extra_timeout: Duration) -> Result<()> {
    let workers = harness.workers.iter_mut();
    try_join_all(workers.map(|worker| worker.receive_response(extra_timeout))).await?;
    Ok(())
}
