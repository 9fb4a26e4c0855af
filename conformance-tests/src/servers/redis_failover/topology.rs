//! The Sentinel and Cluster topologies.

use anyhow::Result;
use async_trait::async_trait;

use super::store::{FailoverMode, RedisFailoverStore};
use crate::{
    servers::redis::RedisServer,
    store::{Fault, Store, Topology},
    supervise::Program,
};

/// Replicated Redis, where a replica is promoted when its primary fails.
#[derive(Clone, Copy, Debug)]
pub struct RedisFailover {
    mode: FailoverMode,
    uses_tls: bool,
}

impl RedisFailover {
    /// A primary, a replica and three sentinels. The URL lists two of the sentinels.
    pub const SENTINEL: Self = Self {
        mode: FailoverMode::Sentinel,
        uses_tls: false,
    };
    /// Three primaries with a replica each. The URL lists both nodes of one shard.
    pub const CLUSTER: Self = Self {
        mode: FailoverMode::Cluster,
        uses_tls: false,
    };

    /// Enables TLS, with a private CA and client certificates. Fault proxies cannot rewrite
    /// encrypted responses, so clients bypass the proxies after discovery.
    #[must_use]
    pub const fn over_tls(self) -> Self {
        Self {
            uses_tls: true,
            ..self
        }
    }
}

#[async_trait]
impl Topology for RedisFailover {
    fn name(&self) -> String {
        let suffix = if self.uses_tls { "-tls" } else { "" };
        format!("redis-{}{suffix}", self.mode.name())
    }

    fn programs(&self) -> Vec<Program> {
        vec![RedisServer::PROGRAM, RedisServer::CLIENT]
    }

    fn faults(&self) -> Vec<Fault> {
        vec![
            Fault::Crash,
            Fault::Wipe,
            Fault::Rollback,
            Fault::Freeze,
            Fault::Flush,
            Fault::Failover,
            Fault::MinorityDown,
            Fault::MajorityDown,
        ]
    }

    async fn start(&self) -> Result<Box<dyn Store>> {
        Ok(Box::new(
            RedisFailoverStore::start(self.mode, self.uses_tls).await?,
        ))
    }
}
