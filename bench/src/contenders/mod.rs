//! Adapters that give Leasehold and its peers a common interface.

mod client;
mod leasehold;
mod memcached;
mod polling;
mod redis;
mod sql;
mod zookeeper;

use std::{fmt, sync::Arc};

use anyhow::Result;
use futures_util::future::try_join_all;
use tokio::sync::Mutex;

#[cfg(test)]
pub(crate) use self::client::ReleaseFuture;
pub(crate) use self::{
    client::{Client, ClientGroup},
    leasehold::RequestKind,
    redis::connect_redis,
    zookeeper::delete_peer_znodes,
};
use self::{polling::PollingClient, sql::LockTable};
use crate::stores::{StoreAddress, StoreKind};

const MAX_POOL_SIZE: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Contender {
    Leasehold(RequestKind),
    Rslock,
    /// rslock with the recipes' retry interval, which is a tenth of its default.
    RslockFastRetry,
    DistributedLockRedis,
    DistributedLockPostgres,
    /// Calls `try_acquire` first, which takes fewer round trips than `acquire`.
    DistributedLockPostgresTryFirst,
    DistributedLockMySql,
    ZooKeeperClient,
    Recipe(StoreKind),
    /// An in-process mutex, which gives the upper bound for any lock.
    Mutex,
}

impl Contender {
    pub(crate) const LEASEHOLD: Self = Self::Leasehold(RequestKind::Lock);

    /// Returns true for a third-party library that is called through its usual API.
    pub(crate) fn is_library(self) -> bool {
        !matches!(
            self,
            Self::Leasehold(_)
                | Self::DistributedLockPostgresTryFirst
                | Self::Recipe(_)
                | Self::Mutex
        )
    }

    pub(crate) fn releases_on_drop(self) -> bool {
        matches!(
            self,
            Self::Leasehold(_) | Self::DistributedLockMySql | Self::ZooKeeperClient
        )
    }

    /// Connects `client_count` clients, each with a pool sized for `tasks_per_client` tasks.
    pub(crate) async fn connect_group(
        self,
        address: &StoreAddress,
        client_count: usize,
        tasks_per_client: usize,
    ) -> Result<ClientGroup> {
        let mutex = Arc::default();
        let pool_size = tasks_per_client.min(MAX_POOL_SIZE);
        let clients = (0..client_count).map(|_| self.connect_client(address, pool_size, &mutex));
        let clients = try_join_all(clients).await?;
        Ok(ClientGroup {
            clients,
            tasks_per_client,
        })
    }

    async fn connect_client(
        self,
        address: &StoreAddress,
        pool_size: usize,
        mutex: &Arc<Mutex<()>>,
    ) -> Result<Arc<dyn Client>> {
        Ok(match self {
            Self::Leasehold(request_kind) => Arc::new((address.connect().await?, request_kind)),
            Self::Rslock => Arc::new(redis::build_rslock(address, None)?),
            Self::RslockFastRetry => {
                Arc::new(redis::build_rslock(address, Some(polling::RETRY_INTERVAL))?)
            }
            Self::DistributedLockRedis => Arc::new(redis::connect_provider(address).await?),
            Self::DistributedLockPostgres => {
                Arc::new(sql::connect_postgres_provider(address, pool_size, false).await?)
            }
            Self::DistributedLockPostgresTryFirst => {
                Arc::new(sql::connect_postgres_provider(address, pool_size, true).await?)
            }
            Self::DistributedLockMySql => {
                Arc::new(sql::connect_mysql_provider(address, pool_size).await?)
            }
            Self::ZooKeeperClient => Arc::new(zookeeper::open_session(address).await?),
            Self::Recipe(StoreKind::Sqlite) => {
                Arc::new(PollingClient(LockTable::connect_sqlite(address).await?))
            }
            Self::Recipe(StoreKind::Postgres) => Arc::new(PollingClient(
                LockTable::connect_postgres(address, pool_size).await?,
            )),
            Self::Recipe(StoreKind::MariaDb) => Arc::new(PollingClient(
                LockTable::connect_mysql(address, pool_size).await?,
            )),
            Self::Recipe(StoreKind::ZooKeeper) => {
                Arc::new(PollingClient(zookeeper::open_session(address).await?))
            }
            Self::Recipe(StoreKind::Memcached) => Arc::new(PollingClient(
                memcached::connect_pools(address, pool_size).await?,
            )),
            Self::Recipe(_) => Arc::new(PollingClient(redis::QuorumLock::connect(address).await?)),
            Self::Mutex => mutex.clone(),
        })
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Leasehold(_) => "Leasehold",
            Self::Rslock => "rslock",
            Self::RslockFastRetry => "rslock, 10 ms retry",
            Self::DistributedLockRedis => "distributed-lock-redis",
            Self::DistributedLockPostgres => "distributed-lock-postgres",
            Self::DistributedLockPostgresTryFirst => "distributed-lock-postgres, trying first",
            Self::DistributedLockMySql => "distributed-lock-mysql",
            Self::ZooKeeperClient => "zookeeper-client",
            Self::Recipe(_) => "recipe",
            Self::Mutex => "tokio mutex",
        })
    }
}
