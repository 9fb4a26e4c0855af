//! The memcached recipe: `add` to acquire, and a delete that compares the CAS id to release.

use anyhow::Result;
use memcache::exp::{AsyncMetaClient, Ttl};

use super::{client::TTL, polling::Recipe};
use crate::stores::StoreAddress;

/// Separate pools, so that a release never queues behind the waiters' acquire attempts.
pub(super) struct ConnectionPools {
    acquire_pool: AsyncMetaClient,
    release_pool: AsyncMetaClient,
}

pub(super) async fn connect_pools(
    address: &StoreAddress,
    pool_size: usize,
) -> Result<ConnectionPools> {
    let connect_pool = || {
        (AsyncMetaClient::builder().max_connections(Some(pool_size)))
            .max_idle(pool_size)
            .io_timeout(Some(TTL))
            .connect_async(address.endpoints[0].to_string())
    };
    let (acquire_pool, release_pool) = tokio::try_join!(connect_pool(), connect_pool())?;
    Ok(ConnectionPools {
        acquire_pool,
        release_pool,
    })
}

impl Recipe for ConnectionPools {
    type OwnerId = u64;

    async fn try_lock(&self, name: &str) -> Result<Option<u64>> {
        let command = self
            .acquire_pool
            .set(name, "held")
            .add()
            .ttl(Ttl::from(TTL));
        let response = command.return_cas().send().await?;
        Ok(response.cas.filter(|_| response.applied()))
    }

    async fn unlock(&self, name: &str, cas: u64) -> Result<bool> {
        let command = self.release_pool.delete(name).compare_cas(cas);
        Ok(command.send().await?.applied())
    }
}
