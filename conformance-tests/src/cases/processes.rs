//! Clients in worker processes that are killed, frozen, forked, suspended or run with a skewed clock.

use std::{
    fs,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context as _, Result};
use futures_util::future::try_join_all;
use leasehold_core::Token;
use tokio::time::sleep;

use super::support::{
    OBSERVATION_PERIOD, STALL_ALLOWANCE, Waiter, api_cases, check, check_eq, expect_success,
    is_locked,
};
use crate::{
    api::Api,
    case::{Case, Need},
    cases,
    context::Context,
    counter::FileCounter,
    skip::Skip,
    supervise::{FAKETIME, Folder},
    wait::{WAIT_TIMEOUT, with_timeout},
    worker::Worker,
};

pub(super) fn list_cases() -> Vec<Case> {
    let mut cases = cases![
        concurrent_processes_lose_no_update: Need::Url,
        killed_holder_is_replaced_within_a_ttl: Need::Url,
        killed_waiters_expire_within_one_ttl: Need::Url,
        frozen_holder_detects_loss_on_resume: Need::Url,
        frozen_holder_corrupts_only_unfenced_data: Need::Url,
        close_before_exit_releases_all_claims: Need::Url,
        receipt_is_valid_in_another_process: Need::Url,
    ];
    cases.extend(api_cases![
        forked_child_drops_its_copies_without_effect: Need::Url,
        forked_child_cannot_use_its_copies: Need::Url,
        forked_child_connects_again_and_is_excluded: Need::Url,
    ]);
    let clock_cases = [
        cases![client_clock_skew_does_not_expire_claims: Need::Url],
        api_cases![suspend_past_the_ttl_ends_the_hold: Need::Url],
    ];
    cases.extend(
        clock_cases
            .into_iter()
            .flatten()
            .map(|case| case.requires_program(FAKETIME)),
    );
    cases
}

/// Acquires `x` in `worker`, and returns the token.
async fn lock_in_worker(worker: &mut Worker) -> Result<Token> {
    let response = worker.send_command("lock x").await?;
    response
        .parse()
        .with_context(|| format!("expected a token from the worker, actual {response:?}"))
}

async fn spawn_worker_with_api(
    cx: &Context,
    api: Api,
    env_vars: &[(&str, &str)],
) -> Result<Worker> {
    let mut worker = Worker::spawn(cx, env_vars).await?;
    check_eq!(
        worker.send_command(&format!("use_api {api}")).await?,
        api.to_string()
    );
    Ok(worker)
}

async fn freeze_worker(cx: &Context, worker: &Worker) -> Result<()> {
    let _write_lock = cx.store()?.block_writes().await?;
    worker.process.freeze()
}

/// Each worker reads a file and rewrites it with its token appended.
async fn concurrent_processes_lose_no_update(cx: Context) -> Result<()> {
    let (cx, directory) = (cx.with_long_ttl(), Folder::new()?);
    let token_file = directory.write("tokens", "")?;
    let append_tokens = |_| async {
        let mut worker = Worker::spawn(&cx, &[]).await?;
        check_eq!(
            worker
                .send_command(&format!("append x 25 {}", token_file.display()))
                .await?,
            "appended"
        );
        worker.shut_down().await
    };
    try_join_all((0..4).map(append_tokens)).await?;
    let tokens = fs::read_to_string(&token_file)?
        .lines()
        .map(str::parse)
        .collect::<Result<Vec<Token>, _>>()?;
    check_eq!(tokens.len(), 100);
    check!(
        tokens.is_sorted_by(|previous, next| previous < next),
        "the tokens are not strictly increasing: {tokens:?}"
    );
    Ok(())
}

async fn killed_holder_is_replaced_within_a_ttl(cx: Context) -> Result<()> {
    let (mut worker, client_b) = (Worker::spawn(&cx, &[]).await?, cx.client().await?);
    let token = lock_in_worker(&mut worker).await?;
    let waiter = Waiter::enqueue(&client_b, client_b.lock("x")).await?;
    check!(waiter.is_still_waiting().await, "two holders");
    worker.process.kill()?;
    let timeout = client_b.expiry() + STALL_ALLOWANCE;
    check!(
        with_timeout(timeout, "the next holder", waiter.wait_for_result())
            .await??
            .token()
            > token
    );
    Ok(())
}

async fn killed_waiters_expire_within_one_ttl(cx: Context) -> Result<()> {
    let (mut worker, [client_a, client_b]) = (Worker::spawn(&cx, &[]).await?, cx.clients().await?);
    let guard = client_a.lock("x").await?;
    check_eq!(worker.send_command("enqueue x 50").await?, "enqueued");
    let waiter = Waiter::enqueue(&client_b, client_b.lock("x")).await?;
    worker.process.kill()?;
    guard.release().await?;
    let timeout = client_b.expiry() + STALL_ALLOWANCE;
    with_timeout(
        timeout,
        "the grant to the remaining waiter",
        waiter.wait_for_result(),
    )
    .await?
    .map(drop)
}

async fn frozen_holder_detects_loss_on_resume(cx: Context) -> Result<()> {
    let (mut worker, [client_b, client_c]) = (Worker::spawn(&cx, &[]).await?, cx.clients().await?);
    let stale_token = lock_in_worker(&mut worker).await?;
    check_eq!(worker.send_command("is_held").await?, "true");
    freeze_worker(&cx, &worker).await?;
    let timeout = client_b.expiry() + STALL_ALLOWANCE;
    let guard = with_timeout(timeout, "the next holder", client_b.lock("x")).await??;
    check!(
        guard.token() > stale_token,
        "the new token is not greater than the frozen holder's token {stale_token}"
    );

    // The command is written before SIGCONT, so that the worker handles it immediately on resuming.
    worker.write_command("is_held").await?;
    worker.process.thaw()?;
    check_eq!(worker.read_response().await?, "false");
    check_eq!(worker.send_command("release").await?, "Lost");
    worker.shut_down().await?;
    check!(is_locked(&client_c, "x").await?);
    Ok(guard.release().await?)
}

/// Both holders increment the same initial count, and the stale holder writes last.
async fn frozen_holder_corrupts_only_unfenced_data(cx: Context) -> Result<()> {
    let (mut worker, client_b) = (Worker::spawn(&cx, &[]).await?, cx.client().await?);
    let directory = Folder::new()?;
    lock_in_worker(&mut worker).await?;
    freeze_worker(&cx, &worker).await?;
    let guard = with_timeout(
        client_b.expiry() + STALL_ALLOWANCE,
        "the next holder",
        client_b.lock("x"),
    )
    .await??;
    worker.process.thaw()?;

    for (is_fenced, expected_lost_updates) in [(true, 0), (false, 1)] {
        let path = &directory.write("counter", FileCounter::INITIAL_CONTENTS)?;
        let counter = FileCounter { path, is_fenced };
        let (initial_count, _) = counter.read_state()?;
        check!(counter.write_count(initial_count + 1, guard.token())?);
        let stale_write_command =
            format!("write {} {is_fenced} {}", initial_count + 1, path.display());
        let is_accepted: bool = worker.send_command(&stale_write_command).await?.parse()?;
        check_eq!(
            1 + u32::from(is_accepted) - counter.read_state()?.0,
            expected_lost_updates
        );
    }
    worker.shut_down().await
}

async fn close_before_exit_releases_all_claims(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (mut worker, client_b) = (Worker::spawn(&cx, &[]).await?, cx.client().await?);
    lock_in_worker(&mut worker).await?;
    check_eq!(worker.send_command("enqueue x 5").await?, "enqueued");
    worker.shut_down().await?;
    expect_success(client_b.lock("x")).await.map(drop)
}

async fn receipt_is_valid_in_another_process(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (mut worker, [client_a, client_b]) = (Worker::spawn(&cx, &[]).await?, cx.clients().await?);
    let receipt = client_a.lock("x").await?.detach(cx.settings().ttl).await?;
    client_a.close().await;
    check!(is_locked(&client_b, "x").await?);
    check_eq!(
        worker
            .send_command(&format!("release_receipt {receipt}"))
            .await?,
        "true"
    );
    check!(!is_locked(&client_b, "x").await?);
    worker.shut_down().await
}

async fn client_clock_skew_does_not_expire_claims(cx: Context) -> Result<()> {
    if !cx.has_endpoints() {
        return Err(
            Skip::NotApplicable("a store with no endpoints may use the client's clock").into(),
        );
    }
    let library_path = FAKETIME.find()?.display().to_string();
    let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
    let mut workers = Vec::new();
    for (offset, time_zone) in [("+1h", "LINT-14"), ("-1h", "HST10")] {
        let env_vars = [
            ("LD_PRELOAD", &*library_path),
            ("FAKETIME", offset),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
            ("TZ", time_zone),
        ];
        let mut worker = Worker::spawn(&cx, &env_vars).await?;
        let worker_time: u64 = worker.send_command("clock").await?.parse()?;
        check!(worker_time.abs_diff(now) > 3000, "the clock was not skewed");
        workers.push(worker);
    }

    let (client_b, mut previous_token) = (cx.client().await?, None);
    for _ in 0..2 {
        let [holder, contender] = &mut workers[..] else {
            unreachable!()
        };
        let token = Some(lock_in_worker(holder).await?);
        check!(
            token > previous_token,
            "token {token:?} is not greater than {previous_token:?}"
        );
        sleep(client_b.ttl()).await;
        check_eq!(contender.send_command("try x").await?, "false");
        check!(is_locked(&client_b, "x").await?);
        check_eq!(holder.send_command("release").await?, "released");

        previous_token = Some(client_b.lock("x").await?.token());
        check!(
            previous_token > token,
            "token {previous_token:?} is not greater than {token:?}"
        );
        workers.reverse();
    }
    try_join_all(workers.into_iter().map(Worker::shut_down))
        .await
        .map(drop)
}

/// Checks that a holder still holds and renews `x` after its forked child has run `scenario`.
async fn check_parent_holds_after_fork(cx: Context, api: Api, scenario: &str) -> Result<()> {
    let (mut worker, contender) = (
        spawn_worker_with_api(&cx, api, &[]).await?,
        cx.client().await?,
    );
    let command = format!("lock_and_fork {scenario}");
    let response = with_timeout(
        WAIT_TIMEOUT,
        "the child to exit",
        worker.send_command(&command),
    );
    let response = response.await??;
    if response == "unsupported" {
        return Err(crate::skip::Skip::MissingMethod("connect after fork").into());
    }
    check_eq!(response, "forked");
    check!(
        is_locked(&contender, "x").await?,
        "the child released the parent's lock"
    );
    sleep(contender.expiry() + OBSERVATION_PERIOD).await;
    check_eq!(worker.send_command("is_held").await?, "true");
    check!(is_locked(&contender, "x").await?, "two holders");
    check_eq!(worker.send_command("release").await?, "released");
    worker.shut_down().await
}

async fn forked_child_drops_its_copies_without_effect(cx: Context, api: Api) -> Result<()> {
    check_parent_holds_after_fork(cx, api, "drop").await
}

async fn forked_child_cannot_use_its_copies(cx: Context, api: Api) -> Result<()> {
    check_parent_holds_after_fork(cx, api, "use").await
}

async fn forked_child_connects_again_and_is_excluded(cx: Context, api: Api) -> Result<()> {
    check_parent_holds_after_fork(cx, api, "connect").await
}

/// Returns the worker's uptime according to its `Instant`.
async fn read_worker_uptime(worker: &mut Worker) -> Result<Duration> {
    let seconds = worker.send_command("uptime").await?.parse()?;
    Ok(Duration::try_from_secs_f64(seconds)?)
}

/// Simulates a host suspend, in which `Instant` stops and `CLOCK_BOOTTIME` does not. libfaketime
/// moves `Instant` back by the frozen time, and does not intercept the engine's vDSO call.
async fn suspend_past_the_ttl_ends_the_hold(cx: Context, api: Api) -> Result<()> {
    let directory = Folder::new()?;
    let offset_path = directory.write("clock-offset", "+0")?.display().to_string();
    let library_path = FAKETIME.find()?.display().to_string();
    let env_vars = [
        ("LD_PRELOAD", &*library_path),
        ("FAKETIME_TIMESTAMP_FILE", &offset_path),
        ("FAKETIME_NO_CACHE", "1"),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "0"),
    ];
    let (mut worker, contender) = (
        spawn_worker_with_api(&cx, api, &env_vars).await?,
        cx.client().await?,
    );
    lock_in_worker(&mut worker).await?;
    let start_time = Instant::now();
    let initial_uptime = read_worker_uptime(&mut worker).await?;
    check_eq!(worker.send_command("is_held").await?, "true");

    freeze_worker(&cx, &worker).await?;
    let freeze_time = Instant::now();
    let timeout = contender.expiry() + STALL_ALLOWANCE;
    let _guard = with_timeout(timeout, "the next holder", contender.lock("x")).await??;
    let frozen_duration = freeze_time.elapsed();
    fs::write(&offset_path, format!("-{}", frozen_duration.as_secs_f64()))?;
    worker.write_command("is_held").await?;
    worker.process.thaw()?;
    check_eq!(worker.read_response().await?, "false");

    let uptime_increase = (read_worker_uptime(&mut worker).await?).saturating_sub(initial_uptime);
    check!(
        uptime_increase <= start_time.elapsed() - frozen_duration,
        "the suspend was not simulated: the worker's Instant advanced by {uptime_increase:?}"
    );
    check_eq!(worker.send_command("release").await?, "Lost");
    Ok(())
}
