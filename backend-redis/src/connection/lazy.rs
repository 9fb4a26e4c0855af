//! A connection that opens on demand, and is replaced after an I/O error or a timeout.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{
    FutureExt, TryFutureExt,
    future::{BoxFuture, Shared},
};
use leasehold_core::{Error, Result, backend::errors::with_timeout};
use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ProtocolVersion, PushInfo, PushKind, RedisResult, Value,
};
use tokio::runtime::Handle;

use super::{
    handshake::{OpenConnection, open_connection},
    transport::Subscriber,
};
use crate::{
    config::ServerClient,
    error::{convert_driver_error, convert_handshake_error},
};

/// Unlike the driver's `ConnectionManager`, this type replaces an unresponsive connection, and
/// reports a failed or interrupted subscription.
pub(super) struct LazyConnection {
    pub(super) connector: Arc<Connector>,
    runtime: &'static Handle,
    session: Mutex<Option<Session>>,
}

/// The parameters for opening a connection.
pub(super) struct Connector {
    server: ServerClient,
    endpoint: Arc<str>,
    timeout: Duration,
    subscriber: Option<Arc<dyn Subscriber>>,
}

/// One connection attempt and its result, shared by all callers that wait for it.
#[derive(Clone)]
pub(super) struct Session {
    connection: Shared<BoxFuture<'static, Result<OpenConnection>>>,
    is_broken: Arc<AtomicBool>,
}

impl LazyConnection {
    /// Creates an unopened connection to `server`, which errors name as `endpoint`.
    /// If there is a `subscriber`, the connection subscribes each time that it opens. Its socket
    /// and tasks are on `runtime`.
    pub(super) fn new(
        server: &ServerClient,
        endpoint: Arc<str>,
        timeout: Duration,
        subscriber: Option<Arc<dyn Subscriber>>,
        runtime: &'static Handle,
    ) -> Result<Self> {
        let info = server.client.get_connection_info().clone();
        let redis_settings = (info.redis_settings().clone())
            // RESP3 lets one connection carry both commands and a subscription.
            .set_protocol(ProtocolVersion::RESP3)
            // CLIENT SETINFO would fill the ACL log for a user with the minimum permissions.
            .set_skip_set_lib_name();
        let tcp_settings = info.tcp_settings().clone().set_nodelay(true);
        let info = (info.set_redis_settings(redis_settings)).set_tcp_settings(tcp_settings);
        let client = Client::open(info).map_err(|error| convert_driver_error(&endpoint, &error))?;
        Ok(Self {
            connector: Arc::new(Connector {
                server: ServerClient {
                    client,
                    ..server.clone()
                },
                endpoint,
                timeout,
                subscriber,
            }),
            runtime,
            session: Mutex::new(None),
        })
    }

    /// Sends `command` without retrying. An error response is a [`Value::ServerError`].
    pub(super) async fn send_command(&self, command: &Cmd) -> Result<Value> {
        (self
            .connector
            .send_command(self.get_or_start_session(), command))
        .await
    }

    /// Starts a connection attempt, unless the connection is open or an attempt is in progress.
    pub(super) fn start_connecting(&self) {
        self.get_or_start_session();
    }

    /// Opens the connection if necessary, and waits for the result.
    pub(super) async fn wait_until_open(&self) -> Result<()> {
        self.get_or_start_session().connection.await.map(drop)
    }

    /// Closes the connection after the in-flight commands complete. The next command reopens it.
    pub(super) fn close(&self) {
        self.session.lock().take();
    }

    fn get_or_start_session(&self) -> Session {
        let mut session = self.session.lock();
        match &*session {
            Some(session) if !session.is_broken.load(Relaxed) => session.clone(),
            _ => (session.insert(self.connector.start_session(self.runtime))).clone(),
        }
    }
}

impl Session {
    /// Returns true if the connection attempt has succeeded, and no error has occurred since.
    pub(super) fn is_open(&self) -> bool {
        (self.connection.peek().is_some() || self.connection.clone().now_or_never().is_some())
            && !self.is_broken.load(Relaxed)
    }
}

impl Connector {
    /// Sends `command` on `session`, which is marked as broken after an error or a timeout.
    pub(super) async fn send_command(&self, session: Session, command: &Cmd) -> Result<Value> {
        let mut open_connection = session.connection.await?;
        let request = (open_connection.connection.send_packed_command(command))
            .map_err(|error| convert_driver_error(&self.endpoint, &error));
        (with_timeout(&self.endpoint, self.timeout, request).await)
            .inspect_err(|_| session.is_broken.store(true, Relaxed))
    }

    /// Connects in a task, so that the attempt continues if its first caller stalls or is dropped.
    pub(super) fn start_session(self: &Arc<Self>, runtime: &Handle) -> Session {
        let is_broken = Arc::new(AtomicBool::new(false));
        let task = runtime.spawn(self.clone().open_session(is_broken.clone()));
        let connection = task.unwrap_or_else({
            let (endpoint, is_broken) = (self.endpoint.clone(), is_broken.clone());
            move |join_error| {
                is_broken.store(true, Relaxed);
                Err(Error::unavailable(format_args!("{endpoint}: {join_error}")))
            }
        });
        Session {
            connection: connection.boxed().shared(),
            is_broken,
        }
    }

    async fn open_session(self: Arc<Self>, is_broken: Arc<AtomicBool>) -> Result<OpenConnection> {
        let result = self.perform_handshake(is_broken.clone()).await;
        match (&result, &self.subscriber) {
            (Err(_), _) => is_broken.store(true, Relaxed),
            (Ok(_), Some(subscriber)) => subscriber.handle_interruption(),
            (Ok(_), None) => {}
        }
        result
    }

    async fn perform_handshake(&self, is_broken: Arc<AtomicBool>) -> Result<OpenConnection> {
        let (subscriber, is_subscribed) = (self.subscriber.clone(), AtomicBool::new(false));
        let handle_push = move |push: PushInfo| {
            if push.kind == PushKind::Disconnection {
                is_broken.store(true, Relaxed);
            }
            match (&subscriber, push.kind, &push.data[..]) {
                (Some(subscriber), PushKind::Message, [_, Value::BulkString(message)]) => {
                    subscriber.handle_message(message);
                }
                (_, PushKind::Subscribe, _) => is_subscribed.store(true, Relaxed),
                // Notified waiters poll immediately, so notifying them of a failed connection
                // attempt would cause a reconnect loop.
                (Some(subscriber), PushKind::Disconnection, _) if is_subscribed.load(Relaxed) => {
                    subscriber.handle_interruption();
                }
                _ => {}
            }
            Ok::<_, Infallible>(())
        };
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_push_sender(handle_push);
        let mut result = self
            .run_handshake_step(open_connection(&self.server, config))
            .await?;
        if let Some(subscriber) = &self.subscriber {
            (self.run_handshake_step(result.connection.subscribe(subscriber.channel()))).await?;
        }
        Ok(result)
    }

    async fn run_handshake_step<T>(&self, step: impl Future<Output = RedisResult<T>>) -> Result<T> {
        let step = step.map_err(|error| convert_handshake_error(&self.endpoint, &error));
        with_timeout(&self.endpoint, self.timeout, step).await
    }
}
