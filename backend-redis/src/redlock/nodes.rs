//! Broadcasts a request to all nodes, and returns when enough of them have responded.

use std::{
    ops::Index,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use leasehold_core::{Error, ErrorKind, Result, Settings};
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

use super::{
    clock::{CLIENT_ISSUER_ID, ClockEstimator, IdentityError},
    protocol::TicketParams,
    quorum::compute_quorum_size,
    responses::{Progress, Responses},
};
use crate::{
    config::ServerClient,
    connection::{StandaloneTransport, Transport},
    error::attach_first_cause,
    incarnation::{MarkerStatus, ServerIdentity},
    notify::NotificationDispatcher,
    operations::QueueStore,
};

/// The maximum wait for responses that are useful but not required.
const OPTIONAL_RESPONSE_TIMEOUT: Duration = Duration::from_millis(250);
/// The maximum number of in-flight requests per node. It bounds the memory that an unresponsive
/// node consumes.
const MAX_IN_FLIGHT_REQUESTS: u32 = 1024;
/// The ticket window if the grace period is zero. A node rejects a second round that arrives after
/// the window, so this is no shorter than the maximum response timeout.
const FALLBACK_TICKET_WINDOW: Duration = Duration::from_secs(5);
/// Node issuer ids start at 0 and must be lower than the client's.
const MAX_NODE_COUNT: usize = CLIENT_ISSUER_ID as usize;

/// The independent servers of one Redlock deployment.
pub(super) struct NodeSet {
    endpoint: String,
    nodes: Vec<Node>,
    /// The maximum difference between a ticket and a node's clock.
    window_micros: u64,
    clocks: Mutex<ClockEstimator>,
}

pub(super) struct Node {
    pub(super) transport: Arc<StandaloneTransport>,
    pub(super) store: QueueStore,
    pub(super) dispatcher: Arc<NotificationDispatcher>,
    request_permits: Semaphore,
    /// Set when the node exceeds [`OPTIONAL_RESPONSE_TIMEOUT`], and cleared by its next success.
    is_slow: AtomicBool,
}

impl Node {
    fn new(client: &ServerClient, settings: &Settings) -> Result<Self> {
        let dispatcher = Arc::new(NotificationDispatcher::new(&settings.namespace));
        let transport = Arc::new(StandaloneTransport::new(
            client,
            settings,
            dispatcher.clone(),
        )?);
        Ok(Self {
            store: QueueStore::new(transport.clone(), dispatcher.client_id(), settings),
            transport,
            dispatcher,
            request_permits: Semaphore::new(MAX_IN_FLIGHT_REQUESTS as usize),
            is_slow: AtomicBool::new(false),
        })
    }

    /// Checks the permissions, the eviction policy and the marker of the node's only bucket.
    pub(super) async fn check_marker(&self) -> Result<MarkerStatus> {
        let bucket = &self.store.executor.buckets()[0];
        self.store.markers.check_marker(bucket).await
    }
}

impl Index<usize> for NodeSet {
    type Output = Node;

    fn index(&self, node_index: usize) -> &Node {
        &self.nodes[node_index]
    }
}

impl NodeSet {
    /// Validates the number and addresses of `clients`, and creates the nodes without connecting.
    pub(super) fn new(clients: &[ServerClient], settings: &Settings) -> Result<Self> {
        if !(3..=MAX_NODE_COUNT).contains(&clients.len()) {
            return Err(Error::config(format_args!(
                "Redlock requires 3 to {MAX_NODE_COUNT} independent servers, as in \
                 redlock://a,b,c, not {}",
                clients.len()
            )));
        }
        let mut addresses = Vec::new();
        for client in clients {
            let address = client.client.get_connection_info().addr().to_string();
            if addresses.contains(&address) {
                return Err(build_duplicate_node_error(&address, &address));
            }
            addresses.push(address);
        }
        let window = match settings.grace / 2 {
            Duration::ZERO => FALLBACK_TICKET_WINDOW,
            window => window,
        };
        let nodes = clients.iter().map(|client| Node::new(client, settings));
        Ok(Self {
            endpoint: format!("Redlock at {}", addresses.join(",")),
            nodes: nodes.collect::<Result<_>>()?,
            window_micros: window.as_micros().try_into().unwrap_or(u64::MAX),
            clocks: Mutex::new(ClockEstimator::new(clients.len(), Instant::now())),
        })
    }

    pub(super) fn endpoint(&self) -> &str {
        &self.endpoint
    }

    pub(super) fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub(super) fn quorum_size(&self) -> usize {
        compute_quorum_size(self.node_count())
    }

    /// Returns the number of nodes that can fail while a quorum remains.
    pub(super) fn max_failures(&self) -> usize {
        self.node_count() - self.quorum_size()
    }

    /// Returns the ticket parameters of the node at `node_index`.
    ///
    /// The first node receives each request first and usually responds first. It therefore has the
    /// highest issuer id, so that the other nodes can be raised to its tickets.
    pub(super) fn get_ticket_params(&self, node_index: usize) -> TicketParams {
        TicketParams {
            issuer_id: (self.node_count() - 1 - node_index) as u64,
            window_micros: self.window_micros,
        }
    }

    pub(super) fn propose_ticket(&self) -> u64 {
        (self.clocks.lock()).propose_ticket(Instant::now(), self.window_micros)
    }

    /// Records the `identity` in the response to a request that was sent at `sent_at`. Returns an
    /// error if the node is a duplicate or its clock is skewed.
    pub(super) fn validate_identity(
        &self,
        node_index: usize,
        identity: ServerIdentity,
        sent_at: Instant,
    ) -> Result<()> {
        let round_trip = sent_at..Instant::now();
        let result = (self.clocks.lock()).record_sample(
            node_index,
            identity,
            round_trip,
            self.window_micros,
        );
        let endpoint = self[node_index].store.endpoint();
        result.map_err(|error| match error {
            IdentityError::DuplicateOf(other_index) => {
                build_duplicate_node_error(self[other_index].store.endpoint(), endpoint)
            }
            IdentityError::ClockSkew(skew_micros) => Error::unavailable(format_args!(
                "the clock of {endpoint} differs from the other servers' clocks by {:.1?}, and \
                 the limit is {:.1?}",
                Duration::from_micros(skew_micros),
                Duration::from_micros(self.window_micros)
            )),
        })
    }

    /// Calls `send_request` for every node, and returns when `check_progress` accepts the responses
    /// or all have arrived. The remaining requests continue in a task, which passes their
    /// successful responses to `handle_late_response`.
    pub(super) async fn broadcast_until<T: Send + 'static, F>(
        self: &Arc<Self>,
        send_request: impl Fn(Arc<Self>, usize) -> F,
        mut check_progress: impl FnMut(&Responses<T>) -> Progress,
        handle_late_response: impl Fn(usize, T) + Send + 'static,
    ) -> Responses<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        // The requests start in the caller's task, so each node receives them in call order.
        let mut requests: FuturesUnordered<_> = (0..self.node_count())
            .map(|index| (self.clone()).track_request(index, send_request(self.clone(), index)))
            .collect();
        let mut responses: Responses<T> = self.nodes.iter().map(|_| None).collect();
        let mut deadline = None;
        loop {
            let select_pending_nodes = || {
                (self.nodes.iter().zip(&responses))
                    .filter_map(|(node, response)| response.is_none().then_some(node))
            };
            let next_response = match check_progress(&responses) {
                Progress::Incomplete => requests.next().await,
                Progress::Sufficient
                    if select_pending_nodes().any(|node| !node.is_slow.load(Relaxed)) =>
                {
                    let deadline =
                        *deadline.get_or_insert_with(|| Instant::now() + OPTIONAL_RESPONSE_TIMEOUT);
                    (timeout_at(deadline, requests.next()).await).unwrap_or_else(|_| {
                        select_pending_nodes().for_each(|node| node.is_slow.store(true, Relaxed));
                        None
                    })
                }
                Progress::Sufficient | Progress::Complete => None,
            };
            let Some((node_index, response)) = next_response else {
                break;
            };
            responses[node_index] = Some(response);
        }
        if !requests.is_empty()
            && let Ok(handle) = leasehold_core::backend::runtime::get_handle()
        {
            handle.spawn(async move {
                while let Some((node_index, response)) = requests.next().await {
                    if let Ok(response) = response {
                        handle_late_response(node_index, response);
                    }
                }
            });
        }
        responses
    }

    /// Awaits `request` while it counts against the in-flight limit of the node at `node_index`.
    async fn track_request<T>(
        self: Arc<Self>,
        node_index: usize,
        request: impl Future<Output = Result<T>>,
    ) -> (usize, Result<T>) {
        let node = &self[node_index];
        let Ok(_permit) = node.request_permits.try_acquire() else {
            let error = Error::unavailable(format_args!(
                "{} has reached the limit of {MAX_IN_FLIGHT_REQUESTS} in-flight requests",
                node.store.endpoint()
            ));
            return (node_index, Err(error));
        };
        let response = request.await;
        if response.is_ok() {
            node.is_slow.store(false, Relaxed);
        }
        (node_index, response)
    }

    /// Closes all connections. It first waits up to [`OPTIONAL_RESPONSE_TIMEOUT`] for the requests
    /// that outlived their broadcast, such as a release on the slowest node.
    pub(super) async fn close(&self) {
        let deadline = Instant::now() + OPTIONAL_RESPONSE_TIMEOUT;
        for node in self.nodes.iter().filter(|node| !node.is_slow.load(Relaxed)) {
            let all_permits = node.request_permits.acquire_many(MAX_IN_FLIGHT_REQUESTS);
            let _ = timeout_at(deadline, all_permits).await;
        }
        for node in &self.nodes {
            node.transport.close();
        }
    }

    /// Returns `Sufficient` when a quorum of `results` has succeeded or a quorum is impossible.
    pub(super) fn check_quorum<T, E>(
        &self,
        results: impl Iterator<Item = Option<Result<T, E>>>,
    ) -> Progress {
        let (mut success_count, mut failure_count) = (0, 0);
        for result in results.flatten() {
            match result {
                Ok(_) => success_count += 1,
                Err(_) => failure_count += 1,
            }
        }
        if success_count >= self.quorum_size() || failure_count > self.max_failures() {
            Progress::Sufficient
        } else {
            Progress::Incomplete
        }
    }

    /// Builds the error for a request that reached no quorum because of the nodes' `errors`.
    pub(super) fn build_no_quorum_error<'a>(
        &self,
        errors: impl Iterator<Item = &'a Error>,
    ) -> Error {
        let errors = Vec::from_iter(errors);
        let mut grace_periods =
            Vec::from_iter(errors.iter().filter_map(|error| error.grace_left()));
        grace_periods.sort_unstable();
        // A quorum is available when the grace periods up to this index have ended.
        let last_required_index = errors.len().saturating_sub(self.max_failures() + 1);
        if let Some(&remaining) = grace_periods.get(last_required_index) {
            return Error::in_grace(&self.endpoint, remaining);
        }
        let config_errors = (errors.iter()).filter(|error| error.kind() == ErrorKind::Config);
        let kind = if config_errors.count() > self.max_failures() {
            ErrorKind::Config
        } else {
            ErrorKind::Unavailable
        };
        let causes = Vec::from_iter(errors.iter().map(|error| error.message())).join("; ");
        let (quorum_size, node_count) = (self.quorum_size(), self.node_count());
        let error = Error::new(
            kind,
            format_args!(
                "Redlock requires {quorum_size} of its {node_count} servers, but {causes}"
            ),
        );
        attach_first_cause(error, errors)
    }
}

fn build_duplicate_node_error(first_endpoint: &str, second_endpoint: &str) -> Error {
    Error::config(format_args!(
        "{first_endpoint} and {second_endpoint} are the same server, which would vote twice: list \
         each Redlock server once"
    ))
}
