//! Reads queues into snapshots, and deletes the expired lingering nodes that they contain.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use leasehold_core::{Name, Result};

use super::{
    bulk::{delete_nodes, list_children, read_data},
    session::Session,
};
use crate::layout::{
    claim_node::{ClaimNode, ParseError},
    snapshot::QueueSnapshot,
};

/// The result of [`read_queues`] for each lock name.
pub(crate) struct QueueSnapshots(HashMap<Name, Result<Arc<QueueSnapshot>>>);

impl QueueSnapshots {
    /// Returns the result for `name`, or an empty snapshot if `name` was not read.
    pub(crate) fn get(&self, name: &Name) -> Result<Arc<QueueSnapshot>> {
        let snapshot = self.0.get(name).cloned().transpose()?;
        Ok(snapshot.unwrap_or_default())
    }
}

pub(crate) async fn read_queue(session: &Session, name: &Name) -> Result<Arc<QueueSnapshot>> {
    read_queues(session, vec![name]).await.get(name)
}

/// Reads the queue of each distinct name in `names` once.
pub(crate) async fn read_queues(session: &Session, mut names: Vec<&Name>) -> QueueSnapshots {
    names.sort_unstable();
    names.dedup();
    let paths = Vec::from_iter((names.iter()).map(|name| session.layout.build_queue_path(name)));
    let listings = list_children(session, &paths).await;
    let mut snapshots = HashMap::with_capacity(names.len());
    let mut cached_server_time = None;
    for ((name, path), listing) in names.into_iter().zip(&paths).zip(listings) {
        let snapshot = match listing {
            Ok(node_names) => {
                let node_names = node_names.unwrap_or_default();
                build_snapshot(session, path, &node_names, &mut cached_server_time).await
            }
            Err(error) => Err(error),
        };
        snapshots.insert(name.clone(), snapshot);
    }
    QueueSnapshots(snapshots)
}

/// Parses and sorts `node_names`. Fills `cached_server_time` if it is `None` and a node is lingering.
async fn build_snapshot(
    session: &Session,
    queue_path: &str,
    node_names: &[String],
    cached_server_time: &mut Option<Duration>,
) -> Result<Arc<QueueSnapshot>> {
    let endpoint = &session.endpoint;
    let build_path = |node_name: &str| format!("{queue_path}/{node_name}");
    let (mut nodes, mut parse_error) = (Vec::with_capacity(node_names.len()), None);
    for node_name in node_names {
        match ClaimNode::parse_name(node_name) {
            Ok(node) => nodes.push(node),
            Err(ParseError::ForeignNode) => {
                parse_error = Some(endpoint.build_foreign_data_error(&build_path(node_name)));
            }
            Err(ParseError::UnsupportedVersion(version)) => {
                let path = build_path(node_name);
                parse_error = Some(endpoint.build_layout_version_error(&path, version));
            }
        }
    }
    if cached_server_time.is_none() && nodes.iter().any(ClaimNode::is_lingering) {
        *cached_server_time = Some(Box::pin(session.write_clock()).await?.server_time);
    }
    let server_time = cached_server_time.unwrap_or_default();

    // An expired lingering node is excluded only after its deletion, so that all clients compute
    // the same holders.
    let is_expired =
        |node: &ClaimNode| (node.linger_expiry()).is_some_and(|expiry| expiry <= server_time);
    let expired_nodes = nodes.iter().filter(|node| is_expired(node));
    let expired_paths = Vec::from_iter(expired_nodes.map(|node| build_path(&node.name)));
    if !expired_paths.is_empty() {
        let delete_results = Box::pin(delete_nodes(session, &expired_paths)).await;
        if Result::<Vec<_>>::from_iter(delete_results)?.contains(&false) {
            return reread_queue(session, queue_path).await;
        }
        nodes.retain(|node| !is_expired(node));
    }

    nodes.sort_unstable_by_key(|node| node.sequence_number);
    // After the sequence counter overflows, the server assigns `i32::MAX` repeatedly or negative
    // numbers, so the nodes must be sorted by ticket.
    let has_overflowed = |node: &ClaimNode| !(0..i32::MAX).contains(&node.sequence_number);
    if nodes.len() > 1 && nodes.iter().any(has_overflowed) {
        let paths = Vec::from_iter(nodes.iter().map(|node| build_path(&node.name)));
        let read_results = Box::pin(read_data(session, &paths)).await;
        let mut nodes_by_ticket = Vec::with_capacity(nodes.len());
        for (node, read_result) in nodes.into_iter().zip(read_results) {
            let Some((_, stat)) = read_result? else {
                return reread_queue(session, queue_path).await;
            };
            let ticket = node.resolve_ticket(session.validate_zxid(stat.czxid)?);
            nodes_by_ticket.push((ticket, node));
        }
        nodes_by_ticket.sort_unstable_by_key(|(ticket, _)| *ticket);
        nodes = nodes_by_ticket.into_iter().map(|(_, node)| node).collect();
    }
    Ok(Arc::new(QueueSnapshot::new(
        nodes,
        parse_error,
        server_time,
    )))
}

/// Reads `queue_path` again after a listed node was deleted, because that node may have a replacement.
fn reread_queue<'a>(
    session: &'a Session,
    queue_path: &'a str,
) -> BoxFuture<'a, Result<Arc<QueueSnapshot>>> {
    Box::pin(async move {
        let mut listings = list_children(session, &[queue_path.to_owned()]).await;
        let node_names = listings.remove(0)?.unwrap_or_default();
        build_snapshot(session, queue_path, &node_names, &mut None).await
    })
}
