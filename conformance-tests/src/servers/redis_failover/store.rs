//! A running Sentinel or Cluster deployment, and fault injection on it.

use std::net::SocketAddr;

use anyhow::Result;
use async_trait::async_trait;
use futures_util::future::try_join_all;
use leasehold_core::Namespace;

use super::{
    cluster,
    node::{RedisNode, RedisShard},
    sentinel,
};
use crate::{
    store::{Fault, Store},
    supervise::{Certificates, Folder},
};

/// The mechanism that promotes a replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FailoverMode {
    Sentinel,
    Cluster,
}

impl FailoverMode {
    /// Returns the name that is used in URL schemes and test names.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Sentinel => "sentinel",
            Self::Cluster => "cluster",
        }
    }
}

/// The running servers of a [`RedisFailover`](super::RedisFailover) topology.
#[derive(Debug)]
pub struct RedisFailoverStore {
    mode: FailoverMode,
    shards: Vec<RedisShard>,
    sentinels: Vec<RedisNode>,
    certificates: Option<Certificates>,
    _directory: Folder,
}

impl RedisFailoverStore {
    /// The master name that the sentinels monitor.
    pub const NAME: &str = sentinel::MASTER_NAME;

    /// Starts all servers, and waits until replication is established.
    pub(super) async fn start(mode: FailoverMode, uses_tls: bool) -> Result<Self> {
        let directory = Folder::new()?;
        let certificates = uses_tls
            .then(|| Certificates::issue(&directory))
            .transpose()?;
        let (shards, sentinels) = match mode {
            FailoverMode::Cluster => (
                cluster::start_nodes(certificates.as_ref()).await?,
                Vec::new(),
            ),
            FailoverMode::Sentinel => sentinel::start_nodes(certificates.as_ref()).await?,
        };
        let store = Self {
            mode,
            shards,
            sentinels,
            certificates,
            _directory: directory,
        };
        store.wait_for_replication().await?;
        Ok(store)
    }

    /// Returns the shards in slot order.
    pub fn shards(&self) -> &[RedisShard] {
        &self.shards
    }

    /// Returns the sentinels, or an empty slice for a cluster.
    pub fn sentinels(&self) -> &[RedisNode] {
        &self.sentinels
    }

    /// Returns the data nodes: all primaries and replicas.
    pub fn data(&self) -> impl Iterator<Item = &RedisNode> {
        self.shards.iter().flat_map(|shard| &shard.nodes)
    }

    /// Returns the TLS certificates, or `None` if TLS is disabled.
    pub fn certificates(&self) -> Option<&Certificates> {
        self.certificates.as_ref()
    }

    /// Promotes the replica of `shard` by manual failover, and waits until it is reported as the
    /// primary. The old primary is not modified.
    pub async fn promote(&self, shard: &RedisShard) -> Result<()> {
        match self.mode {
            FailoverMode::Cluster => cluster::request_failover(shard).await?,
            FailoverMode::Sentinel => sentinel::request_failover(&self.sentinels, shard).await?,
        }
        self.wait_for_promotion(shard).await?;
        shard.swap_roles();
        Ok(())
    }

    /// Waits for an automatic failover of `shard`, whose primary must be killed or frozen. During
    /// the wait, the failure detection timeout is 1 s (Sentinel) or 1.5 s (Cluster).
    pub async fn await_election(&self, shard: &RedisShard) -> Result<()> {
        self.set_fast_failover(shard, true).await?;
        self.wait_for_promotion(shard).await?;
        self.set_fast_failover(shard, false).await?;
        shard.swap_roles();
        Ok(())
    }

    /// Resumes or restarts every server, and waits until each replica is connected to its primary.
    pub async fn restore_replication(&self) -> Result<()> {
        for node in self.nodes() {
            node.server().thaw()?;
        }
        try_join_all(self.nodes().map(|node| node.restart())).await?;
        let allow_all_command = ["ACL", "SETUSER", "default", "+@all"];
        try_join_all(self.data().map(|node| node.command(&allow_all_command))).await?;
        self.wait_for_replication().await
    }

    async fn set_fast_failover(&self, shard: &RedisShard, is_enabled: bool) -> Result<()> {
        match self.mode {
            FailoverMode::Cluster => {
                cluster::set_fast_failover(&self.shards, shard, is_enabled).await
            }
            FailoverMode::Sentinel => {
                sentinel::set_fast_failover(&self.sentinels, is_enabled).await
            }
        }
    }

    async fn wait_for_promotion(&self, shard: &RedisShard) -> Result<()> {
        match self.mode {
            FailoverMode::Cluster => cluster::wait_for_promotion(&self.shards, shard).await,
            FailoverMode::Sentinel => {
                sentinel::wait_for_promotion(&self.sentinels, shard.replica()).await
            }
        }
    }

    async fn wait_for_replication(&self) -> Result<()> {
        for shard in &self.shards {
            match self.mode {
                FailoverMode::Cluster => cluster::wait_for_replication(shard).await?,
                FailoverMode::Sentinel => {
                    sentinel::wait_for_replication(&self.sentinels, shard).await?
                }
            }
        }
        Ok(())
    }

    /// Returns all nodes. The sentinels are first, because the URL lists the first two nodes.
    fn nodes(&self) -> impl Iterator<Item = &RedisNode> {
        self.sentinels.iter().chain(self.data())
    }

    fn primaries(&self) -> impl Iterator<Item = &RedisNode> {
        self.shards.iter().map(RedisShard::primary)
    }
}

fn kill_nodes<'a>(nodes: impl IntoIterator<Item = &'a RedisNode>) -> Result<()> {
    nodes.into_iter().try_for_each(|node| node.server().kill())
}

#[async_trait]
impl Store for RedisFailoverStore {
    fn endpoints(&self) -> Vec<SocketAddr> {
        self.nodes().map(RedisNode::address).collect()
    }

    fn url(&self, endpoints: &[SocketAddr]) -> String {
        let seed_addresses: Vec<_> = endpoints.iter().take(2).map(ToString::to_string).collect();
        let (mode_name, hosts) = (self.mode.name(), seed_addresses.join(","));
        let path = if self.mode == FailoverMode::Cluster {
            ""
        } else {
            Self::NAME
        };
        match &self.certificates {
            None => format!("redis+{mode_name}://{hosts}/{path}"),
            Some(certificates) => format!(
                "rediss+{mode_name}://{hosts}/{path}?{}",
                certificates.format_url_options()
            ),
        }
    }

    fn address_patterns(&self, endpoint: SocketAddr) -> Vec<String> {
        match self.mode {
            FailoverMode::Cluster => cluster::build_address_patterns(endpoint),
            FailoverMode::Sentinel => sentinel::build_address_patterns(endpoint),
        }
    }

    async fn stored(&self, namespace: &Namespace) -> Result<Option<usize>> {
        let keys = try_join_all(self.primaries().map(|node| node.keys(namespace))).await?;
        Ok(Some(keys.concat().len()))
    }

    async fn inject(&self, fault: Fault) -> Result<()> {
        match fault {
            Fault::Crash | Fault::Rollback => {
                try_join_all(self.data().map(|node| node.command(&["SAVE"]))).await?;
                kill_nodes(self.nodes().filter(|_| fault == Fault::Crash))
            }
            // The configuration files are kept, because they define the deployment.
            Fault::Wipe => self.nodes().try_for_each(|node| node.kill_and_wipe()),
            Fault::Freeze => self.nodes().try_for_each(|node| node.server().freeze()),
            Fault::Flush => {
                let flushes = self.primaries().map(|node| node.command(&["FLUSHALL"]));
                try_join_all(flushes).await.map(drop)
            }
            // Every shard fails over, so that every lock name is affected.
            Fault::Failover => {
                kill_nodes(self.primaries())?;
                for shard in &self.shards {
                    self.promote(shard).await?;
                }
                Ok(())
            }
            Fault::MinorityDown => {
                let replicas = self.shards.iter().map(RedisShard::replica);
                kill_nodes(replicas.chain(self.sentinels.first()))
            }
            // One shard remains: its primary is healthy, but is the only voter.
            Fault::MajorityDown if self.mode == FailoverMode::Cluster => {
                kill_nodes(self.data().skip(2))
            }
            Fault::MajorityDown => kill_nodes(&self.sentinels[1..]),
        }
    }

    async fn recover(&self, fault: Fault) -> Result<()> {
        match fault {
            Fault::Rollback => kill_nodes(self.nodes())?,
            // A resumed sentinel enters TILT mode and rejects failovers for 30 s, so it is
            // restarted.
            Fault::Freeze => kill_nodes(&self.sentinels)?,
            _ => {}
        }
        self.restore_replication().await
    }

    fn log(&self) -> String {
        self.nodes().map(|node| node.server().log()).collect()
    }
}
