//! Requests fail at the expected time, with an error that identifies the cause.

use std::{error::Error as _, time::Duration};

use anyhow::{Context as _, Result};
use leasehold_core::{Error, ErrorKind};
use tokio::time::{Instant, sleep};

use super::{
    checker::ExclusionChecker,
    exclusion::lock_repeatedly,
    support::{
        OBSERVATION_PERIOD, SHORT_TIMEOUT, STALL_ALLOWANCE, check, expect_error, expect_success,
        is_locked, join_tasks, spawn_task,
    },
};
use crate::{
    case::{Case, Need},
    cases,
    client::Client,
    context::Context,
    proxy::FaultControls,
    skip::Skip,
    wait::with_timeout,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        contention_times_out,
        rejected_connections_return_unavailable_at_the_timeout,
        unresponsive_store_returns_unavailable_at_the_timeout,
        try_lock_during_an_outage_returns_unavailable,
        request_retries_during_a_short_outage,
        zero_and_maximum_timeouts_are_supported,
        run_returns_its_result_if_the_release_fails,
        connect_error_contains_the_endpoint_and_no_password: Need::Url,
        connect_error_has_a_source: Need::Url,
        contention_logs_no_server_errors: Need::OwnStore,
    ]
}

/// Requests the lock `x` with `REQUEST_TIMEOUT`, and returns the error. The error must be of
/// `expected_kind`, and must occur within `STALL_ALLOWANCE` after the timeout.
pub(super) async fn expect_error_at_timeout(
    client: &Client,
    expected_kind: ErrorKind,
) -> Result<Error> {
    let start_time = Instant::now();
    let result = with_timeout(
        REQUEST_TIMEOUT + STALL_ALLOWANCE,
        "the request to time out",
        client.lock("x").timeout(REQUEST_TIMEOUT),
    )
    .await?;
    let error = expect_error(result, expected_kind)?;
    check!(
        start_time.elapsed() >= REQUEST_TIMEOUT,
        "the request failed before its timeout, after {:?}: {error}",
        start_time.elapsed()
    );
    Ok(error)
}

fn check_error_names_endpoint(cx: &Context, error: &Error) -> Result<()> {
    check!(
        !cx.has_endpoints() || error.message().contains("127.0.0.1"),
        "the error does not name the endpoint: {error:?}"
    );
    Ok(())
}

async fn contention_times_out(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let _guard = client_a.lock("x").await?;
    let expect_timeout = |client| expect_error_at_timeout(client, ErrorKind::TimedOut);
    tokio::try_join!(expect_timeout(&client_a), expect_timeout(&client_b)).map(drop)
}

async fn check_unavailable_at_timeout(cx: Context, inject_fault: fn(&FaultControls)) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (client_a, proxies) = cx.proxied_client().await?;
    inject_fault(&proxies);
    check_error_names_endpoint(
        &cx,
        &expect_error_at_timeout(&client_a, ErrorKind::Unavailable).await?,
    )
}

async fn rejected_connections_return_unavailable_at_the_timeout(cx: Context) -> Result<()> {
    check_unavailable_at_timeout(cx, FaultControls::reject_connections).await
}

async fn unresponsive_store_returns_unavailable_at_the_timeout(cx: Context) -> Result<()> {
    check_unavailable_at_timeout(cx, FaultControls::blackhole).await
}

/// A request with no timeout fails after an outage of ttl + expiry slack + grace period. Its last
/// attempt may take one more ttl.
async fn try_lock_during_an_outage_returns_unavailable(cx: Context) -> Result<()> {
    let (client_a, proxies) = cx.proxied_client().await?;
    proxies.reject_connections();
    let timeout = client_a.ttl() + client_a.expiry() + cx.settings().grace + STALL_ALLOWANCE;
    let requests = async { tokio::join!(client_a.try_lock("x"), client_a.lock("y").into_future()) };
    let (try_result, lock_result) =
        with_timeout(timeout, "both requests to fail", requests).await?;
    check_error_names_endpoint(&cx, &expect_error(try_result, ErrorKind::Unavailable)?)?;
    check_error_names_endpoint(&cx, &expect_error(lock_result, ErrorKind::Unavailable)?)
}

async fn request_retries_during_a_short_outage(cx: Context) -> Result<()> {
    let (client_a, proxies) = cx.with_long_ttl().proxied_client().await?;
    proxies.reject_connections();
    let request = spawn_task(client_a.lock("x"));
    sleep(3 * OBSERVATION_PERIOD).await;
    check!(!request.is_finished());
    proxies.clear_faults();
    check!(expect_success(request).await??.is_held());
    Ok(())
}

async fn zero_and_maximum_timeouts_are_supported(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let guard = expect_success(client_a.lock("x").timeout(Duration::MAX)).await?;
    for timeout in [Duration::ZERO, Duration::from_nanos(1)] {
        let request = with_timeout(
            SHORT_TIMEOUT,
            "the request to time out",
            client_b.lock("x").timeout(timeout),
        );
        check!(request.await?.is_err(), "two holders");
    }
    guard.release().await?;
    client_b.wait_for_releases(SHORT_TIMEOUT).await?;
    check!(!is_locked(&client_a, "x").await?);
    Ok(())
}

async fn run_returns_its_result_if_the_release_fails(cx: Context) -> Result<()> {
    let (client_a, proxies) = cx.proxied_client().await?;
    let work = |_hold| async {
        proxies.reject_connections();
        "finished"
    };
    let timeout = 2 * client_a.ttl() + STALL_ALLOWANCE;
    check!(
        with_timeout(timeout, "run() to return", client_a.lock("x").run(work)).await??
            == "finished"
    );
    Ok(())
}

async fn connect_error_contains_the_endpoint_and_no_password(cx: Context) -> Result<()> {
    const PASSWORD: &str = "correct-horse-battery";
    if !cx.has_endpoints() {
        return Err(Skip::NotApplicable("the store has no endpoints").into());
    }
    let proxies = cx.open_proxies().await?;
    let url = cx.url_at(&proxies.endpoints())?;
    let connect = |url: &str| {
        anyhow::Ok(with_timeout(
            SHORT_TIMEOUT,
            "connect to return",
            cx.connector()?(url.parse()?),
        ))
    };

    let (scheme, remainder) = url.split_once("://").context("the URL has no host")?;
    let hosts = remainder
        .split_once('@')
        .map_or(remainder, |(_, hosts)| hosts);
    let url_with_password = format!("{scheme}://unknown-user:{PASSWORD}@{hosts}");
    for inject_fault in [
        FaultControls::clear_faults,
        FaultControls::reject_connections,
    ] {
        inject_fault(&proxies);
        let output = match connect(&url_with_password)?.await? {
            Ok(backend) => format!("{:?} {:?}", backend.guarantees(), backend.cautions().await),
            Err(error) => format!("{error:?} {:#}", anyhow::Error::from(error.clone())),
        };
        check!(
            !output.contains(PASSWORD),
            "the output contains the password: {output}"
        );
    }
    for inject_fault in [FaultControls::reject_connections, FaultControls::blackhole] {
        inject_fault(&proxies);
        check_error_names_endpoint(
            &cx,
            &expect_error(connect(&url)?.await?, ErrorKind::Unavailable)?,
        )?;
    }
    Ok(())
}

async fn connect_error_has_a_source(cx: Context) -> Result<()> {
    if !cx.has_endpoints() {
        return Err(Skip::NotApplicable("the store has no endpoints").into());
    }
    let proxies = cx.open_proxies().await?;
    proxies.reject_connections();
    let connect = cx.connector()?(cx.url_at(&proxies.endpoints())?.parse()?);
    let result = with_timeout(SHORT_TIMEOUT, "connect to return", connect).await?;
    match expect_error(result, ErrorKind::Unavailable)?.source() {
        Some(_) => Ok(()),
        None => Err(Skip::MissingMethod("Error::source").into()),
    }
}

async fn contention_logs_no_server_errors(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (clients, checker) = (cx.clients::<4>().await?, ExclusionChecker::default());
    let initial_log = cx.store()?.log();
    join_tasks(
        clients
            .clone()
            .map(|client| spawn_task(lock_repeatedly(client, checker.clone(), 20))),
    )
    .await?;
    for line in cx.store()?.log().lines() {
        let is_error = ["error", "deadlock"]
            .iter()
            .any(|keyword| line.to_lowercase().contains(keyword));
        check!(
            !is_error || initial_log.contains(line),
            "the server logged an error: {line}"
        );
    }
    Ok(())
}
