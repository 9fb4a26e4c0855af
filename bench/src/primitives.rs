//! The `rest` subcommand: checks that each primitive's cost per lock does not grow when the
//! workload is ten times larger.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use futures_util::TryStreamExt;

use crate::{
    bulk::{acquire_locks, release_locks},
    contenders::{Contender, RequestKind},
    names::generate_name,
    options::{CommonOptions, get_cli_name, select_variants},
    report::{format_duration, format_number, format_pass, format_ratio, print_header, print_row},
    sample::{Sample, Series},
    stores::{RunningStore, StoreAddress},
    workloads::{self, CounterStore, LateGrants, NameMode, ReleaseMode, WARM_UP_DURATION},
};

const PROXY_LATENCY: Duration = Duration::from_millis(1);
/// The largest increase in cost per lock that is attributed to measurement noise.
const MAX_COST_RATIO: f64 = 1.5;

const COLUMNS: [&str; 9] = [
    "Workload",
    "Size",
    "Latency",
    "Locks/s",
    "Locks/s at 10x size",
    "Wait p99",
    "Wait p99 at 10x size",
    "Cost ratio per lock",
    "Within 1.5x",
];

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    common: CommonOptions,
    /// Comma-separated workloads to run [default: all]
    #[arg(long = "workload", short, value_delimiter = ',', ignore_case = true)]
    workloads: Vec<Workload>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Workload {
    /// Tasks contend for one exclusive lock
    #[value(name = "plain")]
    Exclusive,
    /// Like `plain`, with one queue entry per task
    Fair,
    /// Tasks acquire read locks on one name
    Readers,
    /// Tasks contend for a semaphore with one permit per four tasks
    Semaphore,
    /// One task lists the held locks
    List,
    /// One task acquires many unique names together
    #[value(name = "lock_all", alias = "lock-all")]
    LockAll,
    /// Tasks acquire unique names
    #[value(name = "spread")]
    UniqueNames,
    /// Threads acquire unique names through the blocking API
    Blocking,
}

impl Workload {
    /// Returns the base size and its unit.
    fn base_size(self) -> (usize, &'static str) {
        match self {
            Self::Exclusive | Self::Fair | Self::Readers | Self::Semaphore | Self::UniqueNames => {
                (20, "tasks")
            }
            Self::List => (1000, "locks"),
            Self::LockAll => (10, "names"),
            Self::Blocking => (4, "threads"),
        }
    }

    async fn run_round(
        self,
        address: &StoreAddress,
        counter_store: &CounterStore,
        size: usize,
        duration: Duration,
    ) -> Result<Sample> {
        let run_contended = async |request_kind, limit| {
            let group = Contender::Leasehold(request_kind)
                .connect_group(address, 4, size / 4)
                .await?;
            workloads::warm_up_clients(&group, WARM_UP_DURATION).await?;
            let sample = workloads::run_contended_loop(
                &group,
                counter_store,
                limit,
                duration,
                LateGrants::Counted,
            )
            .await;
            group.close().await;
            sample
        };
        let run_uncontended = async |request_kind, task_count| {
            let group = Contender::Leasehold(request_kind)
                .connect_group(address, 1, task_count)
                .await?;
            workloads::warm_up_clients(&group, WARM_UP_DURATION).await?;
            let sample = workloads::run_uncontended(
                &group,
                NameMode::PerCycle,
                ReleaseMode::Awaited,
                duration,
            )
            .await;
            group.close().await;
            sample
        };
        match self {
            Self::Exclusive => run_contended(RequestKind::Lock, 1).await,
            Self::Fair => run_contended(RequestKind::Fair, 1).await,
            Self::Readers => run_contended(RequestKind::Read, u32::MAX).await,
            Self::Semaphore => {
                let limit = u32::try_from(size / 4)?;
                run_contended(RequestKind::Semaphore { limit }, limit).await
            }
            Self::List => measure_listing(address, size, duration).await,
            Self::LockAll => {
                let mut sample =
                    run_uncontended(RequestKind::LockAll { name_count: size }, 1).await?;
                sample.cycle_count *= size;
                Ok(sample)
            }
            Self::UniqueNames => run_uncontended(RequestKind::Lock, size).await,
            Self::Blocking => {
                let url = address.url.clone();
                tokio::task::spawn_blocking(move || measure_blocking_api(&url, size, duration))
                    .await?
            }
        }
    }

    /// Runs all rounds at both sizes, and returns the values for `COLUMNS`.
    async fn measure_scaling(
        self,
        address: &StoreAddress,
        latency_label: &str,
        counter_store: &CounterStore,
        options: &CommonOptions,
    ) -> Result<[String; 9]> {
        let (size, unit) = self.base_size();
        let run_round = |size| self.run_round(address, counter_store, size, options.round_duration);
        let (mut base_series, mut large_series) = (Series::default(), Series::default());
        for _ in 0..options.round_count {
            base_series.push(run_round(size).await?);
            large_series.push(run_round(10 * size).await?);
        }
        let cost_ratio = base_series.compute_rate_ratio(&large_series);
        Ok([
            get_cli_name(&self),
            format!("{size} {unit}"),
            latency_label.to_owned(),
            format_number(base_series.median_rate()),
            format_number(large_series.median_rate()),
            format_duration(base_series.wait_quantile(0.99)),
            format_duration(large_series.wait_quantile(0.99)),
            format_ratio(cost_ratio),
            format_pass(cost_ratio <= MAX_COST_RATIO),
        ])
    }
}

pub(crate) async fn run_workloads(Options { common, workloads }: Options) -> Result<()> {
    let counter_store = CounterStore::start().await?;
    let added_latency = counter_store.measure_proxy_latency(PROXY_LATENCY).await?;
    let proxy_label = format!("+{}", format_duration(Some(added_latency)));
    for store in RunningStore::start_all(&select_variants(&common.stores)).await? {
        let direct_address = store.direct_address();
        let proxied = store.open_proxies(PROXY_LATENCY).await?;
        let mut routes = vec![(&direct_address, "")];
        routes.extend(
            proxied
                .as_ref()
                .map(|(address, _)| (address, proxy_label.as_str())),
        );
        let locks = direct_address.connect().await?;
        let can_list = locks.guarantees().can_list;
        locks.close().await;
        print_header(&store.kind.to_string(), &COLUMNS);
        for workload in select_variants(&workloads) {
            if workload == Workload::List && !can_list {
                continue;
            }
            for (address, latency_label) in &routes {
                let row = workload
                    .measure_scaling(address, latency_label, &counter_store, &common)
                    .await;
                print_row(
                    &row.with_context(|| format!("{}: {}", store.kind, get_cli_name(&workload)))?,
                );
            }
        }
    }
    Ok(())
}

async fn measure_listing(
    address: &StoreAddress,
    lock_count: usize,
    duration: Duration,
) -> Result<Sample> {
    let (locks, prefix) = (address.connect().await?, generate_name());
    let guards = acquire_locks(&locks, &prefix, lock_count).await?;
    let mut sample = Sample::default();
    while sample.elapsed < duration {
        let requested_at = Instant::now();
        let listed_count = locks.list(&prefix).try_collect::<Vec<_>>().await?.len();
        ensure!(
            listed_count == lock_count,
            "`list` returned {listed_count} locks, expected {lock_count}"
        );
        sample.cycle_count += listed_count;
        sample.elapsed += requested_at.elapsed();
        sample.wait_times.push(requested_at.elapsed());
    }
    let lost_count = release_locks(guards).await;
    ensure!(lost_count == 0, "{lost_count} locks were lost");
    locks.close().await;
    Ok(sample)
}

fn measure_blocking_api(url: &str, thread_count: usize, duration: Duration) -> Result<Sample> {
    let locks = leasehold::blocking::connect(url)?;
    let start = Instant::now();
    let run_cycles = || {
        let mut sample = Sample::default();
        while start.elapsed() < duration {
            let requested_at = Instant::now();
            let guard = locks.lock(generate_name()).acquire()?;
            sample.wait_times.push(requested_at.elapsed());
            guard.release()?;
            sample.cycle_count += 1;
        }
        anyhow::Ok(sample)
    };
    let mut total = Sample::default();
    thread::scope(|scope| {
        for thread in Vec::from_iter((0..thread_count).map(|_| scope.spawn(run_cycles))) {
            total.merge(
                thread
                    .join()
                    .map_err(|_| anyhow!("a benchmark thread panicked"))??,
            );
        }
        anyhow::Ok(())
    })?;
    total.elapsed = start.elapsed();
    locks.close();
    Ok(total)
}
