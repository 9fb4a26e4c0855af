//! The client's view of one claim. Its state changes only here.
//!
//! Every method that reports or extends a hold reads the clock while it holds the mutex. So after
//! any caller has observed an expired deadline, no renewal can extend it: a loss is final.

mod state;

use std::time::Duration;

use tokio::sync::futures::Notified;

pub(crate) use self::state::Grant;
use self::state::{Lease, State};
pub(super) use self::state::{Operation, Response, Step};
use super::{
    schedule::PollSchedule,
    sync::{Mutex, MutexGuard, Notify},
};
use crate::{
    backend::{Claim, ClaimId, Release, Share},
    clock::{Clock, Timestamp},
    error::{Error, Result},
    fork::ForkDetector,
    name::Name,
};

pub(crate) struct LiveClaim {
    pub(crate) id: ClaimId,
    pub(crate) name: Name,
    pub(crate) clock: Clock,
    fork_detector: ForkDetector,
    state: Mutex<State>,
    changed: Notify,
}

/// What a heartbeat tick does with a claim.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum HeartbeatAction {
    Skip,
    Renew,
    Release,
}

impl LiveClaim {
    pub(super) fn new(claim: Claim, clock: Clock, fork_detector: ForkDetector) -> Self {
        Self {
            id: claim.id,
            name: claim.name.clone(),
            clock,
            fork_detector,
            state: Mutex::new(State::new(claim)),
            changed: Notify::default(),
        }
    }

    pub(crate) fn share(&self) -> Share {
        self.state.lock().claim.share
    }

    pub(super) fn last_error(&self) -> Option<Error> {
        self.state.lock().last_error.clone()
    }

    pub(super) fn has_expired(&self) -> bool {
        self.lock_state().0.has_expired
    }

    pub(crate) fn was_removed(&self) -> bool {
        self.state.lock().was_removed
    }

    /// Returns how long the first acquire has been without a response.
    pub(super) fn get_pending_acquire_age(&self) -> Option<Duration> {
        let (state, now) = self.lock_state();
        match state.lease {
            Lease::Requested { sent_at } => Some(now - sent_at),
            _ => None,
        }
    }

    pub(super) fn is_contended(&self) -> bool {
        self.lock_state().0.is_contended()
    }

    /// Resolves at the first state change after this *call*, even if it is polled later.
    pub(crate) fn wait_for_change(&self) -> Notified<'_> {
        self.changed.notified()
    }

    // Requests to the store.

    /// Returns false if the acquire of a cancelled task is still pending. A concurrent second
    /// acquire could create a second queue entry on a store that reads before it inserts.
    pub(super) fn begin_acquire(&self) -> bool {
        let mut state = self.state.lock();
        state.acquire_waiter_count = state.acquire_waiter_count.saturating_add(1);
        state.acquire_waiter_count == 1
    }

    /// Waits for the pending acquire, and returns true if the claim is enqueued.
    pub(super) async fn wait_for_acquire(&self) -> Result<bool> {
        self.wait_until(|state| {
            (state.acquire_waiter_count == 0)
                .then(|| (state.last_error.clone()).map_or(Ok(!state.has_ended()), Err))
        })
        .await
    }

    /// Returns the claim to send in an acquire, renewal or poll, or `None` if it has ended.
    pub(super) fn prepare_request(&self, operation: Operation, now: Timestamp) -> Option<Claim> {
        let mut state = self.state.lock();
        state.check_expiry(now);
        if state.has_ended() {
            if operation == Operation::Acquire {
                state.acquire_waiter_count = 0;
                self.changed.notify_waiters();
            }
            return None;
        }
        if operation == Operation::Acquire {
            if matches!(state.lease, Lease::Unsent) {
                state.lease = Lease::Requested { sent_at: now };
            }
            state.sent_acquire_count += 1;
        } else if operation == Operation::Renew {
            state.pending_renewal = Some(now);
        }
        Some(state.claim.clone())
    }

    pub(super) fn prepare_release(&self, now: Timestamp) -> Release {
        let state = self.state.lock();
        Release {
            claim: state.claim.clone(),
            linger: (state.linger_deadline).map_or(Duration::ZERO, |deadline| deadline - now),
        }
    }

    /// Applies the `result` of an acquire, renewal or poll that was sent at `sent_at`.
    pub(super) fn apply_result(
        &self,
        operation: Operation,
        sent_at: Timestamp,
        result: Result<Response>,
        schedule: &PollSchedule,
    ) -> Result<()> {
        let (mut state, now) = self.lock_state();
        // The task that began an acquire gets the result from its batch, and the others from here.
        let is_shared_acquire =
            operation == Operation::Acquire && std::mem::take(&mut state.acquire_waiter_count) > 1;
        if operation == Operation::Renew {
            state.pending_renewal.take_if(|latest| *latest == sent_at);
        }
        let previous_condition = state.get_wait_condition();
        let result = result
            .and_then(|response| state.apply_response(operation, sent_at, response, now, schedule));
        state.last_error = result.clone().err();
        if state.last_error.as_ref().is_some_and(Error::ends_claim) {
            state.mark_lost("the store did not enqueue the claim");
        }
        state.needs_poll |= operation == Operation::Poll && result.is_err();
        if is_shared_acquire
            || state.has_ended()
            || operation != Operation::Acquire
                && (state.get_wait_condition()).requires_notification(previous_condition)
        {
            self.changed.notify_waiters();
        }
        result
    }

    /// Decides the heartbeat's action. A renewal that was sent at or after `in_flight_since` is
    /// still expected to get a response, and is not repeated.
    ///
    /// The release of an idle claim was left to a task on the caller's runtime, which may be
    /// blocked. So may the request that has not taken its grant, and the timer of `max_hold` stops
    /// during a suspend. All three claims are ended here.
    pub(super) fn choose_heartbeat_action(
        &self,
        in_flight_since: Option<Timestamp>,
    ) -> HeartbeatAction {
        let (mut state, now) = self.lock_state();
        if state.is_idle
            || state.is_grant_unused(now)
            || state.hold_deadline.is_some_and(|deadline| deadline <= now)
        {
            state.end();
        }
        let is_in_flight = in_flight_since.is_some() && state.pending_renewal >= in_flight_since;
        match state.lease {
            _ if state.has_ended() => HeartbeatAction::Release,
            Lease::Confirmed { renew_at, .. } if renew_at <= now && !is_in_flight => {
                HeartbeatAction::Renew
            }
            _ => HeartbeatAction::Skip,
        }
    }

    // Notifications.

    pub(super) fn apply_grant(&self, ticket: u64) {
        self.update_state(|state, now| state.apply_grant(ticket, now));
    }

    pub(super) fn request_poll(&self) {
        self.update_state(|state, _| state.needs_poll = true);
    }

    pub(super) fn mark_removed(&self) {
        self.update_state(|state, _| state.mark_lost("the claim was removed from the store"));
    }

    // Holds.

    pub(super) fn take_step(&self, waits: bool, was_renewed: bool) -> Step {
        let (mut state, now) = self.lock_state();
        state.take_step(waits, was_renewed, now)
    }

    /// Returns the remaining time of the hold with `handoff_index`, or `None` if it has ended or
    /// this process is a forked child.
    pub(crate) fn get_remaining_time(&self, handoff_index: u8) -> Option<Duration> {
        if self.fork_detector.is_forked() {
            return None;
        }
        let (state, now) = self.lock_state();
        state.get_remaining_time(handoff_index, now)
    }

    /// Ends the hold with `handoff_index`, and returns true if it lasted until now. With
    /// `defers_release`, the heartbeat releases the claim unless another hold is requested first.
    pub(super) fn end_hold(&self, handoff_index: u8, defers_release: bool) -> bool {
        self.update_state(|state, now| {
            let was_held = state.get_remaining_time(handoff_index, now).is_some();
            if state.current_hold == Some(handoff_index) {
                (state.current_hold, state.is_idle) = (None, defers_release);
            }
            was_held
        })
    }

    /// Replaces the hold with `handoff_index` by a read hold. The caller then informs the store.
    pub(super) fn downgrade_hold(&self, handoff_index: u8) -> Option<Grant> {
        self.update_state(|state, now| {
            state.get_remaining_time(handoff_index, now)?;
            let ticket = state.get_ticket()?;
            state.claim.share = Share::READ;
            Some(state.start_hold(ticket, now))
        })
    }

    pub(super) fn set_max_hold(&self, max_hold: Duration) {
        self.update_state(|state, now| state.hold_deadline = Some(now + max_hold));
    }

    /// Makes the release linger until at least `linger` from now, if the hold with `handoff_index`
    /// has not ended.
    pub(crate) fn extend_linger(&self, handoff_index: u8, linger: Duration) {
        let (mut state, now) = self.lock_state();
        if state.get_remaining_time(handoff_index, now).is_some() {
            state.linger_deadline = state.linger_deadline.max(Some(now + linger));
        }
    }

    /// Returns true if the claim has no hold, and either no waiters or no further hold to give.
    pub(super) fn should_release(&self, has_waiters: bool) -> bool {
        if !has_waiters {
            return self.state.lock().current_hold.is_none();
        }
        let (state, now) = self.lock_state();
        state.current_hold.is_none() && state.is_exhausted(now)
    }

    // Release.

    /// Ends the hold or wait, which must precede the release request. Returns false if the claim
    /// is certainly not in the store.
    pub(super) fn end(&self) -> bool {
        self.update_state(|state, _| {
            state.end();
            state.may_be_stored() != Some(false)
        })
    }

    pub(super) fn record_release_error(&self, error: &Error) {
        self.update_state(|state, _| {
            state.last_error = Some(error.clone());
            state.failed_release_count += 1;
            state.needs_release_retry = false;
        });
    }

    pub(super) fn mark_released(&self) {
        self.state.lock().lease = Lease::Released;
        self.changed.notify_waiters();
    }

    pub(super) async fn wait_for_end(&self) {
        (self.wait_until(|state| state.has_ended().then_some(()))).await;
    }

    /// Waits until the release has finished, or returns the error of its next failed attempt. If
    /// the release is between attempts, the next one starts immediately.
    pub(super) async fn wait_for_release_attempt(&self) -> Result<()> {
        let initial_count = {
            let mut state = self.state.lock();
            state.needs_release_retry = state.failed_release_count > 0;
            state.failed_release_count
        };
        if initial_count > 0 {
            self.changed.notify_waiters();
        }
        self.wait_until(|state| match state.lease {
            Lease::Released => Some(Ok(())),
            _ if state.failed_release_count > initial_count => state.last_error.clone().map(Err),
            _ => None,
        })
        .await
    }

    pub(super) async fn wait_for_retry_request(&self) {
        (self.wait_until(|state| state.needs_release_retry.then_some(()))).await;
    }

    /// Returns true if the claim may be in the store, or `None` while an acquire is in flight.
    pub(super) fn may_be_stored(&self) -> Option<bool> {
        self.state.lock().may_be_stored()
    }

    /// Waits until no acquire is in flight, and returns true if the claim may be in the store.
    pub(super) async fn wait_until_releasable(&self) -> bool {
        self.wait_until(State::may_be_stored).await
    }

    async fn wait_until<T>(&self, check: impl Fn(&State) -> Option<T>) -> T {
        loop {
            let changed = self.wait_for_change();
            if let Some(output) = check(&self.state.lock()) {
                return output;
            }
            changed.await;
        }
    }

    fn update_state<T>(&self, update: impl FnOnce(&mut State, Timestamp) -> T) -> T {
        let (mut state, now) = self.lock_state();
        let output = update(&mut state, now);
        drop(state);
        self.changed.notify_waiters();
        output
    }

    /// Locks the state and applies the current time. An expiry sends no notification, because each
    /// task that waits for the deadline has a timer.
    fn lock_state(&self) -> (MutexGuard<'_, State>, Timestamp) {
        let mut state = self.state.lock();
        let now = self.clock.now();
        state.check_expiry(now);
        (state, now)
    }
}
