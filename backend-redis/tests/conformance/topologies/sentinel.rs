//! Failure modes specific to Sentinel.

use anyhow::{Result, ensure};
use leasehold_conformance::{
    Case, Context, Need, cases,
    servers::{RedisFailoverStore, RedisServer},
};
use leasehold_core::ErrorKind;

use super::support::{
    FAILOVER_TTL, NO_QUORUM_MESSAGE, acquire_after_loss, acquire_lock, check_renewal,
    expect_connect_error, get_store,
};

const PRIMARY_NAME: &str = RedisFailoverStore::NAME;

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        failback_before_demotion_preserves_mutual_exclusion: Need::OwnStore,
        misconfigured_sentinel_is_overridden_by_the_quorum: Need::OwnStore,
    ]
}

/// Sentinel demotes an old primary several seconds after a failover, and can promote it again
/// before that. The server's own state then has no record that another primary granted locks.
async fn failback_before_demotion_preserves_mutual_exclusion(cx: Context) -> Result<()> {
    let cx = cx.with_ttl(FAILOVER_TTL);
    let (contender, store) = (cx.client().await?, get_store(&cx)?);
    let shard = &store.shards()[0];
    acquire_lock(&contender, "x").await?.release().await?;
    // Denying `REPLICAOF` prevents the demotion, so the test does not depend on timing.
    let deny_demotion = ["ACL", "SETUSER", "default", "-replicaof", "-slaveof"];
    shard.primary().command(&deny_demotion).await?;
    store.promote(shard).await?;

    let (holder, holder_proxies) = cx.proxied_client().await?;
    let guard = acquire_lock(&holder, "x").await?;
    holder_proxies.blackhole();
    store.promote(shard).await?;
    acquire_after_loss(&contender, "x", &guard).await.map(drop)
}

/// Simulates a sentinel created from a stale configuration template: it monitors an unrelated
/// server and has no peers.
async fn misconfigured_sentinel_is_overridden_by_the_quorum(cx: Context) -> Result<()> {
    let (store, unrelated_server) = (get_store(&cx)?, RedisServer::start(&[]).await?);
    let sentinel = &store.sentinels()[0];
    let port = unrelated_server.server().address().port().to_string();
    sentinel
        .command(&["SENTINEL", "REMOVE", PRIMARY_NAME])
        .await?;
    sentinel
        .command(&["SENTINEL", "MONITOR", PRIMARY_NAME, "127.0.0.1", &port, "2"])
        .await?;

    let url = cx.clone().with_long_ttl().url_at(&[sentinel.address()])?;
    expect_connect_error(&url, ErrorKind::Unavailable, NO_QUORUM_MESSAGE).await?;
    let client = cx.client().await?;
    check_renewal(&cx, &acquire_lock(&client, "x").await?).await?;
    ensure!(
        unrelated_server
            .keys(&cx.settings().namespace)
            .await?
            .is_empty()
    );
    Ok(())
}
