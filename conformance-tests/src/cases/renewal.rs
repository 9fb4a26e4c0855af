//! Renewal keeps a hold valid while its client is running.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::try_join_all;
use leasehold_core::ErrorKind;
use tokio::time::sleep;

use super::support::{Waiter, check, expect_error, is_locked, join_tasks, spawn_task};
use crate::{
    case::Case,
    cases,
    client::Client,
    context::{Context, TTL},
    proxy::FaultControls,
};

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        every_hold_type_is_renewed_for_three_ttls,
        hundreds_of_holds_are_renewed,
        hold_survives_an_outage_of_half_a_ttl,
        hold_survives_a_connection_reset,
        hold_survives_blackholed_connections,
        contenders_cannot_starve_the_renewal,
        release_during_a_renewal_succeeds,
    ]
}

async fn every_hold_type_is_renewed_for_three_ttls(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.clients().await?;
    let owner = client_a.owner();
    let guards = [
        client_a.lock("plain").await?,
        client_a.lock("fair").fair().await?,
        client_a.read("read").await?,
        client_a.semaphore("permits", 3).permits(2).await?,
    ];
    let (owner_guard, multi_guard) = (
        owner.lock("owned").await?,
        client_a.lock_all(["one", "two"]).await?,
    );
    sleep(3 * client_a.ttl()).await;
    check!(
        guards.iter().all(|guard| guard.is_held())
            && owner_guard.is_held()
            && multi_guard.is_held()
    );
    for name in ["plain", "fair", "read", "permits", "owned", "one", "two"] {
        check!(
            is_locked(&client_b, name).await?,
            "{name:?} is no longer locked"
        );
    }
    Ok(())
}

async fn hundreds_of_holds_are_renewed(cx: Context) -> Result<()> {
    let client_a = cx.client().await?;
    let guards =
        try_join_all((0..300).map(|index| client_a.lock(format!("many/{index}")).into_future()))
            .await?;
    sleep(client_a.expiry() + client_a.ttl() / 2).await;
    try_join_all(guards.into_iter().map(|guard| guard.release())).await?;
    Ok(())
}

/// Calls `inject_fault` just after a renewal, clears the fault after `ttl_fraction` of the ttl, and
/// checks that the hold stays valid.
async fn check_hold_survives_fault(
    cx: Context,
    inject_fault: fn(&FaultControls),
    ttl_fraction: f64,
) -> Result<()> {
    let ((client_a, proxies), client_b) = (cx.proxied_client().await?, cx.client().await?);
    let ttl = client_a.ttl();
    let guard = client_a.lock("x").await?;
    let waiter = Waiter::enqueue(&client_b, client_b.lock("x")).await?;
    client_a.wait_for_renewal().await?;
    inject_fault(&proxies);
    sleep(ttl.mul_f64(ttl_fraction)).await;
    proxies.clear_faults();
    sleep(ttl + ttl / 4).await;
    check!(guard.is_held(), "the hold was lost");
    check!(waiter.is_still_waiting().await, "two holders");
    guard.release().await?;
    waiter.wait_for_grant().await.map(drop)
}

/// Uses a longer ttl, because only a fraction of it remains as a margin for scheduling stalls.
async fn hold_survives_an_outage_of_half_a_ttl(cx: Context) -> Result<()> {
    check_hold_survives_fault(cx.with_ttl(2 * TTL), FaultControls::reject_connections, 0.5).await
}

async fn hold_survives_a_connection_reset(cx: Context) -> Result<()> {
    check_hold_survives_fault(cx, FaultControls::reset, 0.0).await
}

async fn hold_survives_blackholed_connections(cx: Context) -> Result<()> {
    check_hold_survives_fault(
        cx.with_ttl(2 * TTL),
        FaultControls::blackhole_open_connections,
        0.0,
    )
    .await
}

/// Enqueues a request for the held lock `x` every 50 ms, and cancels the previous one.
///
/// The request has no timeout of its own: on a loaded machine, such a short one would return either
/// `TimedOut` or `Unavailable`.
async fn cancel_requests_repeatedly(client: Client) -> Result<()> {
    loop {
        let request = client.lock("x").fair();
        if let Ok(result) = tokio::time::timeout(Duration::from_millis(50), request).await {
            let guard = result?;
            anyhow::bail!(
                "two holders: a contender was granted token {}",
                guard.token()
            );
        }
    }
}

async fn contenders_cannot_starve_the_renewal(cx: Context) -> Result<()> {
    let [client_a, client_b, contenders @ ..] = cx.clients::<5>().await?;
    let guard = client_a.lock("x").await?;
    let cancelling_tasks = contenders
        .iter()
        .cycle()
        .take(9)
        .map(|client| spawn_task(cancel_requests_repeatedly(client.clone())));
    let timed_request = client_b.lock("x").fair().timeout(2 * client_a.ttl());
    tokio::select! {
        biased;
        // The tasks return only on failure.
        result = join_tasks(cancelling_tasks) => result.map(drop)?,
        result = timed_request => expect_error(result, ErrorKind::TimedOut).map(drop)?,
    }
    check!(guard.is_held(), "the hold was lost");
    Ok(guard.release().await?)
}

async fn release_during_a_renewal_succeeds(cx: Context) -> Result<()> {
    const NAME_COUNT: u32 = 20;
    let ((client_a, proxies), client_b) = (cx.proxied_client().await?, cx.client().await?);
    let guards =
        try_join_all((0..NAME_COUNT).map(|index| client_a.lock(index.to_string()).into_future()))
            .await?;
    // The releases are spread over one heartbeat interval. The reply delay equals their spacing, so
    // at least one overlaps a renewal.
    let release_interval = client_a.ttl() / 3 / NAME_COUNT;
    proxies.delay_replies(release_interval);
    let releases = guards.into_iter().zip(1..).map(|(guard, index)| {
        spawn_task(async move {
            sleep(release_interval * index).await;
            Ok(guard.release().await?)
        })
    });
    join_tasks(releases).await?;
    for index in 0..NAME_COUNT {
        check!(!is_locked(&client_b, &index.to_string()).await?);
    }
    Ok(())
}
