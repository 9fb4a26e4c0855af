//! The partial results of a request that was broadcast to all nodes.

use leasehold_core::{Error, Result};

/// The response of each node, or `None` while it is pending.
pub(super) type Responses<T> = Vec<Option<Result<T>>>;

/// Indicates whether a broadcast needs more responses. A batch has the minimum over its items.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Progress {
    /// More responses are required.
    Incomplete,
    /// The responses give a result, but more responses could improve it.
    Sufficient,
    /// More responses are not needed.
    Complete,
}

impl Progress {
    /// Returns the progress of a batch, given the progress of each item.
    pub(super) fn from_items(items: impl Iterator<Item = Self>) -> Self {
        items.min().unwrap_or(Self::Complete)
    }
}

/// Returns each node's result for the batch item at `item_index`, or `None` while it is pending.
pub(super) fn select_item_results<T>(
    responses: &Responses<Vec<Result<T>>>,
    item_index: usize,
) -> impl Iterator<Item = Option<Result<&T, &Error>>> + Clone {
    responses.iter().map(move |response| {
        let response = response.as_ref()?.as_ref();
        Some(response.and_then(|results| results[item_index].as_ref()))
    })
}

pub(super) fn select_errors<'a, T>(
    results: impl Iterator<Item = Option<Result<T, &'a Error>>>,
) -> impl Iterator<Item = &'a Error> {
    results.flatten().filter_map(Result::err)
}

/// Returns one error if all `results` have the same error, as when a node is down. Otherwise
/// returns `results` unchanged.
pub(super) fn extract_common_error<T>(results: Vec<Result<T>>) -> Result<Vec<Result<T>>> {
    if let Some(Err(first_error)) = results.first()
        && (results.iter())
            .all(|result| matches!(result, Err(error) if error.message() == first_error.message()))
    {
        return Err(first_error.clone());
    }
    Ok(results)
}
