//! Leasehold's performance targets, evaluated against the results of a comparison.

use std::time::Duration;

use super::{comparison::Comparison, workload::Workload};
use crate::{
    contenders::Contender,
    options::get_cli_name,
    report::{format_duration, format_number, format_pass, format_ratio},
    sample::Series,
    stores::StoreKind,
};

pub(super) const COLUMNS: [&str; 6] = ["Store", "Workload", "Against", "Target", "Result", "Met"];

/// The class of peers that a target is measured against. The best peer that completed is used.
#[derive(Clone, Copy)]
enum Baseline {
    Library,
    Rslock,
    Recipe,
    Mutex,
}

#[derive(Clone, Copy)]
enum Target {
    /// The minimum ratio of Leasehold's rate to the baseline's.
    Rate(f64, Baseline),
    /// The minimum ratio of the baseline's maximum wait to Leasehold's.
    WorstWait(f64, Baseline),
    /// The exclusive upper bound on the median hand-off latency.
    HandOff(Duration),
    /// Informational: Leasehold's rate as a fraction of the maximum that the critical section
    /// allows.
    MutexFraction,
}

fn list_targets(store: StoreKind, workload: Workload) -> Vec<Target> {
    use {Baseline::*, StoreKind::*, Target::*, Workload::*};
    let default_baseline = match store {
        Sqlite | Memcached => Recipe,
        _ => Library,
    };
    match (workload, store) {
        _ if !store.has_peers() => vec![],
        (SingleTask, Redis | Memcached) => vec![Rate(0.8, default_baseline)],
        (SingleTask, ZooKeeper) => vec![Rate(1.2, default_baseline)],
        (SingleTask, Sqlite | Postgres | MariaDb) => vec![Rate(1.5, Recipe)],
        (ReleaseOnDrop, Redis | Memcached) => vec![Rate(1.5, default_baseline)],
        (ContendedLoop, Redis | Redlock) => vec![Rate(0.8, Rslock), WorstWait(20.0, Rslock)],
        (ContendedLoop, ZooKeeper) => vec![Rate(1.3, default_baseline)],
        (ContendedLoop, Postgres) => vec![Rate(1.0, Recipe), WorstWait(5.0, Recipe)],
        (ContendedLoop, Sqlite | MariaDb | Memcached) => vec![HandOff(Duration::from_millis(3))],
        (ContendedBurst, Redis | ZooKeeper) => vec![Rate(8.0, default_baseline), MutexFraction],
        (ContendedBurst, _) => vec![Rate(2.0, default_baseline), MutexFraction],
        (UniqueNames, Postgres) => vec![Rate(5.0, default_baseline)],
        (UniqueNames, ZooKeeper) => vec![Rate(8.0, default_baseline)],
        (UniqueNames, _) => vec![Rate(2.0, default_baseline)],
        _ => vec![],
    }
}

/// Returns one table row for each target of `comparison`.
pub(super) fn evaluate_targets(comparison: &Comparison) -> Vec<Vec<String>> {
    let Comparison {
        store, workload, ..
    } = *comparison;
    let build_row = |target: Target| {
        let values = (target.evaluate_against(comparison))
            .unwrap_or_else(|| ["", "", "no measurement", "unknown"].map(String::from));
        let labels = [store.to_string(), get_cli_name(&workload)];
        labels.into_iter().chain(values).collect()
    };
    list_targets(store, workload)
        .into_iter()
        .map(build_row)
        .collect()
}

impl Target {
    /// Returns the values of the last four `COLUMNS`, or `None` if a measurement is missing.
    fn evaluate_against(self, comparison: &Comparison) -> Option<[String; 4]> {
        let series = &comparison.leasehold_series;
        let compute_rate_ratio =
            |peer_series: &Series| Some(series.compute_rate_ratio(peer_series));
        Some(match self {
            Self::Rate(min_ratio, baseline) => {
                let (peer_name, ratio) = baseline.find_best_peer(comparison, compute_rate_ratio)?;
                let description = format!("{min_ratio}x the rate");
                [
                    peer_name,
                    description,
                    format_ratio(ratio),
                    format_pass(ratio >= min_ratio),
                ]
            }
            Self::WorstWait(min_ratio, baseline) => {
                let compute_wait_ratio = |peer_series: &Series| {
                    let max_peer_wait = peer_series.wait_quantile(1.0)?;
                    Some(max_peer_wait.div_duration_f64(series.wait_quantile(1.0)?))
                };
                let (peer_name, ratio) = baseline.find_best_peer(comparison, compute_wait_ratio)?;
                let description = format!("worst wait {min_ratio}x shorter");
                [
                    peer_name,
                    description,
                    format_ratio(ratio),
                    format_pass(ratio >= min_ratio),
                ]
            }
            Self::HandOff(max_latency) => {
                let median = series.median_hand_off()?;
                let description = format!("median hand-off under {max_latency:?}");
                [
                    String::new(),
                    description,
                    format_duration(Some(median)),
                    format_pass(median < max_latency),
                ]
            }
            Self::MutexFraction => {
                let (peer_name, ratio) =
                    Baseline::Mutex.find_best_peer(comparison, compute_rate_ratio)?;
                let percentage = format!("{}% of the upper bound", format_number(100.0 * ratio));
                [peer_name, String::new(), percentage, String::new()]
            }
        })
    }
}

impl Baseline {
    /// Returns the name and ratio of the matching peer for which `compute_ratio` is lowest.
    fn find_best_peer(
        self,
        comparison: &Comparison,
        compute_ratio: impl Fn(&Series) -> Option<f64>,
    ) -> Option<(String, f64)> {
        let is_candidate = |peer: Contender| match self {
            Self::Library => peer.is_library(),
            Self::Rslock => matches!(peer, Contender::Rslock | Contender::RslockFastRetry),
            Self::Recipe => matches!(peer, Contender::Recipe(_)),
            Self::Mutex => peer == Contender::Mutex,
        };
        let mut candidates =
            (comparison.peer_results.iter()).filter(|(peer, _)| is_candidate(*peer));
        let (peer, ratio) = (candidates.clone())
            .filter_map(|(peer, result)| Some((peer, compute_ratio(result.as_ref().ok()?)?)))
            .min_by(|(_, left), (_, right)| left.total_cmp(right))?;
        match candidates.any(|(_, result)| result.is_err()) {
            true => Some((format!("{peer} (another failed)"), ratio)),
            false => Some((peer.to_string(), ratio)),
        }
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    fn evaluate_on_redis(
        workload: Workload,
        peers: Vec<(Contender, anyhow::Result<Series>)>,
    ) -> Vec<String> {
        let comparison = Comparison {
            store: StoreKind::Redis,
            workload,
            leasehold_series: Series::from_counts(&[900], 10),
            peer_results: peers,
        };
        evaluate_targets(&comparison)
            .iter()
            .map(|row| row[2..].join("; "))
            .collect()
    }

    #[test]
    fn baseline_is_the_fastest_library_that_completed() {
        let peers = vec![
            (Contender::Rslock, Ok(Series::from_counts(&[100], 1))),
            (Contender::RslockFastRetry, Err(anyhow!("lost updates"))),
            (
                Contender::DistributedLockRedis,
                Ok(Series::from_counts(&[600], 1)),
            ),
            (
                Contender::Recipe(StoreKind::Redis),
                Ok(Series::from_counts(&[800], 1)),
            ),
        ];
        let expected_rows = ["distributed-lock-redis (another failed); 2x the rate; 1.50x; **no**"];
        assert_eq!(
            evaluate_on_redis(Workload::UniqueNames, peers),
            expected_rows
        );
    }

    #[test]
    fn contended_loop_has_rate_and_worst_wait_targets() {
        let peers = vec![
            (Contender::Rslock, Ok(Series::from_counts(&[1000], 900))),
            (
                Contender::RslockFastRetry,
                Ok(Series::from_counts(&[950], 150)),
            ),
        ];
        let expected_rows = [
            "rslock; 0.8x the rate; 0.900x; yes",
            "rslock, 10 ms retry; worst wait 20x shorter; 15.0x; **no**",
        ];
        assert_eq!(
            evaluate_on_redis(Workload::ContendedLoop, peers),
            expected_rows
        );
    }

    #[test]
    fn failed_baseline_gives_an_unknown_result() {
        let peers = vec![(Contender::Rslock, Err(anyhow!("timed out")))];
        let expected_rows = ["; ; no measurement; unknown"];
        assert_eq!(
            evaluate_on_redis(Workload::UniqueNames, peers),
            expected_rows
        );
    }
}
