//! Leader election.

use anyhow::{Context as _, Result};
use futures_util::{TryStreamExt, stream::BoxStream};
use leasehold_core::Claimant;
use tokio::time::sleep;

use super::support::{
    STALL_ALLOWANCE, Waiter, check, check_eq, create_inspecting_client, expect_success, spawn_task,
};
use crate::{case::Case, cases, client::Client, context::Context, wait::with_timeout};

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        standbys_are_elected_in_fifo_order,
        standby_replaces_a_partitioned_leader,
        campaign_retries_during_a_long_outage,
        watch_reports_each_leader_change,
    ]
}

async fn start_campaign(client: &Client, value: &'static str) -> Result<Waiter> {
    let election = client.election("x");
    Waiter::enqueue(client, async move { election.campaign(value).await }).await
}

async fn standbys_are_elected_in_fifo_order(cx: Context) -> Result<()> {
    let [client_a, client_b, client_c] = cx.with_long_ttl().clients().await?;
    let first = client_a.election("x").campaign("a").await?;
    let (second, third) = (
        start_campaign(&client_b, "b").await?,
        start_campaign(&client_c, "c").await?,
    );
    let first_token = first.token();
    first.release().await?;
    let second = second.wait_for_grant().await?;
    check!(second.token() > first_token && third.is_still_waiting().await);
    drop(second);
    third.wait_for_grant().await.map(drop)
}

async fn standby_replaces_a_partitioned_leader(cx: Context) -> Result<()> {
    let ((client_a, proxies), client_b) = (cx.proxied_client().await?, cx.client().await?);
    let old_leader = client_a.election("x").campaign("a").await?;
    let standby = start_campaign(&client_b, "b").await?;
    proxies.blackhole();
    let timeout = client_b.expiry() + STALL_ALLOWANCE;
    let leader = with_timeout(
        timeout,
        "the next leader to be elected",
        standby.wait_for_result(),
    )
    .await??;
    check!(!old_leader.is_held() && leader.token() > old_leader.token());
    Ok(())
}

async fn campaign_retries_during_a_long_outage(cx: Context) -> Result<()> {
    let (client_a, proxies) = cx.proxied_client().await?;
    proxies.reject_connections();
    let election = client_a.election("x");
    let campaign = spawn_task(async move { election.campaign("a").await });
    sleep(client_a.expiry() + cx.settings().grace + STALL_ALLOWANCE).await;
    proxies.clear_faults();
    check!(expect_success(campaign).await??.is_held());
    Ok(())
}

async fn watch_reports_each_leader_change(cx: Context) -> Result<()> {
    async fn read_next_leader(
        changes: &mut BoxStream<'_, leasehold_core::Result<Option<Claimant>>>,
    ) -> Result<Option<String>> {
        let leader = expect_success(changes.try_next())
            .await?
            .context("the stream ended")?;
        Ok(leader.map(|leader| leader.label))
    }

    let cx = cx.with_long_ttl();
    let (election, [client_a, client_b]) = (
        create_inspecting_client(&cx).await?.election("x"),
        cx.clients().await?,
    );
    let mut changes = election.watch();
    check_eq!(read_next_leader(&mut changes).await?, None);
    let first = client_a.election("x").campaign("10.0.0.1:80").await?;
    let standby = start_campaign(&client_b, "10.0.0.2:80").await?;
    check_eq!(
        read_next_leader(&mut changes).await?.as_deref(),
        Some("10.0.0.1:80")
    );
    check_eq!(
        election.leader().await?.and_then(|leader| leader.token),
        Some(first.token())
    );

    first.release().await?;
    let second = standby.wait_for_grant().await?;
    check_eq!(
        read_next_leader(&mut changes).await?.as_deref(),
        Some("10.0.0.2:80")
    );
    second.release().await?;
    check_eq!(read_next_leader(&mut changes).await?, None);
    Ok(())
}
