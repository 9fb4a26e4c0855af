//! The clock on which lease deadlines are measured.

use std::{
    ops::{Add, Sub},
    sync::LazyLock,
    time::Duration,
};

use tokio::time::Instant;

/// A reading of a monotonic clock that keeps running while the host is suspended.
///
/// [`Instant`] stops during a suspend on Linux and macOS, while a lease in the store does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp {
    nanoseconds: i64,
}

impl Timestamp {
    /// Reads the clock.
    pub fn now() -> Self {
        cfg_select! {
            unix => {
                use rustix::time::{ClockId, clock_gettime};
                let time = clock_gettime(cfg_select! {
                    any(target_os = "linux", target_os = "android") => ClockId::Boottime,
                    _ => ClockId::Monotonic,
                });
                Self { nanoseconds: time.tv_sec * 1_000_000_000 + time.tv_nsec as i64 }
            }
            // `Instant` includes suspend on Windows.
            _ => Self::from_instant(std::time::Instant::now().into()),
        }
    }

    /// Returns the time since this reading, including suspend.
    pub fn elapsed(self) -> Duration {
        Self::now() - self
    }

    fn from_instant(instant: Instant) -> Self {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        // A paused tokio clock can be behind the epoch. One of the two differences is zero.
        Self { nanoseconds: 0 } + (instant - *EPOCH) - (*EPOCH - instant)
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        let nanoseconds = self.nanoseconds.saturating_add(to_nanoseconds(duration));
        Self { nanoseconds }
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        let nanoseconds = self.nanoseconds.saturating_sub(to_nanoseconds(duration));
        Self { nanoseconds }
    }
}

/// Saturates at zero.
impl Sub for Timestamp {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        let difference = self.nanoseconds.saturating_sub(earlier.nanoseconds);
        Duration::from_nanos(difference.try_into().unwrap_or(0))
    }
}

fn to_nanoseconds(duration: Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}

/// The source of one client's [`Timestamp`]s.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Clock {
    /// [`Timestamp::now`].
    System,
    /// The clock of the current tokio runtime, which a test can pause.
    Tokio,
    /// A function that returns the time since an arbitrary epoch.
    #[cfg(test)]
    Manual(fn() -> Duration),
}

impl Clock {
    pub(crate) fn now(self) -> Timestamp {
        match self {
            Self::System => Timestamp::now(),
            Self::Tokio => Timestamp::from_instant(Instant::now()),
            #[cfg(test)]
            Self::Manual(read_time) => Timestamp { nanoseconds: 0 } + read_time(),
        }
    }
}
