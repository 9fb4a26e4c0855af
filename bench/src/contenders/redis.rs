//! The adapters for the peers on a single Redis server and on Redlock.

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use distributed_lock_core::traits::{DistributedLock, LockHandle, LockProvider};
use distributed_lock_redis::RedisLockProvider;
use fred::{
    prelude::ClientLike,
    types::{Builder, RedisConfig},
};
use futures_util::future::try_join_all;
use redis::{
    AsyncConnectionConfig, IntoConnectionInfo, Script, aio::MultiplexedConnection,
    io::tcp::TcpSettings,
};
use rslock::LockManager;

use super::{
    client::{Client, ReleaseFuture, TTL},
    polling::{Recipe, sleep_before_retry},
};
use crate::stores::StoreAddress;

/// Builds a client with `TCP_NODELAY`, which the driver does not set by default.
fn build_driver(server: SocketAddr) -> Result<redis::Client> {
    let info = format!("redis://{server}").into_connection_info()?;
    let tcp_settings = TcpSettings::default().set_nodelay(true);
    Ok(redis::Client::open(info.set_tcp_settings(tcp_settings))?)
}

pub(crate) async fn connect_redis(server: SocketAddr) -> Result<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new().set_response_timeout(Some(TTL));
    Ok((build_driver(server)?)
        .get_multiplexed_async_connection_with_config(&config)
        .await?)
}

pub(super) fn build_rslock(
    address: &StoreAddress,
    mean_retry_interval: Option<Duration>,
) -> Result<LockManager> {
    let drivers = address.endpoints.iter().copied().map(build_driver);
    let mut manager = LockManager::from_clients(drivers.collect::<Result<_>>()?);
    if let Some(interval) = mean_retry_interval {
        // rslock sleeps for a random duration up to this value, so the mean is `interval`.
        manager.set_retry(u32::MAX, 2 * interval);
    }
    Ok(manager)
}

#[async_trait]
impl Client for LockManager {
    async fn acquire_lock<'a>(&'a self, name: &'a str) -> Result<ReleaseFuture<'a>> {
        let guard = self.acquire(name, TTL).await?;
        Ok(Box::pin(async {
            guard.release().await;
            Ok(())
        }))
    }
}

pub(super) struct ProviderClient {
    provider: RedisLockProvider,
    /// The drivers' background tasks keep running after a drop unless `quit` is called.
    drivers: Vec<fred::clients::RedisClient>,
}

pub(super) async fn connect_provider(address: &StoreAddress) -> Result<ProviderClient> {
    let (mut provider, mut drivers) = (RedisLockProvider::builder(), Vec::new());
    for server in &address.endpoints {
        let driver = Builder::from_config(RedisConfig::from_url(&format!("redis://{server}"))?)
            .with_connection_config(|config| config.tcp.nodelay = Some(true))
            .build()?;
        driver.init().await?;
        provider = provider.client(driver.clone());
        drivers.push(driver);
    }
    let provider = provider.build().await?;
    Ok(ProviderClient { provider, drivers })
}

#[async_trait]
impl Client for ProviderClient {
    async fn acquire_lock<'a>(&'a self, name: &'a str) -> Result<ReleaseFuture<'a>> {
        let lock = self.provider.create_lock(name);
        // The crate's `acquire` does not wait for a held lock, so this loop polls.
        loop {
            if let Some(handle) = lock.try_acquire().await? {
                return Ok(Box::pin(async { Ok(handle.release().await?) }));
            }
            sleep_before_retry().await;
        }
    }

    async fn close(&self) {
        // `quit` fails only if the connection is already closed.
        let _ = try_join_all(self.drivers.iter().map(ClientLike::quit)).await;
    }
}

/// `SET NX PX` on a majority of the servers. A single server is its own majority.
pub(super) struct QuorumLock {
    servers: Vec<MultiplexedConnection>,
    unlock_script: Script,
}

impl QuorumLock {
    pub(super) async fn connect(address: &StoreAddress) -> Result<Self> {
        Ok(Self {
            servers: try_join_all(address.endpoints.iter().copied().map(connect_redis)).await?,
            unlock_script: Script::new(
                "return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1])",
            ),
        })
    }

    /// Runs `send_command` on every server, and returns the number of true responses.
    async fn count_successes<F>(
        &self,
        send_command: impl Fn(MultiplexedConnection) -> F,
    ) -> Result<usize>
    where
        F: Future<Output = redis::RedisResult<bool>>,
    {
        let responses = try_join_all(self.servers.iter().cloned().map(send_command)).await?;
        Ok(responses
            .into_iter()
            .filter(|is_success| *is_success)
            .count())
    }
}

impl Recipe for QuorumLock {
    type OwnerId = u64;

    async fn try_lock(&self, name: &str) -> Result<Option<u64>> {
        let owner: u64 = rand::random();
        let mut command = redis::cmd("SET");
        (command.arg(name).arg(owner).arg("NX").arg("PX")).arg(TTL.as_millis());
        let command = &command;
        let success_count = (self.count_successes(|mut connection| async move {
            command.query_async(&mut connection).await
        }))
        .await?;
        if success_count > self.servers.len() / 2 {
            return Ok(Some(owner));
        }
        if success_count > 0 {
            self.unlock(name, owner).await?;
        }
        Ok(None)
    }

    async fn unlock(&self, name: &str, owner: u64) -> Result<bool> {
        let mut invocation = self.unlock_script.key(name);
        let invocation = &*invocation.arg(owner);
        let success_count = (self.count_successes(|mut connection| async move {
            invocation.invoke_async(&mut connection).await
        }))
        .await?;
        Ok(success_count > self.servers.len() / 2)
    }
}
