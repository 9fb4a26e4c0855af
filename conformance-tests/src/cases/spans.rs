//! Holds with a bounded duration: `max_hold`, `min_hold` and `detach`.

use std::time::Duration;

use anyhow::Result;
use leasehold_core::ErrorKind;
use tokio::time::{Instant, sleep};

use super::{
    checker::ExclusionChecker,
    support::{
        SHORT_TIMEOUT, STALL_ALLOWANCE, Waiter, check, expect_error, expect_success, is_locked,
    },
};
use crate::{case::Case, cases, client::Client, context::Context, wait::with_timeout};

const HOLD_DURATION: Duration = Duration::from_secs(3);

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        max_hold_releases_the_lock_before_the_guard_is_dropped,
        min_hold_persists_after_the_client_closes,
        min_hold_blocks_tasks_of_the_same_client,
        elapsed_min_hold_does_not_delay_the_release,
        linger_blocks_every_waiter,
        receipt_releases_the_claim_only_once,
        stale_receipt_does_not_affect_the_next_holder,
        out_of_range_durations_are_invalid_input,
    ]
}

/// Checks that `waiter` is granted `duration` after `start_time`, and not earlier.
async fn check_granted_after(
    duration: Duration,
    start_time: Instant,
    client: &Client,
    waiter: Waiter,
) -> Result<()> {
    let timeout = duration + client.guarantees().expiry_slack + STALL_ALLOWANCE;
    let _guard = with_timeout(timeout, "the linger to expire", waiter.wait_for_result()).await??;
    // The 2% margin allows for a store clock that runs fast, as it does for a lease.
    check!(
        start_time.elapsed() >= duration.mul_f64(0.98),
        "granted after {:?}, expected at least {duration:?}",
        start_time.elapsed()
    );
    Ok(())
}

async fn max_hold_releases_the_lock_before_the_guard_is_dropped(cx: Context) -> Result<()> {
    let ([client_a, client_b], checker) = (
        cx.with_long_ttl().clients().await?,
        ExclusionChecker::default(),
    );
    let start_time = Instant::now();
    let guard = client_a.lock("x").max_hold(HOLD_DURATION).await?;
    checker.record_exclusive(&guard)?;
    check!(guard.valid_for() <= HOLD_DURATION);
    checker.record_exclusive(
        &*with_timeout(
            HOLD_DURATION + SHORT_TIMEOUT,
            "max_hold to expire",
            client_b.lock("x"),
        )
        .await??,
    )?;
    check!(start_time.elapsed() >= HOLD_DURATION);
    expect_error(guard.release().await, ErrorKind::Lost).map(drop)
}

async fn min_hold_persists_after_the_client_closes(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.clients().await?;
    let (start_time, duration) = (Instant::now(), 2 * client_a.ttl());
    client_a
        .lock("x")
        .min_hold(duration)
        .await?
        .release()
        .await?;
    client_a.close().await;
    drop(client_a);
    check_granted_after(
        duration,
        start_time,
        &client_b,
        Waiter::enqueue(&client_b, client_b.lock("x")).await?,
    )
    .await
}

async fn min_hold_blocks_tasks_of_the_same_client(cx: Context) -> Result<()> {
    let client_a = cx.with_long_ttl().client().await?;
    let start_time = Instant::now();
    let guard = client_a.lock("x").min_hold(HOLD_DURATION).await?;
    let waiter = Waiter::enqueue(&client_a, client_a.lock("x")).await?;
    drop(guard);
    check_granted_after(HOLD_DURATION, start_time, &client_a, waiter).await
}

async fn elapsed_min_hold_does_not_delay_the_release(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let guard = client_a.lock("x").min_hold(HOLD_DURATION).await?;
    sleep(HOLD_DURATION).await;
    guard.release().await?;
    check!(!is_locked(&client_b, "x").await?);
    Ok(())
}

/// Covers waiters that were enqueued both before and after the start of the linger.
async fn linger_blocks_every_waiter(cx: Context) -> Result<()> {
    let [client_a, client_b, client_c] = cx.with_long_ttl().clients().await?;
    let guard = client_a.lock("x").await?;
    let cancelled_waiter = Waiter::enqueue(&client_b, client_b.lock("x")).await?;
    let early_waiter = Waiter::enqueue(&client_c, client_c.read("x")).await?;
    let start_time = Instant::now();
    guard.detach(HOLD_DURATION).await?;
    drop(cancelled_waiter);
    let late_waiter = Waiter::enqueue(&client_a, client_a.read("x")).await?;
    tokio::try_join!(
        check_granted_after(HOLD_DURATION, start_time, &client_c, early_waiter),
        check_granted_after(HOLD_DURATION, start_time, &client_a, late_waiter)
    )
    .map(drop)
}

async fn receipt_releases_the_claim_only_once(cx: Context) -> Result<()> {
    let [client_a, client_b, client_c] = cx.with_long_ttl().clients().await?;
    let guard = client_a.lock("x").await?;
    let hold = guard.clone();
    let receipt = guard.detach(client_a.ttl()).await?;
    check!(!hold.is_held());
    let waiter = Waiter::enqueue(&client_b, client_b.lock("x")).await?;
    check!(waiter.is_still_waiting().await);

    check!(client_c.release(&receipt).await?);
    let next_guard = waiter.wait_for_grant().await?;
    check!(next_guard.token() > hold.token());
    check!(!client_c.release(&receipt).await? && is_locked(&client_c, "x").await?);
    expect_error(client_c.release("x").await, ErrorKind::InvalidInput).map(drop)
}

async fn stale_receipt_does_not_affect_the_next_holder(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let receipt = client_a
        .lock("x")
        .await?
        .detach(Duration::from_millis(100))
        .await?;
    let timeout = client_b.guarantees().expiry_slack + SHORT_TIMEOUT;
    let guard = with_timeout(timeout, "the linger to expire", client_b.lock("x")).await??;
    check!(!client_a.release(&receipt).await? && is_locked(&client_a, "x").await?);
    Ok(guard.release().await?)
}

async fn out_of_range_durations_are_invalid_input(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let excessive_duration = client_a.guarantees().max_linger + Duration::from_secs(1);
    for duration in [excessive_duration, Duration::MAX] {
        expect_error(
            client_a.lock("x").min_hold(duration).await,
            ErrorKind::InvalidInput,
        )?;
        expect_error(
            client_a.lock("x").await?.detach(duration).await,
            ErrorKind::InvalidInput,
        )?;
    }
    expect_error(
        client_a.lock("x").max_hold(Duration::ZERO).await,
        ErrorKind::InvalidInput,
    )?;
    client_a
        .lock("x")
        .max_hold(Duration::MAX)
        .await?
        .release()
        .await?;

    let one_nanosecond = Duration::from_nanos(1);
    client_a
        .lock("x")
        .min_hold(one_nanosecond)
        .await?
        .release()
        .await?;
    client_a.lock("x").await?.detach(one_nanosecond).await?;
    let timeout = client_b.guarantees().expiry_slack + SHORT_TIMEOUT;
    drop(with_timeout(timeout, "the linger to expire", client_b.lock("x")).await??);
    expect_success(client_a.lock("x")).await.map(drop)
}
