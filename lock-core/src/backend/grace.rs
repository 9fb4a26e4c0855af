//! The grace period of a store that can lose data.
//!
//! Redis and memcached lose live locks in a restart, flush or failover. A marker in the store
//! identifies the server incarnation that wrote it. If the marker is missing or belongs to another
//! incarnation, the backend rejects acquire and renew, and sends no notifications, until the
//! deadline of every earlier guard has passed.

use std::time::Duration;

/// The state of a server that has no marker for its current incarnation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    /// The marker is missing, and the server has not been flushed or promoted since it started, so
    /// any data loss occurred before startup.
    Untouched {
        /// A lower bound on the time since the server started.
        uptime: Duration,
    },
    /// The marker belongs to another incarnation, or is missing after a flush or promotion, so data
    /// loss may have occurred at any time up to now.
    Disturbed,
}

/// Returns the remaining part of the grace period `grace` for a server in `server_state`.
pub fn left(grace: Duration, server_state: Finding) -> Duration {
    match server_state {
        Finding::Untouched { uptime } => grace.saturating_sub(uptime),
        Finding::Disturbed => grace,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uptime_is_subtracted_only_without_flush_or_promotion() {
        let secs = Duration::from_secs;
        assert_eq!(
            left(secs(10), Finding::Untouched { uptime: secs(3) }),
            secs(7)
        );
        assert_eq!(
            left(secs(10), Finding::Untouched { uptime: secs(60) }),
            secs(0)
        );
        assert_eq!(left(secs(10), Finding::Disturbed), secs(10));
    }
}
