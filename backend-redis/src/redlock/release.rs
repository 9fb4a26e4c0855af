//! Releases claims on all nodes.

use std::{sync::Arc, time::Duration};

use leasehold_core::{Error, Result, backend::Release};

use super::{
    nodes::NodeSet,
    responses::{Progress, extract_common_error, select_errors, select_item_results},
};

impl NodeSet {
    /// Returns true for each claim that existed.
    pub(super) async fn release_claims(
        self: &Arc<Self>,
        releases: &[Release],
    ) -> Vec<Result<bool>> {
        let shared_releases: Arc<[Release]> = releases.into();
        let send_request = |nodes: Arc<Self>, node_index: usize| {
            let releases = shared_releases.clone();
            async move { extract_common_error(nodes[node_index].store.release_claims(&releases).await) }
        };
        let evaluate_item = |responses: &_, index: usize| {
            self.evaluate_release(
                releases[index].linger,
                select_item_results(responses, index),
            )
        };
        let check_progress = |responses: &_| {
            Progress::from_items((0..releases.len()).map(|index| evaluate_item(responses, index).0))
        };
        let responses = (self.broadcast_until(send_request, check_progress, |_, _| {})).await;
        let build_result = |index| {
            let (_, existed) = evaluate_item(&responses, index);
            existed.ok_or_else(|| {
                self.build_no_quorum_error(select_errors(select_item_results(&responses, index)))
            })
        };
        (0..releases.len()).map(build_result).collect()
    }

    /// Evaluates the nodes' `results` for one release. The second value is true if the claim
    /// existed, and `None` if the results do not determine that.
    fn evaluate_release<'a>(
        &self,
        linger: Duration,
        results: impl Iterator<Item = Option<Result<&'a bool, &'a Error>>> + Clone,
    ) -> (Progress, Option<bool>) {
        let count_results = |expected| {
            (results.clone().flatten().flatten())
                .filter(|existed| **existed == expected)
                .count()
        };
        let (present_count, absent_count) = (count_results(true), count_results(false));
        if present_count >= self.quorum_size() || absent_count > self.max_failures() {
            (
                Progress::Complete,
                Some(present_count >= self.quorum_size()),
            )
        } else if present_count + absent_count >= self.quorum_size() && linger.is_zero() {
            (Progress::Sufficient, Some(true))
        } else if select_errors(results).count() > self.max_failures() {
            (Progress::Complete, None)
        } else {
            // A lingering claim keeps the name locked only if a quorum stores it.
            (Progress::Incomplete, None)
        }
    }
}
