//! Worker and network faults. Each function injects one fault and verifies that it took effect.

use std::{os::unix::process::ExitStatusExt, time::Duration};

use anyhow::{Result, bail, ensure};
use leasehold_conformance::supervise::Signal;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep};

use super::{
    harness::{FaultObservation, Harness},
    probe::{BackgroundProbes, probe_endpoint},
    worker_handle::WorkerHandle,
};
use crate::{
    format::{format_duration, format_micros},
    history::{HoldEnd, Lock, Micros},
    plan::{InjectionPlan, SeededRng, WORKER_COUNT},
    worker::protocol::{ClockReading, Request, Response},
};

pub(super) async fn kill_holder(
    harness: &mut Harness<'_>,
    plan: &InjectionPlan,
) -> Result<FaultObservation> {
    let target_worker = plan.target_worker;
    let started_at = harness.pin_locks(plan).await?;
    let status = harness.workers[target_worker].kill().await?;
    let cleared_at = harness.clock.now();
    ensure!(
        status.signal() == Some(Signal::KILL.as_raw()),
        "worker {target_worker} exited with {status} before SIGKILL"
    );
    harness
        .recorder
        .lock()
        .record_kill(cleared_at, target_worker);

    harness.workers[target_worker] = harness.spawn_worker(target_worker)?;
    let new_worker = &mut harness.workers[target_worker];
    new_worker.receive_response(harness.timing.ttl).await?;
    new_worker.send_request(Request::Start);
    let evidence = format!(
        "Worker {target_worker} was terminated by SIGKILL while holding {}. A new process replaced it.",
        describe_locks(&plan.pinned_locks)
    );
    Ok(FaultObservation {
        started_at,
        cleared_at,
        evidence,
    })
}

pub(super) async fn freeze_holder(
    harness: &mut Harness<'_>,
    plan: &InjectionPlan,
) -> Result<FaultObservation> {
    let target_worker = plan.target_worker;
    let started_at = harness.pin_locks(plan).await?;
    let worker = &harness.workers[target_worker];
    let write_blocker = harness.store.block_writes().await?;
    worker.process.freeze()?;
    drop(write_blocker);
    worker.send_request(Request::ReadClocks);
    sleep(plan.min_duration).await;
    wait_for_next_holder(harness, target_worker, started_at).await?;
    // `Unpin` is queued first, so that the stale write happens as soon as the process resumes.
    worker.send_request(Request::Unpin);
    let cleared_at = harness.clock.now();
    worker.process.thaw()?;

    let responded_at = receive_clock_reading(&mut harness.workers[target_worker])
        .await?
        .timestamp;
    ensure!(
        responded_at >= cleared_at,
        "fault not observed: worker {target_worker} responded while suspended"
    );
    let evidence = format!(
        "Worker {target_worker} was suspended while holding {}, and responded to a request after {}.",
        describe_locks(&plan.pinned_locks),
        format_micros(responded_at - started_at),
    );
    Ok(FaultObservation {
        started_at,
        cleared_at,
        evidence,
    })
}

pub(super) async fn partition_holder(
    harness: &Harness<'_>,
    plan: &InjectionPlan,
) -> Result<FaultObservation> {
    let target_worker = plan.target_worker;
    let proxies = &harness.proxies[target_worker];
    let started_at = harness.pin_locks(plan).await?;
    proxies.blackhole();
    let connection_count = proxies.open_connections();
    let probes = BackgroundProbes::spawn(&proxies.endpoints());
    sleep(plan.min_duration).await;
    let is_lost = |&lock| {
        harness.has_recent_hold(|hold| {
            hold.is_pinned && hold.lock == lock && matches!(hold.end, Some(HoldEnd::Lost(_)))
        })
    };
    // A timeout means that the connections bypass the proxies, or that the guard never expires.
    ensure!(
        harness
            .wait_until(|| plan.pinned_locks.iter().all(is_lost))
            .await?,
        "fault not observed: worker {target_worker} still holds its locks while partitioned"
    );
    wait_for_next_holder(harness, target_worker, started_at).await?;
    ensure!(
        probes.count_pending() == proxies.endpoints().len(),
        "fault not observed: a probe completed during the partition"
    );
    let cleared_at = harness.clock.now();
    proxies.clear_faults();
    let evidence = format!(
        "Worker {target_worker}'s connections ({connection_count}) and a probe had no response for {}, and it lost {}.",
        format_micros(cleared_at - started_at),
        describe_locks(&plan.pinned_locks),
    );
    Ok(FaultObservation {
        started_at,
        cleared_at,
        evidence,
    })
}

pub(super) async fn degrade_network(
    harness: &Harness<'_>,
    plan: &InjectionPlan,
) -> Result<FaultObservation> {
    let mut rng = SeededRng::seed_from_u64(plan.seed);
    let count_dropped_replies = || -> usize {
        harness
            .proxies
            .iter()
            .map(|proxies| proxies.dropped_replies())
            .sum()
    };
    let started_at = harness.pin_locks(plan).await?;
    let (initial_drop_count, mut reset_count) = (count_dropped_replies(), 0);
    let delay = Duration::from_millis(rng.random_range(10..30));
    for proxies in &harness.proxies {
        proxies.delay_requests(delay);
        proxies.delay_replies(delay);
    }
    let start = Instant::now();
    probe_endpoint(harness.proxies[plan.target_worker].endpoints()[0]).await;
    let probe_latency = start.elapsed();
    ensure!(
        probe_latency >= delay,
        "fault not observed: a probe took {probe_latency:?}, less than the injected delay of {delay:?}"
    );

    while start.elapsed() < plan.min_duration
        || reset_count == 0
        || count_dropped_replies() == initial_drop_count
    {
        ensure!(
            start.elapsed() <= plan.min_duration + harness.timing.grant_timeout,
            "fault not observed: no traffic passed through the fault proxies"
        );
        let proxies = &harness.proxies[rng.random_range(0..WORKER_COUNT)];
        if rng.random_ratio(1, 3) {
            reset_count += proxies.open_connections();
            proxies.reset();
        } else {
            proxies.drop_reply_after(rng.random_range(0..4));
        }
        sleep(Duration::from_millis(rng.random_range(40..160))).await;
    }
    harness
        .proxies
        .iter()
        .for_each(|proxies| proxies.clear_faults());
    let evidence = format!(
        "With {} of delay in each direction, a probe took {}. Replies dropped: {}. Connections reset: {reset_count}.",
        format_duration(delay),
        format_duration(probe_latency),
        count_dropped_replies() - initial_drop_count,
    );
    Ok(FaultObservation {
        started_at,
        cleared_at: harness.clock.now(),
        evidence,
    })
}

/// Offsets the wall clocks of two workers in opposite directions while the target worker holds and
/// renews its locks.
pub(super) async fn skew_clocks(
    harness: &mut Harness<'_>,
    plan: &InjectionPlan,
) -> Result<FaultObservation> {
    let mut rng = SeededRng::seed_from_u64(plan.seed);
    let sign = if rng.random() { 1 } else { -1 };
    let other_worker = (plan.target_worker + 1) % WORKER_COUNT;
    let offsets = [(plan.target_worker, sign), (other_worker, -sign)]
        .map(|(worker_index, sign)| (worker_index, sign * rng.random_range(1..=48)));
    let started_at = harness.pin_locks(plan).await?;
    let mut evidence = String::new();
    for (worker_index, offset_hours) in offsets {
        let actual_hours = set_clock_offset(harness, worker_index, offset_hours).await?;
        evidence += &format!(
            "Worker {worker_index} measured a wall-clock offset of {actual_hours:+.1} h. "
        );
    }
    sleep(plan.min_duration).await;
    for (worker_index, _) in offsets {
        set_clock_offset(harness, worker_index, 0).await?;
    }
    evidence += "Their monotonic clocks were unaffected.";
    Ok(FaultObservation {
        started_at,
        cleared_at: harness.clock.now(),
        evidence,
    })
}

/// Sets a worker's wall-clock offset, and returns the offset in hours that the worker measures.
async fn set_clock_offset(
    harness: &mut Harness<'_>,
    worker_index: usize,
    offset_hours: i32,
) -> Result<f64> {
    harness.write_clock_offset(worker_index, offset_hours)?;
    let worker = &mut harness.workers[worker_index];
    worker.send_request(Request::ReadClocks);
    let reading = receive_clock_reading(worker).await?;
    let is_offset_applied = (reading.wall_skew_hours - f64::from(offset_hours)).abs() < 0.5;
    ensure!(
        is_offset_applied && reading.monotonic_skew_hours.abs() < 0.5,
        "fault not observed: expected an offset of {offset_hours} h on the wall clock only, got {reading:?}"
    );
    Ok(reading.wall_skew_hours)
}

async fn receive_clock_reading(worker: &mut WorkerHandle) -> Result<ClockReading> {
    match worker.receive_response(Duration::ZERO).await? {
        Response::Clocks(reading) => Ok(reading),
        response => bail!(
            "unexpected response to ReadClocks from worker {}: {response:?}",
            worker.index
        ),
    }
}

/// Waits until another worker has acquired the mutex after `start_time` and released it.
///
/// The target worker releases the mutex once the fault is cleared, so the expiry of its lease is
/// observable only during the fault.
async fn wait_for_next_holder(
    harness: &Harness<'_>,
    target_worker: usize,
    start_time: Micros,
) -> Result<()> {
    let has_next_holder = || {
        harness.has_recent_hold(|hold| {
            (hold.lock, hold.end) == (Lock::Mutex, Some(HoldEnd::Released))
                && hold.worker != target_worker
                && hold.granted_at > start_time
        })
    };
    let timeout_message =
        format!("no worker acquired the mutex while worker {target_worker} was unreachable");
    harness
        .wait_for_grant(has_next_holder, timeout_message)
        .await
}

fn describe_locks(locks: &[Lock]) -> String {
    let names = Vec::from_iter(locks.iter().map(|lock| lock.name()));
    format!("the {} locks", names.join(" and "))
}
