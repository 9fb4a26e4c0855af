//! Notifications from watches. The tests use a ttl of 40 s, so that a heartbeat cannot mask a
//! missing or incorrect notification.

use std::{assert_matches, time::Duration};

use anyhow::Result;
use leasehold_conformance::{Case, Context, cases, servers::ZooKeeperStore};
use leasehold_core::{Builder, backend::Share};
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

const LINGER: Duration = Duration::from_secs(3);

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        each_mutex_node_has_at_most_three_watchers,
        cancelled_waiter_does_not_unblock_its_successor,
        waiters_are_notified_after_others_are_released_behind_them,
        waiter_is_blocked_until_the_linger_expires,
        reconnected_waiter_is_blocked_until_the_linger_expires,
        waiter_enqueues_again_after_its_node_is_deleted,
    ]
}

async fn each_mutex_node_has_at_most_three_watchers(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let mut guard = connect_client(&context).await?.lock("a").await?;
    let (mut waiters, mut paths) = (Vec::new(), Vec::new());
    for node_count in 2..=9 {
        waiters.push(spawn_waiter(&connect_client(&context).await?, "a"));
        paths = wait_for_node_count(&context, "a", node_count).await?;
        wait_until_watched(&context, &paths[node_count - 1]).await?;
    }
    let store = context.store_as::<ZooKeeperStore>()?;
    for path in &paths {
        // Only the node's owner and its two successors may watch it.
        let watcher_count = store.count_watchers(path).await?;
        assert_matches!(watcher_count, 1..=3, "unexpected watcher count for {path}");
    }
    for waiter in waiters {
        guard.release().await?;
        guard = waiter.await??;
    }
    Ok(())
}

async fn cancelled_waiter_does_not_unblock_its_successor(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let holder = connect_client(&context).await?;
    let first_client = connect_client(&context).await?;
    let second_client = connect_client(&context).await?;
    let started_at = Instant::now();
    holder.lock("a").await?.detach(LINGER).await?;
    let first_waiter = spawn_waiter(&first_client, "a");
    wait_for_node_count(&context, "a", 2).await?;
    let second_waiter = spawn_waiter(&second_client, "a");
    let paths = wait_for_node_count(&context, "a", 3).await?;
    wait_until_watched(&context, &paths[2]).await?;
    first_waiter.abort();
    let _guard = second_waiter.await??;
    assert!(started_at.elapsed() >= LINGER);
    Ok(())
}

async fn waiters_are_notified_after_others_are_released_behind_them(
    context: Context,
) -> Result<()> {
    let context = context.with_long_ttl();
    let guard = connect_client(&context).await?.lock("a").await?;
    let backend = context.backend().await?;
    let client = Builder::new(backend.clone()).build();
    let mut waiters = Vec::new();
    for node_count in 2..=3 {
        // Shared requests are not serialized by the client's local queue.
        waiters.push(tokio::spawn(client.read("a").into_future()));
        wait_for_node_count(&context, "a", node_count).await?;
        for _ in 0..20 {
            let claim = build_claim(&context, "a", Share::EXCLUSIVE)?;
            backend.acquire(&claim).await?;
            assert!(backend.release(&claim, Duration::ZERO).await?);
        }
    }
    guard.release().await?;
    for waiter in waiters {
        let _guard = timeout(context.settings().ttl / 10, waiter).await???;
    }
    Ok(())
}

async fn waiter_is_blocked_until_the_linger_expires(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let guard = connect_client(&context).await?.lock("a").await?;
    let waiter = spawn_waiter(&connect_client(&context).await?, "a");
    let paths = wait_for_node_count(&context, "a", 2).await?;
    wait_until_watched(&context, &paths[0]).await?;

    let detached_at = Instant::now();
    guard.detach(LINGER).await?;
    let _guard = waiter.await??;
    assert!(detached_at.elapsed() >= LINGER);
    Ok(())
}

async fn reconnected_waiter_is_blocked_until_the_linger_expires(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let proxies = context.open_proxies().await?;
    let proxy_url = context.url_at(&proxies.endpoints())?;
    let guard = connect_client(&context).await?.lock("a").await?;
    let waiter = spawn_waiter(&connect_client_to(&context, &proxy_url).await?, "a");
    let paths = wait_for_node_count(&context, "a", 2).await?;
    wait_until_watched(&context, &paths[0]).await?;
    // The driver restores the watch after a reconnect only if it has received the watch's response.
    sleep(Duration::from_millis(200)).await;

    proxies.blackhole_open_connections();
    let detached_at = Instant::now();
    guard.detach(LINGER).await?;
    proxies.reset();
    let _guard = waiter.await??;
    assert!(detached_at.elapsed() >= LINGER);
    Ok(())
}

async fn waiter_enqueues_again_after_its_node_is_deleted(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let holder = connect_client(&context).await?;
    let contender = connect_client(&context).await?;
    let guard = holder.lock("a").await?;
    let waiter = spawn_waiter(&contender, "a");
    let paths = wait_for_node_count(&context, "a", 2).await?;
    wait_until_watched(&context, &paths[1]).await?;

    let driver_client = connect_driver(context.store()?).await?;
    driver_client.delete(&paths[1], None).await?;
    guard.release().await?;
    let guard = waiter.await??;
    let holders = holder.inspect("a").await?.holders;
    let actual_tokens = Vec::from_iter(holders.iter().map(|entry| entry.token));
    assert_eq!(actual_tokens, [Some(guard.token())]);
    Ok(())
}
