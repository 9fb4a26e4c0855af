//! The state of a local queue: its current claim, its waiters and what they have observed.
//!
//! A method that removes the claim passes it to a `release` function while the mutex is held, so
//! no task can see an empty slot before the release is registered.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    claim::{Grant, LiveClaim, Step},
    sync::Mutex,
};
use crate::error::Error;

#[derive(Default)]
pub(super) struct ClaimSlot(Mutex<SlotState>);

#[derive(Default)]
struct SlotState {
    /// Owned by the slot, so the client keeps its queue position if the front task is cancelled.
    claim: Option<Arc<LiveClaim>>,
    waiter_count: usize,
    /// Counts the steps that started a hold or found a conflicting one. A task that never reaches
    /// the front compares it to distinguish contention from an outage.
    contention_count: u64,
    outage: Option<Outage>,
}

/// A sequence of failed requests with no success in between.
#[derive(Clone)]
pub(super) struct Outage {
    pub(super) started_at: Instant,
    pub(super) last_error: Error,
}

impl ClaimSlot {
    pub(super) fn get_claim(&self) -> Option<Arc<LiveClaim>> {
        self.0.lock().claim.clone()
    }

    /// Stores a new claim. Only the front task calls this, when the slot is empty.
    pub(super) fn set_claim(&self, claim: Arc<LiveClaim>) {
        self.0.lock().claim = Some(claim);
    }

    /// Adds a waiter, and returns the argument for [`is_contended_since`](Self::is_contended_since).
    pub(super) fn add_waiter(&self) -> u64 {
        let mut state = self.0.lock();
        state.waiter_count += 1;
        state.contention_count
    }

    /// Removes a waiter. The last one releases the claim, unless it has a hold.
    pub(super) fn remove_waiter<T>(&self, release: impl FnOnce(Arc<LiveClaim>) -> T) -> Option<T> {
        let mut state = self.0.lock();
        state.waiter_count -= 1;
        if state.waiter_count == 0 {
            state.outage = None;
        }
        state.take_unused_claim().map(release)
    }

    /// Returns the front task's next step on `claim`, and releases a claim that is unusable.
    pub(super) fn take_step(
        &self,
        claim: &Arc<LiveClaim>,
        waits: bool,
        was_renewed: bool,
        release: impl FnOnce(Arc<LiveClaim>),
    ) -> Step {
        let mut state = self.0.lock();
        if !(state.claim.as_ref()).is_some_and(|current| Arc::ptr_eq(current, claim)) {
            return Step::Replace;
        }
        let step = claim.take_step(waits, was_renewed);
        match step {
            Step::Rejected | Step::Replace => {
                state.contention_count += u64::from(matches!(step, Step::Rejected));
                if let Some(claim) = state.claim.take() {
                    release(claim);
                }
            }
            Step::Hold(_) => {
                state.contention_count += 1;
                state.outage = None;
            }
            Step::Wait(_) => state.contention_count += 1,
            Step::Send(_) => {}
        }
        step
    }

    /// Returns true if there is evidence of another hold or claim since `add_waiter` returned
    /// `initial_count`.
    pub(super) fn is_contended_since(&self, initial_count: u64) -> bool {
        let state = self.0.lock();
        state.contention_count > initial_count
            || (state.claim.as_ref()).is_some_and(|claim| claim.is_contended())
    }

    /// Records the success or `error` of a request that was sent at `sent_at`.
    pub(super) fn record_result(&self, sent_at: Instant, error: Option<Error>) {
        let mut state = self.0.lock();
        let started_at = (state.outage.as_ref()).map_or(sent_at, |outage| outage.started_at);
        state.outage = error.map(|last_error| Outage {
            started_at,
            last_error,
        });
    }

    pub(super) fn get_outage(&self) -> Option<Outage> {
        self.0.lock().outage.clone()
    }

    /// Ends a hold, and returns true if it lasted until now. Releases the claim unless a waiter can
    /// use it.
    pub(super) fn end_hold<T>(
        &self,
        claim: &LiveClaim,
        handoff_index: u8,
        release: impl FnOnce(Arc<LiveClaim>) -> T,
    ) -> (bool, Option<T>) {
        let mut state = self.0.lock();
        let was_held = claim.end_hold(handoff_index, false);
        (was_held, state.take_unused_claim().map(release))
    }

    /// Like [`end_hold`](Self::end_hold), but keeps the claim if there are no waiters. It then
    /// returns true, and the caller must call [`release_if_unused`](Self::release_if_unused) later.
    pub(super) fn end_hold_deferred(
        &self,
        claim: &LiveClaim,
        handoff_index: u8,
        release: impl FnOnce(Arc<LiveClaim>),
    ) -> bool {
        let mut state = self.0.lock();
        let defers_release = state.waiter_count == 0;
        claim.end_hold(handoff_index, defers_release);
        if !defers_release && let Some(claim) = state.take_unused_claim() {
            release(claim);
        }
        defers_release
    }

    /// Downgrades a hold and moves its claim to `target`. The next waiter of this slot expects an
    /// exclusive hold, which the claim can no longer give.
    pub(super) fn downgrade_hold(
        &self,
        claim: &LiveClaim,
        handoff_index: u8,
        target: &Self,
    ) -> Option<Grant> {
        let mut state = self.0.lock();
        let grant = claim.downgrade_hold(handoff_index)?;
        target.0.lock().claim = state.claim.take();
        Some(grant)
    }

    /// Releases the claim if it has no hold and no waiter can use it.
    pub(super) fn release_if_unused<T>(
        &self,
        release: impl FnOnce(Arc<LiveClaim>) -> T,
    ) -> Option<T> {
        self.0.lock().take_unused_claim().map(release)
    }
}

impl SlotState {
    fn take_unused_claim(&mut self) -> Option<Arc<LiveClaim>> {
        let has_waiters = self.waiter_count > 0;
        (self.claim).take_if(|claim| claim.should_release(has_waiters))
    }
}
