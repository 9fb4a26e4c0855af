//! Bulk reads and deletes, split into requests of bounded size. Each path has its own result.

use futures_util::future::join_all;
use leasehold_core::Result;
use zookeeper_client::{self as zk, MultiReadResult, MultiReader, MultiWriteError, Stat};

use super::session::Session;

/// The maximum size of the paths and data in one request. A server disconnects at 1 MiB.
const MAX_REQUEST_BYTES: usize = 256 * 1024;
/// The maximum number of nodes in one request, which blocks other requests while it is processed.
const MAX_REQUEST_NODES: usize = 512;

/// Deletes each of `paths`. A result is false if the node does not exist or has children.
pub(crate) async fn delete_nodes(
    session: &Session,
    paths: &[impl AsRef<str>],
) -> Vec<Result<bool>> {
    if let [path] = paths {
        return vec![delete_node(session, path.as_ref()).await];
    }
    let mut results = Vec::with_capacity(paths.len());
    for chunk in split_into_chunks(paths, |path| path.as_ref().len()) {
        match delete_nodes_atomically(session, chunk).await {
            Ok(true) => results.extend(chunk.iter().map(|_| Ok(true))),
            Ok(false) => {
                let deletes = chunk.iter().map(|path| delete_node(session, path.as_ref()));
                results.extend(join_all(deletes).await);
            }
            Err(error) => results.extend(chunk.iter().map(|_| Err(error.clone()))),
        }
    }
    results
}

/// Deletes `paths` in order in one transaction, which must fit in one request. Returns false if a
/// delete failed and the transaction was aborted.
pub(crate) async fn delete_nodes_atomically(
    session: &Session,
    paths: &[impl AsRef<str>],
) -> Result<bool> {
    let mut transaction = session.client.new_multi_writer();
    let build_result =
        (paths.iter()).try_for_each(|path| transaction.add_delete(path.as_ref(), None));
    let response = session.await_response(async {
        build_result?;
        transaction.commit().await
    });
    match response.await {
        Ok(_) => Ok(true),
        Err(MultiWriteError::OperationFailed { .. }) => Ok(false),
        Err(MultiWriteError::RequestFailed { source }) => {
            Err(session.endpoint.convert_error(source, paths[0].as_ref()))
        }
    }
}

/// Deletes `path`. Returns false if the node does not exist or has children.
pub(crate) async fn delete_node(session: &Session, path: &str) -> Result<bool> {
    let response = session.client.delete(path, None);
    match session.await_response(response).await {
        Ok(()) => Ok(true),
        Err(zk::Error::NoNode | zk::Error::NotEmpty) => Ok(false),
        Err(error) => Err(session.endpoint.convert_error(error, path)),
    }
}

/// Returns the child names of each of `paths`, or `None` for a node that does not exist.
pub(crate) async fn list_children(
    session: &Session,
    paths: &[String],
) -> Vec<Result<Option<Vec<String>>>> {
    let extract_children = |result| match result {
        MultiReadResult::Children { children } => Some(children),
        _ => None,
    };
    let add_read = |request: &mut MultiReader<'_>, path: &str| request.add_get_children(path);
    read_nodes(session, paths, add_read, extract_children).await
}

/// Returns the data and stat of each of `paths`, or `None` for a node that does not exist.
pub(crate) async fn read_data(
    session: &Session,
    paths: &[String],
) -> Vec<Result<Option<(Vec<u8>, Stat)>>> {
    let extract_data = |result| match result {
        MultiReadResult::Data { data, stat } => Some((data, stat)),
        _ => None,
    };
    let add_read = |request: &mut MultiReader<'_>, path: &str| request.add_get_data(path);
    read_nodes(session, paths, add_read, extract_data).await
}

/// Sends the requests sequentially, so that at most one of them delays a concurrent renewal.
async fn read_nodes<T>(
    session: &Session,
    paths: &[String],
    add_read: fn(&mut MultiReader<'_>, &str) -> Result<(), zk::Error>,
    extract_value: fn(MultiReadResult) -> Option<T>,
) -> Vec<Result<Option<T>>> {
    let mut values = Vec::with_capacity(paths.len());
    for chunk in split_into_chunks(paths, String::len) {
        let mut request = session.client.new_multi_reader();
        let build_result = (chunk.iter()).try_for_each(|path| add_read(&mut request, path));
        let response = session.await_response(async {
            build_result?;
            request.commit().await
        });
        let (mut results, fallback_error) = match response.await {
            Ok(results) => (results.into_iter(), zk::Error::MarshallingError),
            Err(error) => (Vec::new().into_iter(), error),
        };
        values.extend(chunk.iter().map(|path| {
            let error = match results.next() {
                Some(MultiReadResult::Error {
                    err: zk::Error::NoNode,
                }) => return Ok(None),
                Some(MultiReadResult::Error { err: error }) => error,
                result => match result.and_then(extract_value) {
                    Some(value) => return Ok(Some(value)),
                    None => fallback_error.clone(),
                },
            };
            Err(session.endpoint.convert_error(error, path))
        }));
    }
    values
}

/// Splits `items` into consecutive chunks that each fit in one request.
pub(crate) fn split_into_chunks<T>(
    mut items: &[T],
    count_bytes: impl Fn(&T) -> usize,
) -> Vec<&[T]> {
    let mut chunks = Vec::new();
    while !items.is_empty() {
        let mut total_bytes = 0;
        let fitting_items = items.iter().take(MAX_REQUEST_NODES).take_while(|item| {
            total_bytes += count_bytes(item);
            total_bytes <= MAX_REQUEST_BYTES
        });
        let (chunk, remaining_items) = items.split_at(fitting_items.count().max(1));
        chunks.push(chunk);
        items = remaining_items;
    }
    chunks
}
