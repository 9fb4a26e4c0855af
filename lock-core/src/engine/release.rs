//! Removes claims from the store, independently of the requests and guards that created them.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use super::{
    batch::Dispatcher,
    claim::{LiveClaim, Operation},
    executor::Task,
    registry::ClaimRegistry,
};
use crate::{
    error::{Error, ErrorKind, Result},
    name::Name,
    telemetry,
};

/// A running release. Await it for the outcome, or drop it to continue in the background.
pub(crate) type ReleaseTask = Task<Result<ReleaseOutcome>>;

/// The status of a claim when its release reached the store.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReleaseOutcome {
    /// The claim was stored.
    Present,
    /// The claim was missing at the first attempt.
    Absent,
    /// The claim was missing, possibly because of an earlier attempt whose response was lost.
    AbsentOnRetry,
}

pub(super) struct Releaser {
    pub(super) dispatcher: Arc<Dispatcher>,
    pub(super) registry: Arc<ClaimRegistry>,
    /// Counts the releases for which [`flush_releases`](Self::flush_releases) waits.
    tracker: TaskTracker,
}

/// Unregisters a claim when dropped, also if its release task is never polled.
struct ReleaseGuard {
    releaser: Arc<Releaser>,
    claim: Arc<LiveClaim>,
    is_finished: bool,
    _tracker_token: TaskTrackerToken,
}

impl ReleaseGuard {
    async fn release_claim(mut self) -> Result<ReleaseOutcome> {
        let result = self.releaser.release_with_retries(&self.claim).await;
        self.is_finished = true;
        result.inspect_err(|error| telemetry::log_abandoned_release(&self.claim.name, Some(error)))
    }
}

impl Drop for ReleaseGuard {
    fn drop(&mut self) {
        if !self.is_finished {
            telemetry::log_abandoned_release(&self.claim.name, None);
        }
        self.releaser.registry.finish_release(&self.claim);
        self.claim.mark_released();
    }
}

impl Releaser {
    pub(super) fn new(dispatcher: Arc<Dispatcher>, registry: Arc<ClaimRegistry>) -> Self {
        Self {
            dispatcher,
            registry,
            tracker: TaskTracker::new(),
        }
    }

    /// Ends `claim` and starts its release. Returns `None` if the release has already started, or
    /// if the claim never reached the store.
    pub(super) fn start_release(self: &Arc<Self>, claim: Arc<LiveClaim>) -> Option<ReleaseTask> {
        if !claim.end() {
            self.registry.unregister_claim(claim.id);
            claim.mark_released();
            return None;
        }
        // Taken first, so that a concurrent `close` sees either the active claim or this token.
        let tracker_token = self.tracker.token();
        if !self.registry.begin_release(claim.id, claim.clock.now()) {
            return None;
        }
        let guard = ReleaseGuard {
            releaser: Arc::clone(self),
            claim,
            is_finished: false,
            _tracker_token: tracker_token,
        };
        Some((self.dispatcher.transport.executor).run_inline(guard.release_claim()))
    }

    /// Waits for this client's pending releases of `name`, which would make the lock appear busy.
    ///
    /// Returns an error as soon as an attempt fails or exceeds the response timeout. An older
    /// release that has not failed is skipped, because its caller may have stopped polling it.
    pub(super) async fn wait_for_releases(&self, name: &Name) -> Result<()> {
        let transport = &self.dispatcher.transport;
        for release in self.registry.list_pending_releases(name) {
            let response_timeout = transport.settings.response_timeout();
            let age = release.claim.clock.now() - release.started_at;
            let remaining = match release.claim.last_error() {
                Some(_) => response_timeout,
                None if age < response_timeout => response_timeout - age,
                None => continue,
            };
            (timeout(remaining, release.claim.wait_for_release_attempt()).await)
                .map_err(|_| transport.build_timeout_error(response_timeout))??;
        }
        Ok(())
    }

    /// Returns the error of the oldest pending release of `name`, if it has failed.
    pub(super) fn find_release_error(&self, name: &Name) -> Option<Error> {
        let release = self.registry.find_oldest_release(name)?;
        self.dispatcher.transport.find_claim_error(&release.claim)
    }

    /// Waits for all pending releases, until none completes for `stall_timeout`. The timeout is on
    /// progress and not on the total, so that any number of locks can be released.
    pub(super) async fn flush_releases(&self, stall_timeout: Duration) {
        self.tracker.close();
        let mut pending_count = usize::MAX;
        while self.tracker.len() < pending_count {
            pending_count = self.tracker.len();
            if timeout(stall_timeout, self.tracker.wait()).await.is_ok() {
                return;
            }
        }
        telemetry::log_close_timeout(pending_count);
    }

    /// Retries for one ttl, after which the claim has expired.
    async fn release_with_retries(&self, claim: &Arc<LiveClaim>) -> Result<ReleaseOutcome> {
        let transport = &self.dispatcher.transport;
        let ttl = transport.settings.ttl;
        let executor = &transport.executor;
        // The timer is needed only while an acquire is in flight.
        let may_be_stored = match claim.may_be_stored() {
            None => Box::pin(executor.apply_timeout(ttl, claim.wait_until_releasable()))
                .await
                .ok(),
            known => known,
        };
        if may_be_stored == Some(false) {
            return Ok(ReleaseOutcome::Absent);
        }
        let expiry = Instant::now() + ttl;
        let mut backoff = None;
        loop {
            let error = match (self.dispatcher.send_request(Operation::Release, claim)).await {
                Ok(true) => return Ok(ReleaseOutcome::Present),
                Ok(false) if backoff.is_none() => return Ok(ReleaseOutcome::Absent),
                Ok(false) => return Ok(ReleaseOutcome::AbsentOnRetry),
                Err(error) => error,
            };
            claim.record_release_error(&error);
            if error.kind() != ErrorKind::Unavailable || Instant::now() >= expiry {
                return Err(error);
            }
            let backoff = backoff.get_or_insert_with(|| transport.schedule.build_backoff());
            let delay = backoff.next().unwrap_or_default();
            let _ = Box::pin(executor.apply_timeout(delay, claim.wait_for_retry_request())).await;
        }
    }
}
