//! Validates the namespace node, and creates the namespace's fixed nodes if they are missing.
//!
//! ZooKeeper persists every committed write, so a server restart starts no grace period. The marker
//! in the namespace node contains only the layout version.

use futures_util::future::BoxFuture;
use leasehold_core::Result;
use zookeeper_client::{self as zk, Acl, Acls, CreateMode};

use crate::{connection::Session, layout::LAYOUT_VERSION};

const MARKER_PREFIX: &str = "leasehold/";
const MAX_ATTEMPTS: usize = 8;

/// Initializes the namespace, and returns the ACL for new nodes.
///
/// That ACL is a copy of the namespace node's, because ZooKeeper ACLs are not inherited and every
/// user of a namespace needs access to the other users' nodes.
pub(crate) fn initialize_namespace(session: &Session) -> BoxFuture<'_, Result<Vec<Acl>>> {
    Box::pin(async move {
        let namespace_path = &session.layout.namespace_path;
        for _ in 0..MAX_ATTEMPTS {
            match try_initialize_namespace(session).await {
                Ok(result) => return result,
                // A concurrent initialization caused the conflict. The next attempt reads its result.
                Err(zk::Error::NodeExists | zk::Error::NoNode | zk::Error::BadVersion) => {}
                Err(error) => return Err(session.endpoint.convert_error(error, namespace_path)),
            }
        }
        Err(session.endpoint.build_contention_error(namespace_path))
    })
}

/// Makes one attempt. The outer error is the driver's, and the inner error reports an invalid marker.
async fn try_initialize_namespace(session: &Session) -> Result<Result<Vec<Acl>>, zk::Error> {
    let (client, layout, endpoint) = (&session.client, &session.layout, &session.endpoint);
    let namespace_path = &layout.namespace_path;
    let (sync_result, data_result, acl_result, children_result) = tokio::join!(
        session.await_response(client.sync(namespace_path)),
        session.await_response(client.get_data(namespace_path)),
        session.await_response(client.get_acl(namespace_path)),
        session.await_response(client.list_children(namespace_path)),
    );
    sync_result?;
    if data_result == Err(zk::Error::NoNode) {
        let options = session.build_create_options(CreateMode::Persistent);
        let response = client.mkdir(namespace_path, &options);
        session.await_response(response).await?;
    }
    let ((marker, stat), (acls, _), children) = (data_result?, acl_result?, children_result?);
    let acls = replace_redacted_acls(acls);

    let mut transaction = client.new_multi_writer();
    match marker.strip_prefix(MARKER_PREFIX.as_bytes()) {
        Some(version) if version == LAYOUT_VERSION.as_bytes() => {}
        Some(version) => {
            let version = String::from_utf8_lossy(version);
            let error = endpoint.build_layout_version_error(namespace_path, &version);
            return Ok(Err(error));
        }
        None if marker.is_empty() => {
            let new_marker = [MARKER_PREFIX, LAYOUT_VERSION].concat();
            transaction.add_set_data(namespace_path, new_marker.as_bytes(), Some(stat.version))?;
        }
        None => return Ok(Err(endpoint.build_foreign_data_error(namespace_path))),
    }
    let mut existing_paths =
        Vec::from_iter((children.iter()).map(|child| format!("{namespace_path}/{child}")));
    existing_paths.sort_unstable();
    let bucket_paths = (0..=u8::MAX).map(|bucket| layout.build_bucket_path(bucket));
    let options = CreateMode::Persistent.with_acls(Acls::new(&acls));
    for path in bucket_paths.chain([layout.clock_path.clone()]) {
        if existing_paths.binary_search(&path).is_err() {
            transaction.add_create(&path, &[], &options)?;
        }
    }
    session.await_response(transaction.commit()).await?;
    Ok(Ok(acls))
}

/// Replaces the redacted `digest` entries of `acls` with one entry for this client's identity.
///
/// The server redacts password hashes for a client without the admin permission, so that client
/// cannot copy those entries.
fn replace_redacted_acls(mut acls: Vec<Acl>) -> Vec<Acl> {
    let is_redacted = |acl: &Acl| acl.scheme() == "digest" && acl.id().ends_with(":x");
    if acls.iter().any(is_redacted) {
        acls.retain(|acl| !is_redacted(acl));
        acls.extend_from_slice(&Acls::creator_all());
    }
    acls
}
