//! Combines the nodes' statuses of one claim into a decision. No I/O and no clock.
//!
//! Consider two claims, and a node that is in the quorums of both. The claim with the higher ticket
//! set that node's counter before it read the node's queue. The other claim was therefore already
//! in that queue, or it arrived later and cannot be stored there at its own, lower ticket. A claim
//! that reads the queues of a quorum, each at its final ticket, has thus read every claim that can
//! hold ahead of it.

#[cfg(test)]
mod tests;

use std::{collections::HashMap, time::Duration};

use leasehold_core::backend::{Share, Standing, line::count_holders};

use super::status::{NodeStatus, Predecessor};

/// The poll interval of a claim that each node admits, but the union of their queues does not. No
/// node stores it as a waiter, so no node will publish a notification for it.
const UNRESOLVED_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// One node's response for one claim in one round.
#[derive(Clone, Copy, Debug)]
pub(super) enum Vote<'a> {
    Pending,
    Failed,
    Received(&'a NodeStatus),
}

impl<'a> Vote<'a> {
    fn status(self) -> Option<&'a NodeStatus> {
        match self {
            Self::Received(status) => Some(status),
            Self::Pending | Self::Failed => None,
        }
    }
}

/// The decision that follows from a round's votes so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    /// More votes are required.
    Pending,
    /// Some nodes store the claim at a lower ticket, so a confirm round must raise it.
    RaiseTicket,
    /// The claim has this status. Unless it is `Absent`, this round renewed it on a quorum.
    Final(Standing),
    /// Too many nodes failed.
    NoQuorum,
}

pub(super) fn compute_quorum_size(node_count: usize) -> usize {
    node_count / 2 + 1
}

/// The state that a client has accumulated for one of its claims.
#[derive(Clone, Debug)]
pub(super) struct QuorumState {
    share: Share,
    /// The final ticket, which the first quorum determines.
    ticket: Option<u64>,
    /// The ticket and the predecessors on each node that has admitted the claim. A predecessor
    /// list can only shrink, so a stale list is safe to use.
    admissions: Vec<Option<(u64, Vec<Predecessor>)>>,
    is_held: bool,
}

impl QuorumState {
    pub(super) fn new(share: Share, node_count: usize) -> Self {
        Self {
            share,
            ticket: None,
            admissions: vec![None; node_count],
            is_held: false,
        }
    }

    pub(super) fn ticket(&self) -> Option<u64> {
        self.ticket
    }

    /// Returns true if the claim is proven to hold. The value never reverts to false, because a
    /// node outside the granting quorum cannot revoke a hold.
    pub(super) fn is_held(&self) -> bool {
        self.is_held
    }

    /// Records a node's `status` from any round or notification, regardless of its age.
    pub(super) fn record_status(&mut self, node_index: usize, status: &NodeStatus) {
        let NodeStatus::Admitted {
            ticket,
            predecessors,
        } = status
        else {
            return;
        };
        let admission = &mut self.admissions[node_index];
        let is_newer = (admission.as_ref()).is_none_or(|(stored_ticket, stored_predecessors)| {
            (stored_ticket, predecessors.len()) <= (ticket, stored_predecessors.len())
        });
        if is_newer && !self.is_held {
            *admission = Some((*ticket, predecessors.clone()));
            self.update_hold();
        }
    }

    /// Evaluates a round's `votes` so far. `sent_ticket` is the request's ticket in a confirm round,
    /// and `None` in a propose round.
    pub(super) fn evaluate_votes(&mut self, votes: &[Vote], sent_ticket: Option<u64>) -> Decision {
        let quorum_size = compute_quorum_size(votes.len());
        for (node_index, vote) in votes.iter().enumerate() {
            if let Vote::Received(status) = vote {
                self.record_status(node_index, status);
            }
        }
        let statuses = votes.iter().filter_map(|vote| vote.status());
        let node_tickets = statuses.clone().filter_map(NodeStatus::ticket);
        let mut usable_count = node_tickets.clone().count();
        if self.ticket.is_none() && usable_count >= quorum_size {
            self.ticket = node_tickets.clone().max();
            self.update_hold();
        }
        if let Some(ticket) = self.ticket {
            let matching_statuses =
                (statuses.clone()).filter(|status| status.ticket() == Some(ticket));
            if matching_statuses.clone().count() >= quorum_size {
                return Decision::Final(self.merge_statuses(ticket, matching_statuses));
            }
            // A node cannot count if it has a higher ticket, or if it has rejected the raise.
            let is_usable = |&node_ticket: &u64| {
                node_ticket == ticket || node_ticket < ticket && sent_ticket != Some(ticket)
            };
            usable_count = node_tickets.filter(is_usable).count();
            if usable_count >= quorum_size {
                return Decision::RaiseTicket;
            }
        }
        let response_count = statuses.count();
        let pending_count = (votes.iter())
            .filter(|vote| matches!(vote, Vote::Pending))
            .count();
        let failure_count = votes.len() - response_count - pending_count;
        if usable_count + pending_count >= quorum_size {
            Decision::Pending
        } else if usable_count + pending_count + failure_count < quorum_size {
            Decision::Final(Standing::Absent)
        } else if !self.is_held && response_count >= quorum_size {
            // The claim cannot hold until a failed node recovers, and would block its successors.
            Decision::Final(Standing::Absent)
        } else if response_count + pending_count >= quorum_size && pending_count > 0 {
            Decision::Pending
        } else {
            Decision::NoQuorum
        }
    }

    /// Returns true if the claim may be waiting only because concurrent claims do not have their
    /// final tickets yet. If non-waiting claims failed in that state, all of them could fail.
    pub(super) fn is_racing(&self, votes: &[Vote]) -> bool {
        let holder_tickets = votes.iter().filter_map(|vote| match vote {
            Vote::Received(NodeStatus::Blocked { holder_ticket, .. }) => Some(*holder_ticket),
            _ => None,
        });
        let has_quorum = |candidate| {
            let matching_tickets = holder_tickets.clone().filter(|&ticket| ticket == candidate);
            matching_tickets.count() >= compute_quorum_size(votes.len())
        };
        self.admissions.iter().any(Option::is_some) || !holder_tickets.clone().any(has_quorum)
    }

    /// Returns true if a quorum has admitted the claim, but it is not proven to hold.
    pub(super) fn is_unresolved(&self) -> bool {
        let quorum_size = compute_quorum_size(self.admissions.len());
        !self.is_held && self.select_predecessor_lists().count() >= quorum_size
    }

    /// Merges the `statuses` of the nodes that store the claim at its final `ticket`.
    fn merge_statuses<'a>(
        &self,
        ticket: u64,
        statuses: impl Iterator<Item = &'a NodeStatus>,
    ) -> Standing {
        if self.is_held {
            return Standing::Held { ticket };
        }
        let mut max_position = 1;
        let mut min_delay = self.is_unresolved().then_some(UNRESOLVED_POLL_INTERVAL);
        for status in statuses {
            if let NodeStatus::Blocked {
                position,
                poll_delay,
                ..
            } = *status
            {
                max_position = max_position.max(position);
                min_delay = Some(min_delay.map_or(poll_delay, |delay| delay.min(poll_delay)));
            }
        }
        Standing::Waiting {
            behind: max_position,
            look_in: min_delay,
        }
    }

    /// Returns the predecessors on each node that has admitted the claim at its final ticket.
    fn select_predecessor_lists(&self) -> impl Iterator<Item = &[Predecessor]> {
        (self.admissions.iter().flatten())
            .filter(|(ticket, _)| Some(*ticket) == self.ticket)
            .map(|(_, predecessors)| predecessors.as_slice())
    }

    /// Marks the claim as held if it satisfies the admission rule in the union of the queues of
    /// any one quorum.
    fn update_hold(&mut self) {
        if !self.is_unresolved() {
            return;
        }
        let quorum_size = compute_quorum_size(self.admissions.len());
        let empty_lists = (self.select_predecessor_lists()).filter(|list| list.is_empty());
        if empty_lists.count() >= quorum_size || self.is_admitted_by_any_union(quorum_size) {
            self.is_held = true;
            self.admissions.fill(None);
        }
    }

    fn is_admitted_by_any_union(&self, quorum_size: usize) -> bool {
        let lists = Vec::from_iter(self.select_predecessor_lists());
        let is_admitted = |node_mask: u32| {
            let predecessors = (lists.iter().enumerate())
                .filter(|(index, _)| node_mask & (1 << index) != 0)
                .flat_map(|(_, list)| *list);
            let (mut shares_by_id, mut shares) = (HashMap::new(), vec![self.share]);
            for Predecessor { id, share } in predecessors {
                match id {
                    // Copies differ in their limit only after a downgrade, so either one is safe.
                    Some(id) => drop(shares_by_id.insert(id, *share)),
                    None => shares.push(*share),
                }
            }
            shares.extend(shares_by_id.into_values());
            count_holders(shares.iter().copied()) == shares.len()
        };
        (0..1_u32 << lists.len())
            .filter(|node_mask| node_mask.count_ones() as usize == quorum_size)
            .any(is_admitted)
    }
}
