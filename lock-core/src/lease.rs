//! Lease arithmetic: the deadline of a confirmed lease, and the time to renew it.

use std::time::Duration;

use crate::clock::Timestamp;

/// The minimum ttl. With less, ordinary scheduling latency would end holds.
pub(crate) const MIN_TTL: Duration = Duration::from_millis(100);
/// The maximum ttl or grace period.
pub(crate) const MAX_TTL: Duration = Duration::from_hours(24);
/// The maximum linger: ten years. A longer timeout or `max_hold` means no limit.
pub(crate) const MAX_DURATION: Duration = MAX_TTL.saturating_mul(3653);

/// Computes the time until which a guard may hold on a lease of `ttl` that counts from `start`.
///
/// The margin covers a store clock that runs up to 2% fast and has millisecond resolution.
pub(crate) fn compute_deadline(start: Timestamp, ttl: Duration) -> Timestamp {
    start + (ttl - ttl / 50).saturating_sub(Duration::from_millis(2))
}

/// Computes the interval between heartbeat ticks, which is also the retry delay of a renewal.
///
/// Timers stop during a suspend, so the cap bounds how late an expired hold is reported on resume.
pub(crate) fn compute_tick_interval(ttl: Duration) -> Duration {
    (ttl / 16).min(Duration::from_secs(1))
}

/// Computes how long the heartbeat waits for a response before it repeats a renewal.
pub(crate) fn compute_resend_delay(ttl: Duration) -> Duration {
    ttl / 8
}

/// Computes when to renew a lease that counts from `start` and was requested at `sent_at`. With
/// one tick interval added, that is within a third of `ttl`.
///
/// If `start` is before `sent_at`, the renewal is earlier. It happens on every tick only after
/// half of the lease has elapsed.
pub(crate) fn compute_renewal_time(
    start: Timestamp,
    sent_at: Timestamp,
    ttl: Duration,
) -> Timestamp {
    (sent_at + ttl / 8).clamp(start + ttl / 4, start + ttl / 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewal_is_within_a_third_of_the_ttl_and_deadline_is_before_expiry() {
        let start = Timestamp::now();
        for ttl in [MIN_TTL, Duration::from_secs(10), MAX_TTL] {
            let renewal_time = compute_renewal_time(start, start, ttl);
            assert!(renewal_time + compute_tick_interval(ttl) <= start + ttl / 3);
            assert!(compute_deadline(start, ttl) < start + ttl.mul_f64(0.98));
            assert!(compute_deadline(start, ttl) > start + ttl.mul_f64(0.95));
        }
    }
}
