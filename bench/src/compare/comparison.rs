//! Measures all contenders for one workload on one store.

use anyhow::{Context, Result};

use super::workload::Workload;
use crate::{
    contenders::Contender,
    options::{CommonOptions, get_cli_name},
    report::{format_duration, format_number, format_ratio, print_row},
    sample::Series,
    stores::{StoreAddress, StoreKind},
    workloads::{CounterStore, check_mutual_exclusion},
};

pub(super) struct Comparison {
    pub(super) store: StoreKind,
    pub(super) workload: Workload,
    pub(super) leasehold_series: Series,
    /// The result is an error, with no measurements, if the peer failed in any round.
    pub(super) peer_results: Vec<(Contender, Result<Series>)>,
}

impl Comparison {
    pub(super) const COLUMNS: [&str; 8] = [
        "Workload",
        "Contender",
        "Cycles/s",
        "Leasehold's ratio",
        "Wait p50",
        "p99",
        "Worst",
        "Hand-off p50",
    ];

    pub(super) async fn run_rounds(
        store: StoreKind,
        workload: Workload,
        address: &StoreAddress,
        counter_store: &CounterStore,
        options: &CommonOptions,
        skip_peers: bool,
    ) -> Result<Self> {
        let peers = workload
            .list_peers(store)
            .into_iter()
            .filter(|_| !skip_peers);
        let mut results = Vec::new();
        for contender in peers.chain([Contender::LEASEHOLD]) {
            let validation = validate_contender(contender, address).await;
            results.push((contender, validation.map(|()| Series::default())));
        }
        for round_index in 0..usize::from(options.round_count) {
            // The order rotates, so that no contender always runs first.
            let first_index = round_index % results.len();
            for index in (first_index..results.len()).chain(0..first_index) {
                let (contender, result) = &mut results[index];
                let Ok(series) = result else { continue };
                match workload
                    .run_round(*contender, address, counter_store, options.round_duration)
                    .await
                {
                    Ok(sample) => series.push(sample),
                    Err(error) => *result = Err(error),
                }
            }
        }
        let (_, leasehold_result) = results.remove(results.len() - 1);
        Ok(Self {
            store,
            workload,
            leasehold_series: leasehold_result.context("Leasehold failed the workload")?,
            peer_results: results,
        })
    }

    pub(super) fn print_rows(&self) {
        let format_series = |series: &Series, ratio| {
            let hand_off = series.median_hand_off();
            let hand_off = hand_off.filter(|_| self.workload == Workload::ContendedLoop);
            let [p50, p99, max] =
                [0.5, 0.99, 1.0].map(|quantile| format_duration(series.wait_quantile(quantile)));
            let rate = format_number(series.median_rate());
            vec![rate, ratio, p50, p99, max, format_duration(hand_off)]
        };
        let labels = vec![get_cli_name(&self.workload), "**Leasehold**".to_owned()];
        print_row(&[labels, format_series(&self.leasehold_series, String::new())].concat());
        for (peer, result) in &self.peer_results {
            let values = match result {
                Ok(series) => {
                    let ratio = self.leasehold_series.compute_rate_ratio(series);
                    format_series(series, format_ratio(ratio))
                }
                Err(error) => vec![format!("failed: {error:#}")],
            };
            print_row(&[vec![String::new(), peer.to_string()], values].concat());
        }
    }
}

async fn validate_contender(contender: Contender, address: &StoreAddress) -> Result<()> {
    let group = contender.connect_group(address, 2, 1).await?;
    let result = check_mutual_exclusion(&group).await;
    group.close().await;
    result
}
