//! A model of `propose.lua` and `confirm.lua`, for the queue of one name.

use std::{collections::BTreeSet, time::Duration};

use leasehold_core::backend::{
    Claim, ClaimId, Standing,
    line::{Entry, Line},
};

use super::parameters::{GRACE_PERIOD, Mutation, TICKET_WINDOW};
use crate::redlock::status::{NodeStatus, Predecessor};

/// The data that a snapshot saves and a restart can lose.
#[derive(Clone, Default)]
pub(super) struct NodeData {
    queue: Line,
    counter: u64,
    issued_tickets: BTreeSet<u64>,
}

#[derive(Default)]
pub(super) struct ModelNode {
    pub(super) mutation: Option<Mutation>,
    pub(super) issuer_id: u64,
    /// The node's clock minus the simulated time.
    pub(super) clock_offset: u64,
    pub(super) data: NodeData,
    pub(super) grace_end: u64,
}

impl ModelNode {
    pub(super) fn restart_with_data(&mut self, data: NodeData, now: u64) {
        self.data = data;
        self.grace_end = now;
        if !self.has_mutation(Mutation::SkipGracePeriod) {
            self.grace_end += GRACE_PERIOD;
        }
    }

    /// Models `propose.lua`. Returns `None` if the node rejects the request.
    pub(super) fn propose_claim(
        &mut self,
        claim: &Claim,
        mut ticket: u64,
        now: u64,
    ) -> Option<NodeStatus> {
        let (min_ticket, max_ticket) = self.advance_time(now)?;
        let counter = self.data.counter;
        if ticket <= counter || ticket < min_ticket {
            ticket = (counter.max(min_ticket) / 16 + 1) * 16 + self.issuer_id;
        }
        if self.find_entry(claim.id).is_none() {
            if ticket > max_ticket {
                return None;
            }
            self.record_ticket(ticket);
        }
        (self.data.queue).acquire(claim, Duration::from_micros(now), || ticket);
        Some(self.get_status(claim.id, now))
    }

    /// Models `confirm.lua`. Returns `None` if the node rejects the request.
    pub(super) fn confirm_claim(
        &mut self,
        claim: &Claim,
        ticket: u64,
        now: u64,
    ) -> Option<NodeStatus> {
        let (min_ticket, max_ticket) = self.advance_time(now)?;
        if self.has_mutation(Mutation::CopyClaims) {
            (self.data.queue).acquire(claim, Duration::from_micros(now), || ticket);
            self.data.counter = self.data.counter.max(ticket);
        }
        if let Some(stored_ticket) = self.find_entry(claim.id).map(|entry| entry.ticket) {
            let previous_counter = self.data.counter;
            let is_raised = ticket > stored_ticket
                && (min_ticket..=max_ticket).contains(&ticket)
                && self.record_ticket(ticket);
            if is_raised || ticket < stored_ticket && self.has_mutation(Mutation::LowerTickets) {
                self.find_entry(claim.id)?.ticket = ticket;
            } else if ticket > stored_ticket {
                self.release_claim(claim.id);
            }
            if self.has_mutation(Mutation::SkipCounterUpdate) {
                self.data.counter = previous_counter;
            }
        }
        self.data.queue.entries.sort_by_key(|entry| entry.ticket);
        self.data.queue.renew(claim, Duration::from_micros(now));
        Some(self.get_status(claim.id, now))
    }

    pub(super) fn release_claim(&mut self, id: ClaimId) {
        self.data.queue.entries.retain(|entry| entry.id != id);
    }

    /// Returns the id and status of the first claim in the queue, which a notification reports.
    pub(super) fn get_first_claim(&mut self, now: u64) -> Option<(ClaimId, NodeStatus)> {
        self.advance_time(now)?;
        let id = self.data.queue.entries.first()?.id;
        Some((id, self.get_status(id, now)))
    }

    /// Expires claims and the counter. Returns the bounds of the ticket window, or `None` during
    /// the grace period.
    fn advance_time(&mut self, now: u64) -> Option<(u64, u64)> {
        let node_time = now + self.clock_offset;
        self.data.queue.expire(Duration::from_micros(now));
        let counter_ttl = match self.mutation {
            Some(Mutation::ExpireCounterEarly) => 0,
            _ => TICKET_WINDOW,
        };
        if self.data.counter + counter_ttl < node_time {
            (self.data.counter, self.data.issued_tickets) = (0, BTreeSet::new());
        }
        let min_ticket = match self.mutation {
            Some(Mutation::SkipLowerBound) => 0,
            _ => node_time - TICKET_WINDOW,
        };
        let max_ticket = match self.mutation {
            Some(Mutation::SkipUpperBound) => u64::MAX,
            _ => node_time + TICKET_WINDOW,
        };
        (now >= self.grace_end).then_some((min_ticket, max_ticket))
    }

    /// Raises the counter to `ticket`. Returns false if the node has issued `ticket` before.
    fn record_ticket(&mut self, ticket: u64) -> bool {
        self.data.counter = self.data.counter.max(ticket);
        self.data.issued_tickets.insert(ticket)
            || self.has_mutation(Mutation::AllowDuplicateTickets)
    }

    fn get_status(&self, id: ClaimId, now: u64) -> NodeStatus {
        let entries = &self.data.queue.entries;
        let Some(index) = entries.iter().position(|entry| entry.id == id) else {
            return NodeStatus::Absent;
        };
        let build_predecessor = |entry: &Entry| Predecessor {
            id: Some(entry.id),
            share: entry.share,
        };
        match self.data.queue.standing(id, Duration::from_micros(now)) {
            Standing::Held { ticket } => NodeStatus::Admitted {
                ticket,
                predecessors: entries[..index].iter().map(build_predecessor).collect(),
            },
            _ => NodeStatus::Blocked {
                ticket: entries[index].ticket,
                position: 1,
                poll_delay: Duration::ZERO,
                holder_ticket: entries[0].ticket,
            },
        }
    }

    fn find_entry(&mut self, id: ClaimId) -> Option<&mut Entry> {
        (self.data.queue.entries.iter_mut()).find(|entry| entry.id == id)
    }

    fn has_mutation(&self, mutation: Mutation) -> bool {
        self.mutation == Some(mutation)
    }
}
