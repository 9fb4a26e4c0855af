//! A simulated network between clients and a memory store, with per-request delays and faults.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Duration};

use leasehold_core::{
    Backend, Error, ErrorKind, Guarantees, Locks, Memory, Name, Result,
    backend::{
        Answer, Claim, ClaimId, Page, Place, Release, Scheduling, WakeUps, Waking, async_trait,
        line,
    },
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

pub(crate) const TTL: Duration = ms(3000);

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[track_caller]
pub(crate) fn get_error_kind<T: std::fmt::Debug>(result: Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Acquire,
    Renew,
    Poll,
    Release,
    Notify,
}

/// The delays and outcome of one request, batch or notification.
#[derive(Clone, Copy, Default)]
pub(crate) struct Delivery {
    /// The delay until the store receives the request. `None` drops the request.
    pub(crate) request_delay: Option<Duration>,
    /// The delay from sending the request until the client receives the response.
    pub(crate) response_delay: Duration,
    /// If true, the client receives an error. The store may still apply the request, even after
    /// that error.
    pub(crate) fails: bool,
}

impl Delivery {
    pub(crate) const NORMAL: Self = Self::with_latency(ms(2));
    pub(crate) const REJECTED: Self = Self {
        request_delay: None,
        response_delay: ms(1),
        fails: true,
    };
    pub(crate) const UNRESPONSIVE: Self = Self {
        request_delay: None,
        response_delay: ms(1_000_000),
        fails: true,
    };
    pub(crate) const RESPONSE_LOST: Self = Self {
        fails: true,
        ..Self::NORMAL
    };

    pub(crate) const fn with_latency(latency: Duration) -> Self {
        Self {
            request_delay: latency.checked_div(2),
            response_delay: latency,
            fails: false,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct RecordedRequest {
    pub(crate) operation: Operation,
    pub(crate) ids: Vec<ClaimId>,
    pub(crate) sent_at: Instant,
}

type DeliveryPolicy = Box<dyn FnMut(Operation) -> Delivery + Send>;

/// A memory store and the transports of its clients.
#[derive(Clone, Default)]
pub(crate) struct Network {
    pub(crate) store: Memory,
    transports: Arc<Mutex<Vec<Transport>>>,
}

impl Network {
    pub(crate) fn create_client(&self) -> (Locks, Transport) {
        self.create_client_with(Waking::Pushed, Guarantees::default())
    }

    pub(crate) fn create_client_with(
        &self,
        notification_mode: Waking,
        guarantees: Guarantees,
    ) -> (Locks, Transport) {
        let state = TransportState {
            policy: Box::new(|_| Delivery::NORMAL),
            requests: Vec::new(),
            notifier: None,
            lease_backdate: None,
            error: None,
        };
        let transport = Transport {
            network: self.clone(),
            notification_mode,
            guarantees,
            state: Arc::new(Mutex::new(state)),
        };
        self.transports.lock().push(transport.clone());
        (
            Locks::builder(transport.clone()).ttl(TTL).build(),
            transport,
        )
    }

    pub(crate) async fn inspect_queue(&self, name: &str) -> Vec<Place> {
        self.store.inspect(&Name::new(name).unwrap()).await.unwrap()
    }

    pub(crate) async fn is_empty(&self) -> bool {
        self.store
            .list("", None)
            .await
            .unwrap()
            .lines
            .iter()
            .all(|(_, entries)| entries.is_empty())
    }

    async fn notify_holders(&self, name: &Name) {
        let holders = line::retain_holders(self.inspect_queue(name).await);
        for transport in self
            .transports
            .lock()
            .iter()
            .filter(|transport| transport.notification_mode == Waking::Pushed)
        {
            let mut state = transport.state.lock();
            if let (Some(delay), Some(notifier)) = (
                (state.policy)(Operation::Notify).request_delay,
                state.notifier.clone(),
            ) {
                let holders = holders.clone();
                tokio::spawn(async move {
                    sleep(delay).await;
                    holders
                        .iter()
                        .for_each(|entry| notifier.granted(entry.id, entry.ticket.unwrap()));
                });
            }
        }
    }
}

/// The backend of one client. It records each request and forwards it to the store according to a
/// delivery policy.
#[derive(Clone)]
pub(crate) struct Transport {
    network: Network,
    notification_mode: Waking,
    guarantees: Guarantees,
    state: Arc<Mutex<TransportState>>,
}

struct TransportState {
    policy: DeliveryPolicy,
    requests: Vec<RecordedRequest>,
    notifier: Option<WakeUps>,
    lease_backdate: Option<Duration>,
    error: Option<Error>,
}

impl Transport {
    pub(crate) fn set_policy(&self, policy: impl FnMut(Operation) -> Delivery + Send + 'static) {
        self.state.lock().policy = Box::new(policy);
    }

    /// Applies `delivery` to the next request of type `target`, and delivers all others normally.
    pub(crate) fn set_next_delivery(&self, target: Operation, delivery: Delivery) {
        let mut delivery = Some(delivery);
        self.set_policy(move |operation| {
            delivery
                .take_if(|_| operation == target)
                .unwrap_or(Delivery::NORMAL)
        });
    }

    /// Makes each response report a lease that starts `lease_backdate` before its request.
    pub(crate) fn set_lease_backdate(&self, lease_backdate: Duration) {
        self.state.lock().lease_backdate = Some(lease_backdate);
    }

    /// Sets the `error` that the next failing request returns.
    pub(crate) fn set_next_error(&self, error: Error) {
        self.state.lock().error = Some(error);
    }

    pub(crate) fn get_requests(&self, operation: Operation) -> Vec<RecordedRequest> {
        self.state
            .lock()
            .requests
            .iter()
            .filter(|request| request.operation == operation)
            .cloned()
            .collect()
    }

    async fn transmit_batch<
        T: Clone + Send + 'static,
        F: Future<Output = Vec<Result<T>>> + Send,
    >(
        &self,
        operation: Operation,
        claims: &[Claim],
        apply_request: impl FnOnce(Memory) -> F + Send + 'static,
    ) -> Vec<Result<T>> {
        let delivery = {
            let mut state = self.state.lock();
            state.requests.push(RecordedRequest {
                operation,
                ids: claims.iter().map(|claim| claim.id).collect(),
                sent_at: Instant::now(),
            });
            (state.policy)(operation)
        };
        let (network, names) = (
            self.network.clone(),
            Vec::from_iter(claims.iter().map(|claim| claim.name.clone())),
        );
        let store_task = tokio::spawn(async move {
            sleep(delivery.request_delay?).await;
            let results = apply_request(network.store.clone()).await;
            for name in names
                .iter()
                .filter(|_| matches!(operation, Operation::Release | Operation::Renew))
            {
                network.notify_holders(name).await;
            }
            Some(results)
        });
        sleep(delivery.response_delay).await;
        if delivery.fails {
            let error = self.state.lock().error.take();
            let error = error.unwrap_or_else(|| Error::unavailable("injected network failure"));
            return vec![Err(error); claims.len()];
        }
        store_task.await.unwrap().unwrap()
    }

    async fn request_status(&self, operation: Operation, claims: &[Claim]) -> Vec<Result<Answer>> {
        let counts_from = self
            .state
            .lock()
            .lease_backdate
            .map(|lease_backdate| Instant::now() - lease_backdate);
        let owned_claims = claims.to_vec();
        let apply_request = async move |store: Memory| match operation {
            Operation::Acquire => store.acquire_all(&owned_claims).await,
            // A renewal with a zero lease reads the status without changing the entry.
            Operation::Poll => {
                store
                    .renew_all(&Vec::from_iter(owned_claims.into_iter().map(|claim| {
                        Claim {
                            lease: ms(0),
                            ..claim
                        }
                    })))
                    .await
            }
            _ => store.renew_all(&owned_claims).await,
        };
        let responses = self.transmit_batch(operation, claims, apply_request).await;
        responses
            .into_iter()
            .map(|response| {
                Ok(Answer {
                    counts_from,
                    ..response?
                })
            })
            .collect()
    }
}

#[async_trait]
impl Backend for Transport {
    async fn acquire(&self, claim: &Claim) -> Result<Answer> {
        self.acquire_all(std::slice::from_ref(claim))
            .await
            .remove(0)
    }

    async fn renew(&self, claim: &Claim) -> Result<Answer> {
        self.renew_all(std::slice::from_ref(claim)).await.remove(0)
    }

    async fn release(&self, claim: &Claim, linger: Duration) -> Result<bool> {
        self.release_all(&[Release {
            claim: claim.clone(),
            linger,
        }])
        .await
        .remove(0)
    }

    async fn acquire_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        self.request_status(Operation::Acquire, claims).await
    }

    async fn renew_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        self.request_status(Operation::Renew, claims).await
    }

    async fn look_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        self.request_status(Operation::Poll, claims).await
    }

    async fn release_all(&self, releases: &[Release]) -> Vec<Result<bool>> {
        let claims = Vec::from_iter(releases.iter().map(|release| release.claim.clone()));
        let releases = releases.to_vec();
        self.transmit_batch(Operation::Release, &claims, async move |store: Memory| {
            store.release_all(&releases).await
        })
        .await
    }

    fn attach(&self, notifier: WakeUps) -> Waking {
        self.state.lock().notifier = Some(notifier);
        self.notification_mode
    }

    async fn inspect(&self, name: &Name) -> Result<Vec<Place>> {
        self.network.store.inspect(name).await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        self.network.store.list(prefix, cursor).await
    }

    fn guarantees(&self) -> Guarantees {
        self.guarantees.clone()
    }

    fn scheduling(&self) -> Scheduling {
        Scheduling::Caller
    }
}

/// Polls `future` at most `max_polls` times, and returns `None` if it has not completed.
///
/// With `drop_immediately`, `future` is dropped directly after the last poll, while its request is
/// in flight. Otherwise it is dropped when it is next woken.
pub(crate) async fn cancel_after_polls<F: IntoFuture>(
    future: F,
    max_polls: usize,
    drop_immediately: bool,
) -> Option<F::Output> {
    let mut future = pin!(future.into_future());
    let mut remaining_polls = max_polls;
    poll_fn(|context| {
        let Some(decremented) = remaining_polls.checked_sub(1) else {
            return Poll::Ready(None);
        };
        remaining_polls = decremented;
        match future.as_mut().poll(context) {
            Poll::Pending if drop_immediately && remaining_polls == 0 => Poll::Ready(None),
            poll => poll.map(Some),
        }
    })
    .await
}
