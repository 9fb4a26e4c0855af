//! The state of a claim, as a pure function of responses and time.

use std::time::Duration;

use crate::{
    backend::{Claim, Standing},
    clock::Timestamp,
    engine::schedule::PollSchedule,
    error::{Error, Result},
    lease, telemetry,
};

/// How long a client's tasks may hand off one claim before the client must enqueue a new one.
const TIME_SLICE: Duration = Duration::from_millis(25);
/// The maximum holds per claim. The last of the 256 hand-off indexes is reserved for a downgrade.
const MAX_HANDOFFS: u8 = 255;

/// The kinds of request that concern a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Acquire,
    Renew,
    Poll,
    Release,
}

/// An [`Answer`](crate::backend::Answer), converted to the engine's clock.
#[derive(Clone, Copy)]
pub(crate) struct Response {
    pub(crate) status: Standing,
    pub(crate) lease_start: Timestamp,
    pub(crate) lease_duration: Duration,
    pub(crate) token_offset: u64,
}

/// One hold on a claim, with the inputs of its token.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant {
    pub(crate) ticket: u64,
    pub(crate) handoff_index: u8,
    pub(crate) token_offset: u64,
    pub(crate) granted_at: Timestamp,
}

/// The next action of the task at the front of a local queue.
#[derive(Debug)]
pub(crate) enum Step {
    /// The task has the hold.
    Hold(Grant),
    /// Send this request to the store.
    Send(Operation),
    /// Another hold conflicts. Wait for a state change, for at most this duration.
    Wait(Duration),
    /// The store did not enqueue the claim.
    Rejected,
    /// The claim can give no further hold. Enqueue a new claim, with a new id.
    Replace,
}

pub(super) struct State {
    pub(super) claim: Claim,
    pub(super) lease: Lease,
    position: Position,
    /// True if a notification has requested a poll.
    pub(super) needs_poll: bool,
    /// The hand-off index of the current hold.
    pub(super) current_hold: Option<u8>,
    next_handoff_index: u8,
    token_offset: u64,
    /// True from the drop of a guard whose release was deferred until the next step.
    pub(super) is_idle: bool,
    /// The end of the hold that `max_hold` sets.
    pub(super) hold_deadline: Option<Timestamp>,
    /// The time until which the claim lingers after its release.
    pub(super) linger_deadline: Option<Timestamp>,
    pub(super) sent_acquire_count: u32,
    /// The number of tasks that await the acquire that is queued or in flight.
    pub(super) acquire_waiter_count: u32,
    /// The send time of the latest renewal, until its response arrives.
    pub(super) pending_renewal: Option<Timestamp>,
    /// True if the lease deadline has passed.
    pub(super) has_expired: bool,
    /// True if the store reported the claim as missing or replaced before its deadline.
    pub(super) was_removed: bool,
    /// The error of the latest request, until one succeeds.
    pub(super) last_error: Option<Error>,
    pub(super) failed_release_count: u32,
    /// True if a task waits for the next attempt of a failed release.
    pub(super) needs_release_retry: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Lease {
    Unsent,
    /// The first acquire has no response yet. A response that arrives a whole lease after `sent_at`
    /// could describe a second queue entry with the same id, to which a notification for the first
    /// entry must not be applied.
    Requested {
        sent_at: Timestamp,
    },
    Confirmed {
        deadline: Timestamp,
        renew_at: Timestamp,
        duration: Duration,
    },
    /// The only acquire returned `Absent`, so there is nothing to release.
    Rejected,
    Ended,
    /// Ended, and the release has completed or been abandoned.
    Released,
}

#[derive(Clone, Copy)]
enum Position {
    Unknown,
    Waiting {
        behind: u32,
        since: Timestamp,
        poll_at: Option<Timestamp>,
    },
    Held {
        ticket: u64,
        since: Timestamp,
    },
}

impl State {
    pub(super) fn new(claim: Claim) -> Self {
        Self {
            claim,
            lease: Lease::Unsent,
            position: Position::Unknown,
            needs_poll: false,
            current_hold: None,
            next_handoff_index: 0,
            token_offset: 0,
            is_idle: false,
            hold_deadline: None,
            linger_deadline: None,
            sent_acquire_count: 0,
            acquire_waiter_count: 0,
            pending_renewal: None,
            has_expired: false,
            was_removed: false,
            last_error: None,
            failed_release_count: 0,
            needs_release_retry: false,
        }
    }

    /// Applies the `response` to an acquire, renewal or poll that was sent at `sent_at`.
    pub(super) fn apply_response(
        &mut self,
        operation: Operation,
        sent_at: Timestamp,
        response: Response,
        now: Timestamp,
        schedule: &PollSchedule,
    ) -> Result<()> {
        if response.status == Standing::Absent {
            self.mark_lost("the claim is no longer in the store");
            if operation == Operation::Acquire
                && self.sent_acquire_count == 1
                && !matches!(self.lease, Lease::Released)
            {
                self.lease = Lease::Rejected;
            }
            return Ok(());
        }
        if self.has_ended() && !self.has_expired {
            // The request was cancelled or timed out. The response itself is not late.
            return Ok(());
        }
        if operation != Operation::Poll {
            self.confirm_lease(sent_at, response, now)?;
            self.token_offset = response.token_offset;
        }
        match (self.position, response.status) {
            (Position::Held { ticket, .. }, Standing::Held { ticket: actual })
                if ticket == actual => {}
            // The notification of the grant arrived before this older response.
            (Position::Held { since, .. }, Standing::Waiting { .. }) if sent_at <= since => {}
            (Position::Held { .. }, _) => {
                self.mark_lost("the claim has a different queue position in the store");
            }
            (_, Standing::Held { ticket }) => self.position = Position::Held { ticket, since: now },
            (previous, Standing::Waiting { behind, look_in }) => {
                let since = match previous {
                    Position::Waiting {
                        behind: previous_behind,
                        since,
                        ..
                    } if previous_behind == behind => since,
                    _ => now,
                };
                self.position = Position::Waiting {
                    behind,
                    since,
                    poll_at: schedule.compute_poll_time(behind, now - since, look_in, now),
                };
            }
            (_, Standing::Absent) => {}
        }
        Ok(())
    }

    fn confirm_lease(
        &mut self,
        sent_at: Timestamp,
        response: Response,
        now: Timestamp,
    ) -> Result<()> {
        let (start, duration) = (response.lease_start, response.lease_duration);
        let deadline = lease::compute_deadline(start, duration);
        let is_in_time = match self.lease {
            Lease::Confirmed {
                deadline: current_deadline,
                duration: current_duration,
                ..
            } if current_deadline > deadline && current_duration <= duration => return Ok(()),
            Lease::Confirmed { .. } => now < deadline,
            Lease::Requested { sent_at } => {
                now < lease::compute_deadline(sent_at.min(start), duration)
            }
            _ => false,
        };
        if !is_in_time {
            self.end();
            return Err(Error::unavailable(format_args!(
                "the store responded after the lease of {duration:?} had expired"
            )));
        }
        self.lease = Lease::Confirmed {
            deadline,
            renew_at: lease::compute_renewal_time(start, sent_at, duration),
            duration,
        };
        Ok(())
    }

    pub(super) fn apply_grant(&mut self, ticket: u64, now: Timestamp) {
        if !self.is_granted() {
            self.position = Position::Held { ticket, since: now };
        }
    }

    /// Ends the claim if its deadline is not after `now`.
    pub(super) fn check_expiry(&mut self, now: Timestamp) {
        let deadline = match self.lease {
            Lease::Requested { sent_at } => lease::compute_deadline(sent_at, self.claim.lease),
            Lease::Confirmed { deadline, .. } => deadline,
            _ => return,
        };
        if now >= deadline {
            self.has_expired = true;
            self.mark_lost("no renewal was confirmed before the deadline");
        }
    }

    /// Decides the next step of a request, and starts its hold if the claim is granted and unused.
    /// `was_renewed` means that the request has just renewed the claim, which prevents an endless
    /// renewal loop on a slow store.
    pub(super) fn take_step(&mut self, waits: bool, was_renewed: bool, now: Timestamp) -> Step {
        self.is_idle = false;
        // The claim of a cancelled try is usable by a waiter only if it was granted.
        let is_unusable_try = waits && !self.claim.waits && !self.is_granted();
        if self.is_exhausted(now) && self.current_hold.is_none() || is_unusable_try {
            return match self.lease {
                Lease::Rejected if self.claim.waits == waits => Step::Rejected,
                _ => Step::Replace,
            };
        }
        let Lease::Confirmed {
            deadline, duration, ..
        } = self.lease
        else {
            return Step::Send(Operation::Acquire);
        };
        let remaining = deadline - now;
        match self.position {
            Position::Held { .. } if self.current_hold.is_some() => Step::Wait(remaining),
            Position::Held { .. } if !was_renewed && remaining < duration / 2 => {
                Step::Send(Operation::Renew)
            }
            Position::Held { ticket, .. } => Step::Hold(self.start_hold(ticket, now)),
            Position::Waiting { .. } if !waits => Step::Wait(remaining),
            Position::Waiting { poll_at, .. }
                if !self.needs_poll && poll_at.is_none_or(|poll_at| now < poll_at) =>
            {
                Step::Wait(poll_at.map_or(remaining, |poll_at| remaining.min(poll_at - now)))
            }
            Position::Waiting { .. } | Position::Unknown => {
                self.needs_poll = false;
                Step::Send(Operation::Poll)
            }
        }
    }

    pub(super) fn start_hold(&mut self, ticket: u64, granted_at: Timestamp) -> Grant {
        let handoff_index = self.next_handoff_index;
        self.next_handoff_index = handoff_index.saturating_add(1);
        self.current_hold = Some(handoff_index);
        Grant {
            ticket,
            handoff_index,
            token_offset: self.token_offset,
            granted_at,
        }
    }

    /// Returns the remaining time of the hold with `handoff_index`, or `None` if it has ended.
    pub(super) fn get_remaining_time(&self, handoff_index: u8, now: Timestamp) -> Option<Duration> {
        let Lease::Confirmed { deadline, .. } = self.lease else {
            return None;
        };
        let deadline = deadline.min(self.hold_deadline.unwrap_or(deadline));
        (self.current_hold == Some(handoff_index) && now < deadline).then(|| deadline - now)
    }

    pub(super) fn get_ticket(&self) -> Option<u64> {
        match self.position {
            Position::Held { ticket, .. } => Some(ticket),
            _ => None,
        }
    }

    fn is_granted(&self) -> bool {
        self.get_ticket().is_some()
    }

    /// Returns true if a local hold or another claim is known to be ahead of the next request.
    pub(super) fn is_contended(&self) -> bool {
        self.current_hold.is_some()
            || !self.has_ended() && matches!(self.position, Position::Waiting { .. })
    }

    /// Returns true if no further hold may start on this claim.
    pub(super) fn is_exhausted(&self, now: Timestamp) -> bool {
        let time_slice_has_elapsed =
            matches!(self.position, Position::Held { since, .. } if now >= since + TIME_SLICE);
        self.has_ended()
            || self.linger_deadline.is_some()
            || self.next_handoff_index == MAX_HANDOFFS
            || self.next_handoff_index > 0 && time_slice_has_elapsed
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.lease, Lease::Rejected | Lease::Ended | Lease::Released)
    }

    /// Returns true if the claim may be in the store, or `None` while an acquire is in flight,
    /// which a release must not overtake.
    pub(super) fn may_be_stored(&self) -> Option<bool> {
        match self.lease {
            Lease::Rejected => Some(false),
            // An acquire that is only queued is not sent once the claim has ended.
            _ if self.sent_acquire_count == 0 => Some(false),
            _ => (self.acquire_waiter_count == 0).then_some(true),
        }
    }

    /// Returns true if the claim was granted a whole lease ago and has no hold, which means that its
    /// request is no longer polled.
    pub(super) fn is_grant_unused(&self, now: Timestamp) -> bool {
        self.current_hold.is_none()
            && matches!(self.position, Position::Held { since, .. } if now >= since + self.claim.lease)
    }

    pub(super) fn mark_lost(&mut self, reason: &str) {
        self.was_removed |= !self.has_ended() && !self.has_expired;
        if self.current_hold.is_some() {
            telemetry::record_loss(&self.claim.name, reason, self.last_error.as_ref());
        }
        self.end();
    }

    pub(super) fn end(&mut self) {
        self.current_hold = None;
        if !self.has_ended() {
            self.lease = Lease::Ended;
        }
    }

    pub(super) fn get_wait_condition(&self) -> WaitCondition {
        WaitCondition {
            is_granted: self.is_granted(),
            lease_duration: match self.lease {
                Lease::Confirmed { duration, .. } => Some(duration),
                _ => None,
            },
            poll_at: match self.position {
                Position::Waiting { poll_at, .. } => poll_at,
                _ => None,
            },
        }
    }
}

/// The part of the state on which a waiter sleeps. Most renewals do not change it.
#[derive(Clone, Copy)]
pub(super) struct WaitCondition {
    is_granted: bool,
    /// A shorter lease moves the deadline to before the timers that wait for it.
    lease_duration: Option<Duration>,
    poll_at: Option<Timestamp>,
}

impl WaitCondition {
    /// Returns true if a waiter that sleeps on the `previous` condition must be notified.
    pub(super) fn requires_notification(self, previous: Self) -> bool {
        let polls_earlier = (self.poll_at)
            .is_some_and(|poll_at| previous.poll_at.is_none_or(|previous| poll_at < previous));
        self.is_granted != previous.is_granted
            || self.lease_duration < previous.lease_duration
            || polls_earlier
    }
}
