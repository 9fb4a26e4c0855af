//! Detects a stall of memcached's clock, which counts whole seconds and is updated by a timer.

use std::time::Duration;

use leasehold_core::backend::Timestamp;

/// The clock ticks once per second. It counts as stalled after this interval without a tick.
const STALL_THRESHOLD: Duration = Duration::from_millis(1250);

/// The remaining ttl of the clock item, which no client modifies.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ClockSample {
    /// The CAS id of the item. Samples of different items are not comparable.
    pub(crate) cas: u64,
    pub(crate) remaining_ttl: u32,
}

/// Compares the server's clock with the client's, which includes the time in suspend.
///
/// A server that resumes from a suspension can process requests before its timer fires. Its clock
/// then jumps forward, and a lease that was written before the jump expires early.
#[derive(Debug, Default)]
pub(crate) struct ClockMonitor {
    /// The sample in which the server's clock was furthest ahead, and the time it was received.
    baseline: Option<(ClockSample, Timestamp)>,
    /// The tick count and the send time of the previous sample, if it showed a stall.
    stalled_sample: Option<(u32, Timestamp)>,
}

impl ClockMonitor {
    /// Records a `sample` that the server took between `sent_at` and `received_at`. Returns false
    /// if the server's clock was stalled.
    pub(crate) fn check_sample(
        &mut self,
        sample: ClockSample,
        sent_at: Timestamp,
        received_at: Timestamp,
    ) -> bool {
        let stalled_sample = self.stalled_sample.take();
        let baseline = (self.baseline).filter(|(baseline, _)| baseline.cas == sample.cas);
        let Some((baseline, baseline_time)) = baseline else {
            self.baseline = Some((sample, received_at));
            return true;
        };
        let tick_count = baseline.remaining_ttl.saturating_sub(sample.remaining_ttl);
        let server_elapsed = Duration::from_secs(tick_count.into());
        // Each tick is slightly late, so a drift of 1% is tolerated.
        let compute_min_elapsed = |now: Timestamp| (now - baseline_time).mul_f64(0.99);
        // A server whose host was suspended never regains that time, because its clock excludes
        // suspend. A recent tick proves that its timer has fired, so no jump is pending.
        let has_resumed = stalled_sample.is_some_and(|(stalled_tick_count, stalled_at)| {
            tick_count > stalled_tick_count && received_at - stalled_at < STALL_THRESHOLD
        });
        if has_resumed || server_elapsed > compute_min_elapsed(received_at) {
            self.baseline = Some((sample, received_at));
            return true;
        }
        let is_stalled = compute_min_elapsed(sent_at) >= server_elapsed + STALL_THRESHOLD;
        self.stalled_sample = is_stalled.then_some((tick_count, sent_at));
        !is_stalled
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::MAX_TTL;

    fn check_tick_count(
        monitor: &mut ClockMonitor,
        cas: u64,
        tick_count: u32,
        now: Timestamp,
    ) -> bool {
        let remaining_ttl = MAX_TTL - tick_count;
        monitor.check_sample(ClockSample { cas, remaining_ttl }, now, now)
    }

    #[test]
    fn late_ticks_and_skipped_seconds_are_not_a_stall() {
        let (mut monitor, start) = (ClockMonitor::default(), Timestamp::now());
        for elapsed_ms in (0..1_000_000).step_by(70) {
            let last_tick_ms = elapsed_ms / 1004 * 1004;
            let now = start + Duration::from_millis(elapsed_ms.into());
            let is_running = check_tick_count(&mut monitor, 1, last_tick_ms / 1000, now);
            assert!(is_running, "stall reported at {elapsed_ms} ms");
        }
    }

    #[test]
    fn recent_tick_ends_stall_after_suspend_of_server_host() {
        let (mut monitor, start) = (ClockMonitor::default(), Timestamp::now());
        let mut is_running = |tick_count, elapsed_ms| {
            let now = start + Duration::from_millis(elapsed_ms);
            check_tick_count(&mut monitor, 1, tick_count, now)
        };
        assert!(is_running(0, 0));
        assert!(!is_running(1, 3_600_000));
        assert!(!is_running(2, 3_605_000), "the tick may be 5 s old");
        assert!(!is_running(2, 3_605_025));
        assert!(is_running(3, 3_605_050));
        assert!(is_running(4, 3_606_500));
        assert!(!is_running(4, 3_608_000));
    }

    #[test]
    fn stall_is_reported_until_clock_resynchronizes() {
        let (mut monitor, start) = (ClockMonitor::default(), Timestamp::now());
        let mut is_running = |cas, tick_count, elapsed_ms| {
            let now = start + Duration::from_millis(elapsed_ms);
            check_tick_count(&mut monitor, cas, tick_count, now)
        };
        assert!(is_running(1, 0, 900));
        assert!(is_running(1, 1, 1000));
        assert!(!is_running(1, 1, 2300));
        assert!(!is_running(1, 1, 9000));
        assert!(is_running(1, 9, 9001));
        assert!(
            is_running(2, 0, 60_000),
            "a new CAS id must reset the baseline"
        );
    }
}
