//! One listing of a queue's children, and the claim statuses that it implies.
//!
//! A claim's predecessors can only be removed or raise their limits. A stale snapshot can therefore
//! report a holder as waiting, but never a waiter as holding.

use std::{collections::HashMap, time::Duration};

use leasehold_core::{
    Error, Result,
    backend::{ClaimId, Standing, line::count_holders},
};

use super::claim_node::ClaimNode;

#[derive(Clone, Debug, Default)]
pub(crate) struct QueueSnapshot {
    nodes: Vec<ClaimNode>,
    /// The index of the last node with each id. An earlier duplicate belongs to an expiring session.
    index_by_id: HashMap<ClaimId, usize>,
    holder_count: usize,
    /// The error for a child whose name could not be parsed, if there is one.
    parse_error: Option<Error>,
    /// The time from the listing to the earliest linger expiry.
    pub(crate) next_expiry_in: Option<Duration>,
}

impl QueueSnapshot {
    /// `nodes` must be in queue order. `server_time` is used only if a node is lingering.
    pub(crate) fn new(
        nodes: Vec<ClaimNode>,
        parse_error: Option<Error>,
        server_time: Duration,
    ) -> Self {
        let earliest_expiry = nodes.iter().filter_map(ClaimNode::linger_expiry).min();
        Self {
            index_by_id: nodes.iter().map(|node| node.id).zip(0..).collect(),
            holder_count: count_holders(nodes.iter().map(|node| node.share)),
            next_expiry_in: earliest_expiry.map(|expiry| expiry.saturating_sub(server_time)),
            nodes,
            parse_error,
        }
    }

    pub(crate) fn nodes(&self) -> &[ClaimNode] {
        &self.nodes
    }

    /// Returns an error if the queue has an unparsable child, whose effect on holders is unknown.
    pub(crate) fn validate_nodes(&self) -> Result<()> {
        self.parse_error.clone().map_or(Ok(()), Err)
    }

    /// Returns the node of claim `id`, unless the claim is absent or lingering.
    pub(crate) fn find_leased_node(&self, id: ClaimId) -> Option<&ClaimNode> {
        self.find_leased_index(id).map(|index| &self.nodes[index])
    }

    pub(crate) fn has_lingering_node(&self, id: ClaimId) -> bool {
        self.next_expiry_in.is_some()
            && (self.nodes.iter()).any(|node| node.id == id && node.is_lingering())
    }

    pub(crate) fn compute_status(&self, id: ClaimId, ticket: u64) -> Result<Standing> {
        self.validate_nodes()?;
        let Some(index) = self.find_leased_index(id) else {
            return Ok(Standing::Absent);
        };
        Ok(match index.checked_sub(self.holder_count) {
            None => Standing::Held { ticket },
            Some(waiter_index) => Standing::Waiting {
                behind: u32::try_from(waiter_index + 1).unwrap_or(u32::MAX),
                look_in: self.next_expiry_in,
            },
        })
    }

    /// Returns true if claim `id` is a holder once the nodes in `deleted_names` are removed.
    pub(crate) fn is_holder_without(&self, id: ClaimId, deleted_names: &[String]) -> bool {
        let is_retained = |node: &&ClaimNode| !deleted_names.contains(&node.name);
        self.find_leased_index(id).is_some_and(|index| {
            let prefix = self.nodes[..=index].iter().filter(is_retained);
            let holder_count = count_holders(prefix.clone().map(|node| node.share));
            self.parse_error.is_none()
                && is_retained(&&self.nodes[index])
                && holder_count == prefix.count()
        })
    }

    /// Returns the predecessors that waiter `id` must watch: the nearest set of nodes that blocks it
    /// while all of them exist, and the node before that set.
    ///
    /// When that extra node is deleted, the waiter rereads the queue and is usually the first
    /// waiter. The next deletion event then grants it the lock without another round trip.
    pub(crate) fn select_nodes_to_watch(&self, id: ClaimId) -> &[ClaimNode] {
        let Some(waiter_index) = self.find_leased_index(id) else {
            return &[];
        };
        let waiter_share = self.nodes[waiter_index].share;
        let (mut total_permits, mut min_limit) =
            (u64::from(waiter_share.permits), waiter_share.limit);
        for (index, node) in self.nodes[..waiter_index].iter().enumerate().rev() {
            total_permits += u64::from(node.share.permits);
            min_limit = min_limit.min(node.share.limit);
            if total_permits > min_limit.into() {
                let conflicts_directly = count_holders([node.share, waiter_share]) < 2;
                let end_index = if conflicts_directly {
                    index + 1
                } else {
                    waiter_index
                };
                return &self.nodes[index.saturating_sub(1)..end_index];
            }
        }
        &[]
    }

    fn find_leased_index(&self, id: ClaimId) -> Option<usize> {
        let index = *self.index_by_id.get(&id)?;
        (!self.nodes[index].is_lingering()).then_some(index)
    }
}

#[cfg(test)]
mod tests {
    use leasehold_core::backend::Share;
    use proptest::prelude::*;

    use super::*;
    use crate::layout::tests::build_seeded_config;

    fn build_snapshot(shares: &[Share]) -> QueueSnapshot {
        let nodes = (0..).zip(shares).map(|(index, share): (u128, &Share)| {
            let prefix = ClaimNode::build_name_prefix(ClaimId(index), *share);
            ClaimNode::parse_name(&format!("{prefix}{index:010}")).unwrap()
        });
        QueueSnapshot::new(nodes.collect(), None, Duration::ZERO)
    }

    fn list_watched_ids(snapshot: &QueueSnapshot, waiter_id: u128) -> Vec<u128> {
        let nodes = snapshot.select_nodes_to_watch(ClaimId(waiter_id));
        nodes.iter().map(|node| node.id.0).collect()
    }

    #[test]
    fn mutex_waiter_watches_two_predecessors_in_a_long_queue() {
        let snapshot = build_snapshot(&[Share::EXCLUSIVE; 100]);
        assert_eq!(list_watched_ids(&snapshot, 70), [68, 69]);
    }

    #[test]
    fn reader_watches_the_writer_and_no_other_reader() {
        let snapshot = build_snapshot(&[Share::EXCLUSIVE, Share::READ, Share::READ, Share::READ]);
        assert_eq!(list_watched_ids(&snapshot, 3), [0]);
    }

    fn generate_share() -> impl Strategy<Value = Share> {
        let semaphore_share = (1..4u32, 0..4u32).prop_map(|(permits, extra_permits)| Share {
            permits,
            limit: permits + extra_permits,
        });
        prop_oneof![Just(Share::EXCLUSIVE), Just(Share::READ), semaphore_share]
    }

    proptest! {
        #![proptest_config(build_seeded_config())]

        #[test]
        fn waiter_is_blocked_until_a_watched_node_is_deleted(
            shares in proptest::collection::vec(generate_share(), 1..9),
        ) {
            let snapshot = build_snapshot(&shares);
            for waiter in &snapshot.nodes[snapshot.holder_count..] {
                let watched_nodes = snapshot.select_nodes_to_watch(waiter.id);
                let other_nodes = snapshot.nodes.iter().filter(|node| *node != waiter);
                let unwatched_nodes = other_nodes.clone().filter(|node| !watched_nodes.contains(node));
                let unwatched_names = Vec::from_iter(unwatched_nodes.map(|node| node.name.clone()));
                let other_names = Vec::from_iter(other_nodes.map(|node| node.name.clone()));
                prop_assert!(!snapshot.is_holder_without(waiter.id, &unwatched_names));
                prop_assert!(snapshot.is_holder_without(waiter.id, &other_names));
            }
        }
    }
}
