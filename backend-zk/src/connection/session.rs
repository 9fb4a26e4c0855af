//! One ZooKeeper session and its basic requests.
//!
//! The server processes a session's requests in order, and each async method sends its first request
//! on its first poll. `join(write, read)` therefore reads after the write, in one round trip.

use std::{
    hash::{Hash, Hasher},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use leasehold_core::{
    Error, Result,
    backend::{TICKET_LIMIT, Timestamp},
};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use zookeeper_client::{
    self as zk, Acl, Acls, Client, CreateMode, CreateOptions, MultiWriteError, MultiWriteResult,
    MultiWriter, SessionState,
};

use super::liveness::LivenessTracker;
use crate::{error::Endpoint, layout::Layout, response::SessionLease};

/// How long a request waits for the driver to reconnect. It allows for a reconnect after a reset,
/// and keeps a request with a zero timeout short during an outage.
pub(crate) const RECONNECT_TIMEOUT: Duration = Duration::from_millis(500);

/// A callback that creates the namespace's missing fixed nodes and returns the ACL for new nodes.
/// It runs when a session opens, and when the clock node is missing.
pub(crate) type NamespaceInitializer = fn(&Session) -> BoxFuture<'_, Result<Vec<Acl>>>;

/// The parameters that all sessions of a client share.
pub(crate) struct SessionConfig {
    pub(super) endpoint: Endpoint,
    pub(crate) layout: Layout,
    /// The ACL for the namespace node, if this client creates it.
    pub(super) namespace_acls: Vec<Acl>,
    /// The negotiated timeout of the client's first session.
    pub(crate) ttl: Duration,
    pub(crate) response_timeout: Duration,
    pub(super) initialize_namespace: NamespaceInitializer,
}

/// A driver client with one session. Equality and hashing are by identity.
pub(crate) struct Session {
    pub(crate) client: Client,
    pub(crate) endpoint: Endpoint,
    pub(crate) layout: Layout,
    /// The ACL for every node that this session creates.
    acls: Vec<Acl>,
    initialize_namespace: NamespaceInitializer,
    /// `None` on a standalone server, where every request refreshes the session directly.
    liveness: Option<Mutex<LivenessTracker>>,
    /// The total path length of the ephemeral nodes that this session may own.
    reserved_bytes: AtomicUsize,
}

/// The metadata of a committed transaction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CommitInfo {
    pub(crate) zxid: u64,
    pub(crate) server_time: Duration,
    pub(crate) lease: SessionLease,
}

pub(crate) enum TransactionOutcome {
    Committed(Vec<MultiWriteResult>, CommitInfo),
    /// The operation at `failed_index` failed with `error`, and no operation was applied.
    Aborted {
        failed_index: usize,
        error: zk::Error,
    },
}

impl Session {
    /// Wraps `client`, detects whether the server is standalone, and initializes the namespace.
    ///
    /// `connect_started_at` must precede the request that created the session.
    pub(super) async fn new(
        client: Client,
        config: &SessionConfig,
        connect_started_at: Timestamp,
        tick: Duration,
    ) -> Result<Self> {
        let mut session = Self {
            endpoint: config.endpoint.clone(),
            layout: config.layout.clone(),
            acls: config.namespace_acls.clone(),
            initialize_namespace: config.initialize_namespace,
            liveness: None,
            reserved_bytes: AtomicUsize::new(0),
            client,
        };
        let is_standalone = match session.await_response(session.client.get_config()).await {
            Ok((member_list, _)) => member_list.is_empty(),
            Err(zk::Error::NoAuth | zk::Error::NoNode) => false,
            Err(error) => return Err(session.endpoint.convert_error(error, "/zookeeper/config")),
        };
        if !is_standalone {
            session.liveness = Some(LivenessTracker::new(tick, connect_started_at).into());
        }
        session.acls = (session.initialize_namespace)(&session).await?;
        Ok(session)
    }

    pub(crate) fn id(&self) -> i64 {
        self.client.session_id().0
    }

    pub(crate) fn is_replicated(&self) -> bool {
        self.liveness.is_some()
    }

    /// Updates the upper bound on the servers' tick.
    pub(crate) fn set_tick(&self, tick: Duration) {
        if let Some(liveness) = &self.liveness {
            liveness.lock().tick = tick;
        }
    }

    pub(crate) fn is_terminated(&self) -> bool {
        self.client.state().is_terminated()
    }

    pub(super) fn reserved_bytes(&self) -> usize {
        self.reserved_bytes.load(Relaxed)
    }

    pub(crate) fn build_create_options(&self, mode: CreateMode) -> CreateOptions<'_> {
        mode.with_acls(Acls::new(&self.acls))
    }

    /// Waits up to `reconnect_timeout` for the driver to reconnect. Callers check this before they
    /// send, because a disconnected driver queues requests without a limit.
    pub(crate) async fn wait_until_connected(&self, reconnect_timeout: Duration) -> Result<()> {
        let mut watcher = self.client.state_watcher();
        if watcher.state() == SessionState::Disconnected {
            let _ = timeout(reconnect_timeout, watcher.changed()).await;
        }
        let cause = match watcher.state() {
            SessionState::SyncConnected => return Ok(()),
            state if state.is_terminated() => "the session has expired",
            _ => "the connection was lost, and the session has not reconnected yet",
        };
        Err(Error::unavailable(format_args!(
            "{}: {cause}",
            self.endpoint
        )))
    }

    /// Awaits `response` until the session timeout, or until a reconnect takes [`RECONNECT_TIMEOUT`].
    ///
    /// The driver fails the sent requests when it loses a connection, but it retains an unsent one
    /// until it reconnects. That request is then still executed, before any later one.
    pub(crate) async fn await_response<T, E: From<zk::Error>>(
        &self,
        response: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        tokio::select! {
            biased;
            result = timeout(self.client.session_timeout(), response) => {
                result.unwrap_or_else(|_| Err(zk::Error::Timeout.into()))
            }
            () = self.wait_for_outage() => Err(zk::Error::ConnectionLoss.into()),
        }
    }

    /// Returns when the session has been disconnected for [`RECONNECT_TIMEOUT`].
    async fn wait_for_outage(&self) {
        let mut watcher = self.client.state_watcher();
        loop {
            if watcher.state() != SessionState::Disconnected {
                watcher.changed().await;
            } else if timeout(RECONNECT_TIMEOUT, watcher.changed()).await.is_err() {
                return;
            }
        }
    }

    /// Sends a read and records it in the liveness tracker. The driver's pings are not observable.
    pub(crate) async fn send_ping(&self) {
        let sent_at = Timestamp::now();
        if let Some(liveness) = &self.liveness
            && self.client.state() == SessionState::SyncConnected
            && (self.await_response(self.client.check_stat("/")).await).is_ok()
        {
            liveness.lock().record_response(sent_at, Timestamp::now());
        }
    }

    /// Sends a ping and waits one tick if the liveness tracker is stale, as it is after an outage.
    /// A claim that was enqueued without this delay would get an almost expired lease.
    pub(crate) async fn refresh_stale_liveness(&self) {
        let margin = self.client.session_timeout() / 4;
        if let Some(liveness) = &self.liveness
            && liveness.lock().is_stale(Timestamp::now(), margin)
        {
            self.send_ping().await;
            let tick = liveness.lock().tick;
            sleep(tick).await;
        }
    }

    /// Writes only the clock node. Later reads in this session observe every earlier transaction.
    pub(crate) async fn write_clock(&self) -> Result<CommitInfo> {
        loop {
            let transaction = self.client.new_multi_writer();
            match self.commit_transaction(transaction).await? {
                TransactionOutcome::Committed(_, commit) => return Ok(commit),
                TransactionOutcome::Aborted {
                    error: zk::Error::NoNode,
                    ..
                } => (self.initialize_namespace)(self).await?,
                TransactionOutcome::Aborted { error, .. } => {
                    return Err(self.endpoint.convert_error(error, &self.layout.clock_path));
                }
            };
        }
    }

    /// Appends a write of the clock node to `transaction` and commits it. The result of that write
    /// contains the zxid, which the result of a create in a transaction does not.
    ///
    /// The request is sent before this function returns.
    pub(crate) fn commit_transaction<'a>(
        &'a self,
        mut transaction: MultiWriter<'a>,
    ) -> impl Future<Output = Result<TransactionOutcome>> + Send + 'a {
        let convert_error =
            |error| (self.endpoint).convert_error(error, &self.layout.namespace_path);
        let sent_at = Timestamp::now();
        let lease_start = match &self.liveness {
            Some(liveness) => liveness.lock().compute_lease_start(sent_at),
            None => sent_at,
        };
        let response = transaction
            .add_set_data(&self.layout.clock_path, &[], None)
            .map(|()| transaction.commit());
        async move {
            let mut results = match self.await_response(response.map_err(convert_error)?).await {
                Ok(results) => results,
                Err(MultiWriteError::RequestFailed { source }) => {
                    return Err(convert_error(source));
                }
                Err(MultiWriteError::OperationFailed { index, source }) => {
                    return Ok(TransactionOutcome::Aborted {
                        failed_index: index,
                        error: source,
                    });
                }
            };
            if let Some(liveness) = &self.liveness {
                liveness.lock().record_response(sent_at, Timestamp::now());
            }
            let Some(MultiWriteResult::SetData { stat }) = results.pop() else {
                return Err(convert_error(zk::Error::MarshallingError));
            };
            let commit = CommitInfo {
                zxid: self.validate_zxid(stat.mzxid)?,
                server_time: Duration::from_millis(stat.mtime.try_into().unwrap_or_default()),
                lease: SessionLease {
                    start: lease_start,
                    timeout: self.client.session_timeout(),
                },
            };
            Ok(TransactionOutcome::Committed(results, commit))
        }
    }

    /// Atomically replaces the node at `old_path` with one at `new_path` whose data is `label`.
    /// Returns false if `old_path` does not exist.
    pub(crate) async fn replace_node(
        &self,
        old_path: &str,
        new_path: &str,
        label: &[u8],
        mode: CreateMode,
    ) -> Result<bool> {
        let mut transaction = self.client.new_multi_writer();
        let response = async {
            // The write triggers every one-shot watch on `old_path`, so no waiter receives the
            // deletion event and interprets it as a release.
            transaction.add_set_data(old_path, &[], None)?;
            transaction.add_delete(old_path, None)?;
            transaction.add_create(new_path, label, &self.build_create_options(mode))?;
            Ok(transaction.commit().await?)
        };
        match self.await_response(response).await {
            Ok(_) => Ok(true),
            Err(zk::Error::NoNode) => Ok(false),
            Err(error) => Err(self.endpoint.convert_error(error, old_path)),
        }
    }

    /// Returns `zxid` as a ticket, or a `Config` error if it is outside `0..TICKET_LIMIT`.
    pub(crate) fn validate_zxid(&self, zxid: i64) -> Result<u64> {
        match u64::try_from(zxid) {
            Ok(ticket @ ..TICKET_LIMIT) => Ok(ticket),
            _ => Err(Error::config(format_args!(
                "{} is at zxid {zxid:#x}, which exceeds the range of fencing tokens",
                self.endpoint
            ))),
        }
    }
}

impl PartialEq for Session {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}

impl Eq for Session {}

impl Hash for Session {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        ptr::hash(self, hasher);
    }
}

/// A number of bytes that counts toward a session's `reserved_bytes` until it is dropped.
pub(crate) struct Reservation {
    session: Arc<Session>,
    path_bytes: usize,
}

impl Reservation {
    pub(crate) fn new(session: &Arc<Session>, path_bytes: usize) -> Self {
        session.reserved_bytes.fetch_add(path_bytes, Relaxed);
        Self {
            session: Arc::clone(session),
            path_bytes,
        }
    }

    pub(crate) fn session(&self) -> &Arc<Session> {
        &self.session
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        (self.session.reserved_bytes).fetch_sub(self.path_bytes, Relaxed);
    }
}
