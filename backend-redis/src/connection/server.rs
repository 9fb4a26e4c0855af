//! One client's connections to one server.

use std::{sync::Arc, time::Duration};

use leasehold_core::{
    Result,
    backend::{errors::build_server_version_error, runtime},
};
use redis::{Cmd, FromRedisValue, InfoDict, Value};

use super::{
    caller::CallerConnection,
    lazy::LazyConnection,
    transport::{ConnectionRole, Subscriber},
};
use crate::{config::ServerClient, error::convert_driver_error};

pub(super) struct ServerConnections {
    endpoint: Arc<str>,
    main: LazyConnection,
    /// Replaces `main` for the tasks of one runtime.
    caller: CallerConnection,
    /// This connection also carries the subscription, so each renewal checks the subscription's
    /// liveness, and no notification is queued behind a batch of requests.
    heartbeat: LazyConnection,
}

impl ServerConnections {
    /// Creates the connections without opening them.
    pub(super) fn new(
        server: &ServerClient,
        timeout: Duration,
        subscriber: Arc<dyn Subscriber>,
    ) -> Result<Self> {
        let endpoint: Arc<str> =
            format!("Redis at {}", server.client.get_connection_info().addr()).into();
        let main = LazyConnection::new(
            server,
            endpoint.clone(),
            timeout,
            None,
            runtime::get_handle()?,
        )?;
        Ok(Self {
            caller: CallerConnection::new(main.connector.clone()),
            main,
            heartbeat: LazyConnection::new(
                server,
                endpoint.clone(),
                timeout,
                Some(subscriber),
                runtime::get_renewal_handle()?,
            )?,
            endpoint,
        })
    }

    pub(super) fn endpoint(&self) -> &str {
        &self.endpoint
    }

    /// Sends `command` without retrying. An error response is a [`Value::ServerError`].
    pub(super) async fn send_command(&self, role: ConnectionRole, command: &Cmd) -> Result<Value> {
        match role {
            ConnectionRole::Heartbeat => self.heartbeat.send_command(command).await,
            ConnectionRole::Main => {
                let value = match self.caller.find_session() {
                    // If one connection was closed while idle, the other probably was too.
                    Some(session) => (self.main.connector.send_command(session, command).await)
                        .inspect_err(|_| self.main.close())?,
                    None => (self.main.send_command(command).await)
                        .inspect_err(|_| self.caller.close())?,
                };
                // The command may have enqueued a waiter, which needs the subscription.
                self.heartbeat.start_connecting();
                Ok(value)
            }
        }
    }

    /// Opens the main and heartbeat connections, checks the server version, and returns the `INFO` fields.
    pub(super) async fn verify_version(&self) -> Result<InfoDict> {
        let command = redis::cmd("INFO");
        let (response, subscribe_result) = tokio::join!(
            self.main.send_command(&command),
            self.heartbeat.wait_until_open()
        );
        let info = (response?.extract_error())
            .and_then(|value| Ok(InfoDict::from_redis_value(value)?))
            .map_err(|error| convert_driver_error(&self.endpoint, &error))?;
        let version: String = info.get("redis_version").unwrap_or_default();
        if let Some(major_version) = version.split('.').next()
            && let Ok(..7) = major_version.parse::<u32>()
        {
            return Err(build_server_version_error(&self.endpoint, &version, "7.0"));
        }
        subscribe_result.map(|()| info)
    }

    /// Closes all connections. The next command reopens them.
    pub(super) fn close(&self) {
        self.main.close();
        self.caller.close();
        self.heartbeat.close();
    }
}
