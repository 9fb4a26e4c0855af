//! One round trip to the backend, for one claim or a batch.

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;

use super::{
    claim::{LiveClaim, Operation, Response},
    executor::Executor,
    schedule::PollSchedule,
};
use crate::{
    backend::{Answer, Backend, Claim, Guarantees, Standing, errors},
    clock::Timestamp,
    error::{Error, Result},
    lease,
    settings::Settings,
    telemetry,
};

pub(crate) struct Transport {
    backend: Arc<dyn Backend>,
    pub(crate) guarantees: Guarantees,
    pub(crate) settings: Settings,
    pub(crate) executor: Executor,
    pub(super) schedule: PollSchedule,
    /// The shortest lease that the store has granted, which sets the heartbeat's interval.
    pub(super) shortest_lease: watch::Sender<Duration>,
}

impl Transport {
    pub(super) fn new(
        backend: Arc<dyn Backend>,
        guarantees: Guarantees,
        settings: Settings,
        jitter_factor: f64,
    ) -> Self {
        Self {
            executor: Executor::new(backend.scheduling()),
            schedule: PollSchedule::new(settings.ttl, jitter_factor),
            shortest_lease: watch::Sender::new(settings.ttl),
            backend,
            guarantees,
            settings,
        }
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    pub(super) fn batch_size(&self) -> usize {
        self.backend().batch_size().max(1)
    }

    /// Sends `operation` for each of `claims` and applies the responses. Each result is true if the
    /// claim was in the store. A claim that ended while it was queued is sent only in a release.
    pub(super) async fn send_batch(
        &self,
        operation: Operation,
        claims: &[Arc<LiveClaim>],
    ) -> Vec<Result<bool>> {
        let sent_at = self.executor.clock().now();
        if operation == Operation::Release {
            return (self.collect_results(claims.len(), self.send_releases(claims, sent_at))).await;
        }
        let (indexes, requests): (Vec<_>, Vec<_>) = (claims.iter().enumerate())
            .filter_map(|(index, claim)| Some((index, claim.prepare_request(operation, sent_at)?)))
            .unzip();
        let mut results = vec![Ok(false); claims.len()];
        if requests.is_empty() {
            return results;
        }
        let batch = self.send_claims(operation, &requests);
        let responses = self.collect_results(requests.len(), batch).await;
        if operation == Operation::Renew {
            telemetry::record_renewals(&responses);
        }
        for (index, response) in indexes.into_iter().zip(responses) {
            let response = response.map(|response| self.convert_response(response, sent_at));
            let is_stored =
                matches!(&response, Ok(response) if response.status != Standing::Absent);
            results[index] = claims[index]
                .apply_result(operation, sent_at, response, &self.schedule)
                .map(|()| is_stored);
        }
        results
    }

    /// Returns the reason why requests for `claim` fail. A claim that expired without an error got
    /// no response.
    pub(super) fn find_claim_error(&self, claim: &LiveClaim) -> Option<Error> {
        (claim.last_error())
            .or_else(|| (claim.has_expired()).then(|| self.build_timeout_error(self.settings.ttl)))
    }

    pub(super) fn build_timeout_error(&self, timeout: Duration) -> Error {
        errors::build_timeout_error(&self.guarantees.store, timeout)
    }

    fn convert_response(&self, response: Answer, sent_at: Timestamp) -> Response {
        let ttl = self.settings.ttl;
        let lease_duration = ttl.min(response.max_lease.unwrap_or(ttl));
        let heartbeat_lease = lease_duration.max(lease::MIN_TTL);
        if heartbeat_lease < ttl && heartbeat_lease < *self.shortest_lease.borrow() {
            (self.shortest_lease).send_modify(|lease| *lease = heartbeat_lease.min(*lease));
        }
        let lease_start = response.counts_from.map_or(sent_at, |counts_from| {
            // The clock is read first, so a delay between the two reads makes the start earlier.
            sent_at.min(self.executor.clock().now() - counts_from.elapsed())
        });
        Response {
            status: response.standing,
            lease_start,
            lease_duration,
            token_offset: response.token_offset,
        }
    }

    async fn send_claims(&self, operation: Operation, claims: &[Claim]) -> Vec<Result<Answer>> {
        match (operation, claims) {
            (Operation::Acquire, [claim]) => vec![self.backend().acquire(claim).await],
            (Operation::Acquire, _) => self.backend().acquire_all(claims).await,
            (Operation::Poll, _) => self.backend().look_all(claims).await,
            _ => self.backend().renew_all(claims).await,
        }
    }

    async fn send_releases(&self, claims: &[Arc<LiveClaim>], now: Timestamp) -> Vec<Result<bool>> {
        let releases = Vec::from_iter(claims.iter().map(|claim| claim.prepare_release(now)));
        match &releases[..] {
            [release] => vec![self.backend().release(&release.claim, release.linger).await],
            _ => self.backend().release_all(&releases).await,
        }
    }

    /// Returns exactly `expected_count` results. A batch gets one ttl, after which its leases would
    /// have expired.
    async fn collect_results<T: Clone>(
        &self,
        expected_count: usize,
        batch: impl Future<Output = Vec<Result<T>>>,
    ) -> Vec<Result<T>> {
        let error = match self.executor.apply_timeout(self.settings.ttl, batch).await {
            Ok(results) if results.len() == expected_count => return results,
            Ok(results) => Error::unsupported(format_args!(
                "the backend returned {} results for a batch of {expected_count}",
                results.len()
            )),
            Err(_) => self.build_timeout_error(self.settings.ttl),
        };
        vec![Err(error); expected_count]
    }
}

impl Drop for Transport {
    /// Leaks the backend in a forked child, where its destructor would close the parent's sessions.
    fn drop(&mut self) {
        if self.executor.fork_detector.is_forked() {
            std::mem::forget(Arc::clone(&self.backend));
        }
    }
}

/// Builds the error for a request whose task ended without a result.
pub(super) fn build_task_error() -> Error {
    Error::unavailable("the backend panicked, or the runtime of its task shut down")
}
