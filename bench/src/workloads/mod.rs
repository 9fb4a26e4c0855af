//! The timed loops. Each returns an error if it detects incorrect locking.

mod critical_section;
#[cfg(test)]
mod tests;

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use tokio::{task::JoinSet, time::timeout};

pub(crate) use self::critical_section::CounterStore;
use crate::{contenders::ClientGroup, names::generate_name, sample::Sample};

/// The duration of the untimed load on new clients.
pub(crate) const WARM_UP_DURATION: Duration = Duration::from_millis(30);
/// A contender fails if it is still running this long after the end of its round.
const HANG_TIMEOUT: Duration = Duration::from_secs(30);
/// The timeout for acquiring a released lock. It is shorter than every contender's lease.
const HAND_OFF_TIMEOUT: Duration = Duration::from_secs(5);
/// The extra time that waiters get after a contended loop ends, so that their full wait is
/// recorded.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// Specifies how often an uncontended workload generates a lock name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NameMode {
    PerTask,
    PerCycle,
}

/// Specifies how an uncontended workload releases its locks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReleaseMode {
    Awaited,
    Dropped,
}

/// Specifies whether cycles that complete after the end of a contended loop count towards its rate.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LateGrants {
    /// Suits a long queue, which takes much of the round to fill and keeps the lock busy until it
    /// is empty.
    Counted,
    /// Suits polling clients, because the last waiters leave the lock idle while they sleep.
    Ignored,
}

/// Checks that a held lock blocks a second client, and that a release unblocks it. The uncontended
/// workloads cannot distinguish a working lock from a no-op.
pub(crate) async fn check_mutual_exclusion(group: &ClientGroup) -> Result<()> {
    let name = generate_name();
    let first_release = timeout(HANG_TIMEOUT, group.clients[0].acquire_lock(&name))
        .await
        .with_context(|| format!("a free lock was not granted within {HANG_TIMEOUT:?}"))??;
    let mut second_acquire = pin!(group.clients[1].acquire_lock(&name));
    if let Ok(result) = timeout(Duration::from_millis(100), &mut second_acquire).await {
        drop(result?);
        bail!("a second client acquired a lock that was held");
    }
    // The second acquire is polled concurrently, because the release may be queued behind its
    // request.
    let (release_result, acquire_result) =
        tokio::join!(first_release, timeout(HAND_OFF_TIMEOUT, second_acquire));
    release_result?;
    let second_release = acquire_result.with_context(|| {
        format!("a released lock was not granted within {HAND_OFF_TIMEOUT:?}")
    })??;
    second_release.await
}

/// Runs an untimed load, which opens the group's connections and prepares its statements.
pub(crate) async fn warm_up_clients(group: &ClientGroup, duration: Duration) -> Result<()> {
    run_uncontended(group, NameMode::PerCycle, ReleaseMode::Awaited, duration).await?;
    Ok(())
}

/// Each task acquires and releases in a loop for `duration`. No two tasks use the same name.
pub(crate) async fn run_uncontended(
    group: &ClientGroup,
    name_mode: NameMode,
    release_mode: ReleaseMode,
    duration: Duration,
) -> Result<Sample> {
    let start = Instant::now();
    let tasks = group.task_clients().map(|client| async move {
        let (mut name, mut sample) = (generate_name(), Sample::default());
        loop {
            let requested_at = Instant::now();
            if requested_at > start + duration {
                return Ok(sample);
            }
            let release = client.acquire_lock(&name).await?;
            sample.wait_times.push(requested_at.elapsed());
            match release_mode {
                ReleaseMode::Awaited => release.await?,
                ReleaseMode::Dropped => drop(release),
            }
            sample.cycle_count += 1;
            if name_mode == NameMode::PerCycle {
                name = generate_name();
            }
        }
    });
    let mut sample = collect_samples(tasks, duration).await?;
    sample.elapsed = start.elapsed();
    Ok(sample)
}

/// In each burst, every task acquires the same lock once, with a timeout of five times `duration`.
/// Bursts repeat until `duration` has elapsed.
pub(crate) async fn run_contended_bursts(
    group: &ClientGroup,
    counter_store: &CounterStore,
    duration: Duration,
) -> Result<Sample> {
    let mut total = Sample::default();
    while total.elapsed < duration {
        let (section, start) = (counter_store.create_section(1), Instant::now());
        let deadline = start + 5 * duration;
        let tasks = group.task_clients().map(|client| {
            let section = Arc::clone(&section);
            async move {
                let mut sample = Sample::default();
                let is_granted = section.run_cycle(&*client, deadline, &mut sample).await?;
                sample.cycle_count += usize::from(is_granted);
                Ok(sample)
            }
        });
        total.merge(collect_samples(tasks, 5 * duration).await?);
        total.elapsed += start.elapsed();
        section.check_invariants().await?;
    }
    Ok(total)
}

/// Each task acquires the same lock in a loop for `duration`. Up to `limit` tasks may hold it
/// concurrently.
pub(crate) async fn run_contended_loop(
    group: &ClientGroup,
    counter_store: &CounterStore,
    limit: u32,
    duration: Duration,
    late_grants: LateGrants,
) -> Result<Sample> {
    let (section, start) = (counter_store.create_section(limit), Instant::now());
    let (end, counts_late_grants) = (start + duration, late_grants == LateGrants::Counted);
    let tasks = group.task_clients().map(|client| {
        let section = Arc::clone(&section);
        async move {
            let (mut sample, mut is_before_end) = (Sample::default(), true);
            while is_before_end
                && section
                    .run_cycle(&*client, end + DRAIN_TIMEOUT, &mut sample)
                    .await?
            {
                is_before_end = Instant::now() < end;
                sample.cycle_count += usize::from(is_before_end || counts_late_grants);
            }
            Ok(sample)
        }
    });
    let mut sample = collect_samples(tasks, duration).await?;
    sample.elapsed = if counts_late_grants {
        start.elapsed()
    } else {
        duration
    };
    section.check_invariants().await?;
    Ok(sample)
}

/// Spawns each of `tasks`, and merges their samples.
async fn collect_samples<F>(
    tasks: impl Iterator<Item = F>,
    expected_duration: Duration,
) -> Result<Sample>
where
    F: Future<Output = Result<Sample>> + Send + 'static,
{
    let mut tasks: JoinSet<_> = tasks.collect();
    let merge_samples = async {
        let mut total = Sample::default();
        while let Some(sample) = tasks.join_next().await {
            total.merge(sample??);
        }
        Ok(total)
    };
    let total_timeout = expected_duration + HANG_TIMEOUT;
    timeout(total_timeout, merge_samples)
        .await
        .with_context(|| format!("the round did not complete within {total_timeout:?}"))?
}
