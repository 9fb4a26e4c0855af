//! The ZooKeeper topologies.

use anyhow::Result;
use async_trait::async_trait;

use super::{
    launch::{self, LaunchOptions},
    store::ZooKeeperStore,
};
use crate::{
    store::{Fault, Store, Topology},
    supervise::Program,
};

/// ZooKeeper with a short tick, no `fsync`, and JVM options that reduce startup time and memory.
#[derive(Clone, Copy, Debug)]
pub struct ZooKeeper(LaunchOptions);

impl ZooKeeper {
    /// The Java launcher.
    pub const JAVA: Program = launch::JAVA;

    /// The jar that contains the server and its Java client.
    pub const JAR: Program = launch::JAR;

    /// Creates a topology with one server.
    pub fn single() -> Self {
        Self(LaunchOptions {
            server_count: 1,
            uses_default_config: false,
            uses_tls: false,
            is_partitionable: false,
        })
    }

    /// Creates a topology with three servers.
    pub fn ensemble() -> Self {
        Self(LaunchOptions {
            server_count: 3,
            ..Self::single().0
        })
    }

    /// Uses the default settings of ZooKeeper and the JVM, for benchmarks.
    #[must_use]
    pub fn with_default_config(self) -> Self {
        Self(LaunchOptions {
            uses_default_config: true,
            ..self.0
        })
    }

    /// Enables TLS for clients, with a private CA and client certificates.
    #[must_use]
    pub fn tls(self) -> Self {
        Self(LaunchOptions {
            uses_tls: true,
            ..self.0
        })
    }

    /// Adds fault proxies between the servers, for [`ZooKeeperStore::partition_follower`].
    #[must_use]
    pub fn partitionable(self) -> Self {
        Self(LaunchOptions {
            is_partitionable: true,
            ..self.0
        })
    }
}

#[async_trait]
impl Topology for ZooKeeper {
    fn name(&self) -> String {
        let parts = [
            (true, "zookeeper"),
            (self.0.server_count > 1, "-ensemble"),
            (self.0.is_partitionable, "-partitionable"),
            (self.0.uses_tls, "-tls"),
            (self.0.uses_default_config, "-stock"),
        ];
        parts
            .into_iter()
            .filter_map(|(is_included, part)| is_included.then_some(part))
            .collect()
    }

    fn programs(&self) -> Vec<Program> {
        vec![Self::JAVA, Self::JAR]
    }

    fn faults(&self) -> Vec<Fault> {
        let mut faults = vec![Fault::Crash, Fault::Freeze];
        if self.0.server_count > 1 {
            faults.extend([Fault::Failover, Fault::MinorityDown, Fault::MajorityDown]);
        }
        faults
    }

    async fn start(&self) -> Result<Box<dyn Store>> {
        let store = ZooKeeperStore {
            members: launch::configure_members(self.0).await?,
        };
        store.serve().await?;
        Ok(Box::new(store))
    }
}
