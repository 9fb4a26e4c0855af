//! The nodes and shards of a replicated Redis deployment.

use std::{
    net::SocketAddr,
    ops::Deref,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use anyhow::{Result, ensure};

use crate::{
    servers::redis::RedisServer,
    supervise::{Certificates, Folder, Port, Server},
    wait::wait_until,
};

/// A data node or a sentinel. [`RedisServer::command`] always uses its plaintext port.
#[derive(Debug)]
pub struct RedisNode {
    redis: RedisServer,
    pub(super) ports: ExtraPorts,
}

/// The ports of a node other than its plaintext port.
#[derive(Debug)]
pub(super) struct ExtraPorts {
    tls: Option<Port>,
    /// The cluster bus port.
    pub(super) bus: Port,
}

impl RedisNode {
    /// Writes the node's base configuration, without starting it. `args` follow the configuration
    /// file on the command line.
    pub(super) fn new(args: &[&str], certificates: Option<&Certificates>) -> Result<Self> {
        let (directory, port) = (Folder::new()?, Port::reserve()?);
        let ports = ExtraPorts {
            tls: certificates.map(|_| Port::reserve()).transpose()?,
            bus: Port::reserve()?,
        };
        let mut config = format!("bind 127.0.0.1\nport {port}\n");
        if let Some((tls_port, certificates)) = ports.tls.as_ref().zip(certificates) {
            config += &format!(
                "tls-port {tls_port}\ntls-replication yes\ntls-cluster yes\ntls-ca-cert-file {:?}\n\
                 tls-cert-file {:?}\ntls-key-file {:?}\n",
                certificates.ca, certificates.server_cert, certificates.server_key
            );
        }
        let config_path = directory.write("node.conf", config)?;
        let args = [config_path.into_os_string()]
            .into_iter()
            .chain(args.iter().map(Into::into));
        let server = Server::new(RedisServer::PROGRAM, args, directory, port);
        let redis = RedisServer { server };
        Ok(Self { redis, ports })
    }

    /// Appends `extra_config` to the node's configuration file, and starts the node.
    pub(super) async fn configure_and_start(&self, extra_config: &str) -> Result<()> {
        let directory = self.server().folder();
        let base_config = std::fs::read_to_string(directory.path().join("node.conf"))?;
        directory.write("node.conf", base_config + extra_config)?;
        self.restart().await
    }

    /// Returns the address that clients and other nodes connect to.
    pub fn address(&self) -> SocketAddr {
        (self.ports.tls.as_ref()).map_or(self.server().address(), Port::address)
    }

    pub(super) fn port(&self) -> String {
        self.address().port().to_string()
    }

    /// Waits until the reply to the command in `args` contains `expected_text`.
    pub async fn wait_for_reply(&self, args: &[&str], expected_text: &str) -> Result<()> {
        let description = format!("{expected_text:?} from {args:?} at {}", self.address());
        wait_until(&description, || async {
            let reply = self.command(args).await?;
            ensure!(reply.contains(expected_text), "actual reply: {reply}");
            Ok(())
        })
        .await
    }
}

impl Deref for RedisNode {
    type Target = RedisServer;

    fn deref(&self) -> &RedisServer {
        &self.redis
    }
}

/// A primary and its replica.
#[derive(Debug)]
pub struct RedisShard {
    pub(super) nodes: [RedisNode; 2],
    primary_index: AtomicUsize,
}

impl RedisShard {
    /// Starts both nodes as primaries. `build_config` returns the additional configuration of each.
    pub(super) async fn start(
        certificates: Option<&Certificates>,
        build_config: impl Fn(&RedisNode) -> String,
    ) -> Result<Self> {
        let start_node = || async {
            let node = RedisNode::new(&[], certificates)?;
            let default_config = "save \"\"\nrepl-diskless-sync-delay 0\n";
            node.configure_and_start(&(build_config(&node) + default_config))
                .await?;
            anyhow::Ok(node)
        };
        Ok(Self {
            nodes: tokio::try_join!(start_node(), start_node())?.into(),
            primary_index: AtomicUsize::new(0),
        })
    }

    /// Returns the current primary, which is the node that was promoted last.
    pub fn primary(&self) -> &RedisNode {
        &self.nodes[self.primary_index.load(SeqCst)]
    }

    /// Returns the current replica.
    pub fn replica(&self) -> &RedisNode {
        &self.nodes[1 - self.primary_index.load(SeqCst)]
    }

    pub(super) fn swap_roles(&self) {
        self.primary_index.fetch_xor(1, SeqCst);
    }

    /// Stops replication until
    /// [`restore_replication`](super::RedisFailoverStore::restore_replication) is called.
    pub async fn pause_replication(&self) -> Result<()> {
        let primary = self.primary();
        (primary.command(&["ACL", "SETUSER", "default", "-psync", "-sync"])).await?;
        (primary
            .command(&["CLIENT", "KILL", "TYPE", "replica"])
            .await)
            .map(drop)
    }

    pub(super) async fn wait_for_replica_link(&self) -> Result<()> {
        let expected_status = format!(
            "master_port:{}\r\nmaster_link_status:up",
            self.primary().port()
        );
        self.replica()
            .wait_for_reply(&["INFO", "replication"], &expected_status)
            .await
    }
}
