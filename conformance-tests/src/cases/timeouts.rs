//! A timeout bounds every wait of its request, and only another claim makes a lock busy.

use std::{
    sync::{Arc, Barrier},
    time::Duration,
};

use anyhow::Result;
use futures_util::future::try_join_all;
use leasehold_core::ErrorKind;
use tokio::time::{Instant, sleep};

use super::{
    support::{
        OBSERVATION_PERIOD, RESPONSE_ALLOWANCE, SHORT_TIMEOUT, STALL_ALLOWANCE, api_cases, check,
        check_eq, create_inspecting_client, expect_error, is_locked,
    },
    work::poll_on_thread,
};
use crate::{
    api::{Api, WorkMethod},
    case::Case,
    client::Client,
    context::Context,
    proxy::FaultControls,
};

const REQUEST_TIMEOUT: Duration = Duration::from_millis(500);
const SHORT_REQUEST_TIMEOUTS: [Duration; 2] = [Duration::from_nanos(1), Duration::from_millis(20)];

pub(super) fn list_cases() -> Vec<Case> {
    api_cases![
        repeated_zero_timeout_fails_immediately_during_an_outage,
        timeout_bounds_run_during_an_outage,
        timeout_bounds_the_release_after_work,
        failed_try_does_not_delay_inspect,
        timed_out_request_has_left_the_queue,
        short_timeout_acquires_a_free_lock,
        short_timeout_on_a_held_lock_returns_timed_out,
        concurrent_tries_during_an_outage_are_never_busy,
        zero_timeout_succeeds_after_idle_connections_close,
        force_release_succeeds_after_idle_connections_close,
    ]
}

/// Returns the output of `call`, which must not take much longer than `timeout`.
async fn expect_within<T>(timeout: Duration, call: impl Future<Output = T>) -> Result<T> {
    let start_time = Instant::now();
    let output = call.await;
    let elapsed = start_time.elapsed();
    check!(
        elapsed <= timeout + RESPONSE_ALLOWANCE + STALL_ALLOWANCE,
        "the call took {elapsed:?} with a timeout of {timeout:?}"
    );
    Ok(output)
}

/// Repeats a case's rounds until enough requests have returned within [`RESPONSE_ALLOWANCE`]. The
/// result of a slower request is unspecified, and other cases on the same server cause some.
struct RoundCounter {
    remaining_count: usize,
    total_count: usize,
    deadline: Instant,
}

impl RoundCounter {
    fn new(required_count: usize) -> Self {
        Self {
            remaining_count: required_count,
            total_count: 0,
            deadline: Instant::now() + crate::wait::WAIT_TIMEOUT,
        }
    }

    /// Returns the index of the next round, or `None` once enough rounds have been checked.
    fn start_round(&self) -> Result<Option<usize>> {
        check!(
            self.remaining_count == 0 || Instant::now() < self.deadline,
            "too few of {} requests returned within {RESPONSE_ALLOWANCE:?}",
            self.total_count
        );
        Ok((self.remaining_count > 0).then_some(self.total_count))
    }

    /// Counts a request that has just returned. Returns true if its result must be checked.
    fn record_request(&mut self, start_time: Instant) -> bool {
        let is_checked = start_time.elapsed() < RESPONSE_ALLOWANCE;
        self.total_count += 1;
        self.remaining_count -= usize::from(is_checked);
        is_checked
    }
}

/// The first request leaves a release pending, which the later ones must not wait for.
async fn repeated_zero_timeout_fails_immediately_during_an_outage(
    cx: Context,
    api: Api,
) -> Result<()> {
    let (client, proxies) = cx.with_long_ttl().proxied_client().await?;
    proxies.reject_connections();
    for _ in 0..3 {
        let request = api.wrap_client(&client)?.lock("x").timeout(Duration::ZERO);
        let result = expect_within(Duration::ZERO, request.acquire()).await?;
        expect_error(result, ErrorKind::Unavailable)?;
    }
    Ok(())
}

async fn timeout_bounds_run_during_an_outage(cx: Context, api: Api) -> Result<()> {
    let cx = cx.with_long_ttl();
    for inject_fault in [FaultControls::reject_connections, FaultControls::blackhole] {
        let (client, proxies) = cx.proxied_client().await?;
        inject_fault(&proxies);
        for method in WorkMethod::ALL {
            let request = api.wrap_client(&client)?.lock("x").timeout(REQUEST_TIMEOUT);
            let result = expect_within(REQUEST_TIMEOUT, request.run_work(method, drop)).await?;
            expect_error(result, ErrorKind::Unavailable)?;
        }
    }
    Ok(())
}

async fn timeout_bounds_the_release_after_work(cx: Context, api: Api) -> Result<()> {
    // The grant must also arrive within this timeout.
    let timeout = STALL_ALLOWANCE;
    let cx = cx.with_long_ttl();
    let mut calls = Vec::new();
    for inject_fault in [FaultControls::reject_connections, FaultControls::blackhole] {
        for method in WorkMethod::ALL {
            let (client, proxies) = cx.proxied_client().await?;
            let request = api.wrap_client(&client)?.lock(&calls.len().to_string());
            calls.push(async move {
                let mut fault_time = Instant::now();
                let work = |_hold| {
                    inject_fault(&proxies);
                    fault_time = Instant::now();
                };
                check!(request.timeout(timeout).run_work(method, work).await?);
                let elapsed = fault_time.elapsed();
                check!(
                    elapsed <= timeout + STALL_ALLOWANCE,
                    "{method:?} returned {elapsed:?} after its work, with a timeout of {timeout:?}"
                );
                Ok(())
            });
        }
    }
    (try_join_all(calls.into_iter().map(poll_on_thread))
        .await?
        .into_iter())
    .collect()
}

/// `inspect` retries for ttl + expiry slack + grace period, including its wait for the release.
async fn failed_try_does_not_delay_inspect(cx: Context, api: Api) -> Result<()> {
    create_inspecting_client(&cx).await?;
    let (client, proxies) = cx.proxied_client().await?;
    let max_outage = client.expiry() + client.guarantees().grace.unwrap_or_default();
    let client = api.wrap_client(&client)?;
    proxies.reject_connections();
    let request = client.lock("x").timeout(Duration::ZERO);
    expect_error(request.try_acquire().await, ErrorKind::Unavailable)?;
    let result = expect_within(max_outage, client.inspect("x")).await?;
    expect_error(result, ErrorKind::Unavailable).map(drop)
}

async fn timed_out_request_has_left_the_queue(cx: Context, api: Api) -> Result<()> {
    let [client_a, client_b, client_c] = cx.with_long_ttl().clients().await?;
    let (waiter, mut rounds) = (api.wrap_client(&client_b)?, RoundCounter::new(30));
    while let Some(round) = rounds.start_round()? {
        let guard = client_a.lock("x").await?;
        let request = waiter.lock("x").timeout(Duration::from_millis(10));
        let start_time = Instant::now();
        let result = request.acquire().await;
        let is_checked = rounds.record_request(start_time);
        guard.release().await?;
        if is_checked {
            expect_error(result, ErrorKind::TimedOut)?;
            check!(
                !is_locked(&client_c, "x").await?,
                "the claim of a request that timed out is still queued in round {round}"
            );
        }
    }
    Ok(())
}

async fn short_timeout_acquires_a_free_lock(cx: Context, api: Api) -> Result<()> {
    let (client, proxies) = cx.with_long_ttl().proxied_client().await?;
    client.lock("warm").await?.release().await?;
    // Every response arrives after both timeouts.
    proxies.delay_replies(Duration::from_millis(25));
    let (client, mut rounds) = (api.wrap_client(&client)?, RoundCounter::new(10));
    while let Some(index) = rounds.start_round()? {
        let timeout = SHORT_REQUEST_TIMEOUTS[rounds.remaining_count % SHORT_REQUEST_TIMEOUTS.len()];
        let request = client.lock(&index.to_string()).timeout(timeout);
        let start_time = Instant::now();
        let result = request.acquire().await;
        let is_timed_out =
            (result.as_ref()).is_err_and(|error| error.kind() == ErrorKind::TimedOut);
        check!(!is_timed_out, "an unused name is reported as locked");
        if rounds.record_request(start_time) {
            result?.release().await?;
        }
    }
    Ok(())
}

async fn short_timeout_on_a_held_lock_returns_timed_out(cx: Context, api: Api) -> Result<()> {
    let [holder, client] = cx.with_long_ttl().clients().await?;
    let _guard = holder.lock("x").await?;
    let (client, mut rounds) = (api.wrap_client(&client)?, RoundCounter::new(10));
    while rounds.start_round()?.is_some() {
        let timeout = SHORT_REQUEST_TIMEOUTS[rounds.remaining_count % SHORT_REQUEST_TIMEOUTS.len()];
        let start_time = Instant::now();
        let result = client.lock("x").timeout(timeout).acquire().await;
        check!(result.is_err(), "two holders");
        if rounds.record_request(start_time) {
            expect_error(result, ErrorKind::TimedOut)?;
        }
    }
    Ok(())
}

async fn concurrent_tries_during_an_outage_are_never_busy(cx: Context, api: Api) -> Result<()> {
    const THREAD_COUNT: usize = 4;
    let (client, proxies) = cx.proxied_client().await?;
    let (client, barrier) = (
        api.wrap_client(&client)?,
        Arc::new(Barrier::new(THREAD_COUNT)),
    );
    proxies.reject_connections();
    let threads = (0..THREAD_COUNT).map(|index| {
        let (client, barrier) = (client.clone(), barrier.clone());
        poll_on_thread(async move {
            barrier.wait();
            // Half of the threads repeat single attempts while the others retry.
            if index % 2 == 0 {
                expect_error(client.lock("x").try_acquire().await, ErrorKind::Unavailable)?;
                return anyhow::Ok(());
            }
            for _ in 0..3 {
                let request = client.lock("x").timeout(Duration::ZERO);
                expect_error(request.try_acquire().await, ErrorKind::Unavailable)?;
            }
            Ok(())
        })
    });
    try_join_all(threads).await?.into_iter().collect()
}

/// Uses `client` concurrently so that it opens several connections, and then closes all of them.
async fn close_idle_connections(client: &Client, proxies: &FaultControls) -> Result<()> {
    let use_name = async |index: usize| {
        let name = format!("warm-{index}");
        let guard = client.lock(&name).await?;
        // `inspect` is optional and is never batched.
        let _ = client.inspect(&name).await;
        guard.release().await
    };
    try_join_all((0..16).map(use_name)).await?;
    client.wait_for_releases(SHORT_TIMEOUT).await?;
    proxies.reset();
    sleep(OBSERVATION_PERIOD).await;
    Ok(())
}

async fn zero_timeout_succeeds_after_idle_connections_close(cx: Context, api: Api) -> Result<()> {
    let (client, proxies) = cx.with_long_ttl().proxied_client().await?;
    for _ in 0..2 {
        close_idle_connections(&client, &proxies).await?;
        let request = api.wrap_client(&client)?.lock("x").timeout(Duration::ZERO);
        request.acquire().await?.release().await?;
    }
    Ok(())
}

async fn force_release_succeeds_after_idle_connections_close(cx: Context, api: Api) -> Result<()> {
    let cx = cx.with_long_ttl();
    let holder = create_inspecting_client(&cx).await?;
    let (client, proxies) = cx.proxied_client().await?;
    let _guard = holder.lock("x").await?;
    close_idle_connections(&client, &proxies).await?;
    check_eq!(api.wrap_client(&client)?.force_release("x").await?.len(), 1);
    check!(!is_locked(&client, "x").await?);
    Ok(())
}
