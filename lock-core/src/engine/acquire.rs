//! One request for a lock, from its start to a hold, a busy result or an error.
//!
//! The claim belongs to the local queue, so a request can be dropped at any await point.

use std::{sync::Arc, time::Duration};

use scopeguard::ScopeGuard;
use tokio::{
    sync::MutexGuard,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    claim::{Grant, LiveClaim, Operation, Step},
    client::Engine,
    executor::run_with_timeout,
    local_queue::LocalQueue,
};
use crate::{
    backend::{
        Label, Share,
        errors::{UNRESPONSIVE_AFTER, may_be_stale_connection},
    },
    error::{Error, ErrorKind, Result},
    lease,
    name::Name,
    telemetry,
};

/// How long a waiter awaits its own client's release, which saves queueing behind that claim.
const OWN_RELEASE_WAIT: Duration = Duration::from_millis(20);

pub(crate) struct AcquireParams {
    pub(crate) name: Name,
    pub(crate) share: Share,
    pub(crate) label: Label,
    /// True if the request may share a claim with the client's other tasks.
    pub(crate) shares_claim: bool,
    pub(crate) waits: bool,
    pub(crate) started_at: Instant,
    /// Counted from `started_at`. Zero allows one attempt.
    pub(crate) timeout: Option<Duration>,
}

impl AcquireParams {
    /// Returns the timeout, unless it is zero or effectively infinite.
    fn get_finite_timeout(&self) -> Option<Duration> {
        (self.timeout).filter(|timeout| !timeout.is_zero() && *timeout <= lease::MAX_DURATION)
    }

    /// Returns how long to wait for one more response, so that the request ends at most
    /// [`UNRESPONSIVE_AFTER`] after its timeout.
    fn get_response_allowance(&self) -> Duration {
        let overrun = (self.get_finite_timeout())
            .map(|timeout| self.started_at.elapsed().saturating_sub(timeout));
        UNRESPONSIVE_AFTER.saturating_sub(overrun.unwrap_or_default())
    }
}

/// A hold, which a guard must take over before the next await.
pub(crate) struct Acquired {
    pub(crate) queue: Arc<LocalQueue>,
    pub(crate) claim: Arc<LiveClaim>,
    pub(crate) grant: Grant,
}

/// Acquires a hold. Returns `None` if the request does not wait and another claim holds the lock.
pub(crate) async fn acquire(engine: &Engine, params: &AcquireParams) -> Result<Option<Acquired>> {
    let mut is_contended = false;
    let result = match engine.queues.manager.check_configuration() {
        Ok(()) => acquire_in_queue(engine, params, &mut is_contended).await,
        Err(error) => Err(error),
    };
    telemetry::record_acquire(&params.name, params.started_at, &result, is_contended);
    if result.is_err() {
        // A closed client fails without waiting, and a retry loop must not starve other tasks.
        tokio::task::coop::consume_budget().await;
    }
    result
}

async fn acquire_in_queue(
    engine: &Engine,
    params: &AcquireParams,
    is_contended: &mut bool,
) -> Result<Option<Acquired>> {
    let shared_queue = (params.shares_claim).then(|| engine.queues.get_shared_queue(&params.name));
    let shared_front = (shared_queue.as_ref()).and_then(|queue| queue.front.try_lock().ok());
    let private_queue;
    let (queue, front) = match &shared_queue {
        Some(queue) if params.waits || shared_front.is_some() => (queue, shared_front),
        // A try must not queue, and only the store can report that the other tasks wait for a
        // holder and not for an outage.
        _ => {
            private_queue = engine.queues.create_private_queue(&params.name);
            (&private_queue, private_queue.front.try_lock().ok())
        }
    };

    let initial_contention = queue.slot.add_waiter();
    let waiter = scopeguard::guard(&**queue, |queue| drop(remove_waiter(queue)));
    let mut attempt = Acquisition {
        engine,
        queue,
        params,
        is_contended,
        has_failed: false,
    };
    let result = match params.get_finite_timeout() {
        None => attempt.wait_for_hold(front).await,
        Some(duration) => tokio::select! {
            biased;
            result = attempt.wait_for_hold(front) => result,
            error = Box::pin(wait_for_timeout(queue, params, duration, initial_contention)) => {
                Err(error)
            }
        },
    };

    let released_claim = remove_waiter(ScopeGuard::into_inner(waiter));
    let store_responds =
        (result.as_ref().err()).is_none_or(|error| error.kind() == ErrorKind::TimedOut);
    if store_responds && let Some(claim) = released_claim {
        // Until the release completes, the claim can make the lock appear busy to other clients.
        run_with_timeout(
            params.get_response_allowance(),
            claim.wait_for_release_attempt(),
        )
        .await;
    }
    Ok(result?.map(|(claim, grant)| Acquired {
        queue: Arc::clone(queue),
        claim,
        grant,
    }))
}

/// Removes a waiter from `queue`, and returns the claim whose release that started.
fn remove_waiter(queue: &LocalQueue) -> Option<Arc<LiveClaim>> {
    if queue.is_forked() {
        return None;
    }
    queue.slot.remove_waiter(|claim| {
        queue.start_release(Arc::clone(&claim));
        claim
    })
}

/// Resolves to the error of a request whose `timeout` has elapsed.
///
/// `TimedOut` requires evidence of another claim. A timeout shorter than a round trip has none, so
/// the request continues until the first response or until the store counts as unresponsive.
async fn wait_for_timeout(
    queue: &LocalQueue,
    params: &AcquireParams,
    timeout: Duration,
    initial_contention: u64,
) -> Error {
    let manager = &queue.set.manager;
    let response_deadline = Instant::now() + params.get_response_allowance();
    sleep_until(params.started_at + timeout).await;
    let mut check_interval = Duration::from_millis(1);
    loop {
        if let Some(outage) = queue.slot.get_outage() {
            return outage.last_error;
        }
        let is_contended = queue.slot.is_contended_since(initial_contention);
        if is_contended || Instant::now() >= response_deadline {
            let transport = manager.transport();
            let store_error = (queue.slot.get_claim())
                .and_then(|claim| {
                    // Contention before the store became unresponsive does not explain the timeout.
                    let age = claim
                        .get_pending_acquire_age()
                        .filter(|age| *age >= UNRESPONSIVE_AFTER);
                    (transport.find_claim_error(&claim))
                        .or_else(|| Some(transport.build_timeout_error(age?)))
                })
                .or_else(|| manager.releaser.find_release_error(&queue.name));
            return match store_error {
                Some(error) => error,
                None if is_contended => Error::timed_out(&queue.name, timeout),
                None => transport.build_timeout_error(timeout.max(UNRESPONSIVE_AFTER)),
            };
        }
        sleep_until(response_deadline.min(Instant::now() + check_interval)).await;
        check_interval *= 2;
    }
}

struct Acquisition<'a> {
    engine: &'a Engine,
    queue: &'a LocalQueue,
    params: &'a AcquireParams,
    /// Set if the request found the lock taken.
    is_contended: &'a mut bool,
    /// True if an earlier request to the store has failed.
    has_failed: bool,
}

impl<'a> Acquisition<'a> {
    /// Waits for the front of the local queue, unless `front` is given, and then advances the
    /// queue's claim until it gives this request a hold.
    async fn wait_for_hold(
        &mut self,
        front: Option<MutexGuard<'a, ()>>,
    ) -> Result<Option<(Arc<LiveClaim>, Grant)>> {
        let (queue, waits) = (self.queue, self.params.waits);
        let _front = match front {
            Some(front) => front,
            None => {
                *self.is_contended = true;
                queue.front.lock().await
            }
        };
        let schedule = &self.engine.transport().schedule;
        let (mut backoff, mut has_progressed, mut was_renewed) = (None, true, false);
        loop {
            if !has_progressed {
                let backoff = backoff.get_or_insert_with(|| schedule.build_backoff());
                sleep(backoff.next().unwrap_or_default()).await;
            }
            queue.set.manager.check_configuration()?;
            self.check_outage()?;
            let Some(claim) = self.get_or_create_claim().await? else {
                has_progressed = false;
                continue;
            };
            let changed = claim.wait_for_change();
            let release = |claim| drop(queue.start_release(claim));
            let step =
                (queue.slot).take_step(&claim, waits, std::mem::take(&mut was_renewed), release);
            has_progressed = match step {
                Step::Hold(grant) => return Ok(Some((Arc::clone(&claim), grant))),
                Step::Replace => true,
                Step::Wait(_) | Step::Rejected if !waits => {
                    *self.is_contended = true;
                    return Ok(None);
                }
                Step::Rejected => false,
                Step::Wait(duration) => {
                    *self.is_contended = true;
                    let _waiter = schedule.count_waiter();
                    let _ = timeout(duration, changed).await;
                    true
                }
                Step::Send(Operation::Poll) => {
                    self.send_request(Operation::Poll, &claim, changed).await?
                }
                Step::Send(operation) => {
                    was_renewed =
                        (self.send_request(operation, &claim, claim.wait_for_end())).await?;
                    was_renewed
                }
            };
        }
    }

    /// Returns the queue's claim, or `None` if an earlier release failed and must be retried first.
    async fn get_or_create_claim(&mut self) -> Result<Option<Arc<LiveClaim>>> {
        if let Some(claim) = self.queue.slot.get_claim() {
            return Ok(Some(claim));
        }
        let (params, queues) = (self.params, &self.queue.set);
        // A waiter is granted right after its own client's release, but a try would be rejected.
        if !params.waits {
            let started_at = Instant::now();
            if let Err(error) = Box::pin(queues.flush_releases(&params.name)).await {
                self.handle_result(started_at, Some(error))?;
                return Ok(None);
            }
        } else if params.shares_claim {
            let releases = queues.manager.releaser.wait_for_releases(&params.name);
            run_with_timeout(OWN_RELEASE_WAIT, releases).await;
        }
        let claim = (queues.manager).create_claim(
            &params.name,
            params.share,
            &params.label,
            params.waits,
        )?;
        self.queue.slot.set_claim(Arc::clone(&claim));
        Ok(Some(claim))
    }

    /// Sends a request, and stops waiting for the response when `cancellation` resolves. Returns
    /// false if the request should be retried.
    async fn send_request(
        &mut self,
        operation: Operation,
        claim: &Arc<LiveClaim>,
        cancellation: impl Future<Output = ()>,
    ) -> Result<bool> {
        let dispatcher = &self.queue.set.manager.releaser.dispatcher;
        let sent_at = Instant::now();
        let error = tokio::select! {
            biased;
            result = dispatcher.send_request(operation, claim) => result.err(),
            () = cancellation => dispatcher.transport.find_claim_error(claim),
        };
        self.handle_result(sent_at, error)
    }

    /// Returns true on success, false if `error` should be retried, and otherwise the error.
    fn handle_result(&mut self, sent_at: Instant, error: Option<Error>) -> Result<bool> {
        let Some(error) = error else {
            self.queue.slot.record_result(sent_at, None);
            return Ok(true);
        };
        let latency = sent_at.elapsed();
        // A connection that was closed while idle does not use up the one attempt of a request
        // whose timeout is shorter than a retry.
        let is_first_failure = !std::mem::replace(&mut self.has_failed, true);
        if is_first_failure && may_be_stale_connection(&error, latency) {
            return Ok(false);
        }
        if error.kind() != ErrorKind::Unavailable || self.params.timeout == Some(Duration::ZERO) {
            return Err(error);
        }
        // No request takes this long unless the process was stalled, which is not an outage.
        let ttl = self.engine.settings().ttl;
        let was_stalled = latency > ttl + lease::compute_resend_delay(ttl);
        let failed_since = if was_stalled { Instant::now() } else { sent_at };
        self.queue.slot.record_result(failed_since, Some(error));
        Ok(false)
    }

    /// Fails a request without a timeout once an outage has exceeded [`Engine::max_outage`].
    fn check_outage(&self) -> Result<()> {
        if self.params.timeout.is_none()
            && let Some(outage) = self.queue.slot.get_outage()
            && outage.started_at.max(self.params.started_at).elapsed() >= self.engine.max_outage()
        {
            return Err(outage.last_error);
        }
        Ok(())
    }
}
