//! Group commit: requests that arrive while another is in flight are sent as one batch.
//!
//! They wait for the in-flight batch, which keeps them in order and makes batches large. A large
//! batch on other names is pipelined, so that the client and the store work concurrently.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
    time::Duration,
};

use crossbeam_utils::CachePadded;
use foldhash::{HashMap, HashMapExt, HashSet};
use parking_lot::Mutex;
use scopeguard::ScopeGuard;
use tokio::{
    runtime::{self, Handle, RuntimeFlavor},
    sync::{Notify, Semaphore, oneshot},
};

use super::{
    claim::{LiveClaim, Operation},
    transport::{Transport, build_task_error},
};
use crate::{backend::Scheduling, clock::Timestamp, error::Result};

/// How long an in-flight batch may delay the queued requests, so that a stalled one blocks no other.
const MAX_BATCH_DELAY: Duration = Duration::from_millis(100);
/// The number of queued requests that justifies a separate round trip and disk write.
const PIPELINE_THRESHOLD: usize = 32;
/// The maximum number of pipelined batches per operation, excluding stalled ones.
const MAX_PIPELINED_BATCHES: usize = 3;
/// The maximum number of in-flight batches per operation, including stalled ones.
const MAX_IN_FLIGHT_BATCHES: usize = 8;

type Batch = Arc<[Arc<LiveClaim>]>;
type ResultSender = oneshot::Sender<Result<bool>>;

/// Sends requests through one [`BatchQueue`] per [`Operation`].
pub(super) struct Dispatcher {
    pub(super) transport: Transport,
    queues: [CachePadded<BatchQueue>; 4],
    /// The queues of `caller_runtime` alone, whose batches run on it. That saves a thread switch per
    /// request, and if it blocks, the requests of other runtimes are not behind its own.
    caller_queues: [CachePadded<BatchQueue>; 4],
    caller_runtime: OnceLock<runtime::Id>,
}

/// Identifies one [`BatchQueue`].
#[derive(Clone, Copy)]
struct Route {
    operation: Operation,
    is_on_caller_runtime: bool,
}

struct BatchQueue {
    state: Mutex<QueueState>,
    /// Notified when a batch completes or the queue reaches [`PIPELINE_THRESHOLD`].
    changed: Notify,
    in_flight_permits: Arc<Semaphore>,
}

#[derive(Default)]
struct QueueState {
    requests: VecDeque<(Arc<LiveClaim>, ResultSender)>,
    /// Each in-flight batch, with the time at which it stops delaying the queued requests.
    in_flight: Vec<(Batch, Timestamp)>,
    /// True while a task is sending the queued requests.
    is_draining: bool,
}

enum Submission {
    /// The queue was empty, so the request is a batch of one.
    Immediate(Batch),
    Queued {
        receiver: oneshot::Receiver<Result<bool>>,
        needs_drain_task: bool,
    },
}

/// The next action of the task that drains a queue.
enum DrainStep {
    Send(Batch, Vec<ResultSender>),
    /// Wait for a change, for at most this duration.
    Wait(Duration),
    Stop,
}

impl Default for BatchQueue {
    fn default() -> Self {
        Self {
            state: Mutex::default(),
            changed: Notify::new(),
            in_flight_permits: Arc::new(Semaphore::new(MAX_IN_FLIGHT_BATCHES)),
        }
    }
}

impl BatchQueue {
    fn submit_request(&self, claim: &Arc<LiveClaim>) -> Submission {
        let mut state = self.state.lock();
        if state.in_flight.is_empty() && !state.is_draining {
            let batch = Arc::new([Arc::clone(claim)]);
            return Submission::Immediate(state.start_batch(batch, claim.clock.now()));
        }
        let (sender, receiver) = oneshot::channel();
        state.requests.push_back((Arc::clone(claim), sender));
        if state.requests.len() == PIPELINE_THRESHOLD {
            self.changed.notify_one();
        }
        Submission::Queued {
            receiver,
            needs_drain_task: !std::mem::replace(&mut state.is_draining, true),
        }
    }

    fn take_step(&self, batch_size: usize, now: Timestamp) -> DrainStep {
        let mut state = self.state.lock();
        if state.requests.is_empty() {
            state.is_draining = false;
            state.requests.shrink_to(1024);
            return DrainStep::Stop;
        }
        state.in_flight.retain(|(_, stalled_at)| now < *stalled_at);
        let request_count = state.requests.len().min(batch_size);
        if let Some(&(_, stalled_at)) = state.in_flight.first()
            && !state.can_pipeline(request_count)
        {
            return DrainStep::Wait(stalled_at - now);
        }
        let (claims, senders): (Vec<_>, _) = state.requests.drain(..request_count).unzip();
        DrainStep::Send(state.start_batch(claims.into(), now), senders)
    }

    fn complete_batch(&self, batch: &Batch) {
        let mut state = self.state.lock();
        (state.in_flight).retain(|(other, _)| !Arc::ptr_eq(other, batch));
        if state.is_draining {
            self.changed.notify_one();
        }
    }
}

impl QueueState {
    fn start_batch(&mut self, batch: Batch, now: Timestamp) -> Batch {
        (self.in_flight).push((Arc::clone(&batch), now + MAX_BATCH_DELAY));
        batch
    }

    /// Returns true if the first `request_count` queued requests can be sent before the in-flight
    /// batches complete. They must share no lock name with those batches.
    fn can_pipeline(&self, request_count: usize) -> bool {
        if self.requests.len() < PIPELINE_THRESHOLD || self.in_flight.len() >= MAX_PIPELINED_BATCHES
        {
            return false;
        }
        let queued_requests = self.requests.range(..request_count);
        let names: HashSet<_> = queued_requests.map(|(claim, _)| &claim.name).collect();
        let mut in_flight_claims = self.in_flight.iter().flat_map(|(batch, _)| &**batch);
        !in_flight_claims.any(|claim| names.contains(&claim.name))
    }
}

impl Dispatcher {
    pub(super) fn new(transport: Transport) -> Self {
        Self {
            transport,
            queues: Default::default(),
            caller_queues: Default::default(),
            caller_runtime: OnceLock::new(),
        }
    }

    /// Sends `operation` for `claim`, and returns true if the claim was in the store. After the
    /// first poll, the request is sent and its response is applied even if this future is dropped.
    pub(super) async fn send_request(
        self: &Arc<Self>,
        operation: Operation,
        claim: &Arc<LiveClaim>,
    ) -> Result<bool> {
        if operation == Operation::Acquire && !claim.begin_acquire() {
            return claim.wait_for_acquire().await;
        }
        let route = self.select_route(operation);
        let result = match self.get_queue(route).submit_request(claim) {
            Submission::Immediate(batch) => {
                let executor = &self.transport.executor;
                let request = Arc::clone(self).send_single(route, batch);
                let task = match operation {
                    Operation::Acquire | Operation::Release => executor.run_inline(request),
                    Operation::Renew | Operation::Poll => executor.spawn(request),
                };
                task.await.flatten()
            }
            Submission::Queued {
                receiver,
                needs_drain_task,
            } => {
                if needs_drain_task {
                    self.spawn_drain_task(route);
                }
                receiver.await.ok()
            }
        };
        result.unwrap_or_else(|| Err(build_task_error()))
    }

    /// Selects a caller queue for an acquire or release from the first multi-threaded runtime that
    /// uses an inline backend. A current-thread runtime stops between its `block_on` calls.
    fn select_route(&self, operation: Operation) -> Route {
        let is_on_caller_runtime = self.transport.executor.scheduling == Scheduling::Inline
            && matches!(operation, Operation::Acquire | Operation::Release)
            && Handle::try_current().is_ok_and(|handle| {
                handle.runtime_flavor() == RuntimeFlavor::MultiThread
                    && *self.caller_runtime.get_or_init(|| handle.id()) == handle.id()
            });
        Route {
            operation,
            is_on_caller_runtime,
        }
    }

    async fn send_single(self: Arc<Self>, route: Route, batch: Batch) -> Option<Result<bool>> {
        scopeguard::defer!(self.get_queue(route).complete_batch(&batch));
        self.transport
            .send_batch(route.operation, &batch)
            .await
            .pop()
    }

    /// Runs `future` on the current runtime for a caller queue, and in the background otherwise
    /// or once that runtime has shut down.
    fn spawn_task(&self, route: Route, future: impl Future<Output = ()> + Send + 'static) {
        let executor = &self.transport.executor;
        if route.is_on_caller_runtime {
            tokio::spawn(executor.run_inline(future));
        } else {
            executor.spawn(future);
        }
    }

    fn spawn_drain_task(self: &Arc<Self>, route: Route) {
        // If the runtime drops the task, this drops the senders, so the queued requests fail.
        let dispatcher = scopeguard::guard(Arc::clone(self), move |dispatcher| {
            let mut state = dispatcher.get_queue(route).state.lock();
            state.requests.clear();
            state.is_draining = false;
        });
        self.spawn_task(route, async move {
            dispatcher.drain_queue(route).await;
            ScopeGuard::into_inner(dispatcher);
        });
    }

    async fn drain_queue(self: &Arc<Self>, route: Route) {
        let (queue, batch_size) = (self.get_queue(route), self.transport.batch_size());
        let executor = &self.transport.executor;
        while let Ok(permit) = Arc::clone(&queue.in_flight_permits).acquire_owned().await {
            match queue.take_step(batch_size, executor.clock().now()) {
                DrainStep::Stop => return,
                DrainStep::Wait(delay) => {
                    let _ = executor
                        .apply_timeout(delay, queue.changed.notified())
                        .await;
                }
                DrainStep::Send(batch, senders) => {
                    let dispatcher = Arc::clone(self);
                    self.spawn_task(route, async move {
                        dispatcher.send_queued(route, batch, senders).await;
                        drop(permit);
                    });
                }
            }
        }
    }

    async fn send_queued(&self, route: Route, batch: Batch, senders: Vec<ResultSender>) {
        scopeguard::defer!(self.get_queue(route).complete_batch(&batch));
        let results = match route.operation {
            Operation::Acquire | Operation::Release => {
                self.transport.send_batch(route.operation, &batch).await
            }
            Operation::Renew | Operation::Poll => {
                self.send_deduplicated(route.operation, &batch).await
            }
        };
        for (sender, result) in senders.into_iter().zip(results) {
            let _ = sender.send(result);
        }
    }

    /// Sends each claim once. The next front task of a local queue may repeat a poll or renewal
    /// that is still queued.
    async fn send_deduplicated(
        &self,
        operation: Operation,
        claims: &[Arc<LiveClaim>],
    ) -> Vec<Result<bool>> {
        let (mut unique_claims, mut indexes) = (Vec::new(), HashMap::with_capacity(claims.len()));
        for claim in claims {
            indexes.entry(claim.id).or_insert_with(|| {
                unique_claims.push(Arc::clone(claim));
                unique_claims.len() - 1
            });
        }
        let results = self.transport.send_batch(operation, &unique_claims).await;
        Vec::from_iter((claims.iter()).map(|claim| results[indexes[&claim.id]].clone()))
    }

    fn get_queue(&self, route: Route) -> &BatchQueue {
        let queues = if route.is_on_caller_runtime {
            &self.caller_queues
        } else {
            &self.queues
        };
        &queues[route.operation as usize]
    }
}
