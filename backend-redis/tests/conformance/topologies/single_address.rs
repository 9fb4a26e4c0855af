//! Manual failover behind a single `redis://` address, as managed services perform it.

use anyhow::Result;
use leasehold_conformance::{
    Case, Client, Context, Need, cases,
    proxy::FaultProxy,
    servers::{RedisNode, RedisShard},
};

use super::support::{FAILOVER_TTL, acquire_after_loss, acquire_lock, get_store};

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        replicaof_no_one_preserves_mutual_exclusion: Need::OwnStore,
        failback_preserves_mutual_exclusion: Need::OwnStore,
    ]
}

/// Kills the sentinels, so that they cannot reconfigure the shard, and returns the shard.
fn kill_sentinels(cx: &Context) -> Result<&RedisShard> {
    let store = get_store(cx)?;
    for sentinel in store.sentinels() {
        sentinel.server().kill()?;
    }
    Ok(&store.shards()[0])
}

/// Connects a client through a new fault proxy whose initial target is `node`.
async fn connect_through_proxy(cx: &Context, node: &RedisNode) -> Result<(Client, FaultProxy)> {
    let (proxy, settings) = (FaultProxy::open(node.address()).await?, cx.settings());
    let (address, namespace, ttl) = (proxy.address(), &settings.namespace, settings.ttl);
    let url = format!("redis://{address}?namespace={namespace}&ttl={ttl:?}&grace={ttl:?}");
    Ok((cx.client_at(&url).await?, proxy))
}

/// Swaps the roles of the two nodes and retargets `proxies`. Open connections still lead to
/// `old_primary`, so each client must detect the demotion and reconnect.
async fn switch_primary(
    old_primary: &RedisNode,
    new_primary: &RedisNode,
    proxies: &[&FaultProxy],
) -> Result<()> {
    new_primary.command(&["REPLICAOF", "NO", "ONE"]).await?;
    let port = new_primary.address().port().to_string();
    old_primary
        .command(&["REPLICAOF", "127.0.0.1", &port])
        .await?;
    for proxy in proxies {
        proxy.retarget(new_primary.address());
    }
    Ok(())
}

async fn replicaof_no_one_preserves_mutual_exclusion(cx: Context) -> Result<()> {
    let cx = cx.with_ttl(FAILOVER_TTL);
    let shard = kill_sentinels(&cx)?;
    let (old_primary, new_primary) = (shard.primary(), shard.replica());
    let (first_client, first_proxy) = connect_through_proxy(&cx, old_primary).await?;
    let (second_client, second_proxy) = connect_through_proxy(&cx, old_primary).await?;
    shard.pause_replication().await?;
    let first_guard = acquire_lock(&first_client, "x").await?;
    first_proxy.blackhole();
    switch_primary(old_primary, new_primary, &[&first_proxy, &second_proxy]).await?;
    let second_guard = acquire_after_loss(&second_client, "x", &first_guard).await?;

    first_proxy.clear_faults();
    second_proxy.blackhole();
    acquire_after_loss(&first_client, "x", &second_guard)
        .await
        .map(drop)
}

/// `original_primary` keeps its `run_id` and its marker. Only its replication id changes.
async fn failback_preserves_mutual_exclusion(cx: Context) -> Result<()> {
    let cx = cx.with_ttl(FAILOVER_TTL);
    let shard = kill_sentinels(&cx)?;
    let (original_primary, interim_primary) = (shard.primary(), shard.replica());
    let (contender, _proxy) = connect_through_proxy(&cx, original_primary).await?;
    let deny_replication = ["ACL", "SETUSER", "default", "-psync", "-sync"];
    interim_primary.command(&deny_replication).await?;
    switch_primary(original_primary, interim_primary, &[]).await?;

    let (holder, holder_proxy) = connect_through_proxy(&cx, interim_primary).await?;
    let guard = acquire_lock(&holder, "x").await?;
    holder_proxy.blackhole();
    switch_primary(interim_primary, original_primary, &[]).await?;
    acquire_after_loss(&contender, "x", &guard).await.map(drop)
}
