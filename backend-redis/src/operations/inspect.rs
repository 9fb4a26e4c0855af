//! Reads queues with `inspect.lua`, and lists lock names with `SCAN`.

use std::slice;

use leasehold_core::{
    Name, Result,
    backend::{Page, Place, only},
};
use redis::FromRedisValue;

use super::store::QueueStore;
use crate::{
    connection::ScriptCall, error::build_invalid_cursor_error, layout::response::parse_entries, lua,
};

impl QueueStore {
    pub(crate) async fn inspect_queue(&self, name: &Name) -> Result<Vec<Place>> {
        only(self.inspect_queues(slice::from_ref(name)).await)
    }

    pub(crate) async fn inspect_queues(&self, names: &[Name]) -> Vec<Result<Vec<Place>>> {
        let call = ScriptCall::new(&lua::INSPECT);
        (self.execute_batch(call, names, |_| {}, |value, _| parse_entries(value))).await
    }

    pub(crate) async fn list_queues(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        let (names, next_cursor) = self.scan_names(prefix, cursor).await?;
        let queues = self.inspect_queues(&names).await;
        build_page(names, queues, next_cursor)
    }

    /// Returns one page of the names that start with `prefix`, and the cursor of the next page.
    /// A cursor has the format `BUCKET_INDEX.SCAN_CURSOR`.
    pub(crate) async fn scan_names(
        &self,
        prefix: &str,
        cursor: Option<&str>,
    ) -> Result<(Vec<Name>, Option<String>)> {
        let buckets = self.executor.buckets();
        let parse_cursor = |cursor: &str| {
            let (index, scan_cursor) = cursor.split_once('.')?;
            let index = index.parse().ok().filter(|&index| index < buckets.len())?;
            Some((index, scan_cursor.parse::<u64>().ok()?))
        };
        let (bucket_index, scan_cursor) = cursor
            .map_or(Some((0, 0)), parse_cursor)
            .ok_or_else(build_invalid_cursor_error)?;
        let bucket = &buckets[bucket_index];
        let mut command = redis::cmd("SCAN");
        command.arg(scan_cursor);
        command.arg("MATCH").arg(bucket.build_scan_pattern(prefix));
        command.arg(&["COUNT", "1000", "TYPE", "string"]);
        let response = self.executor.execute_command(bucket, &command).await?;
        let (scan_cursor, keys) = <(u64, Vec<Vec<u8>>)>::from_redis_value(response)
            .map_err(|_| self.executor.build_parse_error(&bucket.lock_prefix))?;
        let next_cursor = match scan_cursor {
            0 => (bucket_index + 1 < buckets.len()).then(|| format!("{}.0", bucket_index + 1)),
            _ => Some(format!("{bucket_index}.{scan_cursor}")),
        };
        let names = keys.iter().filter_map(|key| bucket.parse_lock_key(key));
        Ok((names.collect(), next_cursor))
    }
}

/// Pairs `names` with their `queues`, or returns the first error in `queues`.
pub(crate) fn build_page(
    names: Vec<Name>,
    queues: Vec<Result<Vec<Place>>>,
    next_cursor: Option<String>,
) -> Result<Page> {
    let named_queues = (names.into_iter().zip(queues)).map(|(name, queue)| Ok((name, queue?)));
    Ok(Page {
        lines: named_queues.collect::<Result<_>>()?,
        next: next_cursor,
    })
}
