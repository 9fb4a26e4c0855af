//! Waiters are notified in FIFO order, and receive a valid guard.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::{future::try_join_all, poll};
use leasehold_core::{Error, Guard};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::{
    checker::ExclusionChecker,
    exclusion::lock_repeatedly,
    support::{
        OBSERVATION_PERIOD, STALL_ALLOWANCE, Waiter, check, check_eq, expect_success, is_locked,
        spawn_task,
    },
};
use crate::{
    case::Case,
    cases,
    client::Client,
    context::Context,
    wait::{WAIT_TIMEOUT, wait_until, with_timeout},
};

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        release_concurrent_with_enqueue_notifies_the_waiter,
        release_during_a_reconnect_notifies_the_waiter,
        waiter_is_notified_after_a_connection_reset,
        waiter_is_granted_without_a_notification,
        long_wait_returns_a_valid_guard,
        waiter_with_an_expired_claim_is_enqueued_again,
        clients_are_granted_in_fifo_order,
        tasks_of_one_client_are_granted_in_fifo_order,
        fair_waiters_keep_fifo_order_across_renewals,
        try_lock_does_not_bypass_the_queue,
        local_hand_off_does_not_starve_other_clients,
    ]
}

/// Records the order in which waiters are granted.
#[derive(Clone, Default)]
struct GrantLog(Arc<Mutex<Vec<usize>>>);

impl GrantLog {
    /// Awaits `request`, records `waiter_index`, and releases the lock.
    fn record_grant<R>(
        &self,
        waiter_index: usize,
        request: R,
    ) -> impl Future<Output = Result<(), Error>> + use<R>
    where
        R: IntoFuture<Output = Result<Guard, Error>>,
    {
        let (grant_log, request) = (self.clone(), request.into_future());
        async move {
            let guard = request.await?;
            grant_log.0.lock().push(waiter_index);
            guard.release().await
        }
    }

    fn check_fifo_order(&self, expected_count: usize) -> Result<()> {
        check_eq!(*self.0.lock(), Vec::from_iter(0..expected_count));
        Ok(())
    }
}

async fn release_concurrent_with_enqueue_notifies_the_waiter(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let client_a = cx.client().await?;
    for _ in 0..3 {
        // A new client has not yet set up its notification channel.
        let client_b = cx.client().await?;
        for delay_step in 0..8 {
            let guard = client_a.lock("x").await?;
            let waiter = spawn_task(client_b.lock("x"));
            if delay_step > 0 {
                sleep(Duration::from_millis(delay_step / 2)).await;
            }
            guard.release().await?;
            expect_success(waiter).await??.release().await?;
        }
    }
    Ok(())
}

async fn release_during_a_reconnect_notifies_the_waiter(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (client_a, (client_b, proxies)) = (cx.client().await?, cx.proxied_client().await?);
    let guard = client_a.lock("x").await?;
    let waiter = Waiter::enqueue(&client_b, client_b.lock("x")).await?;
    check!(waiter.is_still_waiting().await);
    proxies.reject_connections();
    guard.release().await?;
    sleep(OBSERVATION_PERIOD).await;
    proxies.clear_faults();
    waiter.wait_for_grant().await.map(drop)
}

async fn waiter_is_notified_after_a_connection_reset(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (client_a, (client_b, proxies)) = (cx.client().await?, cx.proxied_client().await?);
    let guard = client_a.lock("x").await?;
    let waiter = Waiter::enqueue(&client_b, client_b.lock("x")).await?;
    proxies.reset();
    drop(client_b.lock("reconnected").await?);
    check!(waiter.is_still_waiting().await);
    guard.release().await?;
    waiter.wait_for_grant().await.map(drop)
}

async fn waiter_is_granted_without_a_notification(cx: Context) -> Result<()> {
    let (client_a, client_b) = (
        cx.client().await?,
        cx.create_client_without_notifications().await?,
    );
    let guard = client_a.lock("x").await?;
    let waiter = Waiter::enqueue(&client_b, client_b.lock("x")).await?;
    guard.release().await?;
    let heartbeat_interval = client_b.ttl() / 3;
    with_timeout(
        heartbeat_interval + STALL_ALLOWANCE,
        "the grant to the waiter",
        waiter.wait_for_result(),
    )
    .await?
    .map(drop)
}

async fn long_wait_returns_a_valid_guard(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.clients().await?;
    let ttl = client_b.ttl();
    let first = client_a.lock("x").await?;
    let waiter = Waiter::enqueue(&client_b, client_b.lock("x")).await?;
    sleep(3 * ttl).await;
    first.release().await?;
    let second = waiter.wait_for_grant().await?;
    // Two thirds of the ttl remain just before a heartbeat. The lower bound allows for a stall.
    let valid_for = second.valid_for();
    check!(
        (ttl / 3..ttl).contains(&valid_for),
        "valid_for={valid_for:?} is not between a third of ttl={ttl:?} and the ttl"
    );
    check!(
        client_b.enqueue_count() == 1,
        "the waiter's claim expired and was enqueued again"
    );
    Ok(second.release().await?)
}

async fn waiter_with_an_expired_claim_is_enqueued_again(cx: Context) -> Result<()> {
    let ([client_a, client_c], (client_b, proxies)) =
        (cx.clients().await?, cx.proxied_client().await?);
    let checker = ExclusionChecker::default();
    let first = client_a.lock("x").await?;
    checker.record_exclusive(&first)?;
    let partitioned_waiter =
        Waiter::enqueue(&client_b, client_b.lock("x").timeout(WAIT_TIMEOUT)).await?;
    let next_waiter = Waiter::enqueue(&client_c, client_c.lock("x")).await?;
    // The grant from this release reaches the waiter only after its claim has expired.
    proxies.blackhole();
    sleep(client_b.ttl()).await;
    first.release().await?;
    let timeout = client_b.expiry() + STALL_ALLOWANCE;
    let second = with_timeout(
        timeout,
        "the claim to expire",
        next_waiter.wait_for_result(),
    )
    .await??;
    checker.record_exclusive(&second)?;

    proxies.clear_faults();
    client_b.wait_for_enqueued(2).await?;
    check!(
        partitioned_waiter.is_still_waiting().await,
        "the waiter was granted with an expired claim"
    );
    second.release().await?;
    let third = partitioned_waiter.wait_for_grant().await?;
    checker.record_exclusive(&third)?;
    check!(third.is_held() && is_locked(&client_a, "x").await?);
    Ok(())
}

async fn clients_are_granted_in_fifo_order(cx: Context) -> Result<()> {
    let ([client_a, other_clients @ ..], grant_log) = (
        cx.with_long_ttl().clients::<6>().await?,
        GrantLog::default(),
    );
    let guard = client_a.lock("x").await?;
    let mut waiters = Vec::new();
    for (index, client) in other_clients.iter().enumerate() {
        waiters
            .push(Waiter::enqueue(client, grant_log.record_grant(index, client.lock("x"))).await?);
    }
    guard.release().await?;
    expect_success(try_join_all(
        waiters.into_iter().map(Waiter::wait_for_result),
    ))
    .await?;
    grant_log.check_fifo_order(other_clients.len())
}

async fn tasks_of_one_client_are_granted_in_fifo_order(cx: Context) -> Result<()> {
    let ([client_a, client_b], grant_log) =
        (cx.with_long_ttl().clients().await?, GrantLog::default());
    let guard = client_a.lock("x").await?;
    let mut tasks = Vec::new();
    for index in 0..300 {
        let mut task = Box::pin(grant_log.record_grant(index, client_b.lock("x")));
        check!(poll!(&mut task).is_pending());
        tasks.push(task);
    }
    // The tasks are now polled in reverse, so that only the queue can produce the expected order.
    let combined_task = spawn_task(try_join_all(tasks.into_iter().rev()));
    guard.release().await?;
    combined_task.await??;
    grant_log.check_fifo_order(300)
}

async fn fair_waiters_keep_fifo_order_across_renewals(cx: Context) -> Result<()> {
    const WAITER_COUNT: usize = 100;
    let ([client_a, other_clients @ ..], grant_log) =
        (cx.clients::<4>().await?, GrantLog::default());
    let guard = client_a.lock("x").await?;
    let mut waiters = Vec::new();
    for (index, client) in other_clients.iter().cycle().take(WAITER_COUNT).enumerate() {
        waiters.push(
            Waiter::enqueue(
                client,
                grant_log.record_grant(index, client.lock("x").fair()),
            )
            .await?,
        );
    }
    sleep(2 * client_a.ttl()).await;
    guard.release().await?;
    try_join_all(waiters.into_iter().map(Waiter::wait_for_result)).await?;
    let requeue_count = other_clients
        .iter()
        .map(Client::enqueue_count)
        .sum::<usize>()
        - WAITER_COUNT;
    check!(
        requeue_count == 0,
        "{requeue_count} claims of connected waiters expired and were enqueued again"
    );
    grant_log.check_fifo_order(WAITER_COUNT)
}

async fn try_lock_does_not_bypass_the_queue(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (client_a, (client_b, proxies)) = (cx.client().await?, cx.proxied_client().await?);
    let guard = client_a.lock("x").await?;
    let waiter = Waiter::enqueue(&client_b, client_b.lock("x")).await?;
    proxies.blackhole();
    guard.release().await?;
    check!(is_locked(&client_a, "x").await?);
    proxies.clear_faults();
    waiter.wait_for_grant().await.map(drop)
}

async fn local_hand_off_does_not_starve_other_clients(cx: Context) -> Result<()> {
    let ([client_a, client_b], checker) = (
        cx.with_long_ttl().clients().await?,
        ExclusionChecker::default(),
    );
    let spawn_lock_loop = |_| {
        spawn_task(lock_repeatedly(
            client_a.clone(),
            checker.clone(),
            usize::MAX,
        ))
    };
    let lock_tasks: Vec<_> = (0..8).map(spawn_lock_loop).collect();
    wait_until("the tasks to start", || async {
        check!(checker.hold_count() > 8);
        Ok(())
    })
    .await?;
    for _ in 0..3 {
        expect_success(lock_repeatedly(client_b.clone(), checker.clone(), 1)).await?;
    }
    match lock_tasks.into_iter().find(|task| task.is_finished()) {
        Some(failed_task) => failed_task.await?,
        None => Ok(()),
    }
}
