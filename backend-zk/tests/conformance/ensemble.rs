//! Failover, partitions and lease start times on a three-server ensemble.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use leasehold_conformance::{
    Case, Context, Fault, Need, WAIT_TIMEOUT, cases, proxy::FaultProxy, servers::ZooKeeperStore,
    wait_until,
};
use leasehold_core::backend::Share;
use tokio::time::{Instant, sleep};

use crate::support::*;

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        hold_is_kept_during_leader_failover: Need::Fault(Fault::Failover),
        lease_starts_one_tick_before_the_renewal,
        lease_acquired_after_an_outage_starts_after_recovery,
        failed_initial_tick_probe_is_retried,
    ]
}

pub(crate) fn list_partition_cases() -> Vec<Case> {
    cases![hold_in_minority_partition_is_lost_before_the_next_grant: Need::OwnStore]
}

async fn hold_is_kept_during_leader_failover(context: Context) -> Result<()> {
    // Uses the default ttl, because an election on a loaded machine takes much of the suite's ttl.
    let context = context.with_ttl(Duration::from_secs(10));
    let holder = connect_client(&context).await?;
    let contender = connect_client(&context).await?;
    let guard = holder.lock("a").await?;
    let (token, waiter) = (guard.token(), spawn_waiter(&contender, "a"));
    wait_for_node_count(&context, "a", 2).await?;

    context.store()?.inject(Fault::Failover).await?;
    // Every lease that the previous leader confirmed expires within one ttl.
    sleep(holder.ttl()).await;
    assert!(guard.is_held());
    assert!(!waiter.is_finished());
    guard.release().await?;
    assert!(waiter.await??.token() > token);
    Ok(())
}

async fn lease_starts_one_tick_before_the_renewal(context: Context) -> Result<()> {
    let tick = Duration::from_millis(200);
    let context = context.with_long_ttl();
    let backend = context.backend().await?;
    let claim = build_claim(&context, "a", Share::EXCLUSIVE)?;
    expect_held(backend.acquire(&claim).await)?;
    sleep(tick).await;
    expect_held(backend.renew(&claim).await)?;

    let sent_at = Instant::now();
    let lease_start = backend.renew(&claim).await?.counts_from;
    assert!(lease_start.context("`counts_from` is None")? + tick <= sent_at);
    Ok(())
}

async fn lease_acquired_after_an_outage_starts_after_recovery(context: Context) -> Result<()> {
    let ttl = Duration::from_secs(10);
    let context = context.with_ttl(ttl);
    let (backend, proxies) = context.proxied_backend().await?;
    proxies.reject_connections();
    sleep(ttl / 2).await;
    let recovered_at = Instant::now();
    proxies.clear_faults();

    let claim = build_claim(&context, "a", Share::EXCLUSIVE)?;
    let try_acquire = || async { Ok(backend.acquire(&claim).await?) };
    let response = wait_until("a successful acquire", try_acquire).await?;
    assert!(response.counts_from >= Some(recovered_at));
    Ok(())
}

async fn failed_initial_tick_probe_is_retried(context: Context) -> Result<()> {
    let ttl = Duration::from_secs(10);
    let context = context.with_ttl(ttl);
    let proxy = FaultProxy::open(context.store()?.endpoints()[0]).await?;
    // This delay exceeds the handshake timeout of the tick probe, but not that of the main session.
    proxy.delay_replies(ttl / 6);
    let url = context.url_at(&[proxy.address()])?;
    let backend = context.backend_at(&url).await?;
    assert!(backend.guarantees().expiry_slack >= ttl / 2);
    proxy.clear_faults();

    let claim = build_claim(&context, "a", Share::EXCLUSIVE)?;
    wait_until("a lease with over 3/4 of the ttl remaining", || async {
        let sent_at = Instant::now();
        let lease_start = backend.acquire(&claim).await?.counts_from;
        ensure!(lease_start > Some(sent_at - ttl / 4));
        Ok(())
    })
    .await
}

/// The partitioned follower continues to respond to reads and pings for longer than the ttl.
async fn hold_in_minority_partition_is_lost_before_the_next_grant(context: Context) -> Result<()> {
    let store = context.store_as::<ZooKeeperStore>()?;
    let endpoints = context.store()?.endpoints();
    let leader_index = store.leader().await?;
    let follower_index = (leader_index + 1) % endpoints.len();
    let follower_url = context.url_at(&[endpoints[follower_index]])?;
    let leader_url = context.url_at(&[endpoints[leader_index]])?;
    let minority_client = connect_client_to(&context, &follower_url).await?;
    let majority_client = connect_client_to(&context, &leader_url).await?;
    let old_guard = minority_client.lock("a").await?;
    let waiter = spawn_waiter(&majority_client, "a");
    sleep(minority_client.ttl()).await;
    assert!(old_guard.is_held());

    store.partition_follower(follower_index)?;
    let new_guard = waiter.await??;
    assert!(!old_guard.is_held());
    assert!(new_guard.token() > old_guard.token());

    store.serve().await?;
    new_guard.release().await?;
    let _guard = minority_client.lock("a").timeout(WAIT_TIMEOUT).await?;
    Ok(())
}
