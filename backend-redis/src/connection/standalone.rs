//! The transport to one primary at a fixed address.

use std::sync::Arc;

use async_trait::async_trait;
use leasehold_core::{Error, Result, Settings};
use redis::{Cmd, ServerErrorKind, Value};

use super::{
    server::ServerConnections,
    transport::{Response, Route, Subscriber, Transport},
};
use crate::config::ServerClient;

pub(crate) struct StandaloneTransport(ServerConnections);

impl StandaloneTransport {
    /// Creates the transport without connecting.
    pub(crate) fn new(
        server: &ServerClient,
        settings: &Settings,
        subscriber: Arc<dyn Subscriber>,
    ) -> Result<Self> {
        ServerConnections::new(server, settings.response_timeout(), subscriber).map(Self)
    }

    /// Connects, and returns a `Config` error unless the server is a standalone primary.
    pub(crate) async fn verify_server(&self) -> Result<()> {
        let info = self.0.verify_version().await?;
        let get_field = |name| info.get::<String>(name).unwrap_or_default();
        let diagnosis = if get_field("cluster_enabled") == "1" {
            "a node of a cluster: use a redis+cluster:// URL".to_owned()
        } else if info.contains_key(&"sentinel_masters") {
            "a sentinel: use a URL such as redis+sentinel://host1,host2/primary-name".to_owned()
        } else if get_field("role") == "slave" {
            format!(
                "a replica of {}:{}: use the primary's address, or a redis+sentinel:// URL",
                get_field("master_host"),
                get_field("master_port")
            )
        } else {
            return Ok(());
        };
        let endpoint = self.endpoint();
        Err(Error::config(format_args!("{endpoint} is {diagnosis}")))
    }
}

#[async_trait]
impl Transport for StandaloneTransport {
    fn endpoint(&self) -> &str {
        self.0.endpoint()
    }

    async fn send_command(&self, route: Route, command: &Cmd) -> Result<Response> {
        let value = self.0.send_command(route.role, command).await?;
        // After a failover behind one address, only a new connection reaches the new primary.
        if let Value::ServerError(error) = &value
            && error.kind() == Some(ServerErrorKind::ReadOnly)
        {
            self.0.close();
        }
        Ok(Response {
            value,
            lease_start: None,
        })
    }

    fn close(&self) {
        self.0.close();
    }
}
