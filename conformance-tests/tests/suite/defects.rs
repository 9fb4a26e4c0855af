//! Intentionally defective backends, and the cases that must detect each defect.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use leasehold_conformance::Subject;
use leasehold_core::{
    Backend, Name, Result,
    backend::{Answer, Claim, Standing, async_trait, line::Line},
};
use parking_lot::Mutex;

#[rustfmt::skip]
pub(crate) fn build_subjects() -> Vec<Subject> {
    vec![
        Defect::ReleaseWithNoOwnerCheck.build_subject().expect_failures(&[
            ("contract::release_of_an_unknown_claim_does_not_affect_the_holder", "was never enqueued"),
            ("loss::loss_precedes_next_grant_with_rejected_connections", "removed the next holder's claim"),
        ]),
        Defect::RenewRecreatesClaim.build_subject().expect_failures(&[
            ("contract::renew_never_restores_an_expired_claim", "renew restored an expired claim"),
            ("contract::renew_never_creates_a_claim", "expected Absent"),
        ]),
        Defect::AcquireDoesNotRenew.build_subject().expect_failures(&[
            ("contract::acquire_renews_an_existing_claim", "enqueued again"),
        ]),
        Defect::TicketCounterResets.build_subject().expect_failures(&[
            ("contract::tickets_increase_after_the_queue_empties", "is not greater than"),
            ("exclusion::tokens_increase_across_clients", "is not greater than"),
        ]),
        Defect::LeaseNeverExpires.build_subject().expect_failures(&[
            ("contract::renewals_do_not_accumulate", "waiting for the lease to expire"),
            ("loss::loss_precedes_next_grant_with_blackholed_traffic", "waiting for the next holder"),
        ]),
        Defect::LeaseExpiresEarly.build_subject().expect_failures(&[
            ("contract::renewals_do_not_accumulate", "lasted"),
            ("loss::loss_precedes_next_grant_with_rejected_connections", "two holders"),
        ]),
        Defect::NonAtomicAcquire.build_subject().expect_failures(&[
            ("contract::concurrent_acquires_grant_at_most_one_claim", "more than one claim"),
            ("exclusion::concurrent_try_locks_are_mutually_exclusive", "two holders"),
        ]),
    ]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Defect {
    /// Release deletes the entire queue, like an unconditional `DEL`.
    ReleaseWithNoOwnerCheck,
    /// Renew is an upsert.
    RenewRecreatesClaim,
    /// A repeated acquire returns the status without renewing the lease.
    AcquireDoesNotRenew,
    /// The ticket counter is deleted with the queue's last claim.
    TicketCounterResets,
    LeaseNeverExpires,
    /// A lease expires after half of the requested duration.
    LeaseExpiresEarly,
    /// Acquire checks that the lock is free and writes the claim in two non-atomic steps.
    NonAtomicAcquire,
}

impl Defect {
    fn build_subject(self) -> Subject {
        Subject::in_process(&format!("defect-{self:?}"), move || DefectiveBackend {
            defect: self,
            start_time: Instant::now(),
            queues: Arc::default(),
        })
    }
}

/// A backend that is correct except for `defect`.
#[derive(Clone)]
struct DefectiveBackend {
    defect: Defect,
    start_time: Instant,
    /// The queue and the last ticket of each name.
    queues: Arc<Mutex<HashMap<Name, (Line, u64)>>>,
}

impl DefectiveBackend {
    fn update_queue<T>(
        &self,
        name: &Name,
        operation: impl FnOnce(&mut Line, Duration, u64) -> T,
    ) -> T {
        let mut queues = self.queues.lock();
        let (queue, ticket) = queues.entry(name.clone()).or_default();
        let now = match self.defect {
            Defect::LeaseNeverExpires => Duration::ZERO,
            Defect::LeaseExpiresEarly => self.start_time.elapsed() * 2,
            _ => self.start_time.elapsed(),
        };
        queue.expire(now);
        if self.defect == Defect::TicketCounterResets && queue.entries.is_empty() {
            *ticket = 0;
        }
        *ticket += 1;
        operation(queue, now, *ticket)
    }

    fn enqueue_claim(&self, claim: &Claim) -> Standing {
        self.update_queue(&claim.name, |queue, now, ticket| {
            let status = queue.standing(claim.id, now);
            if self.defect == Defect::AcquireDoesNotRenew && status != Standing::Absent {
                return status;
            }
            queue.acquire(claim, now, || ticket)
        })
    }
}

#[async_trait]
impl Backend for DefectiveBackend {
    async fn acquire(&self, claim: &Claim) -> Result<Answer> {
        if self.defect == Defect::NonAtomicAcquire
            && self.update_queue(&claim.name, |queue, _, _| queue.entries.is_empty())
        {
            tokio::time::sleep(Duration::from_millis(20)).await;
            self.update_queue(&claim.name, |queue, _, _| queue.entries.clear());
        }
        Ok(self.enqueue_claim(claim).into())
    }

    async fn renew(&self, claim: &Claim) -> Result<Answer> {
        Ok(Answer::from(match self.defect {
            Defect::RenewRecreatesClaim => self.enqueue_claim(claim),
            _ => self.update_queue(&claim.name, |queue, now, _| queue.renew(claim, now)),
        }))
    }

    async fn release(&self, claim: &Claim, linger: Duration) -> Result<bool> {
        Ok(
            self.update_queue(&claim.name, |queue, now, _| match self.defect {
                Defect::ReleaseWithNoOwnerCheck => !std::mem::take(&mut queue.entries).is_empty(),
                _ => queue.release(claim.id, linger, now),
            }),
        )
    }
}
