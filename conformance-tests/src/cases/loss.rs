//! A hold is reported as lost before the next grant, and its client cannot affect later holders.

use std::{future::pending, time::Duration};

use anyhow::{Context as _, Result};
use leasehold_core::{
    ErrorKind,
    backend::{Claim, Share},
};
use tokio::{sync::oneshot, time::sleep};

use super::{
    checker::ExclusionChecker,
    direct::build_claim,
    support::{STALL_ALLOWANCE, Waiter, check, expect_error, is_locked},
};
use crate::{
    case::Case,
    cases,
    context::{Context, TTL},
    proxy::FaultControls,
    wait::{WAIT_TIMEOUT, with_timeout},
};

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        loss_precedes_next_grant_with_rejected_connections,
        loss_precedes_next_grant_with_blackholed_traffic,
        loss_precedes_next_grant_with_paused_replies,
        late_replies_do_not_extend_the_deadline,
        deadline_is_measured_from_the_request,
        deleted_claim_is_lost_and_not_recreated,
        run_cancels_its_future_on_loss,
        dropping_a_stale_guard_does_not_affect_the_next_hold,
    ]
}

/// Checks that the hold is lost before the next grant, that the loss is permanent, and that the
/// delayed release and renewals do not affect the next holder.
async fn check_loss_precedes_next_grant(
    cx: Context,
    inject_fault: impl Fn(&FaultControls),
) -> Result<()> {
    let ((client_a, proxies), [client_b, client_c]) =
        (cx.proxied_client().await?, cx.clients().await?);
    let checker = ExclusionChecker::default();
    let first = client_a.lock("x").await?;
    checker.record_exclusive(&first)?;
    let waiter = Waiter::enqueue(&client_b, client_b.lock("x")).await?;
    client_a.wait_for_renewal().await?;
    inject_fault(&proxies);

    let loss_detected = with_timeout(
        client_a.ttl() + STALL_ALLOWANCE,
        "lost() to resolve",
        first.lost(),
    );
    let next_grant = async {
        // If the holder's requests are delivered, it keeps renewing the lease until its deadline.
        let timeout = client_a.ttl() + client_a.expiry() + STALL_ALLOWANCE;
        let second = with_timeout(timeout, "the next holder", waiter.wait_for_result()).await??;
        checker.record_exclusive(&second)?;
        Ok(second)
    };
    let (_, second) = tokio::try_join!(loss_detected, next_grant)?;

    proxies.clear_faults();
    drop(client_a.lock("reconnected").timeout(WAIT_TIMEOUT).await?);
    check!(!first.is_held() && first.valid_for().is_zero());
    expect_error(first.release().await, ErrorKind::Lost)?;
    // Waits for a delayed release. A timeout is valid, because the client stops retrying the
    // release one ttl after the loss.
    let _ = client_a.wait_for_releases(STALL_ALLOWANCE).await;
    check!(
        is_locked(&client_c, "x").await?,
        "the delayed release removed the next holder's claim"
    );
    Ok(second.release().await?)
}

async fn loss_precedes_next_grant_with_rejected_connections(cx: Context) -> Result<()> {
    check_loss_precedes_next_grant(cx, FaultControls::reject_connections).await
}

async fn loss_precedes_next_grant_with_blackholed_traffic(cx: Context) -> Result<()> {
    check_loss_precedes_next_grant(cx, FaultControls::blackhole).await
}

async fn loss_precedes_next_grant_with_paused_replies(cx: Context) -> Result<()> {
    check_loss_precedes_next_grant(cx, FaultControls::pause_replies).await
}

async fn late_replies_do_not_extend_the_deadline(cx: Context) -> Result<()> {
    check_loss_precedes_next_grant(cx, |proxies| proxies.delay_replies(TTL)).await
}

async fn deadline_is_measured_from_the_request(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (client_a, proxies) = cx.proxied_client().await?;
    // The delay exceeds the clock drift margin, which would otherwise mask it.
    let delay = Duration::from_millis(1200);
    client_a.lock("warm").await?.release().await?;
    proxies.delay_replies(delay);
    let valid_for = client_a.lock("x").await?.valid_for();
    check!(
        valid_for <= client_a.ttl() - delay,
        "valid_for={valid_for:?} does not exclude the reply delay of {delay:?}"
    );
    Ok(())
}

async fn deleted_claim_is_lost_and_not_recreated(cx: Context) -> Result<()> {
    // The ttl is long enough that reaching the deadline cannot be mistaken for a late heartbeat.
    let cx = cx.with_long_ttl().with_ttl(3 * TTL);
    let ([client_a, client_b], backend) = (cx.clients().await?, cx.backend().await?);
    let guard = client_a.lock("x").await?;
    let id = client_a
        .outstanding_claim_ids()
        .pop()
        .context("no claim was sent")?;
    let deleted_claim = Claim {
        id,
        ..build_claim(&cx, "x", Share::EXCLUSIVE)?
    };
    check!(backend.release(&deleted_claim, Duration::ZERO).await?);

    let heartbeat_interval = client_a.ttl() / 3;
    with_timeout(
        heartbeat_interval + STALL_ALLOWANCE,
        "the hold to be lost",
        guard.lost(),
    )
    .await?;
    check!(
        !is_locked(&client_b, "x").await?,
        "the deleted claim was recreated"
    );
    expect_error(guard.release().await, ErrorKind::Lost).map(drop)
}

async fn run_cancels_its_future_on_loss(cx: Context) -> Result<()> {
    let (client_a, proxies) = cx.proxied_client().await?;
    let (drop_sender, drop_receiver) = oneshot::channel::<()>();
    let work = |_hold| async {
        let _drop_sender = drop_sender;
        proxies.blackhole();
        pending::<()>().await
    };
    let timeout = client_a.ttl() + 2 * STALL_ALLOWANCE;
    expect_error(
        with_timeout(timeout, "run() to return", client_a.lock("x").run(work)).await?,
        ErrorKind::Lost,
    )?;
    check!(drop_receiver.await.is_err());
    Ok(())
}

async fn dropping_a_stale_guard_does_not_affect_the_next_hold(cx: Context) -> Result<()> {
    let ((client_a, proxies), client_b) = (cx.proxied_client().await?, cx.client().await?);
    let stale_guard = client_a.lock("x").await?;
    proxies.reject_connections();
    stale_guard.lost().await;
    proxies.clear_faults();
    let new_guard = client_a.lock("x").timeout(WAIT_TIMEOUT).await?;
    check!(new_guard.token() > stale_guard.token());
    drop(stale_guard);
    sleep(client_a.ttl()).await;
    check!(new_guard.is_held() && is_locked(&client_b, "x").await?);
    Ok(new_guard.release().await?)
}
