//! Read-write locks and semaphores.

use std::time::Duration;

use anyhow::Result;
use futures_util::{future::try_join_all, poll};
use leasehold_core::ErrorKind;
use tokio::time::sleep;

use super::{
    checker::ExclusionChecker,
    support::{
        OBSERVATION_PERIOD, STALL_ALLOWANCE, Waiter, check, check_eq, expect_error, expect_success,
        is_locked, join_tasks, spawn_task,
    },
};
use crate::{case::Case, cases, client::Client, context::Context, wait::with_timeout};

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        readers_behind_a_writer_are_granted_together,
        readers_and_writers_are_granted_in_fifo_order,
        continuous_readers_do_not_starve_a_writer,
        downgrade_grants_readers_and_blocks_writers,
        downgrade_prevents_hand_off_to_a_local_writer,
        each_reader_has_its_own_lease,
        each_permit_has_its_own_lease,
        semaphore_grants_exactly_its_limit,
        weighted_permits_never_exceed_the_limit,
        small_request_waits_behind_a_large_request,
        out_of_range_permits_are_invalid_input,
    ]
}

async fn readers_behind_a_writer_are_granted_together(cx: Context) -> Result<()> {
    let ([client_a, other_clients @ ..], checker) = (
        cx.with_long_ttl().clients::<4>().await?,
        ExclusionChecker::default(),
    );
    let writer = client_a.lock("x").await?;
    checker.record_exclusive(&writer)?;
    check!(other_clients[0].read("x").try_acquire().await?.is_none());
    let waiters = try_join_all(
        other_clients
            .iter()
            .map(|client| Waiter::enqueue(client, client.read("x"))),
    )
    .await?;
    writer.release().await?;

    let readers = try_join_all(waiters.into_iter().map(Waiter::wait_for_grant)).await?;
    for reader in &readers {
        check!(reader.is_held());
        checker.record_hold(reader, ExclusionChecker::READER_WEIGHT)?;
    }
    for reader in readers {
        check!(is_locked(&client_a, "x").await?);
        reader.release().await?;
    }
    checker.record_exclusive(&*expect_success(client_a.lock("x")).await?)
}

async fn readers_and_writers_are_granted_in_fifo_order(cx: Context) -> Result<()> {
    let [client_a, client_b, client_c] = cx.with_long_ttl().clients().await?;
    let early_reader = client_c.read("x").await?;
    let first_writer = Waiter::enqueue(&client_a, client_a.lock("x")).await?;
    check!(
        client_c.read("x").try_acquire().await?.is_none(),
        "a reader was granted ahead of a waiting writer"
    );
    let reader = Waiter::enqueue(&client_b, client_b.read("x")).await?;
    let last_writer = Waiter::enqueue(&client_c, client_c.lock("x")).await?;

    early_reader.release().await?;
    let first_writer = first_writer.wait_for_grant().await?;
    check!(reader.is_still_waiting().await);
    first_writer.release().await?;
    let reader = reader.wait_for_grant().await?;
    check!(last_writer.is_still_waiting().await);
    reader.release().await?;
    last_writer.wait_for_grant().await.map(drop)
}

async fn continuous_readers_do_not_starve_a_writer(cx: Context) -> Result<()> {
    let ([client_a, client_b], checker) = (
        cx.with_long_ttl().clients().await?,
        ExclusionChecker::default(),
    );
    // Each read guard is dropped only after the next attempt, so the lock always has a reader.
    let mut read_guard = Some(client_a.read("x").await?);
    let writer = spawn_task(client_b.lock("x"));
    expect_success(async {
        while let Some(_previous_guard) = read_guard.take() {
            read_guard = client_a.read("x").try_acquire().await?;
            read_guard
                .as_ref()
                .map(|guard| checker.record_hold(guard, ExclusionChecker::READER_WEIGHT))
                .transpose()?;
        }
        checker.record_exclusive(&*writer.await??)
    })
    .await
}

async fn downgrade_grants_readers_and_blocks_writers(cx: Context) -> Result<()> {
    let [client_a, client_b, client_c] = cx.with_long_ttl().clients().await?;
    let mut guard = client_a.lock("x").await?;
    let exclusive_hold = guard.clone();
    let reader = Waiter::enqueue(&client_b, client_b.read("x")).await?;
    let writer = Waiter::enqueue(&client_c, client_c.lock("x")).await?;

    guard.downgrade().await?;
    check!(guard.is_held() && !exclusive_hold.is_held());
    reader.wait_for_grant().await?.release().await?;
    check!(writer.is_still_waiting().await, "two holders");
    let token = guard.token();
    guard.release().await?;
    check!(writer.wait_for_grant().await?.token() > token);
    Ok(())
}

/// After the downgrade the claim is shared, so it cannot be handed off to a local writer.
async fn downgrade_prevents_hand_off_to_a_local_writer(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let mut guard = client_a.lock("x").await?;
    let reader = Waiter::enqueue(&client_b, client_b.read("x")).await?;
    let mut writer = client_a.lock("x").into_future();
    check!(poll!(&mut writer).is_pending());
    let writer = spawn_task(writer);

    guard.downgrade().await?;
    let reader = reader.wait_for_grant().await?;
    guard.release().await?;
    sleep(OBSERVATION_PERIOD).await;
    check!(!writer.is_finished(), "two holders");
    reader.release().await?;
    Ok(expect_success(writer).await?.map(drop)?)
}

async fn each_reader_has_its_own_lease(cx: Context) -> Result<()> {
    let ((partitioned_client, proxies), [connected_client, client_b]) =
        (cx.proxied_client().await?, cx.clients().await?);
    let (_expired_guard, renewed_guard) = (
        partitioned_client.read("x").await?,
        connected_client.read("x").await?,
    );
    let writer = Waiter::enqueue(&client_b, client_b.lock("x")).await?;
    proxies.reject_connections();
    sleep(client_b.expiry() + STALL_ALLOWANCE).await;
    check!(writer.is_still_waiting().await && renewed_guard.is_held());
    renewed_guard.release().await?;
    with_timeout(
        STALL_ALLOWANCE,
        "the grant to the writer",
        writer.wait_for_result(),
    )
    .await?
    .map(drop)
}

async fn each_permit_has_its_own_lease(cx: Context) -> Result<()> {
    let ((partitioned_client, proxies), [connected_client, client_b]) =
        (cx.proxied_client().await?, cx.clients().await?);
    let (renewed_guard, expired_guard) = (
        connected_client.semaphore("x", 2).await?,
        partitioned_client.semaphore("x", 2).await?,
    );
    let waiter = Waiter::enqueue(&client_b, client_b.semaphore("x", 2)).await?;
    proxies.reject_connections();
    let timeout = client_b.expiry() + STALL_ALLOWANCE;
    let _next_guard =
        with_timeout(timeout, "the permit to expire", waiter.wait_for_result()).await??;
    check!(renewed_guard.is_held() && !expired_guard.is_held());
    check!(client_b.semaphore("x", 2).try_acquire().await?.is_none());
    Ok(())
}

async fn semaphore_grants_exactly_its_limit(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let three_permits = client_a.semaphore("x", 5).permits(3).await?;
    let _fourth_permit = expect_success(client_b.semaphore("x", 5)).await?;
    check!(
        client_b
            .semaphore("x", 5)
            .permits(2)
            .try_acquire()
            .await?
            .is_none()
    );
    let _fifth_permit = expect_success(client_a.semaphore("x", 5)).await?;
    let waiters = [
        Waiter::enqueue(&client_b, client_b.semaphore("x", 5).permits(2)).await?,
        Waiter::enqueue(&client_a, client_a.semaphore("x", 5)).await?,
    ];
    let excess_waiter = Waiter::enqueue(&client_b, client_b.semaphore("x", 5)).await?;
    check!(waiters[0].is_still_waiting().await);
    three_permits.release().await?;
    let _guards = try_join_all(waiters.map(Waiter::wait_for_grant)).await?;
    check!(excess_waiter.is_still_waiting().await);
    Ok(())
}

async fn weighted_permits_never_exceed_the_limit(cx: Context) -> Result<()> {
    const LIMIT: u32 = 5;
    let (clients, checker) = (
        cx.with_long_ttl().clients::<3>().await?,
        ExclusionChecker::default(),
    );
    let acquire_repeatedly = |client: Client, checker: ExclusionChecker, permits| async move {
        for _ in 0..10 {
            let guard = client.semaphore("x", LIMIT).permits(permits).await?;
            checker.record_hold(&guard, permits * ExclusionChecker::EXCLUSIVE_WEIGHT / LIMIT)?;
            sleep(Duration::from_millis(5)).await;
            guard.release().await?;
        }
        Ok(())
    };
    let tasks = clients.iter().cycle().zip([1, 1, 1, 1, 2, 2, 3, 5]);
    join_tasks(tasks.map(|(client, permits)| {
        spawn_task(acquire_repeatedly(client.clone(), checker.clone(), permits))
    }))
    .await?;
    check_eq!(checker.hold_count(), 80);
    Ok(())
}

async fn small_request_waits_behind_a_large_request(cx: Context) -> Result<()> {
    let [client_a, client_b, client_c] = cx.with_long_ttl().clients().await?;
    let one_permit = client_a.semaphore("x", 3).await?;
    let large_request = Waiter::enqueue(&client_b, client_b.semaphore("x", 3).permits(3)).await?;
    let small_request = Waiter::enqueue(&client_c, client_c.semaphore("x", 3)).await?;
    check!(small_request.is_still_waiting().await);
    one_permit.release().await?;
    large_request.wait_for_grant().await?.release().await?;
    small_request.wait_for_grant().await.map(drop)
}

async fn out_of_range_permits_are_invalid_input(cx: Context) -> Result<()> {
    let client_a = cx.client().await?;
    for (permits, permit_limit) in [(4, 3), (0, 3), (1, 0)] {
        expect_error(
            client_a.semaphore("x", permit_limit).permits(permits).await,
            ErrorKind::InvalidInput,
        )?;
    }
    check_eq!(client_a.enqueue_count(), 0);
    Ok(())
}
