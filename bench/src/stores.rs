//! Starts each store's servers, and provides direct and proxied addresses.

use std::{fmt, net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use clap::ValueEnum;
use futures_util::future::try_join_all;
use leasehold::Locks;
use leasehold_conformance::{Store, Topology, proxy::FaultProxies, servers};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "lower")]
pub(crate) enum StoreKind {
    // Stores without a grace period are first, so they run during the other stores' grace periods.
    Sqlite,
    #[value(alias = "postgresql")]
    Postgres,
    #[value(alias = "mysql")]
    MariaDb,
    #[value(alias = "zk")]
    ZooKeeper,
    Redis,
    Redlock,
    #[value(alias = "memcache")]
    Memcached,
    Sentinel,
    Cluster,
}

impl StoreKind {
    fn build_topology(self) -> Box<dyn Topology> {
        match self {
            Self::Sqlite => Box::new(servers::Sqlite),
            Self::Postgres => Box::new(servers::Postgres),
            Self::MariaDb => Box::new(servers::MySql),
            Self::ZooKeeper => Box::new(servers::ZooKeeper::single().with_default_config()),
            Self::Redis => Box::new(servers::Redis::SINGLE),
            Self::Redlock => Box::new(servers::Redis::REDLOCK),
            Self::Memcached => Box::new(servers::Memcached),
            Self::Sentinel => Box::new(servers::RedisFailover::SENTINEL),
            Self::Cluster => Box::new(servers::RedisFailover::CLUSTER),
        }
    }

    /// Returns true if a peer supports this store. Only such stores are compared by default.
    pub(crate) fn has_peers(self) -> bool {
        !matches!(self, Self::Sentinel | Self::Cluster)
    }
}

impl fmt::Display for StoreKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sqlite => "SQLite",
            Self::Postgres => "PostgreSQL",
            Self::MariaDb => "MariaDB",
            Self::ZooKeeper => "ZooKeeper",
            Self::Redis => "Redis",
            Self::Redlock => "Redlock",
            Self::Memcached => "memcached",
            Self::Sentinel => "Sentinel",
            Self::Cluster => "Cluster",
        })
    }
}

/// A store's servers, which are stopped on drop.
pub(crate) struct RunningStore {
    pub(crate) kind: StoreKind,
    store: Box<dyn Store>,
}

impl RunningStore {
    /// Starts all `kinds` concurrently, so that their grace periods overlap.
    pub(crate) async fn start_all(kinds: &[StoreKind]) -> Result<Vec<Self>> {
        eprintln!("starting servers");
        try_join_all(kinds.iter().copied().map(Self::start)).await
    }

    pub(crate) async fn start(kind: StoreKind) -> Result<Self> {
        let store = (kind.build_topology().start().await)
            .with_context(|| format!("cannot start {kind}; use --store to select other stores"))?;
        Ok(Self { kind, store })
    }

    pub(crate) fn direct_address(&self) -> StoreAddress {
        self.build_address(self.store.endpoints())
    }

    /// Opens proxies that delay each request by `latency`. The returned address is valid until they
    /// are dropped. Returns `None` for a store without network endpoints.
    pub(crate) async fn open_proxies(
        &self,
        latency: Duration,
    ) -> Result<Option<(StoreAddress, FaultProxies)>> {
        if self.store.endpoints().is_empty() {
            return Ok(None);
        }
        let proxies = FaultProxies::open(&*self.store).await?;
        proxies.delay_requests(latency);
        Ok(Some((self.build_address(proxies.endpoints()), proxies)))
    }

    fn build_address(&self, endpoints: Vec<SocketAddr>) -> StoreAddress {
        let url = self.store.url(&endpoints);
        StoreAddress { url, endpoints }
    }
}

/// The connection URL and endpoints of a store.
pub(crate) struct StoreAddress {
    /// The URL has no Leasehold options, so every setting has its default value.
    pub(crate) url: String,
    pub(crate) endpoints: Vec<SocketAddr>,
}

impl StoreAddress {
    pub(crate) async fn connect(&self) -> Result<Locks> {
        Ok(leasehold::connect(&self.url).await?)
    }
}
