//! Checks markers and reports the grace period. `lua/incarnation.lua` is the server side.
//!
//! Each bucket has a marker that names the server's incarnation. A script call that finds the
//! marker missing or outdated replaces it, which starts that bucket's grace period.

use std::{sync::Arc, time::Duration};

use futures_util::future::{join_all, try_join_all};
use leasehold_core::{Error, Name, Result};
use parking_lot::Mutex;
use redis::{FromRedisValue, Value};
use tokio::time::Instant;

use crate::{
    connection::{ScriptCall, ScriptExecutor},
    layout::{Bucket, response::parse_number},
    lua,
};

/// The minimum interval between the checks of all markers that grace period errors trigger.
const MARKER_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Identifies the server process that sent a response, and its clock at that time.
#[derive(Debug)]
pub(crate) struct ServerIdentity {
    pub(crate) run_id: String,
    pub(crate) clock_micros: u64,
}

impl ServerIdentity {
    /// Removes the `run_id` and the server time from the end of a script response.
    pub(crate) fn take_from_response(values: &mut Vec<Value>) -> Option<Self> {
        Some(Self {
            clock_micros: parse_number(&values.pop()?)?,
            run_id: String::from_redis_value(values.pop()?).ok()?,
        })
    }
}

/// The result of checking one bucket's marker.
pub(crate) struct MarkerStatus {
    /// Zero if the grace period has ended.
    pub(crate) grace_remaining: Duration,
    pub(crate) identity: ServerIdentity,
}

/// Checks the markers of one namespace.
pub(crate) struct MarkerChecker {
    executor: Arc<ScriptExecutor>,
    /// The last time at which [`Self::start_pending_grace_periods`] checked all markers.
    last_full_check: Mutex<Option<Instant>>,
}

impl MarkerChecker {
    pub(crate) fn new(executor: Arc<ScriptExecutor>) -> Self {
        Self {
            executor,
            last_full_check: Mutex::new(None),
        }
    }

    /// Checks the permissions, the eviction policy and the marker of `bucket`.
    pub(crate) async fn check_marker(&self, bucket: &Bucket) -> Result<MarkerStatus> {
        let executor = &self.executor;
        let call = ScriptCall {
            checks_eviction: !executor.settings().evictable,
            ..ScriptCall::new(&lua::READY)
        };
        let output = executor.execute_script::<Name>(call, bucket, &[], &|_| {});
        let mut values = output.await?.values;
        if let Some(identity) = ServerIdentity::take_from_response(&mut values)
            && let Some(remaining_micros) = values.first().and_then(parse_number)
        {
            Ok(MarkerStatus {
                grace_remaining: Duration::from_micros(remaining_micros),
                identity,
            })
        } else {
            Err(executor.build_parse_error(&bucket.marker_key))
        }
    }

    /// Returns a grace period error if any bucket is in its grace period. The buckets are checked
    /// concurrently, so their grace periods overlap.
    pub(crate) async fn check_readiness(&self) -> Result<()> {
        let statuses = try_join_all(self.build_marker_checks()).await?;
        match statuses.iter().map(|status| status.grace_remaining).max() {
            Some(remaining) if !remaining.is_zero() => Err(Error::in_grace(
                self.executor.transport().endpoint(),
                remaining,
            )),
            _ => Ok(()),
        }
    }

    /// Checks all markers when connecting. A grace period is not an error here, because the engine
    /// waits for it to end.
    pub(crate) async fn check_initial_markers(&self) -> Result<()> {
        match self.check_readiness().await {
            Err(error) if error.grace_left().is_none() => Err(error),
            _ => Ok(()),
        }
    }

    /// Checks all markers, at most once per [`MARKER_CHECK_INTERVAL`]. Call this after a request
    /// has failed with a grace period error.
    ///
    /// A bucket's grace period starts with its first script call. Without this check, the grace
    /// periods of one shard's buckets would run one after another, each from its next request.
    pub(crate) async fn start_pending_grace_periods(&self) {
        {
            let mut last_check = self.last_full_check.lock();
            if last_check.is_some_and(|checked_at| checked_at.elapsed() < MARKER_CHECK_INTERVAL) {
                return;
            }
            *last_check = Some(Instant::now());
        }
        join_all(self.build_marker_checks()).await;
    }

    fn build_marker_checks(&self) -> Vec<impl Future<Output = Result<MarkerStatus>>> {
        (self.executor.buckets().iter())
            .map(|bucket| self.check_marker(bucket))
            .collect()
    }
}
