//! A running PostgreSQL or MySQL server.

use std::net::SocketAddr;

use anyhow::{Result, bail};
use async_trait::async_trait;
use leasehold_core::Namespace;

use super::client::{build_count_query, capture_stdout};
use crate::{
    store::{Fault, Store},
    supervise::{Certificates, Program, Server},
};

pub(super) const SUPPORTED_FAULTS: [Fault; 2] = [Fault::Crash, Fault::Freeze];

/// A running database server, optionally behind a connection pooler. The server supports TLS, but
/// its [URL](Store::url) disables it.
#[derive(Debug)]
pub struct SqlServer {
    // Declared first, so that the pooler is terminated before its database server.
    pub(super) pooler: Option<Server>,
    pub(super) server: Server,
    pub(super) client_config: &'static ClientConfig,
    pub(super) certificates: Certificates,
}

/// The URL format and the command-line client of one database product.
#[derive(Debug)]
pub(super) struct ClientConfig {
    /// The parts of the administrator's URL before and after the address.
    pub(super) url_parts: [&'static str; 2],
    pub(super) client: Program,
    /// The arguments that precede the port. `execute_flag` and the statement follow the port.
    pub(super) client_args: &'static [&'static str],
    pub(super) execute_flag: &'static str,
}

impl SqlServer {
    /// Executes `sql` as the administrator, bypassing the pooler, and returns the client's output.
    pub async fn execute_sql(&self, sql: &str) -> Result<String> {
        self.execute_sql_on(&self.server, sql).await
    }

    /// Returns the server's TLS certificates and their CA.
    pub fn certificates(&self) -> &Certificates {
        &self.certificates
    }

    async fn execute_sql_on(&self, server: &Server, sql: &str) -> Result<String> {
        let port = server.address().port().to_string();
        let args = [
            self.client_config.client_args,
            &[&port, self.client_config.execute_flag, sql],
        ]
        .concat();
        capture_stdout(&self.client_config.client, &args).await
    }

    /// Returns the database server, followed by the pooler if there is one.
    fn servers(&self) -> impl DoubleEndedIterator<Item = &Server> {
        [&self.server].into_iter().chain(&self.pooler)
    }

    pub(super) async fn start(&self) -> Result<()> {
        for server in self.servers() {
            server.spawn()?;
            (server.wait_until("a response to SELECT 1", || {
                self.execute_sql_on(server, "SELECT 1")
            }))
            .await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Store for SqlServer {
    fn endpoints(&self) -> Vec<SocketAddr> {
        vec![self.pooler.as_ref().unwrap_or(&self.server).address()]
    }

    fn url(&self, endpoints: &[SocketAddr]) -> String {
        format!(
            "{}{}{}",
            self.client_config.url_parts[0], endpoints[0], self.client_config.url_parts[1]
        )
    }

    async fn stored(&self, namespace: &Namespace) -> Result<Option<usize>> {
        Ok(Some(
            self.execute_sql(&build_count_query(namespace, "name"))
                .await?
                .parse()?,
        ))
    }

    async fn inject(&self, fault: Fault) -> Result<()> {
        match fault {
            Fault::Crash => self.servers().rev().try_for_each(Server::kill),
            Fault::Freeze => self.servers().try_for_each(Server::freeze),
            _ => bail!("SQL servers do not support the fault {fault}"),
        }
    }

    async fn recover(&self, _fault: Fault) -> Result<()> {
        self.servers().try_for_each(Server::thaw)?;
        self.start().await
    }

    fn log(&self) -> String {
        self.servers().map(Server::log).collect()
    }
}
