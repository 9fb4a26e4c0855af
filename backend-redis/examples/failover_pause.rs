//! Measures the maximum acquire latency during a Redis failover, with the default settings.
//!
//! The example starts its own servers: `cargo run -p leasehold-redis --example failover_pause`.

use std::{any::Any, cell::Cell, time::Duration};

use anyhow::{Context, Result};
use leasehold_conformance::{
    Fault, Store, Topology,
    proxy::FaultProxy,
    servers::{RedisFailover, RedisFailoverStore},
};
use leasehold_core::{Locks, backend::StoreUrl};
use leasehold_redis::RedisBackend;
use tokio::time::{Instant, sleep};

/// How long the measurement continues after a fault. It exceeds a client's failover detection time.
const DETECTION_MARGIN: Duration = Duration::from_secs(2);

async fn connect_client(url: &str) -> Result<Locks> {
    let backend = RedisBackend::connect(url.parse::<StoreUrl>()?).await?;
    Ok(Locks::builder(backend).connect().await?)
}

/// Acquires and releases locks on every shard in a loop while `fault` runs, and prints the duration
/// of the slowest iteration after `label`.
async fn measure_pause(
    label: &str,
    locks: &Locks,
    fault: impl Future<Output = Result<()>>,
) -> Result<()> {
    let is_finished = Cell::new(false);
    let inject_fault = async {
        fault.await?;
        sleep(DETECTION_MARGIN).await;
        is_finished.set(true);
        anyhow::Ok(())
    };
    let workload = async {
        let mut max_latency = Duration::ZERO;
        while !is_finished.get() {
            let start_time = Instant::now();
            let request = locks.lock_all((0..12).map(|index| format!("name-{index}")));
            let guards = request.timeout(Duration::from_mins(1)).await?;
            // The release fails if a failover has already ended the holds, which is expected here.
            let _ = guards.release().await;
            max_latency = max_latency.max(start_time.elapsed());
            sleep(Duration::from_millis(10)).await;
        }
        Ok(max_latency)
    };
    let ((), max_latency) = tokio::try_join!(inject_fault, workload)?;
    println!("{label}: {:.1} s", max_latency.as_secs_f64());
    Ok(())
}

async fn measure_topology(topology: RedisFailover) -> Result<()> {
    let store: Box<dyn Any> = topology.start().await?;
    let store: &RedisFailoverStore = store
        .downcast_ref()
        .context("the store is not a RedisFailoverStore")?;
    let shard = &store.shards()[0];
    let locks = connect_client(&store.url(&store.endpoints())).await?;
    let format_label = |scenario| format!("{}, {scenario}", topology.name());

    let minority_outage = store.inject(Fault::MinorityDown);
    measure_pause(&format_label("minority down"), &locks, minority_outage).await?;
    store.restore_replication().await?;
    measure_pause(
        &format_label("manual failover"),
        &locks,
        store.promote(shard),
    )
    .await?;
    store.restore_replication().await?;
    for (scenario, should_freeze) in [("primary killed", false), ("primary frozen", true)] {
        let automatic_failover = async {
            let primary = shard.primary().server();
            if should_freeze {
                primary.freeze()?;
            } else {
                primary.kill()?;
            }
            store.await_election(shard).await
        };
        measure_pause(&format_label(scenario), &locks, automatic_failover).await?;
        store.restore_replication().await?;
    }
    if store.sentinels().is_empty() {
        return Ok(());
    }

    locks.close().await;
    let proxy = FaultProxy::open(shard.primary().address()).await?;
    let locks = connect_client(&format!("redis://{}", proxy.address())).await?;
    let manual_failover = async {
        store.promote(shard).await?;
        proxy.retarget(shard.primary().address());
        store.restore_replication().await
    };
    measure_pause("single address, manual failover", &locks, manual_failover).await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    tokio::try_join!(
        measure_topology(RedisFailover::SENTINEL),
        measure_topology(RedisFailover::CLUSTER)
    )
    .map(drop)
}
