//! Mutual exclusion with third-party lock libraries. Each test increments one counter from both
//! libraries under the documented lock key, and checks that no update is lost.

use std::{cell::Cell, time::Duration};

use anyhow::{Context as _, Result, ensure};
use futures_util::future::try_join_all;
use leasehold_conformance::{
    Suite,
    servers::RedisServer,
    supervise::{Folder, Program},
};
use leasehold_core::{Backend, Locks, backend::StoreUrl};
use leasehold_redis::{RedisBackend, RedlockBackend};
use rslock::LockManager;
use tokio::time::sleep;

use crate::support::{RawClient, format_address};

const PYTHON: Program = Program {
    names: &["python3"],
    package: "python3",
    folders: &[],
};
const REDIS_PY: Program = Program {
    names: &["redis/lock.py"],
    package: "python3-redis",
    folders: &["/usr/lib/python3/dist-packages"],
};

const LOCK_KEY: &str = "shop:orders/42";
const COUNTER_KEY: &str = "counter";
const THIRD_PARTY_UPDATE_COUNT: usize = 60;
const UPDATE_DELAY: Duration = Duration::from_millis(2);

pub(crate) fn register_tests(suite: Suite) -> Suite {
    let programs = [RedisServer::PROGRAM, RedisServer::CLIENT, PYTHON, REDIS_PY];
    suite
        .test(
            "redis::interop::redis_py_loses_no_update",
            &programs,
            contend_with_redis_py,
        )
        .test(
            "redis::interop::rslock_loses_no_update",
            &programs[..2],
            || contend_with_rslock("redis", 1, RedisBackend::connect),
        )
        .test(
            "redlock::interop::rslock_loses_no_update",
            &programs[..2],
            || contend_with_rslock("redlock", 3, RedlockBackend::connect),
        )
}

/// Increments the counter non-atomically, so that two concurrent holders lose an update.
async fn increment_counter(client: &RawClient) -> Result<()> {
    let value: Option<usize> = client.send_command(&["GET", COUNTER_KEY]).await?;
    sleep(UPDATE_DELAY).await;
    let new_value = (value.unwrap_or(0) + 1).to_string();
    client.run_command(&["SET", COUNTER_KEY, &new_value]).await
}

/// Increments the counter from two Leasehold clients until `third_party_workload` completes, then
/// checks the total.
async fn check_no_lost_updates<B: Backend>(
    url: &str,
    connect_backend: impl AsyncFn(StoreUrl) -> leasehold_core::Result<B>,
    counter_client: &RawClient,
    third_party_workload: impl Future<Output = Result<()>>,
) -> Result<()> {
    let url: StoreUrl = format!("{url}?namespace=shop&grace=0&ttl=1m").parse()?;
    let (is_finished, update_count) = (Cell::new(false), Cell::new(0));
    let mut clients = Vec::new();
    for _ in 0..2 {
        let builder = Locks::builder(connect_backend(url.clone()).await?);
        clients.push(builder.settings(url.settings()).connect().await?);
    }
    // Each iteration creates a queue, then leaves the key unlocked for the third-party library.
    let leasehold_workload = async {
        while !is_finished.get() {
            let increment_under_lock = async |locks: &Locks| {
                let guard = locks.lock("orders/42").await?;
                increment_counter(counter_client).await?;
                update_count.update(|count| count + 1);
                anyhow::Ok(guard.release().await?)
            };
            try_join_all(clients.iter().map(increment_under_lock)).await?;
            sleep(5 * UPDATE_DELAY).await;
        }
        Ok(())
    };
    let third_party_workload = async { third_party_workload.await.map(|()| is_finished.set(true)) };
    tokio::try_join!(leasehold_workload, third_party_workload)?;

    ensure!(
        update_count.get() > 0,
        "the Leasehold clients made no update"
    );
    let expected = update_count.get() + THIRD_PARTY_UPDATE_COUNT;
    let actual: usize = counter_client.send_command(&["GET", COUNTER_KEY]).await?;
    ensure!(
        actual == expected,
        "expected counter {expected}, got {actual}"
    );
    Ok(())
}

async fn contend_with_redis_py() -> Result<()> {
    let (server, directory) = (RedisServer::start(&[]).await?, Folder::new()?);
    let script_name = "increment_counter.py";
    directory.write(script_name, include_str!("increment_counter.py"))?;
    let module_path = REDIS_PY.find()?;
    let package_directory = module_path
        .ancestors()
        .nth(2)
        .and_then(|path| path.to_str())
        .with_context(|| format!("{module_path:?} has no UTF-8 package directory"))?;
    let port = server.server().address().port().to_string();
    let update_count = THIRD_PARTY_UPDATE_COUNT.to_string();
    let args = [
        script_name,
        package_directory,
        &port,
        LOCK_KEY,
        COUNTER_KEY,
        &update_count,
    ];
    let url = format!("redis://{}", format_address(&server));
    let counter_client = RawClient::connect(&server).await?;
    let workload = directory.run(&PYTHON, &args);
    check_no_lost_updates(&url, RedisBackend::connect, &counter_client, workload).await
}

async fn contend_with_rslock<B: Backend>(
    scheme: &str,
    server_count: usize,
    connect_backend: impl AsyncFn(StoreUrl) -> leasehold_core::Result<B>,
) -> Result<()> {
    let servers = try_join_all((0..server_count).map(|_| RedisServer::start(&[]))).await?;
    let addresses: Vec<_> = servers.iter().map(format_address).collect();
    let server_urls = addresses.iter().map(|address| format!("redis://{address}"));
    let mut manager = LockManager::new(server_urls.collect());
    manager.set_retry(u32::MAX, UPDATE_DELAY);
    let counter_client = RawClient::connect(&servers[0]).await?;
    let workload = async {
        for _ in 0..THIRD_PARTY_UPDATE_COUNT {
            let lock = manager.lock(LOCK_KEY, Duration::from_mins(1)).await?;
            increment_counter(&counter_client).await?;
            manager.unlock(&lock).await;
            sleep(UPDATE_DELAY).await;
        }
        Ok(())
    };
    let url = format!("{scheme}://{}", addresses.join(","));
    check_no_lost_updates(&url, connect_backend, &counter_client, workload).await
}
