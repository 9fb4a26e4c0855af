//! The `renew` operation, including downgrades.
//!
//! The session implements the lease. A batch therefore needs one write, which proves that the leader
//! has not expired the session, followed by reads that confirm that each claim's node exists.

use std::{slice, sync::Arc, time::Duration};

use futures_util::future::{join, join_all};
use leasehold_core::{
    Result,
    backend::{Claim, Share, Standing, group_by_key},
};
use zookeeper_client::CreateMode;

use super::{
    registry::{CachedNode, ClaimRecord},
    state::ClientState,
};
use crate::{
    connection::{
        Session,
        bulk::{list_children, read_data},
        queue_reader::{read_queue, read_queues},
    },
    layout::{claim_node::ClaimNode, snapshot::QueueSnapshot},
    response::ClaimResponse,
};

struct PendingRenewal<'a> {
    claim: &'a Claim,
    record: ClaimRecord,
    response: &'a mut Result<ClaimResponse>,
}

impl PendingRenewal<'_> {
    /// Returns the cached node if the claim is a holder and needs no downgrade. An existence check
    /// on that node is then sufficient.
    fn get_holder_node(&self) -> Option<&CachedNode> {
        let node = self.record.node.as_ref();
        node.filter(|node| node.is_holder && node.limit >= self.claim.share.limit)
    }
}

/// Renews `claims`, after waiting up to `reconnect_timeout` for a disconnected session.
pub(crate) async fn renew_claims(
    state: &ClientState,
    claims: &[&Claim],
    reconnect_timeout: Duration,
) -> Vec<Result<ClaimResponse>> {
    let mut responses = vec![Ok(ClaimResponse::ABSENT); claims.len()];
    let live_renewals = (claims.iter().zip(&mut responses)).filter_map(|(&claim, response)| {
        Some(PendingRenewal {
            claim,
            record: state.claims.extend_lease(claim)?,
            response,
        })
    });
    let groups = group_by_key(live_renewals, |renewal| Arc::clone(&renewal.record.session));
    let mut session_futures = Vec::with_capacity(groups.len());
    for (session, group) in groups {
        let mut renewals = Vec::from_iter(group.into_iter().map(|(_, renewal)| renewal));
        session_futures.push(async move {
            // If the session has terminated, its claims keep the default response, `Absent`.
            if let Err(error) =
                renew_in_session(state, &session, &mut renewals, reconnect_timeout).await
                && !session.is_terminated()
            {
                for renewal in renewals {
                    *renewal.response = Err(error.clone());
                }
            }
        });
    }
    join_all(session_futures).await;
    responses
}

async fn renew_in_session(
    state: &ClientState,
    session: &Session,
    renewals: &mut [PendingRenewal<'_>],
    reconnect_timeout: Duration,
) -> Result<()> {
    session.wait_until_connected(reconnect_timeout).await?;
    let holder_paths = Vec::from_iter(renewals.iter().filter_map(|renewal| {
        let node = renewal.get_holder_node()?;
        Some((session.layout).build_claim_path(&renewal.claim.name, &node.name))
    }));
    // Of the reads that a multi request supports, `getChildren` has the smallest response.
    let (commit, listings) =
        join(session.write_clock(), list_children(session, &holder_paths)).await;
    let (commit, mut listings) = (commit?, listings.into_iter());

    let mut unresolved_renewals = Vec::new();
    for renewal in renewals {
        let ticket = renewal.get_holder_node().map(|node| node.ticket);
        match ticket.and_then(|ticket| Some((ticket, listings.next()?))) {
            Some((ticket, Ok(Some(_)))) => {
                *renewal.response = Ok(ClaimResponse::new(Standing::Held { ticket }, commit.lease));
            }
            Some((_, Err(error))) => *renewal.response = Err(error),
            // A missing node may have been replaced by a request whose response was lost.
            Some((_, Ok(None))) | None => unresolved_renewals.push(renewal),
        }
    }
    let names = Vec::from_iter((unresolved_renewals.iter()).map(|renewal| &renewal.claim.name));
    let snapshots = &read_queues(session, names).await;
    let mut status_futures = Vec::with_capacity(unresolved_renewals.len());
    for renewal in unresolved_renewals {
        status_futures.push(async move {
            let (claim, record) = (renewal.claim, &renewal.record);
            let status =
                async { resolve_status(state, claim, record, snapshots.get(&claim.name)?).await };
            *renewal.response = status
                .await
                .map(|status| ClaimResponse::new(status, commit.lease));
        });
    }
    join_all(status_futures).await;
    Ok(())
}

/// Returns the status of `claim`, after downgrading its node if the claim's limit has increased.
///
/// `snapshot` must have been read after every earlier request for `claim`.
async fn resolve_status(
    state: &ClientState,
    claim: &Claim,
    record: &ClaimRecord,
    mut snapshot: Arc<QueueSnapshot>,
) -> Result<Standing> {
    let session = &record.session;
    while let Some(node) = snapshot.find_leased_node(claim.id) {
        let path = session.layout.build_claim_path(&claim.name, &node.name);
        let ticket = match &record.node {
            Some(cached_node) => Some(cached_node.ticket),
            None => match read_data(session, slice::from_ref(&path)).await.remove(0)? {
                // The node belongs to an earlier session, which is about to expire.
                Some((_, stat)) if stat.ephemeral_owner != session.id() => break,
                Some((_, stat)) => Some(node.resolve_ticket(session.validate_zxid(stat.czxid)?)),
                None => None,
            },
        };
        if let Some(ticket) = ticket {
            if node.share.limit >= claim.share.limit {
                let cached_node = CachedNode {
                    name: node.name.as_str().into(),
                    ticket,
                    limit: node.share.limit,
                    is_holder: false,
                    deletes_queue: false,
                };
                return state.update_claim_status(session, claim, cached_node, &snapshot);
            }
            downgrade_node(session, claim, node, ticket).await?;
        }
        snapshot = read_queue(session, &claim.name).await?;
    }
    state.claims.remove_deleted_claim(record);
    state.record_recent_queues([&claim.name]);
    Ok(Standing::Absent)
}

/// Replaces `node` with a node that has the limit of `claim`. Returns false if `node` was deleted.
async fn downgrade_node(
    session: &Session,
    claim: &Claim,
    node: &ClaimNode,
    ticket: u64,
) -> Result<bool> {
    let share = Share {
        limit: claim.share.limit,
        ..node.share
    };
    let new_name = node.build_replacement_name(share, ticket, None);
    let old_path = session.layout.build_claim_path(&claim.name, &node.name);
    let new_path = session.layout.build_claim_path(&claim.name, &new_name);
    let label = claim.label.stored().as_bytes();
    session
        .replace_node(&old_path, &new_path, label, CreateMode::Ephemeral)
        .await
}
