//! The `release` operation, including lingers and the deletion of expired claims.

use std::{
    slice,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::{join, join_all};
use leasehold_core::{
    Name, Result,
    backend::{ClaimId, Release, group_by_key},
};
use zookeeper_client::CreateMode;

use super::{
    registry::{CachedNode, ClaimRecord},
    state::ClientState,
};
use crate::{
    connection::{
        RECONNECT_TIMEOUT, Session,
        bulk::{delete_node, delete_nodes, delete_nodes_atomically, read_data, split_into_chunks},
        queue_reader::{read_queue, read_queues},
    },
    layout::{claim_node::ClaimNode, snapshot::QueueSnapshot},
};

struct PendingRelease<'a> {
    session: Arc<Session>,
    name: &'a Name,
    id: ClaimId,
    mode: ReleaseMode,
    /// `None` for another client's claim.
    record: Option<&'a ClaimRecord>,
    result: &'a mut Result<bool>,
}

#[derive(Clone, Copy, PartialEq)]
enum ReleaseMode {
    Immediate,
    Linger(Duration),
    /// The lease has expired. A lingering node has no lease, so this mode does not delete it.
    Expired,
}

/// The nodes that a release deleted or replaced.
#[derive(Clone, Copy, PartialEq)]
enum ReleaseOutcome {
    NotFound,
    ClaimRemoved,
    ClaimAndQueueRemoved,
}

impl From<bool> for ReleaseOutcome {
    fn from(is_removed: bool) -> Self {
        if is_removed {
            Self::ClaimRemoved
        } else {
            Self::NotFound
        }
    }
}

impl<'a> PendingRelease<'a> {
    /// Returns the cached node, unless the release has a linger and must replace the node.
    fn get_node_to_delete(&self) -> Option<&'a CachedNode> {
        match self.mode {
            ReleaseMode::Linger(_) => None,
            ReleaseMode::Immediate | ReleaseMode::Expired => self.record?.node.as_ref(),
        }
    }

    fn should_delete_queue(&self) -> bool {
        (self.get_node_to_delete()).is_some_and(|node| node.deletes_queue)
    }

    /// Stores the result, and updates `state` if `outcome` is not an error.
    fn record_outcome(&mut self, state: &ClientState, outcome: Result<ReleaseOutcome>) {
        if let Ok(outcome) = outcome {
            if let Some(record) = self.record {
                state.claims.remove_deleted_claim(record);
            }
            if outcome == ReleaseOutcome::ClaimAndQueueRemoved {
                state.deleted_queues.lock().insert(self.name.clone());
            } else {
                state.record_recent_queues([self.name]);
            }
            if matches!(self.mode, ReleaseMode::Linger(_)) {
                state.has_used_linger.store(true, Relaxed);
            }
        }
        let is_expired = self.mode == ReleaseMode::Expired;
        *self.result = outcome.map(|outcome| outcome != ReleaseOutcome::NotFound && !is_expired);
    }
}

pub(crate) async fn release_claims(state: &ClientState, releases: &[Release]) -> Vec<Result<bool>> {
    let records = Vec::from_iter(
        (releases.iter()).map(|release| state.claims.begin_release(&release.claim, release.linger)),
    );
    let mut results = vec![Ok(false); releases.len()];
    // The session for the claims of other clients, obtained at most once.
    let mut fallback_session = None;
    let mut pending_releases = Vec::with_capacity(releases.len());
    for ((release, record), result) in releases.iter().zip(&records).zip(&mut results) {
        let session = match (record, &fallback_session) {
            (Some(record), _) => Ok(Arc::clone(&record.session)),
            (None, Some(session)) => Result::clone(session),
            (None, None) => fallback_session
                .insert(Box::pin(state.sessions.get_session()).await)
                .clone(),
        };
        let mode = match release.linger {
            _ if record.as_ref().is_some_and(|record| record.is_expired) => ReleaseMode::Expired,
            Duration::ZERO => ReleaseMode::Immediate,
            linger => ReleaseMode::Linger(linger),
        };
        match session {
            Ok(session) => pending_releases.push(PendingRelease {
                session,
                name: &release.claim.name,
                id: release.claim.id,
                mode,
                record: record.as_ref(),
                result,
            }),
            Err(error) => *result = Err(error),
        }
    }
    execute_releases(state, pending_releases).await;
    results
}

/// Deletes the nodes of expired claims. A claim whose deletion fails stays registered for a retry.
pub(super) async fn release_expired_claims(state: &ClientState) {
    let records = (state.claims).collect_expired_claims(state.sessions.config.ttl);
    let mut results = vec![Ok(false); records.len()];
    let releases = (records.iter().zip(&mut results)).map(|(record, result)| PendingRelease {
        session: Arc::clone(&record.session),
        name: &record.name,
        id: record.id,
        mode: ReleaseMode::Expired,
        record: Some(record),
        result,
    });
    execute_releases(state, Vec::from_iter(releases)).await;
}

async fn execute_releases(state: &ClientState, releases: Vec<PendingRelease<'_>>) {
    let groups = group_by_key(releases, |release| Arc::clone(&release.session));
    let mut session_futures = Vec::with_capacity(groups.len());
    for (session, group) in groups {
        let mut releases = Vec::from_iter(group.into_iter().map(|(_, release)| release));
        session_futures.push(async move {
            if let Err(error) = release_in_session(state, &session, &mut releases).await {
                for release in releases {
                    // The nodes of a terminated session are deleted with it, so the result for
                    // this client's claims stays `Ok(false)`.
                    if release.record.is_none() || !session.is_terminated() {
                        *release.result = Err(error.clone());
                    }
                }
            }
        });
    }
    join_all(session_futures).await;
}

/// Deletes cached nodes by path, and searches their queues for the other claims. On an error,
/// `releases` contains only the releases to which the error applies.
async fn release_in_session(
    state: &ClientState,
    session: &Session,
    releases: &mut Vec<PendingRelease<'_>>,
) -> Result<()> {
    session.wait_until_connected(RECONNECT_TIMEOUT).await?;
    let mut cached_releases = Vec::with_capacity(releases.len());
    let mut unresolved_releases = Vec::new();
    for release in releases.drain(..) {
        match release.get_node_to_delete() {
            Some(node) => {
                let path = session.layout.build_claim_path(release.name, &node.name);
                cached_releases.push((path, release));
            }
            None => unresolved_releases.push(release),
        }
    }
    let mut outcomes = Vec::with_capacity(cached_releases.len());
    for chunk in split_into_chunks(&cached_releases, |(path, _)| 2 * path.len()) {
        outcomes.extend(delete_cached_nodes(session, chunk).await);
    }
    for ((_, mut release), outcome) in cached_releases.into_iter().zip(outcomes) {
        match outcome {
            Ok(ReleaseOutcome::NotFound) => unresolved_releases.push(release),
            outcome => release.record_outcome(state, outcome),
        }
    }
    *releases = unresolved_releases;
    if !releases.is_empty() {
        Box::pin(release_by_claim_id(state, session, releases)).await?;
    }
    Ok(())
}

/// Deletes the claim nodes in `chunk`, which must fit in one request.
///
/// The same transaction deletes the queue nodes that these claims created. That saves a sweep, and
/// lets the next claim acquire without a read. If one of those queues has another child, the
/// transaction aborts and a second one deletes only the claim nodes.
async fn delete_cached_nodes(
    session: &Session,
    chunk: &[(String, PendingRelease<'_>)],
) -> Vec<Result<ReleaseOutcome>> {
    let claim_paths = chunk.iter().map(|(path, _)| path.as_str());
    let queue_paths = (chunk.iter())
        .filter(|(_, release)| release.should_delete_queue())
        .filter_map(|(path, _)| Some(path.rsplit_once('/')?.0));
    let paths = Vec::from_iter(claim_paths.chain(queue_paths));
    if paths.len() > chunk.len() {
        match delete_nodes_atomically(session, &paths).await {
            Ok(true) => {
                return Vec::from_iter(chunk.iter().map(|(_, release)| {
                    Ok(match release.should_delete_queue() {
                        true => ReleaseOutcome::ClaimAndQueueRemoved,
                        false => ReleaseOutcome::ClaimRemoved,
                    })
                }));
            }
            Ok(false) => {}
            Err(error) => return vec![Err(error); chunk.len()],
        }
    }
    let results = delete_nodes(session, &paths[..chunk.len()]).await;
    Vec::from_iter((results.into_iter()).map(|result| result.map(ReleaseOutcome::from)))
}

/// Reads the queues of `releases`, and deletes or replaces the node with each claim id.
async fn release_by_claim_id(
    state: &ClientState,
    session: &Session,
    releases: &mut [PendingRelease<'_>],
) -> Result<()> {
    let names = Vec::from_iter(releases.iter().map(|release| release.name));
    // The clock write is ordered after every in-flight create, so the read observes those nodes.
    let (commit, snapshots) = join(session.write_clock(), read_queues(session, names)).await;
    let (server_time, snapshots) = (commit?.server_time, &snapshots);
    let mut release_futures = Vec::with_capacity(releases.len());
    for release in releases {
        release_futures.push(async move {
            let result = match snapshots.get(release.name) {
                Ok(snapshot) => release_node(session, release, snapshot, server_time).await,
                Err(error) => Err(error),
            };
            release.record_outcome(state, result.map(ReleaseOutcome::from));
        });
    }
    join_all(release_futures).await;
    Ok(())
}

/// Deletes or replaces the node of `release`, and retries if the node is replaced concurrently.
/// Returns false if the queue has no such node.
async fn release_node(
    session: &Session,
    release: &PendingRelease<'_>,
    mut snapshot: Arc<QueueSnapshot>,
    server_time: Duration,
) -> Result<bool> {
    let name = release.name;
    let is_target = |node: &&ClaimNode| {
        node.id == release.id && !(release.mode == ReleaseMode::Expired && node.is_lingering())
    };
    while let Some(node) = snapshot.nodes().iter().rfind(is_target) {
        let is_released = match release.mode {
            ReleaseMode::Immediate | ReleaseMode::Expired => {
                delete_node(session, &session.layout.build_claim_path(name, &node.name)).await?
            }
            ReleaseMode::Linger(linger) => {
                // The extra millisecond compensates for the truncation of `server_time`.
                let expires_at = server_time
                    .saturating_add(linger)
                    .saturating_add(Duration::from_millis(1));
                start_linger(session, name, node, expires_at).await?
            }
        };
        if is_released {
            return Ok(true);
        }
        snapshot = read_queue(session, name).await?;
    }
    Ok(false)
}

/// Replaces `node` with a persistent node that lingers until the server time `expires_at`.
/// Returns false if `node` was deleted.
async fn start_linger(
    session: &Session,
    name: &Name,
    node: &ClaimNode,
    expires_at: Duration,
) -> Result<bool> {
    let old_path = session.layout.build_claim_path(name, &node.name);
    let mut read_results = read_data(session, slice::from_ref(&old_path)).await;
    let Some((label, stat)) = read_results.remove(0)? else {
        return Ok(false);
    };
    let ticket = node.resolve_ticket(session.validate_zxid(stat.czxid)?);
    let new_name = node.build_replacement_name(node.share, ticket, Some(expires_at));
    let new_path = session.layout.build_claim_path(name, &new_name);
    session
        .replace_node(&old_path, &new_path, &label, CreateMode::Persistent)
        .await
}
