//! Estimates the nodes' clocks, detects duplicate nodes, and proposes tickets. No I/O.

use std::ops::Range;

use tokio::time::Instant;

use crate::incarnation::ServerIdentity;

/// A ticket is a multiple of this value plus the id of its issuer.
const ISSUER_COUNT: u64 = 16;
/// The issuer id of the tickets that clients propose. The lower ids belong to the nodes.
pub(super) const CLIENT_ISSUER_ID: u64 = ISSUER_COUNT - 1;

/// The reason why a node's response must not count as a vote.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum IdentityError {
    /// The node is the same process as the node at this index.
    DuplicateOf(usize),
    /// The node's clock differs from the median by this many microseconds.
    ClockSkew(u64),
}

#[derive(Clone)]
struct NodeClock {
    run_id: String,
    /// The estimated value of the node's clock at the estimator's `origin`.
    offset_micros: u64,
}

pub(super) struct ClockEstimator {
    origin: Instant,
    /// The clock of each node, or `None` before its first response.
    clocks: Vec<Option<NodeClock>>,
    last_proposed_ticket: u64,
}

impl ClockEstimator {
    pub(super) fn new(node_count: usize, origin: Instant) -> Self {
        Self {
            origin,
            clocks: vec![None; node_count],
            last_proposed_ticket: 0,
        }
    }

    /// Records the `identity` that the node at `node_index` reported during `round_trip`.
    pub(super) fn record_sample(
        &mut self,
        node_index: usize,
        identity: ServerIdentity,
        round_trip: Range<Instant>,
        max_skew_micros: u64,
    ) -> Result<(), IdentityError> {
        let [min_offset, max_offset] = [round_trip.end, round_trip.start]
            .map(|instant| (identity.clock_micros).saturating_sub(self.convert_to_micros(instant)));
        // The estimate changes by the minimum amount, so a slow response does not degrade it.
        let offset_micros = match self.clocks[node_index].take() {
            Some(previous) => previous.offset_micros.clamp(min_offset, max_offset),
            None => min_offset,
        };
        let duplicate_index = (self.clocks.iter())
            .position(|clock| matches!(clock, Some(clock) if clock.run_id == identity.run_id));
        self.clocks[node_index] = Some(NodeClock {
            run_id: identity.run_id,
            offset_micros,
        });
        let skew_micros = offset_micros.abs_diff(self.compute_median_offset());
        match duplicate_index {
            Some(index) => Err(IdentityError::DuplicateOf(index)),
            None if skew_micros > max_skew_micros => Err(IdentityError::ClockSkew(skew_micros)),
            None => Ok(()),
        }
    }

    /// Returns a ticket derived from the nodes' clocks. It exceeds this client's previous ticket,
    /// unless those clocks have stepped backward. The client's wall clock is not used.
    pub(super) fn propose_ticket(&mut self, now: Instant, window_micros: u64) -> u64 {
        let node_time = self.compute_median_offset() + self.convert_to_micros(now);
        let clock_ticket = node_time / ISSUER_COUNT * ISSUER_COUNT + CLIENT_ISSUER_ID;
        let next_ticket = self.last_proposed_ticket + ISSUER_COUNT;
        let is_in_window = (clock_ticket..clock_ticket + window_micros / 2).contains(&next_ticket);
        self.last_proposed_ticket = if is_in_window {
            next_ticket
        } else {
            clock_ticket
        };
        self.last_proposed_ticket
    }

    /// Returns the median offset, which one incorrect clock cannot affect.
    fn compute_median_offset(&self) -> u64 {
        let clocks = self.clocks.iter().flatten();
        let mut offsets = Vec::from_iter(clocks.map(|clock| clock.offset_micros));
        offsets.sort_unstable();
        let median_index = offsets.len().saturating_sub(1) / 2;
        offsets.get(median_index).copied().unwrap_or_default()
    }

    /// Returns the microseconds from `origin` to `instant`.
    fn convert_to_micros(&self, instant: Instant) -> u64 {
        u64::try_from((instant - self.origin).as_micros()).unwrap_or(u64::MAX)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::{IdentityError::*, *};

    const WINDOW: u64 = 5_000_000;
    const BASE_TIME: u64 = 1_800_000_000_000_000;

    /// Records a sample whose round trip took no time.
    fn add_sample(
        estimator: &mut ClockEstimator,
        node_index: usize,
        run_id: &str,
        clock_micros: u64,
    ) -> Result<(), IdentityError> {
        let identity = ServerIdentity {
            run_id: run_id.to_owned(),
            clock_micros,
        };
        let round_trip = estimator.origin..estimator.origin;
        estimator.record_sample(node_index, identity, round_trip, WINDOW)
    }

    #[test]
    fn skewed_clock_is_rejected_and_does_not_affect_proposals() {
        let mut estimator = ClockEstimator::new(3, Instant::now());
        assert_eq!(add_sample(&mut estimator, 0, "a", BASE_TIME), Ok(()));
        assert_eq!(add_sample(&mut estimator, 1, "b", BASE_TIME), Ok(()));
        let result = add_sample(&mut estimator, 2, "c", BASE_TIME + 2 * WINDOW);
        assert_eq!(result, Err(ClockSkew(2 * WINDOW)));
        let ticket = estimator.propose_ticket(estimator.origin, WINDOW);
        assert_eq!(ticket, BASE_TIME + CLIENT_ISSUER_ID);
    }

    #[test]
    fn proposals_increase_unless_clocks_step_backward() {
        let origin = Instant::now();
        let mut estimator = ClockEstimator::new(3, origin);
        add_sample(&mut estimator, 0, "a", BASE_TIME).unwrap();
        let first_ticket = estimator.propose_ticket(origin, WINDOW);
        let second_ticket = estimator.propose_ticket(origin, WINDOW);
        assert_eq!(second_ticket, first_ticket + ISSUER_COUNT);
        add_sample(&mut estimator, 0, "a", BASE_TIME - 2 * WINDOW).unwrap();
        let third_ticket = estimator.propose_ticket(origin, WINDOW);
        assert_eq!(third_ticket, first_ticket - 2 * WINDOW);
    }

    #[test]
    fn slow_response_does_not_change_the_estimate() {
        let origin = Instant::now();
        let mut estimator = ClockEstimator::new(3, origin);
        add_sample(&mut estimator, 0, "a", BASE_TIME).unwrap();
        let identity = ServerIdentity {
            run_id: "a".to_owned(),
            clock_micros: BASE_TIME,
        };
        let round_trip = origin..origin + Duration::from_secs(1);
        (estimator.record_sample(0, identity, round_trip, WINDOW)).unwrap();
        assert_eq!(estimator.compute_median_offset(), BASE_TIME);
    }

    #[test]
    fn duplicate_node_is_detected_in_each_incarnation() {
        let mut estimator = ClockEstimator::new(3, Instant::now());
        for run_id in ["before", "after"] {
            let mut sample_node = |index| add_sample(&mut estimator, index, run_id, BASE_TIME);
            assert_eq!(sample_node(0), Ok(()));
            assert_eq!(sample_node(2), Err(DuplicateOf(0)));
            assert_eq!(sample_node(0), Err(DuplicateOf(2)));
        }
    }
}
