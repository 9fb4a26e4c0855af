//! A Redis Cluster with three shards.

use std::net::SocketAddr;

use anyhow::Result;
use futures_util::future::try_join_all;

use super::node::{RedisNode, RedisShard};
use crate::supervise::Certificates;

const SLOT_RANGES: [[&str; 2]; 3] = [["0", "5460"], ["5461", "10922"], ["10923", "16383"]];

pub(super) async fn start_nodes(certificates: Option<&Certificates>) -> Result<Vec<RedisShard>> {
    // Automatic failover is disabled until `set_fast_failover` enables it, so that load causes no
    // role change. Replica migration stays enabled, because otherwise a demoted Valkey primary may
    // never become a replica.
    let build_config = |node: &RedisNode| {
        format!(
            "cluster-enabled yes\ncluster-port {}\ncluster-replica-no-failover yes\n\
             cluster-replica-validity-factor 0\n",
            node.ports.bus
        )
    };
    let shards =
        try_join_all(SLOT_RANGES.map(|_| RedisShard::start(certificates, build_config))).await?;
    for (epoch, (shard, [first_slot, last_slot])) in (1..).zip(shards.iter().zip(SLOT_RANGES)) {
        let (primary, epoch) = (shard.primary(), format!("{epoch}"));
        (primary.command(&["CLUSTER", "ADDSLOTSRANGE", first_slot, last_slot])).await?;
        (primary.command(&["CLUSTER", "SET-CONFIG-EPOCH", &epoch])).await?;
    }
    // A MEET for every pair of nodes converges faster than gossip.
    let nodes: Vec<_> = shards.iter().flat_map(|shard| &shard.nodes).collect();
    for (index, node) in nodes.iter().enumerate() {
        for peer in &nodes[..index] {
            let (port, bus_port) = (peer.port(), peer.ports.bus.to_string());
            (node.command(&["CLUSTER", "MEET", "127.0.0.1", &port, &bus_port])).await?;
        }
    }
    for shard in &shards {
        let primary_id = shard.primary().command(&["CLUSTER", "MYID"]).await?;
        (shard
            .replica()
            .wait_for_reply(&["CLUSTER", "REPLICATE", &primary_id], "OK"))
        .await?;
    }
    Ok(shards)
}

pub(super) fn build_address_patterns(endpoint: SocketAddr) -> Vec<String> {
    vec![format!("127.0.0.1\r\n:{}\r\n", endpoint.port())]
}

/// Requests a manual failover. TAKEOVER needs no votes, and does not notify the old primary first.
pub(super) async fn request_failover(shard: &RedisShard) -> Result<()> {
    let takeover_command = ["CLUSTER", "FAILOVER", "TAKEOVER"];
    shard.replica().command(&takeover_command).await.map(drop)
}

/// Enables or disables automatic failover of `shard` with a short node timeout.
pub(super) async fn set_fast_failover(
    shards: &[RedisShard],
    shard: &RedisShard,
    is_enabled: bool,
) -> Result<()> {
    let (timeout, no_failover) = if is_enabled {
        ("1500", "no")
    } else {
        ("15000", "yes")
    };
    for node in list_other_nodes(shards, shard) {
        (node.command(&["CONFIG", "SET", "cluster-node-timeout", timeout])).await?;
    }
    let config_command = ["CONFIG", "SET", "cluster-replica-no-failover", no_failover];
    shard.replica().command(&config_command).await.map(drop)
}

/// Waits until every running node except the old primary reports the replica of `shard` as the
/// primary.
pub(super) async fn wait_for_promotion(shards: &[RedisShard], shard: &RedisShard) -> Result<()> {
    let index = shards
        .iter()
        .position(|candidate| std::ptr::eq(candidate, shard));
    let [_, last_slot] = SLOT_RANGES[index.unwrap_or_default()];
    let plaintext_port = shard.replica().server().address().port();
    let expected_row = format!("{last_slot}\n127.0.0.1\n{plaintext_port}\n");
    let nodes = list_other_nodes(shards, shard);
    try_join_all(nodes.map(|node| node.wait_for_reply(&["CLUSTER", "SLOTS"], &expected_row)))
        .await?;
    Ok(())
}

pub(super) async fn wait_for_replication(shard: &RedisShard) -> Result<()> {
    for node in &shard.nodes {
        node.wait_for_reply(&["CLUSTER", "INFO"], "cluster_state:ok")
            .await?;
        (node.wait_for_reply(&["CLUSTER", "INFO"], "cluster_slots_ok:16384")).await?;
    }
    shard.wait_for_replica_link().await
}

/// Returns the running nodes except the primary of `shard`, which may be frozen.
fn list_other_nodes<'a>(
    shards: &'a [RedisShard],
    shard: &RedisShard,
) -> impl Iterator<Item = &'a RedisNode> {
    let primary = shard.primary().address();
    (shards.iter().flat_map(|shard| &shard.nodes))
        .filter(move |node| node.address() != primary && node.server().is_running())
}
