//! Redis Cluster: distribution of lock names over shards, shard outages and slot migration.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use futures_util::future::try_join_all;
use leasehold_conformance::{
    Case, Context, Need, cases,
    servers::{RedisFailoverStore, RedisNode},
    wait_until,
};
use leasehold_core::{ErrorKind, backend::Claim};
use tokio::time::timeout;

use super::support::{
    FAILOVER_TTL, acquire_after_loss, acquire_lock, acquire_on_shard, check_hand_off,
    check_renewal, expect_locked, get_store,
};
use crate::support::{build_exclusive_claim, expect_held};

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        batch_is_distributed_over_the_shards,
        every_shard_notifies_its_waiters,
        braces_in_a_name_are_not_a_hash_tag,
        unresponsive_shard_does_not_affect_other_shards: Need::OwnStore,
        grace_periods_of_a_shard_run_concurrently: Need::OwnStore,
        hold_is_unaffected_by_migration_of_another_slot: Need::OwnStore,
        hold_in_a_migrated_slot_is_lost_before_the_next_grant: Need::OwnStore,
    ]
}

fn build_claims(count: usize) -> Result<Vec<Claim>> {
    (0..count)
        .map(|index| build_exclusive_claim(&format!("batch-{index}")))
        .collect()
}

async fn batch_is_distributed_over_the_shards(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (backend, claims) = (cx.backend().await?, build_claims(120)?);
    for response in backend.acquire_all(&claims).await {
        expect_held(response?)?;
    }
    for shard in get_store(&cx)?.shards() {
        let keys = shard.primary().keys(&cx.settings().namespace).await?;
        let lock_count = keys.iter().filter(|key| key.contains("batch-")).count();
        ensure!(
            (25..=55).contains(&lock_count),
            "expected 25 to 55 of 120 locks per shard, got {lock_count}"
        );
    }
    Ok(())
}

async fn every_shard_notifies_its_waiters(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let [holder, waiter] = cx.clients().await?;
    for shard in get_store(&cx)?.shards() {
        let (name, guard) = acquire_on_shard(&cx, &holder, shard).await?;
        guard.release().await?;
        check_hand_off(&holder, &waiter, &name).await?;
    }
    Ok(())
}

async fn braces_in_a_name_are_not_a_hash_tag(cx: Context) -> Result<()> {
    let [holder, waiter] = cx.with_long_ttl().clients().await?;
    let names = ["{a}b", "a{}b", "}", "{", "{}", "}{", "{18}", "{a}"];
    for name in names {
        check_hand_off(&holder, &waiter, name).await?;
    }
    let guards = try_join_all(names.map(|name| acquire_lock(&holder, name))).await?;
    ensure!(guards.iter().all(|guard| guard.is_held()));
    Ok(())
}

async fn unresponsive_shard_does_not_affect_other_shards(cx: Context) -> Result<()> {
    let cx = cx.with_ttl(FAILOVER_TTL);
    let (client, backend, store) = (cx.client().await?, cx.backend().await?, get_store(&cx)?);
    // By default, Redis rejects commands on every shard once it has marked one shard as failed.
    let allow_partial_coverage = ["CONFIG", "SET", "cluster-require-full-coverage", "no"];
    try_join_all(
        store
            .data()
            .map(|node| node.command(&allow_partial_coverage)),
    )
    .await?;
    let (frozen_shard, healthy_shard) = (&store.shards()[0], &store.shards()[1]);
    let (frozen_name, frozen_guard) = acquire_on_shard(&cx, &client, frozen_shard).await?;
    let (_, healthy_guard) = acquire_on_shard(&cx, &client, healthy_shard).await?;
    frozen_shard.primary().server().freeze()?;
    frozen_guard.lost().await;
    check_renewal(&cx, &healthy_guard).await?;
    let result = client
        .lock(&frozen_name)
        .timeout(Duration::from_secs(1))
        .await;
    ensure!(result.is_err_and(|error| error.kind() == ErrorKind::Unavailable));

    // A batch that waits for the frozen shard takes the full response timeout on any machine.
    let (claims, batch_timeout) = (build_claims(60)?, cx.settings().response_timeout() / 2);
    let responses = wait_until(
        "a batch that does not wait for the frozen shard",
        || async { Ok(timeout(batch_timeout, backend.acquire_all(&claims)).await?) },
    )
    .await?;
    let grant_count = responses.iter().flatten().count();
    ensure!(
        (30..60).contains(&grant_count),
        "expected 30 to 59 grants for 60 claims, got {grant_count}"
    );

    frozen_shard.primary().server().thaw()?;
    acquire_after_loss(&client, &frozen_name, &frozen_guard)
        .await
        .map(drop)
}

/// Each hash tag has its own marker. Unless the first request starts all their grace periods, a
/// name with another tag would wait for a second one.
async fn grace_periods_of_a_shard_run_concurrently(cx: Context) -> Result<()> {
    let cx = cx.with_ttl(FAILOVER_TTL);
    let (client, backend, store) = (cx.client().await?, cx.backend().await?, get_store(&cx)?);
    let shard = &store.shards()[0];
    let (name, guard) = acquire_on_shard(&cx, &client, shard).await?;
    store.promote(shard).await?;
    guard.lost().await;
    acquire_lock(&client, &name).await?.release().await?;
    if let Err(error) = backend.ready().await {
        let remaining = error.grace_left().ok_or(error)?;
        ensure!(
            remaining < FAILOVER_TTL / 2,
            "the grace period of another hash tag has {remaining:?} remaining"
        );
    }
    Ok(())
}

/// Migrates `slot` from shard 0 to shard 1, as `redis-cli --cluster reshard` does. Awaits
/// `during_migration` after the first key has been migrated.
async fn migrate_slot(
    store: &RedisFailoverStore,
    slot: &str,
    during_migration: impl Future<Output = Result<()>>,
) -> Result<()> {
    let [source, target, third_primary] = [0, 1, 2].map(|index| store.shards()[index].primary());
    let set_slot_state = async |node: &RedisNode, state, peer: &RedisNode| {
        let peer_id = peer.command(&["CLUSTER", "MYID"]).await?;
        node.command(&["CLUSTER", "SETSLOT", slot, state, &peer_id])
            .await
    };
    let target_port = target.address().port().to_string();
    let migrate_next_key = async || {
        let key = source
            .command(&["CLUSTER", "GETKEYSINSLOT", slot, "1"])
            .await?;
        if !key.is_empty() {
            source
                .command(&["MIGRATE", "127.0.0.1", &target_port, &key, "0", "30000"])
                .await?;
        }
        anyhow::Ok(!key.is_empty())
    };
    set_slot_state(target, "IMPORTING", source).await?;
    set_slot_state(source, "MIGRATING", target).await?;
    migrate_next_key().await?;
    during_migration.await?;
    while migrate_next_key().await? {}
    for node in [target, source, third_primary] {
        set_slot_state(node, "NODE", target).await?;
    }
    Ok(())
}

async fn hold_is_unaffected_by_migration_of_another_slot(cx: Context) -> Result<()> {
    let (client, store) = (cx.client().await?, get_store(&cx)?);
    let (_, source_guard) = acquire_on_shard(&cx, &client, &store.shards()[0]).await?;
    let (_, target_guard) = acquire_on_shard(&cx, &client, &store.shards()[1]).await?;
    migrate_slot(store, "7", check_renewal(&cx, &source_guard)).await?;
    tokio::try_join!(
        check_renewal(&cx, &source_guard),
        check_renewal(&cx, &target_guard)
    )
    .map(drop)
}

async fn hold_in_a_migrated_slot_is_lost_before_the_next_grant(cx: Context) -> Result<()> {
    let ([holder, contender], store) = (cx.clients().await?, get_store(&cx)?);
    let source = store.shards()[0].primary();
    let (name, old_guard) = acquire_on_shard(&cx, &holder, &store.shards()[0]).await?;
    let keys = source.keys(&cx.settings().namespace).await?;
    let lock_key = keys.iter().find(|key| key.contains(&name));
    let lock_key = lock_key
        .with_context(|| format!("no key contains {name:?}"))?
        .trim_matches('"');
    let slot = source.command(&["CLUSTER", "KEYSLOT", lock_key]).await?;

    let check_exclusion = async {
        let result = contender
            .lock(&name)
            .timeout(Duration::from_millis(500))
            .await;
        ensure!(
            result.is_err() || !old_guard.is_held(),
            "{name:?} has two holders"
        );
        Ok(())
    };
    migrate_slot(store, &slot, check_exclusion).await?;
    let new_guard = acquire_after_loss(&contender, &name, &old_guard).await?;
    expect_locked(&holder, &name).await?;
    check_renewal(&cx, &new_guard).await
}
