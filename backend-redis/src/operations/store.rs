//! Splits a batch into one script call per bucket, and returns the results in request order.

use std::sync::Arc;

use futures_util::future::join_all;
use leasehold_core::{
    Result, Settings,
    backend::{group_by_key, restore_order},
};
use redis::Value;
use tokio::time::Instant;

use crate::{
    connection::{ScriptCall, ScriptExecutor, Transport},
    incarnation::MarkerChecker,
    layout::{
        Bucket, ClientId,
        arguments::{ArgumentWriter, BatchItem},
    },
};

/// The maximum number of claims in one script call. A full batch blocks the server for under 1 ms
/// if its names are free, and for about 10 ms if all are contended.
pub(crate) const MAX_BATCH_SIZE: usize = 128;

/// The lock queues on one primary, or on the primaries of one cluster.
pub(crate) struct QueueStore {
    pub(crate) executor: Arc<ScriptExecutor>,
    pub(crate) markers: MarkerChecker,
}

impl QueueStore {
    pub(crate) fn new(
        transport: Arc<dyn Transport>,
        client_id: ClientId,
        settings: &Settings,
    ) -> Self {
        let executor = Arc::new(ScriptExecutor::new(transport, client_id, settings));
        Self {
            markers: MarkerChecker::new(executor.clone()),
            executor,
        }
    }

    pub(crate) fn endpoint(&self) -> &str {
        self.executor.transport().endpoint()
    }

    /// Executes `call` for `items`, and returns one result per item in the same order.
    ///
    /// `parse_value` receives an item's response and the time from which its lease counts.
    pub(super) async fn execute_batch<T: BatchItem, R>(
        &self,
        call: ScriptCall,
        items: &[T],
        write_arguments: impl Fn(&mut ArgumentWriter<T>) + Sync,
        parse_value: impl Fn(Value, Option<Instant>) -> Option<R> + Sync,
    ) -> Vec<Result<R>> {
        let buckets = self.executor.buckets();
        let execute_chunk =
            |bucket, items| self.execute_chunk(call, bucket, items, &write_arguments, &parse_value);
        if let [bucket] = buckets
            && items.len() <= MAX_BATCH_SIZE
        {
            return execute_chunk(bucket, Vec::from_iter(items)).await;
        }
        let groups = group_by_key(items, |item| match buckets.len() {
            1 => 0,
            _ => Bucket::compute_index(item.name()),
        });
        let (mut indexes, mut requests) = (Vec::with_capacity(items.len()), Vec::new());
        for (bucket_index, group) in &groups {
            for chunk in group.chunks(MAX_BATCH_SIZE) {
                indexes.extend(chunk.iter().map(|(index, _)| *index));
                let chunk_items = chunk.iter().map(|(_, item)| *item).collect();
                requests.push(execute_chunk(&buckets[*bucket_index], chunk_items));
            }
        }
        let results = join_all(requests).await.into_iter().flatten();
        let results = restore_order(indexes.into_iter().zip(results));
        let has_grace_error = (results.iter())
            .any(|result| matches!(result, Err(error) if error.grace_left().is_some()));
        if has_grace_error {
            self.markers.start_pending_grace_periods().await;
        }
        results
    }

    /// Executes one script call, for at most [`MAX_BATCH_SIZE`] `items` that belong to `bucket`.
    async fn execute_chunk<T: BatchItem, R>(
        &self,
        call: ScriptCall,
        bucket: &Bucket,
        items: Vec<&T>,
        write_arguments: &(impl Fn(&mut ArgumentWriter<T>) + Sync),
        parse_value: &impl Fn(Value, Option<Instant>) -> Option<R>,
    ) -> Vec<Result<R>> {
        if items.is_empty() {
            return Vec::new();
        }
        let executor = &self.executor;
        match (executor.execute_script(call, bucket, &items, write_arguments)).await {
            Ok(output) => executor.parse_values(bucket, &items, output.values, |value| {
                parse_value(value, output.lease_start)
            }),
            Err(error) => items.iter().map(|_| Err(error.clone())).collect(),
        }
    }
}
