//! The default command: compares Leasehold with its peers in interleaved rounds on the same
//! servers.

mod comparison;
mod targets;
mod workload;

use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;

use self::{comparison::Comparison, workload::Workload};
use crate::{
    contenders::{Contender, delete_peer_znodes},
    options::{CommonOptions, get_cli_name, select_variants},
    report::{print_header, print_row},
    stores::{RunningStore, StoreAddress, StoreKind},
    workloads::{CounterStore, warm_up_clients},
};

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    common: CommonOptions,
    /// Comma-separated workloads to run [default: all]
    #[arg(long = "workload", short, value_delimiter = ',', ignore_case = true)]
    workloads: Vec<Workload>,
    /// Run only Leasehold, for profiling
    #[arg(long = "alone")]
    skip_peers: bool,
}

pub(crate) async fn run_comparisons(
    Options {
        common,
        workloads,
        skip_peers,
    }: Options,
) -> Result<()> {
    let counter_store = CounterStore::start().await?;
    let mut target_rows = Vec::new();
    let mut store_kinds = select_variants(&common.stores);
    store_kinds.retain(|kind| kind.has_peers() || !common.stores.is_empty());
    for store in RunningStore::start_all(&store_kinds).await? {
        let (kind, address) = (store.kind, store.direct_address());
        eprintln!("{kind}: warming up");
        warm_up_server(kind, &address).await?;
        let mut comparisons = Vec::new();
        for workload in select_variants(&workloads) {
            let label = format!("{kind}: {}", get_cli_name(&workload));
            eprintln!("{label}");
            let comparison = Comparison::run_rounds(
                kind,
                workload,
                &address,
                &counter_store,
                &common,
                skip_peers,
            )
            .await;
            comparisons.push(comparison.context(label)?);
        }
        print_header(&kind.to_string(), &Comparison::COLUMNS);
        comparisons.iter().for_each(Comparison::print_rows);
        target_rows.extend(comparisons.iter().flat_map(targets::evaluate_targets));
    }
    if !skip_peers {
        print_header("Targets", &targets::COLUMNS);
        target_rows.iter().for_each(|row| print_row(row));
    }
    Ok(())
}

/// Waits for the grace period to end. On ZooKeeper, also runs both libraries so that the JVM
/// compiles their code paths.
async fn warm_up_server(store: StoreKind, address: &StoreAddress) -> Result<()> {
    address.connect().await?.close().await;
    if store == StoreKind::ZooKeeper {
        for contender in [Contender::LEASEHOLD, Contender::ZooKeeperClient] {
            for (task_count, seconds) in [(256, 10), (1, 5)] {
                let group = contender.connect_group(address, 1, task_count).await?;
                warm_up_clients(&group, Duration::from_secs(seconds)).await?;
                group.close().await;
                delete_peer_znodes(address).await?;
            }
        }
    }
    Ok(())
}
