//! Conflicting guards are never held concurrently, and their tokens increase.

use std::time::Duration;

use anyhow::Result;
use leasehold_core::Token;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::{task::yield_now, time::sleep};

use super::{
    checker::ExclusionChecker,
    support::{Waiter, check, check_eq, expect_success, is_locked, join_tasks, spawn_task},
};
use crate::{case::Case, cases, client::Client, context::Context, wait::WAIT_TIMEOUT};

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        second_client_waits_for_the_first,
        contending_clients_are_mutually_exclusive,
        concurrent_try_locks_are_mutually_exclusive,
        tasks_of_one_client_are_mutually_exclusive,
        try_lock_waits_for_the_clients_pending_release,
        tokens_increase_across_clients,
        read_and_write_holds_are_exclusive_under_network_faults,
    ]
}

async fn second_client_waits_for_the_first(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let first = client_a.lock("x").await?;
    check!(is_locked(&client_a, "x").await? && is_locked(&client_b, "x").await?);
    check!(!is_locked(&client_b, "y").await?);
    let waiter = Waiter::enqueue(&client_b, client_b.lock("x")).await?;
    check!(waiter.is_still_waiting().await && first.is_held());

    let hold = first.clone();
    first.release().await?;
    check!(!hold.is_held());
    let second = waiter.wait_for_grant().await?;
    check!(second.is_held() && second.token() > hold.token());
    Ok(())
}

/// Acquires and releases the lock `x` `iteration_count` times, and yields once during each hold.
pub(super) async fn lock_repeatedly(
    client: Client,
    checker: ExclusionChecker,
    iteration_count: usize,
) -> Result<()> {
    for _ in 0..iteration_count {
        let guard = client.lock("x").await?;
        checker.record_exclusive(&guard)?;
        yield_now().await;
        guard.release().await?;
    }
    Ok(())
}

async fn contending_clients_are_mutually_exclusive(cx: Context) -> Result<()> {
    let (clients, checker) = (
        cx.with_long_ttl().clients::<4>().await?,
        ExclusionChecker::default(),
    );
    let tasks = clients.iter().cycle().take(12);
    join_tasks(
        tasks.map(|client| spawn_task(lock_repeatedly(client.clone(), checker.clone(), 15))),
    )
    .await?;
    check_eq!(checker.hold_count(), 12 * 15);
    Ok(())
}

async fn concurrent_try_locks_are_mutually_exclusive(cx: Context) -> Result<()> {
    let (clients, checker) = (
        cx.with_long_ttl().clients::<4>().await?,
        ExclusionChecker::default(),
    );
    let try_repeatedly = |client: Client, checker: ExclusionChecker| async move {
        while checker.hold_count() < 30 {
            let guard = client.try_lock("x").await?;
            guard
                .as_ref()
                .map(|guard| checker.record_exclusive(guard))
                .transpose()?;
            sleep(Duration::from_millis(rand::random_range(1..10))).await;
        }
        Ok(())
    };
    join_tasks(clients.map(|client| spawn_task(try_repeatedly(client, checker.clone()))))
        .await
        .map(drop)
}

/// The number of holds exceeds the 256 tokens that one ticket provides.
async fn tasks_of_one_client_are_mutually_exclusive(cx: Context) -> Result<()> {
    let ([client_a, client_b], checker) = (
        cx.with_long_ttl().clients().await?,
        ExclusionChecker::default(),
    );
    join_tasks((0..20).map(|_| spawn_task(lock_repeatedly(client_a.clone(), checker.clone(), 40))))
        .await?;
    lock_repeatedly(client_b, checker.clone(), 1).await?;
    check_eq!(checker.hold_count(), 20 * 40 + 1);
    Ok(())
}

async fn try_lock_waits_for_the_clients_pending_release(cx: Context) -> Result<()> {
    let client_a = cx.with_long_ttl().client().await?;
    for round in 0..30 {
        check!(
            client_a.try_lock("x").await?.is_some(),
            "try_lock conflicted with the client's own dropped guard in round {round}"
        );
    }
    Ok(())
}

async fn tokens_increase_across_clients(cx: Context) -> Result<()> {
    let (clients, checker) = (cx.clients::<3>().await?, ExclusionChecker::default());
    for client in clients.iter().cycle().take(30) {
        let guard = expect_success(client.lock("x")).await?;
        checker.record_exclusive(&guard)?;
        let token = guard.token();
        check_eq!(u64::try_from(i64::from(token))?, u64::from(token));
        check_eq!(token.to_string().parse::<Token>()?, token);
        guard.release().await?;
    }
    Ok(())
}

async fn read_and_write_holds_are_exclusive_under_network_faults(cx: Context) -> Result<()> {
    let checker = ExclusionChecker::default();
    let (mut client_proxies, mut tasks) = (Vec::new(), Vec::new());
    let (stop_sender, stop_receiver) = tokio::sync::watch::channel(false);
    for seed in 0..3 {
        let (client, proxies) = cx.proxied_client().await?;
        let (checker, stop_receiver) = (checker.clone(), stop_receiver.clone());
        let mut rng = StdRng::seed_from_u64(seed);
        client_proxies.push(proxies);
        tasks.push(spawn_task(async move {
            while !*stop_receiver.borrow() {
                let (request, weight) = match rng.random_range(0..3) {
                    0 => (client.lock("x"), ExclusionChecker::EXCLUSIVE_WEIGHT),
                    1 => (client.lock("x").fair(), ExclusionChecker::EXCLUSIVE_WEIGHT),
                    _ => (client.read("x"), ExclusionChecker::READER_WEIGHT),
                };
                let guard = request.timeout(WAIT_TIMEOUT).await?;
                checker.record_hold(&guard, weight)?;
                sleep(Duration::from_millis(rng.random_range(0..30))).await;
            }
            Ok(())
        }));
    }

    let mut rng = StdRng::seed_from_u64(0);
    for proxies in client_proxies.iter().cycle().take(24) {
        match rng.random_range(0..6) {
            0 => proxies.reset(),
            1 => proxies.reject_connections(),
            2 => proxies.blackhole(),
            3 => proxies.pause_replies(),
            4 => proxies.delay_requests(Duration::from_millis(100)),
            _ => proxies.drop_reply_after(rng.random_range(0..3)),
        }
        sleep(Duration::from_millis(200)).await;
        proxies.clear_faults();
    }
    stop_sender.send(true)?;
    join_tasks(tasks).await?;
    check!(
        checker.hold_count() >= 3,
        "expected at least 3 grants, actual {}",
        checker.hold_count()
    );
    Ok(())
}
