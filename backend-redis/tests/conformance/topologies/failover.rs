//! Every kind of failover preserves mutual exclusion and token order, and clients recover from it.

use anyhow::{Result, ensure};
use leasehold_conformance::{Case, Context, Need, cases};

use super::support::{
    FAILOVER_TTL, acquire_after_loss, acquire_lock, acquire_on_shard, check_renewal, expect_locked,
    get_store,
};

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        unreplicated_lock_stays_exclusive_after_a_primary_crash: Need::OwnStore,
        manual_failover_ends_holds_on_the_running_old_primary: Need::OwnStore,
        resumed_old_primary_grants_no_lock: Need::OwnStore,
        failback_to_the_same_process_preserves_mutual_exclusion: Need::OwnStore,
    ]
}

/// The claim is not replicated. Its holder is partitioned, so the guard is held until its deadline.
async fn unreplicated_lock_stays_exclusive_after_a_primary_crash(cx: Context) -> Result<()> {
    let cx = cx.with_ttl(FAILOVER_TTL);
    let (holder, holder_proxies) = cx.proxied_client().await?;
    let (contender, store) = (cx.client().await?, get_store(&cx)?);
    let shard = &store.shards()[0];
    shard.pause_replication().await?;
    let (name, old_guard) = acquire_on_shard(&cx, &holder, shard).await?;
    let replica_keys = shard.replica().keys(&cx.settings().namespace).await?;
    ensure!(
        !replica_keys.concat().contains(&name),
        "the lock key of {name:?} was replicated"
    );

    holder_proxies.blackhole();
    shard.primary().server().kill()?;
    let (new_guard, ()) = tokio::try_join!(
        acquire_after_loss(&contender, &name, &old_guard),
        store.await_election(shard)
    )?;
    holder_proxies.clear_faults();
    let token = new_guard.token();
    drop(new_guard);
    ensure!(acquire_lock(&holder, &name).await?.token() > token);
    Ok(())
}

/// The holder stays connected to the old primary, which would still accept its renewals.
async fn manual_failover_ends_holds_on_the_running_old_primary(cx: Context) -> Result<()> {
    let ([holder, contender], store) = (cx.clients().await?, get_store(&cx)?);
    let shard = &store.shards()[0];
    shard.pause_replication().await?;
    let (name, old_guard) = acquire_on_shard(&cx, &holder, shard).await?;
    store.promote(shard).await?;
    let new_guard = acquire_after_loss(&contender, &name, &old_guard).await?;
    expect_locked(&holder, &name).await?;
    check_renewal(&cx, &new_guard).await
}

/// When the old primary resumes, it still has the primary role and runs its buffered requests.
async fn resumed_old_primary_grants_no_lock(cx: Context) -> Result<()> {
    let cx = cx.with_ttl(FAILOVER_TTL);
    let ([holder, contender, idle_client], store) = (cx.clients().await?, get_store(&cx)?);
    let shard = &store.shards()[0];
    shard.pause_replication().await?;
    let (name, old_guard) = acquire_on_shard(&cx, &holder, shard).await?;
    let old_primary = shard.primary().server();
    old_primary.freeze()?;
    let resume_after_election = async {
        store.await_election(shard).await?;
        old_primary.thaw()
    };
    let (new_guard, ()) = tokio::try_join!(
        acquire_after_loss(&contender, &name, &old_guard),
        resume_after_election
    )?;
    for client in [&holder, &idle_client] {
        expect_locked(client, &name).await?;
    }
    ensure!(new_guard.is_held());
    Ok(())
}

/// The original primary is promoted again with the same `run_id` and a marker that matches it.
async fn failback_to_the_same_process_preserves_mutual_exclusion(cx: Context) -> Result<()> {
    let cx = cx.with_ttl(FAILOVER_TTL);
    let (contender, store) = (cx.client().await?, get_store(&cx)?);
    let shard = &store.shards()[0];
    let (name, initial_guard) = acquire_on_shard(&cx, &contender, shard).await?;
    initial_guard.release().await?;
    store.promote(shard).await?;
    store.restore_replication().await?;
    // Replication stops before any script runs on the interim primary, so that the original
    // primary's marker is not overwritten.
    shard.pause_replication().await?;
    let (holder, holder_proxies) = cx.proxied_client().await?;
    let guard = acquire_lock(&holder, &name).await?;
    holder_proxies.blackhole();
    store.promote(shard).await?;
    acquire_after_loss(&contender, &name, &guard)
        .await
        .map(drop)
}
