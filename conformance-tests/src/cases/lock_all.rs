//! Acquiring several names in one request.

use anyhow::{Context as _, Result};
use leasehold_core::ErrorKind;

use super::{
    checker::ExclusionChecker,
    support::{
        OBSERVATION_PERIOD, SHORT_TIMEOUT, Waiter, check, check_eq, expect_error, expect_success,
        is_locked, join_tasks, spawn_task,
    },
};
use crate::{case::Case, cases, client::Client, context::Context};

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        acquires_each_distinct_name_once,
        opposite_orders_never_deadlock,
        failure_releases_all_names,
        cancellation_releases_the_acquired_names,
    ]
}

async fn acquires_each_distinct_name_once(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let previous_token = client_b.lock("y").await?.token();
    let guards = expect_success(client_a.lock_all(["y", "x", "z", "x"])).await?;
    check_eq!(
        Vec::from_iter(guards.iter().map(|(name, _)| name.as_str())),
        ["x", "y", "z"]
    );
    check!(guards.token("y") > Some(previous_token) && guards.token("w").is_none());
    for name in ["x", "y", "z"] {
        check!(is_locked(&client_b, name).await?);
    }
    guards.release().await?;
    check!(
        client_b
            .lock_all(["x", "y", "z"])
            .try_acquire()
            .await?
            .is_some()
    );
    Ok(())
}

async fn opposite_orders_never_deadlock(cx: Context) -> Result<()> {
    const ROUND_COUNT: usize = 50;
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let checkers = [
        ("x", ExclusionChecker::default()),
        ("y", ExclusionChecker::default()),
    ];
    let spawn_lock_loop = |client: &Client, names: [&'static str; 2]| {
        let (client, checkers) = (client.clone(), checkers.clone());
        spawn_task(async move {
            for _ in 0..ROUND_COUNT {
                let guards = client.lock_all(names).await?;
                for (name, checker) in &checkers {
                    checker.record_exclusive(
                        guards
                            .get(name)
                            .context("lock_all returned no guard for a requested name")?,
                    )?;
                }
                guards.release().await?;
            }
            Ok(())
        })
    };
    let (ascending, descending) = (["x", "y"], ["y", "x"]);
    join_tasks([
        spawn_lock_loop(&client_a, ascending),
        spawn_lock_loop(&client_b, descending),
        spawn_lock_loop(&client_a, descending),
        spawn_lock_loop(&client_b, ascending),
    ])
    .await?;
    check_eq!(
        checkers.map(|(_, checker)| checker.hold_count()),
        [4 * ROUND_COUNT; 2]
    );
    Ok(())
}

async fn failure_releases_all_names(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let _conflicting_guard = client_b.lock("y").await?;
    check!(
        client_a
            .lock_all(["x", "y", "z"])
            .try_acquire()
            .await?
            .is_none()
    );
    check!(!is_locked(&client_b, "x").await? && !is_locked(&client_b, "z").await?);

    let result = client_a
        .lock_all(["x", "y", "z"])
        .timeout(5 * OBSERVATION_PERIOD)
        .await;
    expect_error(result, ErrorKind::TimedOut)?;
    drop(expect_success(client_b.lock_all(["x", "z"])).await?);
    client_a.wait_for_releases(SHORT_TIMEOUT).await
}

async fn cancellation_releases_the_acquired_names(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let _conflicting_guard = client_b.lock("y").await?;
    let waiter = Waiter::enqueue(&client_a, client_a.lock_all(["x", "y"])).await?;
    check!(waiter.is_still_waiting().await && is_locked(&client_b, "x").await?);
    drop(waiter);
    drop(expect_success(client_b.lock("x")).await?);
    client_a.wait_for_releases(SHORT_TIMEOUT).await
}
