//! The `--wait` timeout.

use std::{future::pending, time::Duration};

use tokio::time::{Instant, sleep};

/// One timeout for the total time spent connecting, in a grace period and in the queue.
#[derive(Clone, Copy)]
pub(super) struct WaitTimeout {
    duration: Option<Duration>,
    started_at: Instant,
}

impl WaitTimeout {
    /// Starts the timer. A `duration` of `None` never expires.
    pub(super) fn start(duration: Option<Duration>) -> Self {
        Self {
            duration,
            started_at: Instant::now(),
        }
    }

    pub(super) fn nonzero_duration(self) -> Option<Duration> {
        self.duration.filter(|duration| !duration.is_zero())
    }

    pub(super) fn remaining(self) -> Option<Duration> {
        Some(self.duration?.saturating_sub(self.started_at.elapsed()))
    }

    /// Sleeps until `margin` after the deadline, and returns the configured duration. Never returns
    /// for a zero timeout, which allows one attempt of any length.
    pub(super) async fn wait_for_expiry(self, margin: Duration) -> Duration {
        let Some((duration, remaining)) = self.nonzero_duration().zip(self.remaining()) else {
            return pending().await;
        };
        sleep(remaining.saturating_add(margin)).await;
        duration
    }
}
