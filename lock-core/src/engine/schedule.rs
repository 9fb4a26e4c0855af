//! The delays before a waiter's next poll and before a retry.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use crate::{backend::Waking, clock::Timestamp};

/// The poll interval at the front of a queue that is advancing.
const MIN_POLL_INTERVAL: Duration = Duration::from_micros(500);
/// The poll interval at the front of a queue that has not advanced for a long time.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The idle poll interval per waiting claim, which limits a client to 20,000 polls per second.
const IDLE_INTERVAL_PER_WAITER: Duration = Duration::from_micros(50);

pub(super) struct PollSchedule {
    ttl: Duration,
    waking: OnceLock<Waking>,
    /// Polls are aligned to intervals from this time, so that a client's waiters share a batch.
    epoch: OnceLock<Timestamp>,
    waiter_count: AtomicU32,
    /// The jitter of every retry delay. It is random per client and not per request, so that
    /// clients retry at different times while the retries of one client share a batch.
    jitter_factor: f64,
}

impl PollSchedule {
    pub(super) fn new(ttl: Duration, jitter_factor: f64) -> Self {
        Self {
            ttl,
            waking: OnceLock::new(),
            epoch: OnceLock::new(),
            waiter_count: AtomicU32::new(0),
            jitter_factor,
        }
    }

    pub(super) fn set_waking(&self, waking: Waking) {
        self.waking.get_or_init(|| waking);
    }

    /// Counts one waiter until the result is dropped.
    pub(super) fn count_waiter(&self) -> impl Drop + use<'_> {
        self.waiter_count.fetch_add(1, Relaxed);
        scopeguard::guard(&self.waiter_count, |waiter_count| {
            waiter_count.fetch_sub(1, Relaxed);
        })
    }

    /// Computes the next poll of a claim that has been at `position` in its queue for
    /// `stalled_for`. `None` means that notifications and renewals are sufficient.
    pub(super) fn compute_poll_time(
        &self,
        position: u32,
        stalled_for: Duration,
        next_expiry_in: Option<Duration>,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let next_expiry = next_expiry_in
            .filter(|remaining| *remaining < self.ttl)
            .map(|remaining| now + remaining + MIN_POLL_INTERVAL);
        if self.waking.get() == Some(&Waking::Pushed) {
            return next_expiry;
        }
        let epoch = *self.epoch.get_or_init(|| now);
        let interval =
            compute_poll_interval(position, stalled_for, self.waiter_count.load(Relaxed));
        let poll_time = epoch + align_to_interval(now - epoch, interval.min(self.ttl));
        Some(next_expiry.map_or(poll_time, |expiry| expiry.min(poll_time)))
    }

    /// Returns the unbounded sequence of delays between retries after `Unavailable` errors.
    pub(super) fn build_backoff(&self) -> ExponentialBackoff {
        let max_delay = (self.ttl / 16).min(Duration::from_millis(250));
        ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(4).mul_f64(self.jitter_factor))
            .with_max_delay(max_delay.mul_f64(self.jitter_factor))
            .without_max_times()
            .build()
    }
}

/// A hand-off is delayed by at most an eighth of `stalled_for`, and a higher `position` polls less.
fn compute_poll_interval(position: u32, stalled_for: Duration, waiter_count: u32) -> Duration {
    (stalled_for / 8)
        .min(IDLE_POLL_INTERVAL.max(IDLE_INTERVAL_PER_WAITER * waiter_count))
        .max(MIN_POLL_INTERVAL * position.max(1))
}

/// Rounds `interval` down to `MIN_POLL_INTERVAL * 2^n`, and returns its first multiple after
/// `elapsed`.
fn align_to_interval(elapsed: Duration, interval: Duration) -> Duration {
    let unit = MIN_POLL_INTERVAL.as_micros();
    let step = unit << (interval.as_micros() / unit).max(1).ilog2();
    let aligned = (elapsed.as_micros() / step + 1) * step;
    Duration::from_micros(aligned.try_into().unwrap_or(u64::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(milliseconds: u64) -> Duration {
        Duration::from_millis(milliseconds)
    }

    #[test]
    fn poll_interval_is_shortest_at_the_front_of_an_advancing_queue() {
        assert_eq!(compute_poll_interval(1, ms(0), 1), MIN_POLL_INTERVAL);
        assert_eq!(compute_poll_interval(40, ms(0), 1), ms(20));
        assert_eq!(compute_poll_interval(1, ms(80), 1), ms(10));
        assert_eq!(compute_poll_interval(1, ms(60_000), 1), IDLE_POLL_INTERVAL);
        assert_eq!(compute_poll_interval(1, ms(60_000), 10_000), ms(500));
    }

    #[test]
    fn waiters_with_different_start_times_poll_at_the_same_time() {
        assert_eq!(align_to_interval(ms(130), ms(100)), ms(192));
        assert_eq!(align_to_interval(ms(190), ms(70)), ms(192));
        assert_eq!(align_to_interval(ms(192), ms(70)), ms(256));
    }
}
