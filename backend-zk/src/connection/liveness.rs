//! Tracks a lower bound on the time at which the leader last refreshed a session.
//!
//! The leader expires sessions, and a write through a follower does not refresh a session there.
//! A follower reports its active sessions when the leader pings it, twice per tick. A committed
//! write therefore proves only that requests completed one tick before it was sent were reported.

use std::{collections::VecDeque, time::Duration};

use leasehold_core::backend::Timestamp;

#[derive(Debug)]
pub(super) struct LivenessTracker {
    pub(super) tick: Duration,
    /// The send time of the latest request that completed at least one `tick` ago.
    last_reported_at: Timestamp,
    /// The requests that completed less than one `tick` ago, oldest first.
    recent_requests: VecDeque<RequestTiming>,
}

#[derive(Debug)]
struct RequestTiming {
    sent_at: Timestamp,
    completed_at: Timestamp,
}

impl LivenessTracker {
    /// `connect_started_at` is the initial bound, because the leader itself creates the session.
    pub(super) fn new(tick: Duration, connect_started_at: Timestamp) -> Self {
        Self {
            tick,
            last_reported_at: connect_started_at,
            recent_requests: VecDeque::new(),
        }
    }

    pub(super) fn record_response(&mut self, sent_at: Timestamp, completed_at: Timestamp) {
        self.compute_lease_start(completed_at);
        self.recent_requests.push_back(RequestTiming {
            sent_at,
            completed_at,
        });
    }

    /// Returns true if the lease start for a write sent at `now` is older than `tick + margin`.
    pub(super) fn is_stale(&mut self, now: Timestamp, margin: Duration) -> bool {
        self.compute_lease_start(now) + self.tick + margin < now
    }

    /// Returns the lease start that a write sent at `now` proves if it commits.
    pub(super) fn compute_lease_start(&mut self, now: Timestamp) -> Timestamp {
        let is_reported = |request: &mut RequestTiming| request.completed_at + self.tick <= now;
        while let Some(request) = self.recent_requests.pop_front_if(is_reported) {
            self.last_reported_at = self.last_reported_at.max(request.sent_at);
        }
        self.last_reported_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lease_start_excludes_requests_completed_within_the_last_tick() {
        let start = Timestamp::now();
        let to_timestamp = |millis| start + Duration::from_millis(millis);
        let mut tracker = LivenessTracker::new(Duration::from_secs(2), start);
        tracker.record_response(to_timestamp(1000), to_timestamp(1500));
        tracker.record_response(to_timestamp(2000), to_timestamp(2100));
        assert_eq!(tracker.compute_lease_start(to_timestamp(3499)), start);
        assert_eq!(
            tracker.compute_lease_start(to_timestamp(3500)),
            to_timestamp(1000)
        );
        assert_eq!(
            tracker.compute_lease_start(to_timestamp(60_000)),
            to_timestamp(2000)
        );
    }
}
