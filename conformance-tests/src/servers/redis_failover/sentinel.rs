//! One shard, monitored by three sentinels.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;

use super::node::{RedisNode, RedisShard};
use crate::{supervise::Certificates, wait::wait_until};

/// The master name that the sentinels monitor.
pub(super) const MASTER_NAME: &str = "primary";

const GET_PRIMARY_COMMAND: [&str; 3] = ["SENTINEL", "GET-MASTER-ADDR-BY-NAME", MASTER_NAME];

/// The failure detection timeout. It is long enough that load does not trigger a failover.
const DOWN_AFTER_MS: &str = "30000";

pub(super) async fn start_nodes(
    certificates: Option<&Certificates>,
) -> Result<(Vec<RedisShard>, Vec<RedisNode>)> {
    let shard = RedisShard::start(certificates, |_| String::new()).await?;
    let sentinels = (0..3).map(|_| RedisNode::new(&["--sentinel"], certificates));
    let sentinels = sentinels.collect::<Result<Vec<_>>>()?;
    let format_id = |sentinel: &RedisNode| format!("{:0>40}", sentinel.port());
    // The sentinels are configured with their peers, which avoids the discovery delay.
    try_join_all(sentinels.iter().map(|sentinel| async {
        let mut config = format!(
            "sentinel myid {}\nsentinel monitor {MASTER_NAME} 127.0.0.1 {} 2\n\
             sentinel down-after-milliseconds {MASTER_NAME} {DOWN_AFTER_MS}\n\
             sentinel known-replica {MASTER_NAME} 127.0.0.1 {}\n",
            format_id(sentinel),
            shard.primary().port(),
            shard.replica().port()
        );
        for peer in sentinels
            .iter()
            .filter(|node| node.port() != sentinel.port())
        {
            let (port, id) = (peer.port(), format_id(peer));
            config += &format!("sentinel known-sentinel {MASTER_NAME} 127.0.0.1 {port} {id}\n");
        }
        sentinel.configure_and_start(&config).await
    }))
    .await?;
    Ok((vec![shard], sentinels))
}

pub(super) fn build_address_patterns(endpoint: SocketAddr) -> Vec<String> {
    let build_pattern = |prefix| format!("{prefix}\r\n$5\r\n{}\r\n", endpoint.port());
    ["127.0.0.1", "port"].map(build_pattern).into()
}

/// Requests a manual failover with retries, because a sentinel rejects or aborts one while it is
/// disconnected from the replica.
pub(super) async fn request_failover(sentinels: &[RedisNode], shard: &RedisShard) -> Result<()> {
    let leader = filter_running(sentinels)
        .next()
        .context("no sentinel is running")?;
    let replica_port = shard.replica().port();
    wait_until("a sentinel to promote the replica", || async {
        let master_info = leader.command(&["SENTINEL", "MASTER", MASTER_NAME]).await?;
        if !master_info.contains("failover_in_progress")
            && !master_info.contains(&format!("port\n{replica_port}"))
        {
            leader
                .command(&["SENTINEL", "FAILOVER", MASTER_NAME])
                .await?;
        }
        let primary_address = leader.command(&GET_PRIMARY_COMMAND).await?;
        ensure!(
            primary_address.contains(&replica_port),
            "{}",
            leader.server().log()
        );
        Ok(())
    })
    .await
}

/// Sets short failure detection and failover timeouts, or restores the long ones.
pub(super) async fn set_fast_failover(sentinels: &[RedisNode], is_enabled: bool) -> Result<()> {
    // After a split vote, the election is repeated after twice the failover timeout.
    let (down_after, timeout) = match is_enabled {
        true => ("1000", "4000"),
        false => (DOWN_AFTER_MS, "180000"),
    };
    for sentinel in filter_running(sentinels) {
        for (option, value) in [
            ("down-after-milliseconds", down_after),
            ("failover-timeout", timeout),
        ] {
            (sentinel.command(&["SENTINEL", "SET", MASTER_NAME, option, value])).await?;
        }
    }
    Ok(())
}

/// Waits until every running sentinel reports `primary` as the primary.
pub(super) async fn wait_for_promotion(sentinels: &[RedisNode], primary: &RedisNode) -> Result<()> {
    let port = primary.port();
    try_join_all(
        filter_running(sentinels).map(|node| node.wait_for_reply(&GET_PRIMARY_COMMAND, &port)),
    )
    .await?;
    Ok(())
}

/// Reconfigures the replica immediately, which the sentinels would do only after several seconds,
/// and waits until every sentinel reports its role.
pub(super) async fn wait_for_replication(
    sentinels: &[RedisNode],
    shard: &RedisShard,
) -> Result<()> {
    let replicaof_command = ["REPLICAOF", "127.0.0.1", &shard.primary().port()];
    shard
        .replica()
        .wait_for_reply(&replicaof_command, "OK")
        .await?;
    shard.wait_for_replica_link().await?;
    // A sentinel that still records the replica as a primary would revert its next promotion.
    let expected_primary = format!("master-port\n{}", shard.primary().port());
    try_join_all(filter_running(sentinels).map(|sentinel| async {
        let build_info_period_command = |millis| ["SENTINEL", "DEBUG", "INFO-PERIOD", millis];
        sentinel.command(&build_info_period_command("100")).await?;
        for expected_text in [&expected_primary, "role-reported\nslave"] {
            sentinel
                .wait_for_reply(&["SENTINEL", "REPLICAS", MASTER_NAME], expected_text)
                .await?;
        }
        sentinel.command(&build_info_period_command("10000")).await
    }))
    .await?;
    Ok(())
}

fn filter_running(sentinels: &[RedisNode]) -> impl Iterator<Item = &RedisNode> {
    sentinels.iter().filter(|node| node.server().is_running())
}
