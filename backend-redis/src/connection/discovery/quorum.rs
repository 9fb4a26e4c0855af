//! Determines the primary of a slot from the peers' topology reports. No I/O.

use std::{cmp::Reverse, collections::BTreeSet, ops::RangeInclusive};

use leasehold_core::backend::Timestamp;

use crate::config::Address;

/// A primary, as reported by a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct PrimaryInfo {
    pub(super) address: Address,
    /// Sentinel's configuration epoch, which each failover increments.
    pub(super) epoch: Option<u64>,
}

/// The topology that one sentinel or cluster node reported.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct TopologyReport {
    /// The peer's id, or `None` if it has no vote, such as a cluster replica.
    pub(super) voter_id: Option<String>,
    /// The total number of voters, according to this peer.
    pub(super) voter_count: usize,
    pub(super) voter_addresses: Vec<Address>,
    /// The primary of each slot range.
    pub(super) primaries: Vec<(RangeInclusive<u16>, PrimaryInfo)>,
}

impl TopologyReport {
    pub(super) fn find_primary(&self, slot: u16) -> Option<&PrimaryInfo> {
        (self.primaries.iter())
            .find_map(|(slots, primary)| slots.contains(&slot).then_some(primary))
    }
}

/// The start and end times of one poll of one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PollTiming {
    pub(super) sent_at: Timestamp,
    pub(super) completed_at: Timestamp,
}

/// Returns the number of votes in a majority. It uses the largest reported `voter_count`, so a
/// peer that has not yet discovered the others cannot be a majority on its own.
pub(super) fn compute_quorum_size(reports: &[(&TopologyReport, PollTiming)]) -> usize {
    let voter_counts = reports.iter().map(|(report, _)| report.voter_count);
    voter_counts.max().unwrap_or_default() / 2 + 1
}

/// Returns the primary that a majority reports for `slot`.
///
/// Each field of the returned timing is the minimum over the votes in that majority, so every one
/// of those voters reported the primary after `sent_at`.
pub(super) fn elect_primary<'a>(
    reports: &[(&'a TopologyReport, PollTiming)],
    slot: u16,
) -> Option<(&'a PrimaryInfo, PollTiming)> {
    let quorum_size = compute_quorum_size(reports);
    let mut sorted_reports = reports.to_vec();
    sorted_reports.sort_by_key(|(_, timing)| Reverse(timing.completed_at));
    let mut voter_ids = BTreeSet::new();
    let mut candidates: Vec<(&PrimaryInfo, PollTiming, usize)> = Vec::new();
    for (report, timing) in sorted_reports {
        // One server can respond at several addresses, and must be counted once.
        let has_vote = (report.voter_id.as_ref()).is_some_and(|id| voter_ids.insert(id));
        let Some(primary) = report.find_primary(slot).filter(|_| has_vote) else {
            continue;
        };
        let index = (candidates.iter())
            .position(|(candidate, ..)| *candidate == primary)
            .unwrap_or_else(|| {
                candidates.push((primary, timing, 0));
                candidates.len() - 1
            });
        let (_, earliest_timing, vote_count) = &mut candidates[index];
        earliest_timing.sent_at = earliest_timing.sent_at.min(timing.sent_at);
        earliest_timing.completed_at = timing.completed_at;
        *vote_count += 1;
        if *vote_count == quorum_size {
            return Some((primary, *earliest_timing));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The voter id (empty for none), the voter count, the primary's port, and the times in
    /// milliseconds at which the poll was sent and completed.
    type Vote = (&'static str, usize, u16, u64, u64);

    /// Returns the elected primary's port, and the poll's sent and completed times.
    fn run_election(votes: &[Vote]) -> Option<(u16, u128, u128)> {
        let origin = Timestamp::now();
        let build_address = |port| Address::new("primary", port);
        let build_report = |&(id, voter_count, port, sent_ms, completed_ms): &Vote| {
            let (address, epoch) = (build_address(port), None);
            let report = TopologyReport {
                voter_id: (!id.is_empty()).then(|| id.to_owned()),
                voter_count,
                voter_addresses: Vec::new(),
                primaries: vec![(0..=9, PrimaryInfo { address, epoch })],
            };
            let timing = PollTiming {
                sent_at: origin + Duration::from_millis(sent_ms),
                completed_at: origin + Duration::from_millis(completed_ms),
            };
            (report, timing)
        };
        let reports = Vec::from_iter(votes.iter().map(build_report));
        let reports = Vec::from_iter(reports.iter().map(|(report, timing)| (report, *timing)));
        assert_eq!(elect_primary(&reports, 10), None, "slot 10 has no primary");
        let (primary, timing) = elect_primary(&reports, 9)?;
        let port = (1..=2).find(|&port| build_address(port) == primary.address)?;
        let [sent_ms, completed_ms] =
            [timing.sent_at, timing.completed_at].map(|instant| (instant - origin).as_millis());
        Some((port, sent_ms, completed_ms))
    }

    #[test]
    fn election_requires_more_than_half_of_all_voters() {
        let [first, second, third] = ["a", "b", "c"].map(|id| (id, 4, 1, 0, 0));
        assert_eq!(run_election(&[]), None);
        assert_eq!(run_election(&[first, second]), None);
        assert_eq!(run_election(&[first, second, ("d", 4, 2, 0, 0)]), None);
        let votes = [first, second, third, ("d", 4, 2, 9, 9)];
        assert_eq!(run_election(&votes), Some((1, 0, 0)));
    }

    #[test]
    fn duplicate_voter_or_replica_adds_no_vote() {
        let vote = ("a", 3, 1, 0, 0);
        assert_eq!(run_election(&[vote, vote]), None);
        assert_eq!(run_election(&[vote, ("", 3, 1, 0, 0)]), None);
    }

    #[test]
    fn quorum_size_uses_the_largest_reported_voter_count() {
        assert_eq!(run_election(&[("a", 1, 1, 9, 9), ("b", 3, 2, 0, 0)]), None);
    }

    #[test]
    fn timing_is_the_earliest_among_the_required_votes() {
        let votes = [("a", 3, 1, 1, 2), ("b", 3, 1, 50, 51), ("c", 3, 1, 30, 60)];
        assert_eq!(run_election(&votes), Some((1, 30, 51)));
    }
}
