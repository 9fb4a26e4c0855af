//! A client keeps working while the application blocks a runtime, shuts one down, or stops polling
//! a future.

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::{MaybeDone, maybe_done, poll_immediate, try_join_all};
use leasehold_core::{
    Locks,
    backend::{Scheduling, Share},
};
use tokio::{sync::oneshot, time::sleep};

use super::{
    direct::{build_claim, expect_held},
    support::{
        OBSERVATION_PERIOD, SHORT_TIMEOUT, Waiter, api_cases, check, expect_success, is_locked,
    },
    work::{RunningWork, Work, run_on_new_runtime, run_on_new_worker},
};
use crate::{
    api::{Api, WorkMethod},
    case::Case,
    cases,
    client::Client,
    context::Context,
    skip::Skip,
};

/// A future is parked after each number of polls up to this one.
const MAX_POLL_COUNT: usize = 4;

pub(super) fn list_cases() -> Vec<Case> {
    let mut cases = api_cases![
        hold_survives_a_blocked_worker_thread,
        hold_survives_a_blocked_current_thread_runtime,
        dropped_guard_is_released_while_its_runtime_is_blocked,
        hold_outlives_the_runtimes_of_its_client,
        successive_runtimes_wait_for_one_name,
        parked_acquire_does_not_block_other_names,
        parked_release_does_not_block_other_names,
    ];
    cases.extend(cases![
        waiter_is_granted_after_the_runtime_of_an_earlier_waiter_shuts_down,
        backend_can_be_called_from_short_lived_runtimes,
    ]);
    cases
}

/// Creates a client, or skips the case if the backend depends on the caller's runtime.
async fn create_background_client(cx: &Context) -> Result<Client> {
    let backend = cx.backend().await?;
    let scheduling = backend.scheduling();
    backend.close().await;
    if scheduling == Scheduling::Caller {
        bail!(Skip::NotApplicable(
            "the backend runs on the caller's runtime"
        ));
    }
    cx.client().await
}

/// Creates a client on a runtime that has shut down when this returns.
async fn create_client_on_new_runtime(cx: &Context) -> Result<Client> {
    let cx = cx.clone();
    run_on_new_runtime(async move { cx.client().await }).await
}

/// Creates a client on the current runtime, and runs `work` under the lock `x`.
async fn connect_and_run(
    cx: Context,
    api: Api,
    work: Work,
) -> Result<leasehold_core::Result<bool>> {
    let request = api.wrap_client(&*cx.client().await?)?.lock("x");
    Ok(request.run_work(WorkMethod::Run, work).await)
}

async fn check_hold_outlasts_the_ttl(work: RunningWork, contender: &Client) -> Result<()> {
    sleep(contender.expiry() + OBSERVATION_PERIOD).await;
    check!(work.hold.is_held(), "the hold was not renewed");
    check!(is_locked(contender, "x").await?, "two holders");
    check!(work.finish().await??);
    Ok(())
}

async fn hold_survives_a_blocked_worker_thread(cx: Context, api: Api) -> Result<()> {
    let contender = create_background_client(&cx).await?;
    let spawn_call = |work| run_on_new_worker(connect_and_run(cx, api, work));
    check_hold_outlasts_the_ttl(RunningWork::start_with(spawn_call).await?, &contender).await
}

async fn hold_survives_a_blocked_current_thread_runtime(cx: Context, api: Api) -> Result<()> {
    let contender = create_background_client(&cx).await?;
    let spawn_call = |work| run_on_new_runtime(connect_and_run(cx, api, work));
    check_hold_outlasts_the_ttl(RunningWork::start_with(spawn_call).await?, &contender).await
}

async fn dropped_guard_is_released_while_its_runtime_is_blocked(
    cx: Context,
    api: Api,
) -> Result<()> {
    let cx = cx.with_long_ttl();
    let contender = create_background_client(&cx).await?;
    let drop_guard_and_block = |work: Work| {
        run_on_new_runtime(async move {
            let client = api.wrap_client(&*cx.client().await?)?;
            let hold = client.lock("x").acquire().await?.clone();
            work(hold);
            Ok(Ok(true))
        })
    };
    let work = RunningWork::start_with(drop_guard_and_block).await?;
    expect_success(contender.lock("x")).await?.release().await?;
    check!(work.finish().await??);
    Ok(())
}

async fn hold_outlives_the_runtimes_of_its_client(cx: Context, api: Api) -> Result<()> {
    let contender = create_background_client(&cx).await?;
    let client = api.wrap_client(&*create_client_on_new_runtime(&cx).await?)?;
    let guard = run_on_new_runtime({
        let request = client.lock("x");
        async { Ok(request.acquire().await?) }
    })
    .await?;
    for index in 0..5 {
        // A zero timeout prevents retries from hiding a broken connection.
        let request = client.lock(&index.to_string()).timeout(Duration::ZERO);
        check!(
            run_on_new_runtime(async { Ok(request.run_work(WorkMethod::Run, drop).await?) })
                .await?
        );
    }
    sleep(contender.expiry() + OBSERVATION_PERIOD).await;
    check!(guard.is_held(), "the hold was not renewed");
    check!(is_locked(&contender, "x").await?, "two holders");
    run_on_new_runtime(async { Ok(guard.release().await?) }).await?;
    check!(!is_locked(&contender, "x").await?);
    Ok(())
}

async fn successive_runtimes_wait_for_one_name(cx: Context, api: Api) -> Result<()> {
    let cx = cx.with_long_ttl();
    let holder = create_background_client(&cx).await?;
    let client = create_client_on_new_runtime(&cx).await?;
    for _ in 0..3 {
        let guard = holder.lock("x").await?;
        let expected_count = client.enqueue_count() + 1;
        let request = api.wrap_client(&client)?.lock("x");
        let waiter =
            run_on_new_runtime(async { Ok(request.run_work(WorkMethod::Run, drop).await?) });
        client.wait_for_enqueued(expected_count).await?;
        guard.release().await?;
        check!(expect_success(waiter).await?);
    }
    Ok(())
}

/// A backend may share one watch among the waiters of a name, which the first waiter starts.
async fn waiter_is_granted_after_the_runtime_of_an_earlier_waiter_shuts_down(
    cx: Context,
) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (holder, client) = (create_background_client(&cx).await?, cx.client().await?);
    let guard = holder.lock("x").await?;
    let (shutdown_sender, shutdown_receiver) = oneshot::channel::<()>();
    let first_request = client.lock("x").fair();
    let first_runtime = run_on_new_runtime(async {
        tokio::spawn(first_request.into_future());
        let _ = shutdown_receiver.await;
        Ok(())
    });
    client.wait_for_enqueued(1).await?;
    let second_waiter = Waiter::enqueue(&client, client.lock("x").fair()).await?;
    drop(shutdown_sender);
    first_runtime.await?;
    check!(second_waiter.is_still_waiting().await, "two holders");
    guard.release().await?;
    second_waiter.wait_for_grant().await.map(drop)
}

/// The calls are concurrent, so that a pool opens connections during them.
async fn backend_can_be_called_from_short_lived_runtimes(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let backend = run_on_new_runtime({
        let cx = cx.clone();
        async move { cx.backend().await }
    })
    .await?;
    for round in 0..4 {
        let claims = (0..8)
            .map(|index| build_claim(&cx, &format!("{round}-{index}"), Share::EXCLUSIVE))
            .collect::<Result<Vec<_>>>()?;
        let backend = backend.clone();
        expect_success(run_on_new_runtime(async move {
            let mut calls = Vec::new();
            for claim in &claims {
                calls.push(async {
                    expect_held(backend.acquire(claim).await?)?;
                    expect_held(backend.renew(claim).await?)?;
                    check!(backend.release(claim, Duration::ZERO).await?);
                    Ok(())
                });
            }
            try_join_all(calls).await
        }))
        .await?;
    }
    Ok(())
}

/// Polls `future` up to `poll_count` times, and checks that each of `clients` can lock another name
/// before it is polled again. Then returns the output of `future`.
async fn check_parked_future<T>(
    future: impl Future<Output = leasehold_core::Result<T>>,
    poll_count: usize,
    clients: [&Locks; 2],
    api: Api,
) -> Result<T> {
    let mut future = std::pin::pin!(maybe_done(future));
    for _ in 0..poll_count {
        poll_immediate(&mut future).await;
        sleep(Duration::from_millis(5)).await;
    }
    for client in clients {
        let request = api.wrap_client(client)?.lock("b").timeout(SHORT_TIMEOUT);
        request.acquire().await?.release().await?;
    }
    expect_success(async {
        future.as_mut().await;
        MaybeDone::take_output(future).expect("the future has completed")
    })
    .await
}

async fn parked_acquire_does_not_block_other_names(cx: Context, api: Api) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    for poll_count in 1..=MAX_POLL_COUNT {
        let acquire = client_a.lock("a").into_future();
        let guard = check_parked_future(acquire, poll_count, [&client_a, &client_b], api).await?;
        guard.release().await?;
    }
    Ok(())
}

async fn parked_release_does_not_block_other_names(cx: Context, api: Api) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    for poll_count in 1..=MAX_POLL_COUNT {
        let release = client_a.lock("a").await?.release();
        check_parked_future(release, poll_count, [&client_a, &client_b], api).await?;
    }
    Ok(())
}
