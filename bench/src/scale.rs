//! The `scale` subcommand: measures one client's resource usage with many locks, waiters and names.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use cpu_time::ProcessTime;
use leasehold::{Guard, Locks};
use leasehold_conformance::wait_until;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    bulk::{acquire_locks, cycle_locks, release_locks},
    contenders::{Contender, RequestKind},
    heap::HeapMeter,
    options::{CommonOptions, get_cli_name, parse_duration, select_variants},
    report::{format_duration, format_number, format_pass, format_ratio, print_header, print_row},
    sample::Series,
    stores::{RunningStore, StoreAddress, StoreKind},
    workloads::{CounterStore, LateGrants, run_contended_loop},
};

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    common: CommonOptions,
    /// Comma-separated checks to run [default: all]
    #[arg(
        long = "workload",
        short = 'w',
        value_delimiter = ',',
        ignore_case = true
    )]
    checks: Vec<Check>,
    /// Duration for which the `held` check holds its 100,000 locks
    #[arg(long = "hold", value_name = "TIME", default_value = "1m", value_parser = parse_duration)]
    hold_duration: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Check {
    /// CPU time of a waiter whose lock remains held
    #[value(name = "idle")]
    IdleCpu,
    /// Hand-off latency with 10 and with 1,000 queued claims
    #[value(name = "line")]
    QueueLength,
    /// Connection count of a busy client, and then with 10,000 waiters
    #[value(name = "waiters")]
    ConnectionCount,
    /// Memory and CPU usage with 100,000 held locks
    #[value(name = "held")]
    HeldLocks,
    /// Heap growth over a million unique names
    #[value(name = "names")]
    HeapGrowth,
}

impl Check {
    /// Returns true if the check runs on `store` by default. `--store` runs it on any store.
    fn is_default_for(self, store: StoreKind) -> bool {
        use StoreKind::*;
        match self {
            Self::IdleCpu => matches!(store, Sqlite | MariaDb | Memcached),
            Self::QueueLength => store == Redis,
            Self::ConnectionCount => true,
            Self::HeldLocks | Self::HeapGrowth => matches!(store, Redis | Postgres | ZooKeeper),
        }
    }
}

struct CheckResult {
    target: &'static str,
    measurement: String,
    is_met: bool,
}

pub(crate) async fn run_checks(
    Options {
        common,
        checks,
        hold_duration,
    }: Options,
) -> Result<()> {
    let select_checks = |store| {
        let mut checks = select_variants(&checks);
        checks.retain(|check| !common.stores.is_empty() || check.is_default_for(store));
        checks
    };
    let mut store_kinds = select_variants(&common.stores);
    store_kinds.retain(|&kind| !select_checks(kind).is_empty());
    let stores = RunningStore::start_all(&store_kinds).await?;
    print_header("Scale", &["Store", "Check", "Target", "Result", "Met"]);
    for store in stores {
        let address = store.direct_address();
        for check in select_checks(store.kind) {
            let (store_name, check_name) = (store.kind.to_string(), get_cli_name(&check));
            let result = match check {
                Check::IdleCpu => check_idle_cpu(&address).await.map(Some),
                Check::QueueLength => check_queue_length(&address, &common).await.map(Some),
                Check::ConnectionCount => check_connection_count(&store).await,
                Check::HeldLocks => check_held_locks(&address, hold_duration).await.map(Some),
                Check::HeapGrowth => check_heap_growth(&address).await.map(Some),
            };
            if let Some(result) = result.with_context(|| format!("{store_name}: {check_name}"))? {
                let (target, status) = (result.target.to_owned(), format_pass(result.is_met));
                print_row(&[store_name, check_name, target, result.measurement, status]);
            }
        }
    }
    Ok(())
}

/// Tasks of one client, each queued for a distinct name that a second client holds.
struct BlockedWaiters {
    guards: Vec<Guard>,
    waiter_tasks: JoinSet<leasehold::Result<()>>,
}

impl BlockedWaiters {
    async fn spawn(holder: &Locks, waiter: &Locks, waiter_count: usize) -> Result<Self> {
        let guards = acquire_locks(holder, "", waiter_count).await?;
        let mut waiter_tasks: JoinSet<_> = (guards.iter())
            .map(|guard| waiter.lock(guard.name().as_str()).run(async |_| ()))
            .collect();
        for guard in guards.iter().step_by(waiter_count.div_ceil(100)) {
            let name = guard.name();
            let check_enqueued = || async {
                let queue = holder.inspect(name.as_str()).await?;
                ensure!(
                    !queue.waiters.is_empty() || !guard.is_held(),
                    "the queue of {name} has no waiter"
                );
                Ok(())
            };
            wait_until("a waiter to be enqueued", check_enqueued).await?;
            ensure!(
                guard.is_held(),
                "lock {name} was lost while the waiters were enqueued"
            );
            if let Some(result) = waiter_tasks.try_join_next() {
                result?.context("a waiter's acquire failed")?;
                bail!("a waiter acquired a lock that another client held");
            }
        }
        Ok(Self {
            guards,
            waiter_tasks,
        })
    }

    /// Releases the held locks, and checks that every waiter then acquires its lock.
    async fn unblock_all(mut self) -> Result<()> {
        ensure!(
            self.waiter_tasks.try_join_next().is_none(),
            "a waiter completed before its lock was released"
        );
        let lost_count = release_locks(self.guards).await;
        ensure!(lost_count == 0, "{lost_count} locks were lost");
        let results = timeout(Duration::from_mins(1), self.waiter_tasks.join_all()).await;
        let results =
            results.context("a waiter did not acquire its lock within 60s of the release")?;
        Ok(results.into_iter().collect::<leasehold::Result<()>>()?)
    }
}

async fn check_idle_cpu(address: &StoreAddress) -> Result<CheckResult> {
    const SAMPLE_DURATION: Duration = Duration::from_secs(5);
    let (holder, waiter) = (address.connect().await?, address.connect().await?);
    let blocked_waiters = BlockedWaiters::spawn(&holder, &waiter, 1).await?;
    let cpu_start = ProcessTime::now();
    sleep(SAMPLE_DURATION).await;
    let cpu_percent = 100.0 * cpu_start.elapsed().div_duration_f64(SAMPLE_DURATION);
    blocked_waiters.unblock_all().await?;
    tokio::join!(holder.close(), waiter.close());
    Ok(CheckResult {
        target: "a waiter uses under 1% of a core",
        measurement: format!(
            "{}% over its first {SAMPLE_DURATION:?}",
            format_number(cpu_percent)
        ),
        is_met: cpu_percent < 1.0,
    })
}

async fn check_queue_length(
    address: &StoreAddress,
    options: &CommonOptions,
) -> Result<CheckResult> {
    let counter_store = CounterStore::start().await?;
    let duration = 2 * options.round_duration;
    let (mut short_queue, mut long_queue) = (Series::default(), Series::default());
    for _ in 0..options.round_count {
        for (series, claim_count) in [(&mut short_queue, 10), (&mut long_queue, 1000)] {
            let contender = Contender::Leasehold(RequestKind::Fair);
            let group = contender.connect_group(address, 2, claim_count / 2).await?;
            series.push(
                run_contended_loop(&group, &counter_store, 1, duration, LateGrants::Counted)
                    .await?,
            );
            group.close().await;
        }
    }
    let (short_median, long_median) = (short_queue.median_hand_off())
        .zip(long_queue.median_hand_off())
        .context("no hand-off between tasks was recorded")?;
    let latency_ratio = long_median.div_duration_f64(short_median);
    Ok(CheckResult {
        target: "hand-off latency with 1,000 queued claims is at most 1.25x that with 10",
        measurement: format!(
            "{}, then {}: {}",
            format_duration(Some(short_median)),
            format_duration(Some(long_median)),
            format_ratio(latency_ratio)
        ),
        is_met: latency_ratio <= 1.25,
    })
}

/// Returns `None` for a store without network endpoints.
async fn check_connection_count(store: &RunningStore) -> Result<Option<CheckResult>> {
    const WAITER_COUNT: usize = 10_000;
    let Some((proxy_address, proxies)) = store.open_proxies(Duration::ZERO).await? else {
        return Ok(None);
    };
    let holder = store.direct_address().connect().await?;
    let waiter = proxy_address.connect().await?;
    // Each phase must include a heartbeat, because renewals use separate connections.
    let phase_duration = waiter.ttl() / 2;
    // A client opens connections lazily, so the baseline is measured under load.
    let guards = acquire_locks(&waiter, "", WAITER_COUNT).await?;
    let start = Instant::now();
    while start.elapsed() < phase_duration {
        cycle_locks(&waiter, WAITER_COUNT).await?;
    }
    release_locks(guards).await;
    let baseline_count = proxies.open_connections();
    let blocked_waiters = BlockedWaiters::spawn(&holder, &waiter, WAITER_COUNT).await?;
    sleep(phase_duration).await;
    let count_with_waiters = proxies.open_connections();
    blocked_waiters.unblock_all().await?;
    tokio::join!(holder.close(), waiter.close());
    Ok(Some(CheckResult {
        target: "10,000 waiters do not increase a busy client's connection count",
        measurement: format!("{baseline_count}, then {count_with_waiters}"),
        is_met: count_with_waiters <= baseline_count,
    }))
}

async fn check_held_locks(address: &StoreAddress, hold_duration: Duration) -> Result<CheckResult> {
    const LOCK_COUNT: usize = 100_000;
    let locks = address.connect().await?;
    let (heap_meter, start) = (HeapMeter::start(), Instant::now());
    let guards = acquire_locks(&locks, "", LOCK_COUNT).await?;
    let (acquire_duration, cpu_start) = (start.elapsed(), ProcessTime::now());
    sleep(hold_duration).await;
    let cpu_percent = 100.0 * cpu_start.elapsed().div_duration_f64(hold_duration);
    let bytes_per_lock = heap_meter.net_bytes() / LOCK_COUNT as f64;
    let lost_count = release_locks(guards).await;
    locks.close().await;
    Ok(CheckResult {
        target: "100,000 locks, none lost, under 1 KB each",
        measurement: format!(
            "{lost_count} lost in {hold_duration:?}, {} bytes each; acquired in {}, renewed with {}% of a core",
            format_number(bytes_per_lock),
            format_duration(Some(acquire_duration)),
            format_number(cpu_percent),
        ),
        is_met: lost_count == 0 && bytes_per_lock < 1000.0,
    })
}

async fn check_heap_growth(address: &StoreAddress) -> Result<CheckResult> {
    const NAME_COUNT: usize = 1_000_000;
    let locks = address.connect().await?;
    // The warm-up grows buffers and maps to their steady-state capacity.
    cycle_locks(&locks, NAME_COUNT / 10).await?;
    let (heap_meter, start) = (HeapMeter::start(), Instant::now());
    cycle_locks(&locks, NAME_COUNT).await?;
    let net_bytes = heap_meter.net_bytes();
    let names_per_second = NAME_COUNT as f64 / start.elapsed().as_secs_f64();
    locks.close().await;
    Ok(CheckResult {
        target: "a million unique names retain under one byte each",
        measurement: format!(
            "the heap changed by {} KB, at {} names/s",
            format_number(net_bytes / 1000.0),
            format_number(names_per_second)
        ),
        is_met: net_bytes < NAME_COUNT as f64,
    })
}
