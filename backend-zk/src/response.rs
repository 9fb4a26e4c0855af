//! The response for one claim, before its conversion to an [`Answer`].

use std::time::Duration;

use leasehold_core::backend::{Answer, Standing, Timestamp};
use tokio::time::Instant;

/// A session does not expire before `start + timeout`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SessionLease {
    pub(crate) start: Timestamp,
    pub(crate) timeout: Duration,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ClaimResponse {
    pub(crate) status: Standing,
    /// The lease of the session that owns the claim.
    lease: Option<SessionLease>,
}

impl ClaimResponse {
    pub(crate) const ABSENT: Self = Self {
        status: Standing::Absent,
        lease: None,
    };

    pub(crate) fn new(status: Standing, lease: SessionLease) -> Self {
        Self {
            status,
            lease: Some(lease),
        }
    }

    /// Call this after the request's last await: `counts_from` is an `Instant`, so it does not
    /// include a suspend that occurs after the conversion.
    pub(crate) fn into_answer(self, token_offset: u64) -> Answer {
        Answer {
            // `Instant` is read first, so a delay between the two reads makes the start earlier.
            counts_from: (self.lease).map(|lease| Instant::now() - lease.start.elapsed()),
            max_lease: self.lease.map(|lease| lease.timeout),
            token_offset,
            ..self.status.into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn lease_start_includes_time_in_suspend() {
        let suspend_duration = Duration::from_millis(20);
        let lease = SessionLease {
            start: Timestamp::now(),
            timeout: Duration::from_secs(10),
        };
        let response = ClaimResponse::new(Standing::Held { ticket: 1 }, lease);
        // As in a suspend, `Timestamp` advances and the paused `Instant` does not.
        std::thread::sleep(suspend_duration);
        assert!(response.into_answer(0).counts_from.unwrap().elapsed() >= suspend_duration);
    }
}
