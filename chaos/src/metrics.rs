//! Statistics computed from histories.

use std::ops::Range;

use serde::Serialize;

use crate::{
    check::{Violation, ViolationKind, count_lost_updates},
    fault::Fault,
    history::{History, Hold, HoldEnd, Lock, Micros},
};

/// The statistics of one trial, or the aggregate of several. The field names appear in
/// `report.json`.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Metrics {
    pub(crate) grants: usize,
    pub(crate) grants_per_second: f64,
    pub(crate) p99_wait_us: Option<Micros>,
    /// The longest interval without a grant on one lock, after a fault began or an outage ended.
    pub(crate) recovery_us: Option<Micros>,
    pub(crate) holds_lost: usize,
    pub(crate) overlaps: usize,
    pub(crate) tokens_out_of_order: usize,
    pub(crate) fenced_updates_lost: u64,
    pub(crate) unfenced_updates_lost: u64,
    /// The number of writes whose token the fenced counter rejected.
    #[serde(rename = "stale_writes_refused")]
    pub(crate) stale_writes_rejected: usize,
    pub(crate) orphans: usize,
    /// False for the textbook lock, to which the token and fencing statistics do not apply.
    pub(crate) has_tokens: bool,
}

impl Metrics {
    pub(crate) fn from_trials<'a>(
        trials: impl IntoIterator<Item = (Fault, &'a History, &'a [Violation])>,
    ) -> Self {
        let mut total = Self::default();
        let (mut wait_times, mut elapsed) = (Vec::new(), 0);
        for (fault, history, violations) in trials {
            let count_violations = |kind| {
                violations
                    .iter()
                    .filter(|violation| violation.kind == kind)
                    .count()
            };
            let is_lost = |hold: &&Hold| matches!(hold.end, Some(HoldEnd::Lost(_)));
            wait_times.extend(
                history
                    .holds
                    .iter()
                    .map(|hold| hold.granted_at - hold.requested_at),
            );
            elapsed += history.duration();
            total.recovery_us = total.recovery_us.max(measure_recovery(fault, history));
            total.holds_lost += history.holds.iter().filter(is_lost).count();
            total.overlaps += count_violations(ViolationKind::Overlap);
            total.tokens_out_of_order += count_violations(ViolationKind::TokenOrder);
            total.orphans += count_violations(ViolationKind::Orphan);
            total.unfenced_updates_lost +=
                count_lost_updates(history, |update| Some(update.unfenced));
            if history.holds.iter().any(|hold| hold.token.is_some()) {
                total.has_tokens = true;
                total.fenced_updates_lost += count_lost_updates(history, |update| update.fenced);
                let rejected_updates = history
                    .updates
                    .iter()
                    .filter(|update| update.fenced.is_none());
                total.stale_writes_rejected += rejected_updates.count();
            }
        }
        wait_times.sort_unstable();
        total.grants = wait_times.len();
        total.grants_per_second = wait_times.len() as f64 * 1e6 / elapsed.max(1) as f64;
        let p99_rank = (wait_times.len() * 99).div_ceil(100);
        total.p99_wait_us = wait_times[..p99_rank].last().copied();
        total
    }
}

/// Returns the longest idle interval over all locks and injections, or `None` without injections.
fn measure_recovery(fault: Fault, history: &History) -> Option<Micros> {
    let idle_times = Lock::ALL.into_iter().flat_map(|lock| {
        let mut holds = Vec::from_iter(history.holds.iter().filter(|hold| hold.lock == lock));
        holds.sort_by_key(|hold| hold.granted_at);
        history.injections.iter().map(move |injection| {
            let window_start = if fault.is_outage() {
                injection.cleared_at
            } else {
                injection.started_at
            };
            find_max_idle_time(&holds, window_start..injection.recovered_at, history.ttl)
        })
    });
    idle_times.max()
}

/// Returns the longest interval in `window` with no grant and no hold. The last `ttl` of an
/// unreleased hold counts as idle, because its lease may no longer have been renewed.
fn find_max_idle_time(holds: &[&Hold], window: Range<Micros>, ttl: Micros) -> Micros {
    let (mut max_idle_time, mut idle_since) = (0, window.start);
    for hold in holds
        .iter()
        .take_while(|hold| hold.granted_at <= window.end)
    {
        max_idle_time = max_idle_time.max(hold.granted_at.saturating_sub(idle_since));
        let unrenewed_time = if hold.end == Some(HoldEnd::Released) {
            0
        } else {
            ttl
        };
        let busy_until = hold
            .confirmed_at
            .unwrap_or_default()
            .saturating_sub(unrenewed_time);
        idle_since = idle_since.max(hold.granted_at).max(busy_until);
    }
    max_idle_time.max(window.end.saturating_sub(idle_since))
}

#[cfg(test)]
mod tests {
    use leasehold_conformance::Fault::Crash;

    use super::*;
    use crate::history::{
        HoldEnd::{Killed, Lost, Released},
        Injection, LockMode,
    };

    /// Builds a history with a hold for each of `intervals` on every lock, a ttl of 100, and one
    /// injection from 100 to 200 that has recovered at 300.
    fn build_history(intervals: &[(Micros, Micros, HoldEnd)]) -> History {
        let build_hold = |lock, &(granted_at, confirmed_at, end)| Hold {
            worker: 0,
            lock,
            mode: LockMode::Exclusive,
            token: None,
            requested_at: 0,
            granted_at,
            confirmed_at: Some(confirmed_at),
            is_pinned: false,
            end: Some(end),
        };
        let build_holds = |lock| {
            intervals
                .iter()
                .map(move |interval| build_hold(lock, interval))
        };
        History {
            ttl: 100,
            holds: Lock::ALL.into_iter().flat_map(build_holds).collect(),
            injections: vec![Injection {
                started_at: 100,
                cleared_at: 200,
                ended_at: 200,
                recovered_at: 300,
                evidence: String::new(),
            }],
            ..History::default()
        }
    }

    #[test]
    fn recovery_is_measured_from_fault_start_or_outage_end() {
        let history = build_history(&[(90, 180, Lost(180)), (290, 295, Released)]);
        assert_eq!(measure_recovery(Fault::Partition, &history), Some(190));
        assert_eq!(measure_recovery(Fault::Server(Crash), &history), Some(90));
    }

    #[test]
    fn hold_released_after_the_fault_is_not_idle_time() {
        let history = build_history(&[(90, 280, Released), (290, 295, Released)]);
        assert_eq!(measure_recovery(Fault::Partition, &history), Some(10));
    }

    #[test]
    fn last_ttl_of_a_lost_hold_is_idle_time() {
        let history = build_history(&[(90, 280, Lost(280)), (290, 295, Released)]);
        assert_eq!(measure_recovery(Fault::Partition, &history), Some(110));
    }

    #[test]
    fn lock_without_a_new_grant_is_idle_until_the_grant_timeout() {
        let history = build_history(&[(90, 100, Killed(100))]);
        assert_eq!(measure_recovery(Fault::HolderKilled, &history), Some(200));
    }

    #[test]
    fn p99_wait_uses_the_nearest_rank() {
        let history = build_history(&Vec::from_iter(
            (1..=200).map(|time| (time, time, Released)),
        ));
        let metrics = Metrics::from_trials([(Fault::None, &history, &[][..])]);
        assert_eq!(metrics.p99_wait_us, Some(198));
        assert_eq!(Metrics::from_trials([]).p99_wait_us, None);
    }
}
