//! The critical section of the contended workloads: a `GET` and a `SET` on a separate Redis server.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use leasehold_conformance::{proxy::FaultProxy, servers::RedisServer};
use parking_lot::Mutex;
use redis::{AsyncCommands, aio::MultiplexedConnection};
use tokio::{task, time::timeout_at};

use crate::{
    contenders::{Client, connect_redis},
    names::generate_name,
    sample::Sample,
};

/// The Redis server that stores the protected counters. It stores no locks.
pub(crate) struct CounterStore {
    redis: RedisServer,
    connection: MultiplexedConnection,
}

impl CounterStore {
    pub(crate) async fn start() -> Result<Self> {
        let redis = RedisServer::start(&[]).await?;
        let connection = connect_redis(redis.server().address()).await?;
        Ok(Self { redis, connection })
    }

    /// Returns the round-trip time that a proxy with a delay of `latency` adds. It exceeds
    /// `latency`, because the timer rounds up.
    pub(crate) async fn measure_proxy_latency(&self, latency: Duration) -> Result<Duration> {
        let proxy = FaultProxy::open(self.redis.server().address()).await?;
        proxy.delay_requests(latency);
        let direct_time = measure_round_trip(self.redis.server().address()).await?;
        Ok(measure_round_trip(proxy.address())
            .await?
            .saturating_sub(direct_time))
    }

    /// Creates a counter and a lock name for at most `limit` concurrent holders.
    pub(super) fn create_section(&self, limit: u32) -> Arc<CriticalSection> {
        Arc::new(CriticalSection {
            name: generate_name(),
            limit,
            connection: self.connection.clone(),
            occupancy: Mutex::default(),
        })
    }
}

async fn measure_round_trip(server: SocketAddr) -> Result<Duration> {
    const PING_COUNT: u32 = 200;
    let mut connection = connect_redis(server).await?;
    let start = Instant::now();
    for _ in 0..PING_COUNT {
        connection.ping::<()>().await?;
    }
    Ok(start.elapsed() / PING_COUNT)
}

pub(super) struct CriticalSection {
    /// The lock name, which is also the counter's key.
    name: String,
    limit: u32,
    connection: MultiplexedConnection,
    occupancy: Mutex<Occupancy>,
}

/// In-process statistics on the tasks in a critical section.
#[derive(Default)]
struct Occupancy {
    holder_count: u32,
    max_holder_count: u32,
    cycle_count: u64,
    last_exit: Option<(task::Id, Instant)>,
}

impl CriticalSection {
    /// Acquires the lock, increments the counter and releases. Returns false if the lock was not
    /// granted by `deadline`.
    pub(super) async fn run_cycle(
        &self,
        client: &dyn Client,
        deadline: Instant,
        sample: &mut Sample,
    ) -> Result<bool> {
        let requested_at = Instant::now();
        let acquire_result = timeout_at(deadline.into(), client.acquire_lock(&self.name)).await;
        sample.wait_times.push(requested_at.elapsed());
        let Ok(release) = acquire_result else {
            return Ok(false);
        };
        let release = release?;
        sample.hand_off_times.extend(self.record_entry());
        self.increment_counter().await?;
        self.record_exit();
        release.await?;
        Ok(true)
    }

    /// Returns the hand-off latency if the previous holder was another task.
    fn record_entry(&self) -> Option<Duration> {
        let mut occupancy = self.occupancy.lock();
        occupancy.holder_count += 1;
        occupancy.max_holder_count = occupancy.max_holder_count.max(occupancy.holder_count);
        let (holder, exited_at) = occupancy.last_exit.take()?;
        (holder != task::id()).then(|| exited_at.elapsed())
    }

    async fn increment_counter(&self) -> Result<()> {
        let mut connection = self.connection.clone();
        if self.limit > 1 {
            return Ok(connection.incr(&self.name, 1).await?);
        }
        let counter_value: Option<u64> = connection.get(&self.name).await?;
        Ok(connection
            .set(&self.name, counter_value.unwrap_or(0) + 1)
            .await?)
    }

    fn record_exit(&self) {
        let mut occupancy = self.occupancy.lock();
        occupancy.holder_count -= 1;
        occupancy.cycle_count += 1;
        occupancy.last_exit = Some((task::id(), Instant::now()));
    }

    /// Returns an error if an update was lost, or if more than `limit` tasks held the lock
    /// concurrently.
    pub(super) async fn check_invariants(&self) -> Result<()> {
        let counter_value: Option<u64> = self.connection.clone().get_del(&self.name).await?;
        let (counter_value, limit) = (counter_value.unwrap_or(0), self.limit);
        let Occupancy {
            cycle_count,
            max_holder_count,
            ..
        } = *self.occupancy.lock();
        ensure!(
            counter_value == cycle_count,
            "lost updates: the counter is {counter_value} after {cycle_count} increments"
        );
        ensure!(
            max_holder_count <= limit,
            "{max_holder_count} concurrent holders exceeded the limit of {limit}"
        );
        Ok(())
    }
}
