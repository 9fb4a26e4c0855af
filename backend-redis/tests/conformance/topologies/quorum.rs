//! Primary discovery: a client uses a primary only while a recent poll of a quorum confirms it.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use leasehold_conformance::{
    Case, Context, Need, cases,
    servers::{RedisFailoverStore, RedisNode},
    wait_until,
};
use leasehold_core::ErrorKind::Unavailable;
use tokio::time::{Instant, sleep, timeout};

use super::support::{
    NO_QUORUM_MESSAGE, acquire_lock, acquire_on_shard, check_renewal, expect_connect_error,
    get_store,
};

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        healthy_primary_receives_no_script_without_a_quorum: Need::OwnStore,
        lease_starts_at_the_discovery_poll: Need::OwnStore,
        renewal_continues_after_every_seed_server_fails: Need::OwnStore,
    ]
}

/// Returns every voter except the first. A cluster's URL lists none of the returned nodes.
fn list_other_voters(store: &RedisFailoverStore) -> Vec<&RedisNode> {
    match store.sentinels() {
        [] => store.shards()[1..]
            .iter()
            .map(|shard| shard.primary())
            .collect(),
        [_, other_sentinels @ ..] => other_sentinels.iter().collect(),
    }
}

/// Returns the rows of `INFO commandstats` for `EVAL` and `EVALSHA`.
async fn get_script_stats(node: &RedisNode) -> Result<String> {
    let stats = node.command(&["INFO", "commandstats"]).await?;
    Ok(stats.lines().filter(|row| row.contains("eval")).collect())
}

async fn healthy_primary_receives_no_script_without_a_quorum(cx: Context) -> Result<()> {
    let (client, store) = (cx.client().await?, get_store(&cx)?);
    let shard = &store.shards()[0];
    let (name, guard) = acquire_on_shard(&cx, &client, shard).await?;
    for voter in list_other_voters(store) {
        voter.server().kill()?;
    }
    timeout(3 * cx.settings().ttl, guard.lost())
        .await
        .context("the hold was renewed without a quorum")?;

    let initial_stats = get_script_stats(shard.primary()).await?;
    let result = client.lock(&name).timeout(Duration::from_secs(1)).await;
    ensure!(result.is_err_and(|error| error.kind() == Unavailable));
    // The quorum is 2 of all 3 voters, even if the URL lists only one.
    let first_voter = store.sentinels().first().unwrap_or(shard.primary());
    let url = cx
        .clone()
        .with_long_ttl()
        .url_at(&[first_voter.address()])?;
    let error = expect_connect_error(&url, Unavailable, NO_QUORUM_MESSAGE).await?;
    for voter in list_other_voters(store) {
        ensure!(
            error.message().contains(&voter.address().to_string()),
            "{error}"
        );
    }
    ensure!(get_script_stats(shard.primary()).await? == initial_stats);
    Ok(())
}

async fn lease_starts_at_the_discovery_poll(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (client, store, ttl) = (cx.client().await?, get_store(&cx)?, cx.settings().ttl);
    let (name, guard) = acquire_on_shard(&cx, &client, &store.shards()[0]).await?;
    guard.release().await?;
    let voters = list_other_voters(store);
    // The setup is retried if a scheduling delay lets the cached poll expire before the acquire.
    let (guard, latest_poll_time) = wait_until("a grant based on a cached poll", || async {
        voters.iter().try_for_each(|voter| voter.server().thaw())?;
        acquire_lock(&client, &name).await?.release().await?;
        voters
            .iter()
            .try_for_each(|voter| voter.server().freeze())?;
        let latest_poll_time = Instant::now();
        sleep(Duration::from_millis(200)).await;
        let guard = client
            .lock(&name)
            .timeout(Duration::from_millis(500))
            .await?;
        Ok((guard, latest_poll_time))
    })
    .await?;
    let deadline = Instant::now() + guard.valid_for();
    let max_deadline = latest_poll_time + (ttl - ttl / 50);
    ensure!(
        deadline <= max_deadline,
        "the guard's deadline exceeds max_deadline by {:?}",
        deadline - max_deadline
    );
    Ok(())
}

async fn renewal_continues_after_every_seed_server_fails(cx: Context) -> Result<()> {
    let store = get_store(&cx)?;
    let shard = &store.shards()[0];
    let seed_node = store.sentinels().first().unwrap_or(shard.replica());
    let client = cx.client_at(&cx.url_at(&[seed_node.address()])?).await?;
    let (_, guard) = acquire_on_shard(&cx, &client, shard).await?;
    seed_node.server().kill()?;
    check_renewal(&cx, &guard).await
}
