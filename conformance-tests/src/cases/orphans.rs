//! A cancelled or failed request leaves no orphaned claim.
//!
//! The clients use a long ttl, so an orphan blocks the next request instead of expiring.

use std::{future::poll_fn, panic::resume_unwind, pin::pin, task::Poll, thread, time::Duration};

use anyhow::Result;
use futures_util::future::join_all;
use leasehold_core::ErrorKind;
use tokio::{runtime::Runtime, task::spawn_blocking, time::sleep};

use super::support::{
    OBSERVATION_PERIOD, RESPONSE_ALLOWANCE, SHORT_TIMEOUT, STALL_ALLOWANCE, Waiter, check,
    check_eq, expect_error, expect_success, is_locked, spawn_task,
};
use crate::{case::Case, cases, client::Client, context::Context, wait::with_timeout};

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        acquire_is_cancel_safe,
        release_is_cancel_safe,
        dropped_waiter_is_dequeued,
        panic_or_abort_releases_the_lock,
        grant_received_after_the_timeout_is_released,
        acquire_delivered_after_the_timeout_is_released,
        dropped_acquire_reply_creates_one_claim,
        dropped_release_reply_is_not_reported_as_loss,
        release_is_retried_after_an_outage,
        timed_out_requests_do_not_block_the_queue,
        guard_dropped_outside_a_runtime_is_released,
        guard_dropped_with_its_runtime_expires,
    ]
}

/// Checks that `other_client` can acquire `x`, and that `client` has released all its claims.
async fn check_no_orphans(client: &Client, other_client: &Client) -> Result<()> {
    expect_success(other_client.lock("x"))
        .await?
        .release()
        .await?;
    client.wait_for_releases(SHORT_TIMEOUT).await
}

/// Polls `future` `poll_count` times and then drops it: immediately, or at its next wake if
/// `waits_for_wake` is true. Returns true if `future` completed first.
async fn poll_and_drop(poll_count: usize, waits_for_wake: bool, future: impl IntoFuture) -> bool {
    let (mut future, mut remaining_polls) = (pin!(future.into_future()), poll_count);
    poll_fn(|context| {
        if remaining_polls == 0 {
            return Poll::Ready(false);
        }
        remaining_polls -= 1;
        match future.as_mut().poll(context) {
            Poll::Ready(_) => Poll::Ready(true),
            Poll::Pending if remaining_polls == 0 && !waits_for_wake => Poll::Ready(false),
            Poll::Pending => Poll::Pending,
        }
    })
    .await
}

async fn acquire_is_cancel_safe(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    for (is_fair, waits_for_wake) in [(false, false), (false, true), (true, false), (true, true)] {
        for poll_count in 0.. {
            let request = if is_fair {
                client_a.lock("x").fair()
            } else {
                client_a.lock("x")
            };
            let is_complete = poll_and_drop(poll_count, waits_for_wake, request).await;
            check_no_orphans(&client_a, &client_b).await?;
            if is_complete {
                break;
            }
        }
    }
    Ok(())
}

async fn release_is_cancel_safe(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    for waits_for_wake in [false, true] {
        for poll_count in 0.. {
            let is_complete = poll_and_drop(
                poll_count,
                waits_for_wake,
                client_a.lock("x").await?.release(),
            )
            .await;
            check_no_orphans(&client_a, &client_b).await?;
            if is_complete {
                break;
            }
        }
    }
    Ok(())
}

async fn dropped_waiter_is_dequeued(cx: Context) -> Result<()> {
    let [client_a, client_b, client_c] = cx.with_long_ttl().clients().await?;
    let guard = client_a.lock("x").await?;
    let cancelled_waiter = Waiter::enqueue(&client_b, client_b.lock("x")).await?;
    let remaining_waiter = Waiter::enqueue(&client_c, client_c.lock("x")).await?;
    drop(cancelled_waiter);
    client_b.wait_for_releases(SHORT_TIMEOUT).await?;
    check!(remaining_waiter.is_still_waiting().await, "two holders");
    guard.release().await?;
    remaining_waiter.wait_for_grant().await.map(drop)
}

async fn panic_or_abort_releases_the_lock(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let panic_in_hold = |_hold| async { resume_unwind(Box::new("intentional panic")) as () };
    check!(
        spawn_task(client_a.lock("x").run(panic_in_hold))
            .await
            .is_err_and(|error| error.is_panic())
    );
    check_no_orphans(&client_a, &client_b).await?;

    drop(
        Waiter::enqueue(
            &client_a,
            client_a.lock("x").run(|_hold| std::future::pending::<()>()),
        )
        .await?,
    );
    check_no_orphans(&client_a, &client_b).await
}

async fn grant_received_after_the_timeout_is_released(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let ((client_a, proxies), client_b) = (cx.proxied_client().await?, cx.client().await?);
    client_a.lock("x").await?.release().await?;
    proxies.pause_replies();
    expect_error(
        client_a.lock("x").timeout(OBSERVATION_PERIOD).await,
        ErrorKind::Unavailable,
    )?;
    proxies.clear_faults();
    client_a.wait_for_releases(SHORT_TIMEOUT).await?;
    check_no_orphans(&client_a, &client_b).await
}

async fn acquire_delivered_after_the_timeout_is_released(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let ((client_a, proxies), client_b) = (cx.proxied_client().await?, cx.client().await?);
    client_a.lock("x").await?.release().await?;
    let delay = RESPONSE_ALLOWANCE + STALL_ALLOWANCE;
    proxies.delay_requests(delay);
    expect_error(
        client_a.lock("x").timeout(OBSERVATION_PERIOD).await,
        ErrorKind::Unavailable,
    )?;
    // A release that does not wait for the delayed acquire would now arrive before it.
    proxies.clear_faults();
    sleep(delay).await;
    client_a.wait_for_releases(SHORT_TIMEOUT).await?;
    check_no_orphans(&client_a, &client_b).await
}

/// An acquire may need several requests, so the case drops the reply to each of the first four.
async fn dropped_acquire_reply_creates_one_claim(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let ((client_a, proxies), client_b) = (cx.proxied_client().await?, cx.client().await?);
    client_a.lock("x").await?.release().await?;
    for skip_count in 0..4 {
        proxies.drop_reply_after(skip_count);
        let guard = expect_success(client_a.lock("x")).await?;
        proxies.clear_faults();
        check!(is_locked(&client_b, "x").await?);
        guard.release().await?;
        check_no_orphans(&client_a, &client_b).await?;
    }
    check!(proxies.dropped_replies() > 0);
    check_eq!(client_a.enqueue_count(), 5);
    Ok(())
}

async fn dropped_release_reply_is_not_reported_as_loss(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let ((client_a, proxies), client_b) = (cx.proxied_client().await?, cx.client().await?);
    for skip_count in 0..4 {
        let guard = client_a.lock("x").await?;
        proxies.drop_reply_after(skip_count);
        expect_success(guard.release()).await?;
        proxies.clear_faults();
        check_no_orphans(&client_a, &client_b).await?;
    }
    check!(proxies.dropped_replies() > 0);
    Ok(())
}

async fn release_is_retried_after_an_outage(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let ((client_a, proxies), client_b) = (cx.proxied_client().await?, cx.client().await?);
    let guard = client_a.lock("x").await?;
    proxies.reject_connections();
    drop(guard);
    sleep(OBSERVATION_PERIOD).await;
    check!(
        is_locked(&client_b, "x").await?,
        "the release bypassed the fault proxy"
    );
    proxies.clear_faults();
    check_no_orphans(&client_a, &client_b).await
}

async fn timed_out_requests_do_not_block_the_queue(cx: Context) -> Result<()> {
    let [client_a, client_b, new_client] = cx.with_long_ttl().clients().await?;
    let guard = client_a.lock("x").await?;
    let request_with_timeout = |index: u64| {
        client_b
            .lock("x")
            .fair()
            .timeout(Duration::from_millis(5 * index))
            .into_future()
    };
    check!(
        join_all((1..=100).map(request_with_timeout))
            .await
            .iter()
            .all(Result::is_err),
        "two holders"
    );
    guard.release().await?;
    check_no_orphans(&client_b, &new_client).await
}

async fn guard_dropped_outside_a_runtime_is_released(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let guard = client_a.lock("x").await?;
    check!(thread::spawn(move || drop(guard)).join().is_ok());
    check_no_orphans(&client_a, &client_b).await
}

/// No runtime remains to send the release, so the claim must expire.
async fn guard_dropped_with_its_runtime_expires(cx: Context) -> Result<()> {
    let client_b = cx.client().await?;
    let timeout = client_b.expiry() + STALL_ALLOWANCE;
    let drop_runtime = move || {
        let runtime = Runtime::new()?;
        let client_a = runtime.block_on(cx.client())?;
        let task_guard = runtime.block_on(client_a.lock("x").into_future())?;
        let outer_guard = runtime.block_on(client_a.lock("y").into_future())?;
        runtime.spawn(async move { task_guard.lost().await });
        drop(runtime);
        drop(outer_guard);
        anyhow::Ok(())
    };
    spawn_blocking(drop_runtime).await??;
    drop(
        with_timeout(
            timeout,
            "the claims to expire",
            client_b.lock_all(["x", "y"]),
        )
        .await??,
    );
    Ok(())
}
