//! Inspects and lists queues, by merging the copies on several nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures_util::future::try_join_all;
use leasehold_core::{
    Name, Result,
    backend::{Page, Place},
};

use super::{
    nodes::NodeSet,
    responses::{Progress, Responses, extract_common_error, select_errors, select_item_results},
};
use crate::{error::build_invalid_cursor_error, operations::build_page};

/// Maps the index of each scanned node to its cursor, or to `None` if its scan has finished.
///
/// A listing scans more than [`NodeSet::max_failures`] nodes, so every lock is on one of them.
type ScanCursors = BTreeMap<usize, Option<String>>;

/// Each node's queue for each name of a batch.
type QueueResponses = Responses<Vec<Result<Vec<Place>>>>;

impl NodeSet {
    pub(super) async fn inspect_queue(self: &Arc<Self>, name: &Name) -> Result<Vec<Place>> {
        self.merge_responses(&self.fetch_queues([name.clone()].into()).await, 0)
    }

    pub(super) async fn list_queues(
        self: &Arc<Self>,
        prefix: &str,
        cursor: Option<&str>,
    ) -> Result<Page> {
        let mut cursors = match cursor {
            Some(cursor) => (self.parse_cursor(cursor)).ok_or_else(build_invalid_cursor_error)?,
            None => self.select_scan_nodes().await?,
        };
        let scans = cursors.iter_mut().map(|(&node_index, cursor)| async move {
            let Some(start_cursor) = cursor.take() else {
                return Ok((node_index, BTreeSet::new()));
            };
            let start_cursor = Some(start_cursor.as_str()).filter(|cursor| !cursor.is_empty());
            let store = &self[node_index].store;
            let (names, next_cursor) = store.scan_names(prefix, start_cursor).await?;
            *cursor = next_cursor;
            Result::Ok((node_index, BTreeSet::from_iter(names)))
        });
        let scan_results = try_join_all(scans).await?;
        let names = BTreeSet::from_iter(scan_results.iter().flat_map(|(_, names)| names));
        let names: Arc<[Name]> = names.into_iter().cloned().collect();
        let responses = self.fetch_queues(names.clone()).await;

        // To avoid duplicates, a name is listed only by the first scanned node that stores it.
        let belongs_to_page = |&name_index: &usize| {
            let stores_name = |node_index| {
                let result = select_item_results(&responses, name_index).nth(node_index);
                matches!(result, Some(Some(Ok(queue))) if !queue.is_empty())
            };
            !(scan_results.iter())
                .take_while(|(_, scanned_names)| !scanned_names.contains(&names[name_index]))
                .any(|(node_index, _)| stores_name(*node_index))
        };
        let (names, queues) = (0..names.len())
            .filter(belongs_to_page)
            .map(|index| {
                (
                    names[index].clone(),
                    self.merge_responses(&responses, index),
                )
            })
            .unzip();
        build_page(names, queues, format_cursor(&cursors))
    }

    /// Selects the nodes that respond first, and returns an initial cursor for each.
    async fn select_scan_nodes(self: &Arc<Self>) -> Result<ScanCursors> {
        let build_cursors = |responses: &Responses<_>| -> ScanCursors {
            (0..responses.len())
                .filter(|&node_index| matches!(responses[node_index], Some(Ok(_))))
                .map(|node_index| (node_index, Some(String::new())))
                .collect()
        };
        let send_request = |nodes: Arc<Self>, node_index: usize| async move {
            nodes[node_index].check_marker().await
        };
        let check_progress = |responses: &_| {
            if build_cursors(responses).len() > self.max_failures() {
                Progress::Complete
            } else {
                Progress::Incomplete
            }
        };
        let responses = (self.broadcast_until(send_request, check_progress, |_, _| {})).await;
        if check_progress(&responses) == Progress::Incomplete {
            let errors = (responses.iter().flatten()).filter_map(|result| result.as_ref().err());
            return Err(self.build_no_quorum_error(errors));
        }
        Ok(build_cursors(&responses))
    }

    /// Parses the result of [`format_cursor`].
    fn parse_cursor(&self, cursor: &str) -> Option<ScanCursors> {
        let parse_field = |field: &str| {
            let (node_index, node_cursor) = field.split_once('=').unzip();
            let node_index = (node_index.unwrap_or(field).parse().ok())
                .filter(|&node_index| node_index < self.node_count())?;
            Some((node_index, node_cursor.map(str::to_owned)))
        };
        cursor.split(',').map(parse_field).collect()
    }

    async fn fetch_queues(self: &Arc<Self>, names: Arc<[Name]>) -> QueueResponses {
        let send_request = |nodes: Arc<Self>, node_index: usize| {
            let names = names.clone();
            async move { extract_common_error(nodes[node_index].store.inspect_queues(&names).await) }
        };
        let check_progress = |responses: &QueueResponses| {
            let check_item = |index| self.check_quorum(select_item_results(responses, index));
            Progress::from_items((0..names.len()).map(check_item))
        };
        (self.broadcast_until(send_request, check_progress, |_, _| {})).await
    }

    /// Merges the nodes' queues for the name at `name_index`. Fails if no quorum returned one.
    fn merge_responses(&self, responses: &QueueResponses, name_index: usize) -> Result<Vec<Place>> {
        let results = select_item_results(responses, name_index);
        let queues: Vec<_> = results.clone().flatten().flatten().collect();
        if queues.len() < self.quorum_size() {
            return Err(self.build_no_quorum_error(select_errors(results)));
        }
        Ok(merge_queues(&queues, self.max_failures()))
    }
}

/// Formats `cursors` as comma-separated `NODE_INDEX[=CURSOR]` fields. Returns `None` if every scan
/// has finished.
fn format_cursor(cursors: &ScanCursors) -> Option<String> {
    let fields = cursors.iter().map(|(node_index, cursor)| match cursor {
        Some(cursor) => format!("{node_index}={cursor}"),
        None => node_index.to_string(),
    });
    let has_next_page = cursors.values().any(Option::is_some);
    has_next_page.then(|| Vec::from_iter(fields).join(","))
}

/// Returns the claims that are missing from at most `max_missing` of `queues`. Each claim has the
/// ticket that is most frequent among its copies.
fn merge_queues(queues: &[&Vec<Place>], max_missing: usize) -> Vec<Place> {
    let mut copies_by_id = BTreeMap::<_, Vec<&Place>>::new();
    for entry in queues.iter().copied().flatten() {
        copies_by_id.entry(entry.id).or_default().push(entry);
    }
    let select_copy = |copies: Vec<&Place>| {
        let count_copies = |ticket| copies.iter().filter(|copy| copy.ticket == ticket).count();
        let entry = (copies.iter()).max_by_key(|copy| (count_copies(copy.ticket), copy.ticket))?;
        (copies.len() + max_missing >= queues.len()).then(|| Place::clone(entry))
    };
    let mut entries = Vec::from_iter(copies_by_id.into_values().filter_map(select_copy));
    entries.sort_by_key(|entry| entry.ticket);
    entries
}
