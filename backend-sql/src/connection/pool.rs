//! A bounded pool of connections, with timeouts and retries.

use std::{fmt, io, mem, sync::Arc, thread, time::Duration};

use leasehold_core::{
    Error, Result,
    backend::{errors::build_timeout_error, runtime},
};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, oneshot},
    time::{Instant, sleep, timeout, timeout_at},
};

use super::session::{Connector, Request, ResultSet, Session};
use crate::error::{ErrorClass, classify_error, convert_error};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The timeout of each statement that creates or checks the table. It allows for other clients
/// that do so concurrently.
const SETUP_TIMEOUT: Duration = Duration::from_secs(20);

/// The minimum time before the deadline at which a retry starts, so that the caller receives the
/// database's error instead of a timeout.
const RETRY_MARGIN: Duration = Duration::from_millis(50);

/// Selects the connections and the timeout of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ConnectionRole {
    Setup,
    General,
    /// Uses connections that are reserved for renewals.
    Renewal,
}

/// Opens connections on demand and reuses them. Clones share the connections.
///
/// An sqlx pool is unsuitable: it pings each returned connection, and would retain an unresponsive
/// one.
#[derive(Clone)]
pub(crate) struct ConnectionPool {
    connector: Arc<dyn Connector>,
    /// The kind of database and its address.
    pub(crate) endpoint: Arc<str>,
    response_timeout: Duration,
    general: Arc<Partition>,
    renewal: Arc<Partition>,
}

/// The connections of one role.
struct Partition {
    permits: Semaphore,
    idle_sessions: Mutex<Vec<IdleSession>>,
}

struct IdleSession {
    session: Box<dyn Session>,
    last_response_at: Instant,
}

impl Partition {
    fn new(max_connections: usize) -> Self {
        Self {
            permits: Semaphore::new(max_connections),
            idle_sessions: Mutex::default(),
        }
    }
}

impl ConnectionPool {
    pub(crate) fn new(connector: Arc<dyn Connector>, response_timeout: Duration) -> Self {
        let max_connections = connector.max_connections();
        Self {
            endpoint: connector.describe_endpoint().into(),
            connector,
            response_timeout,
            general: Arc::new(Partition::new(max_connections)),
            renewal: Arc::new(Partition::new(max_connections.div_ceil(2))),
        }
    }

    /// Executes `request` on the background runtime, so that neither its connection nor its permit
    /// depends on the caller's runtime.
    pub(crate) async fn execute_request(
        &self,
        role: ConnectionRole,
        request: impl Into<Request>,
    ) -> Result<ResultSet> {
        let (pool, request) = (self.clone(), request.into());
        let get_handle = match role {
            ConnectionRole::Renewal => runtime::get_renewal_handle,
            _ => runtime::get_handle,
        };
        runtime::run_on(get_handle, async move {
            pool.execute_with_retries(role, &request).await
        })
        .await
    }

    /// Executes `request`, and retries it after a conflict with another transaction.
    async fn execute_with_retries(
        &self,
        role: ConnectionRole,
        request: &Request,
    ) -> Result<ResultSet> {
        let (partition, request_timeout) = match role {
            ConnectionRole::Setup => (&self.general, SETUP_TIMEOUT),
            ConnectionRole::General => (&self.general, self.response_timeout),
            ConnectionRole::Renewal => (&self.renewal, self.response_timeout),
        };
        let _permit = partition.permits.acquire().await;
        let started_at = Instant::now();
        let deadline = started_at + request_timeout;
        // The session is removed from the pool while in use, so cancellation closes it.
        let mut session = (partition.idle_sessions.lock().pop()).map(|idle| idle.session);
        loop {
            let error = match timeout_at(deadline, self.execute_once(&mut session, request)).await {
                Ok(Ok(result_set)) => {
                    let idle = session.map(|session| IdleSession {
                        session,
                        last_response_at: Instant::now(),
                    });
                    partition.idle_sessions.lock().extend(idle);
                    return Ok(result_set);
                }
                Ok(Err(error)) => error,
                Err(_) => {
                    // A session that responded in the meantime is not stale. It is retained, so
                    // that a slow request does not make the next renewal reconnect.
                    if session.is_some() {
                        self.retain_idle_sessions(|idle| idle.last_response_at > started_at);
                    }
                    return Err(build_timeout_error(&self.endpoint, request_timeout));
                }
            };
            let class = classify_error(&error, |error| self.connector.classify_error(error));
            // If an open session failed, the idle ones are probably broken too, and each would fail
            // one request. After a failure to connect they are retained: the server may be at its
            // connection limit.
            if class == ErrorClass::Outage && session.is_some() {
                self.retain_idle_sessions(|_| false);
            }
            // The server's lock timeout is shorter than `SETUP_TIMEOUT`, and a setup request leaves
            // no transaction open.
            let is_retryable = class == ErrorClass::Contention
                || (class == ErrorClass::LockTimeout && role == ConnectionRole::Setup);
            let backoff = Duration::from_millis(rand::random_range(1..=10));
            if !is_retryable || Instant::now() + backoff + RETRY_MARGIN > deadline {
                return Err(convert_error(&self.endpoint, error, class));
            }
            sleep(backoff).await;
        }
    }

    /// Drops the idle sessions of every role for which `predicate` returns false.
    fn retain_idle_sessions(&self, predicate: impl Fn(&IdleSession) -> bool) {
        for partition in [&self.general, &self.renewal] {
            partition.idle_sessions.lock().retain(&predicate);
        }
    }

    /// Checks that the database responds, and leaves a connection open for `role`.
    pub(crate) async fn send_ping(&self, role: ConnectionRole) -> Result<()> {
        self.execute_request(role, "SELECT 1".to_owned()).await?;
        Ok(())
    }

    /// Builds an `Unavailable` error that names the endpoint and `cause`.
    pub(crate) fn build_unavailable_error(&self, cause: impl fmt::Display) -> Error {
        Error::unavailable(format_args!("{}: {cause}", self.endpoint))
    }

    pub(crate) async fn close_idle_connections(&self) {
        let sessions = [&self.general, &self.renewal]
            .map(|partition| mem::take(&mut *partition.idle_sessions.lock()));
        let close_sessions = async {
            for idle in sessions.into_iter().flatten() {
                // An error means that the connection is already closed.
                let _ = idle.session.close().await;
            }
        };
        let close_timeout = self.response_timeout;
        let _ = runtime::run(async move { Ok(timeout(close_timeout, close_sessions).await) }).await;
    }

    /// Opens a connection on a temporary thread. Its socket belongs to the current runtime.
    ///
    /// The drivers block while they read root certificates or open an SQLite file. A SCRAM login
    /// also yields 800 times, which takes seconds on a thread that is shared with busy tasks.
    async fn open_session(&self) -> sqlx::Result<Box<dyn Session>> {
        let (connector, runtime) = (self.connector.clone(), Handle::current());
        let (mut sender, receiver) = oneshot::channel();
        let connect_until_cancelled = async move {
            tokio::select! {
                result = connector.connect() => drop(sender.send(result)),
                () = sender.closed() => {}
            }
        };
        (thread::Builder::new().name("leasehold-connect".to_owned()))
            .spawn(move || runtime.block_on(connect_until_cancelled))?;
        let Ok(result) = timeout(CONNECT_TIMEOUT, receiver).await else {
            let message = format!("the connection attempt timed out after {CONNECT_TIMEOUT:?}");
            return Err(io::Error::other(message).into());
        };
        result.map_err(|_| {
            let message = "the driver panicked while connecting (TLS with verify-ca may require \
                           a call to rustls::crypto::CryptoProvider::install_default)";
            sqlx::Error::Configuration(message.into())
        })?
    }

    /// Executes `request` on `session`, which is opened first if it is `None`.
    async fn execute_once(
        &self,
        session: &mut Option<Box<dyn Session>>,
        request: &Request,
    ) -> sqlx::Result<ResultSet> {
        let session = match session {
            Some(session) => session,
            None => session.insert(self.open_session().await?),
        };
        session.execute_request(request).await
    }
}
