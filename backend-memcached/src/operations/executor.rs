//! Executes a batch against the server's current incarnation, with one task for each lock name.

use std::{sync::Arc, time::Duration};

use leasehold_core::{
    Error, Name, Result,
    backend::{Answer, Claim, Standing, Timestamp, group_by_key, restore_order},
};

use super::pipeline::{Pipeline, PipelineError, Task};
use crate::{
    config::Config,
    connection::{ConnectionPool, ConnectionRole, StatsTable},
    error::build_unavailable_error,
    incarnation::{Incarnation, IncarnationTracker},
    layout::compute_padded_ttl,
};

/// An acquire repeats a probe that is older than this, to keep the server time accurate.
const MAX_PROBE_AGE: Duration = Duration::from_secs(10);
/// The maximum number of incarnations against which one batch is attempted.
const MAX_ATTEMPTS: usize = 3;

/// Selects the connection role of a batch and the checks that apply to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OperationKind {
    Acquire,
    Renew,
    Poll,
    /// A batch of releases of which at least one has a linger.
    Linger,
    Release,
    Inspect,
}

impl OperationKind {
    fn connection_role(self) -> ConnectionRole {
        match self {
            Self::Renew => ConnectionRole::Renewal,
            _ => ConnectionRole::Request,
        }
    }

    fn can_grant(self) -> bool {
        matches!(self, Self::Acquire | Self::Renew | Self::Poll)
    }

    fn writes_leases(self) -> bool {
        matches!(self, Self::Acquire | Self::Renew | Self::Linger)
    }
}

/// Creates the task for the requests on one name. The task returns one value for each request.
type TaskFactory<R, T> = for<'a> fn(&'a Pipeline<'a>, &'a Name, &'a [&'a R]) -> Task<'a, Vec<T>>;

/// A name, the indexes of its requests in the batch, and those requests.
type RequestGroup<'a, R> = (&'a Name, (Vec<usize>, Vec<&'a R>));

pub(super) struct BatchOutput<T> {
    /// One result for each request, in request order.
    pub(super) results: Vec<Result<T>>,
    /// The response to `stats`, if it was read after every other response of the batch.
    stats: Option<StatsTable>,
}

/// The connection pool and the incarnation state of one client.
pub(crate) struct Executor {
    config: Config,
    tracker: IncarnationTracker,
    pool: ConnectionPool,
}

impl Executor {
    /// Probes the server, and rejects it if it is unsafe for locks.
    pub(crate) async fn connect(config: Config) -> Result<Self> {
        let executor = Self {
            tracker: IncarnationTracker::default(),
            pool: ConnectionPool::new(config.endpoint.clone()),
            config,
        };
        let incarnation = executor.refresh_incarnation().await?;
        (executor.config).check_eviction_risk(incarnation.eviction_risk.as_ref())?;
        Ok(executor)
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn close_connections(&self) {
        self.pool.close_idle_connections();
    }

    pub(super) async fn refresh_incarnation(&self) -> Result<Arc<Incarnation>> {
        self.tracker.refresh_incarnation(&self.config).await
    }

    /// Groups `requests` by name, and runs one task for each group. If the incarnation changes,
    /// the unfinished tasks are restarted.
    pub(super) async fn execute_batch<R: Sync, T: Send>(
        &self,
        kind: OperationKind,
        requests: &[R],
        get_name: fn(&R) -> &Name,
        create_task: TaskFactory<R, T>,
    ) -> BatchOutput<T> {
        let groups: Vec<RequestGroup<'_, R>> = group_by_key(requests, |&request| get_name(request))
            .into_iter()
            .map(|(name, group)| (name, group.into_iter().unzip()))
            .collect();
        let mut group_results: Vec<_> = groups.iter().map(|_| None).collect();
        let (mut batch_error, mut stats) = (None, None);
        for attempt in 0..MAX_ATTEMPTS {
            let incarnation = match self.resolve_incarnation(kind, attempt > 0).await {
                Ok(incarnation) => incarnation,
                Err(error) => {
                    batch_error = Some(error);
                    break;
                }
            };
            let pipeline = Pipeline::new(&self.config.endpoint, &incarnation, kind.writes_leases());
            if kind == OperationKind::Acquire && !self.config.settings.evictable {
                pipeline.request_stats();
            }
            let tasks = (groups.iter().enumerate())
                .filter(|&(index, _)| group_results[index].is_none())
                .map(|(index, (name, (_, group)))| (index, create_task(&pipeline, name, group)))
                .collect();
            let store_result = |index: usize, result: Result<Vec<T>>| {
                group_results[index] = Some(result.map(Vec::into_iter));
            };
            match pipeline
                .run_tasks(&self.pool, kind.connection_role(), tasks, store_result)
                .await
            {
                Err(PipelineError::IncarnationChanged) => continue,
                Err(PipelineError::Failed(error)) => batch_error = Some(error),
                Ok(()) => stats = pipeline.take_stats(),
            }
            break;
        }

        let get_batch_error = || {
            let cause = "the marker changed on every attempt: the server is being flushed \
                         repeatedly, or its address resolves to several servers";
            (batch_error.clone())
                .unwrap_or_else(|| build_unavailable_error(&self.config.endpoint, cause))
        };
        let mut indexed_results = Vec::with_capacity(requests.len());
        for ((_, (request_indexes, _)), mut group_result) in groups.into_iter().zip(group_results) {
            for request_index in request_indexes {
                let result = match &mut group_result {
                    Some(Ok(values)) => values.next().ok_or_else(get_batch_error),
                    Some(Err(error)) => Err(error.clone()),
                    None => Err(get_batch_error()),
                };
                indexed_results.push((request_index, result));
            }
        }
        let results = restore_order(indexed_results);
        BatchOutput { results, stats }
    }

    /// Executes a batch that returns claim statuses, and applies the eviction check to new grants.
    pub(super) async fn execute_claim_batch(
        &self,
        kind: OperationKind,
        claims: &[Claim],
        create_task: TaskFactory<Claim, Standing>,
    ) -> Vec<Result<Answer>> {
        // The leases can be rewritten at any time during the batch, even if it fails.
        self.extend_cache_entries(claims);
        let BatchOutput { mut results, stats } =
            (self.execute_batch(kind, claims, |claim| &claim.name, create_task)).await;
        self.extend_cache_entries(claims);
        let settings = &self.config.settings;
        if !settings.evictable {
            self.verify_grants(kind, claims, &mut results, stats).await;
        }
        let build_response = |status: Standing| Answer {
            // After data loss, the lock can be granted again as soon as the grace period ends.
            max_lease: Some(settings.grace).filter(|grace| !grace.is_zero()),
            token_offset: settings.token_offset,
            ..status.into()
        };
        (results.into_iter().map(|status| status.map(build_response))).collect()
    }

    fn extend_cache_entries(&self, claims: &[Claim]) {
        if let Some(incarnation) = self.tracker.get_cached() {
            (incarnation.claim_cache.lock()).extend_entries(claims, Timestamp::now());
        }
    }

    /// Replaces each new grant in `statuses` with an error if the server has an eviction risk.
    ///
    /// A lock whose holder was evicted appears to be free, and a burst of writes can evict every
    /// item within milliseconds. So the statistics must be read after the reads that led to a grant.
    async fn verify_grants(
        &self,
        kind: OperationKind,
        claims: &[Claim],
        statuses: &mut [Result<Standing>],
        general_stats: Option<StatsTable>,
    ) {
        let Some(incarnation) = self.tracker.get_cached() else {
            return;
        };
        let cache = &incarnation.claim_cache;
        let new_grants: Vec<_> = (claims.iter().zip(statuses))
            .filter_map(|(claim, status)| match *status {
                Ok(Standing::Held { ticket }) => Some((claim, ticket, status)),
                _ => None,
            })
            .filter(|(claim, ticket, _)| !cache.lock().is_grant_verified(claim.id, *ticket))
            .collect();
        if new_grants.is_empty() {
            return;
        }
        let ttl = compute_padded_ttl(self.config.settings.ttl);
        let stats = self
            .pool
            .fetch_eviction_stats(kind.connection_role(), general_stats)
            .await;
        let check_result = stats.and_then(|stats| {
            (self.config).check_eviction_risk(stats.detect_eviction_risk(ttl).as_ref())
        });
        for (claim, ticket, status) in new_grants {
            match &check_result {
                Ok(()) => (cache.lock()).record_verified_grant(claim, ticket, Timestamp::now()),
                Err(error) => *status = Err(error.clone()),
            }
        }
    }

    /// Returns the cached incarnation if it permits the operation, and otherwise probes the server.
    /// An operation is thus never rejected because of a stale probe.
    async fn resolve_incarnation(
        &self,
        kind: OperationKind,
        force_probe: bool,
    ) -> Result<Arc<Incarnation>> {
        if !force_probe
            && let Some(cached) = self.tracker.get_cached()
            && (kind != OperationKind::Acquire || cached.probed_at.elapsed() < MAX_PROBE_AGE)
            && self.check_preconditions(&cached, kind).is_ok()
        {
            return Ok(cached);
        }
        let incarnation = self.refresh_incarnation().await?;
        self.check_preconditions(&incarnation, kind)?;
        Ok(incarnation)
    }

    /// Checks the eviction risk and the grace period. An eviction risk does not block renewals,
    /// because that would only make holders lose their locks.
    fn check_preconditions(&self, incarnation: &Incarnation, kind: OperationKind) -> Result<()> {
        if kind == OperationKind::Acquire {
            (self.config).check_eviction_risk(incarnation.eviction_risk.as_ref())?;
        }
        match incarnation.estimate_remaining_grace() {
            Some(remaining) if kind.can_grant() => {
                Err(Error::in_grace(&self.config.endpoint, remaining))
            }
            _ => Ok(()),
        }
    }
}
