//! Redlock with servers that have inconsistent state, are unresponsive or are misconfigured.

use std::{pin::pin, time::Duration};

use anyhow::{Context as _, Result, ensure};
use futures_util::{FutureExt, future::try_join_all};
use leasehold_conformance::{
    Case, Context, Fault, Need, WAIT_TIMEOUT, cases, proxy::FaultProxy, servers::RedisServer,
    wait_until,
};
use leasehold_core::{
    Backend, Error,
    ErrorKind::{Config, Unavailable},
    backend::{Claim, Share},
};
use leasehold_redis::RedlockBackend;
use tokio::{
    runtime,
    task::{coop::unconstrained, spawn_blocking},
    time::timeout,
};

use crate::support::{
    NO_LINGER, RawClient, build_claim, build_exclusive_claim, build_key, expect_error, expect_held,
    expect_waiting, format_address, get_servers, run_all_scripts,
};

/// The distance from a counter that is a multiple of 16 to the next ticket that server 0 issues:
/// the next multiple of 16, plus that server's issuer index, 2, in the low four bits.
const SERVER_0_TICKET_STEP: u64 = 16 + 2;

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        fewer_than_three_servers_are_rejected,
        duplicate_server_is_rejected_under_any_address,
        duplicate_server_unreachable_at_connect_does_not_vote_twice,
        credentials_and_database_apply_to_every_server,
        quorum_error_lists_each_server_failure: Need::OwnStore,
        unresponsive_minority_does_not_delay_requests: Need::OwnStore,
        restart_within_a_minimal_quorum_preserves_mutual_exclusion: Need::OwnStore,
        differing_tickets_are_raised_to_the_maximum,
        ticket_raise_notifies_the_unblocked_waiter,
        raise_to_an_already_issued_ticket_is_rejected,
        try_lock_succeeds_after_a_rejected_ticket_raise,
        entry_with_a_rejected_ticket_raise_does_not_deadlock,
        try_acquire_awaits_the_third_response_when_the_first_two_conflict: Need::OwnStore,
        ticket_outside_the_clock_window_is_rejected,
        semaphore_counts_permits_over_the_union_of_the_queues,
        renew_does_not_copy_a_claim_to_another_server,
    ]
}

async fn connect_redlock(url: &str) -> Result<RedlockBackend, Error> {
    RedlockBackend::connect(url.parse()?).await
}

async fn connect_raw_clients(cx: &Context) -> Result<Vec<RawClient>> {
    try_join_all(get_servers(cx)?.iter().map(RawClient::connect)).await
}

/// Opens a fault proxy to each server. Returns the URL that lists the proxies, and the proxies.
async fn open_proxies(cx: &Context) -> Result<(String, Vec<FaultProxy>)> {
    let proxies = try_join_all(cx.store()?.endpoints().into_iter().map(FaultProxy::open)).await?;
    let url = cx.url_at(&Vec::from_iter(proxies.iter().map(FaultProxy::address)))?;
    Ok((url, proxies))
}

/// Like [`open_proxies`], but the proxy at `unreachable_index` rejects connections.
async fn open_partitioned_proxies(
    cx: &Context,
    unreachable_index: usize,
) -> Result<(String, Vec<FaultProxy>)> {
    let (url, proxies) = open_proxies(cx).await?;
    proxies[unreachable_index].reject_connections();
    Ok((url, proxies))
}

/// Connects a backend that cannot reach the server at `unreachable_index`.
async fn connect_partitioned_backend(
    cx: &Context,
    unreachable_index: usize,
) -> Result<(RedlockBackend, Vec<FaultProxy>)> {
    let (url, proxies) = open_partitioned_proxies(cx, unreachable_index).await?;
    Ok((connect_redlock(&url).await?, proxies))
}

/// Returns `cx` with a clock window of one minute (half the grace period), and writes markers
/// whose grace period has already ended.
async fn widen_clock_window(cx: Context) -> Result<Context> {
    for admin in connect_raw_clients(&cx).await? {
        let info: redis::InfoDict = admin.send_command(&["INFO", "server"]).await?;
        let run_id: String = info.get("run_id").context("INFO has no run_id")?;
        let marker = format!("leasehold/1 {run_id} 0 0 0 0");
        admin
            .run_command(&["SET", &build_key(&cx, "/marker"), &marker])
            .await?;
    }
    Ok(cx.with_ttl(Duration::from_mins(2)))
}

/// Records `ticket` as already issued for the name `x` on the server of `admin`.
async fn insert_issued_ticket(cx: &Context, admin: &RawClient, ticket: u64) -> Result<()> {
    let tickets_key = build_key(cx, "/tickets:x");
    admin
        .run_command(&["ZADD", &tickets_key, "0", &ticket.to_string()])
        .await
}

/// Returns a multiple of 16 that is 30 s ahead of the server's clock.
async fn compute_future_ticket(admin: &RawClient) -> Result<u64> {
    Ok((admin.get_time_micros().await? + 30_000_000) / 16 * 16)
}

async fn wait_for_key(admin: &RawClient, key: &str) -> Result<()> {
    wait_until(&format!("the key {key} to exist"), || async {
        ensure!(admin.has_key(key).await?);
        Ok(())
    })
    .await
}

async fn fewer_than_three_servers_are_rejected(cx: Context) -> Result<()> {
    let url = cx.url_at(&cx.store()?.endpoints()[..2])?;
    expect_error(connect_redlock(&url).await, Config, &["3 to 15", "not 2"]).map(drop)
}

async fn duplicate_server_is_rejected_under_any_address(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let endpoints = cx.store()?.endpoints();
    let alias_proxy = FaultProxy::open(endpoints[0]).await?;
    let unresponsive_proxy = FaultProxy::open(endpoints[1]).await?;
    // The first majority of responses then comes from the two addresses of server 0.
    unresponsive_proxy.blackhole();
    for duplicate in [endpoints[0], alias_proxy.address()] {
        let url = cx.url_at(&[endpoints[0], unresponsive_proxy.address(), duplicate])?;
        let expected = [
            "same server",
            &endpoints[0].to_string(),
            &duplicate.to_string(),
        ];
        expect_error(connect_redlock(&url).await, Config, &expected)?;
    }
    Ok(())
}

async fn duplicate_server_unreachable_at_connect_does_not_vote_twice(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let endpoints = cx.store()?.endpoints();
    let alias_proxy = FaultProxy::open(endpoints[0]).await?;
    let peer_proxy = FaultProxy::open(endpoints[1]).await?;
    alias_proxy.reject_connections();
    let url = cx.url_at(&[endpoints[0], peer_proxy.address(), alias_proxy.address()])?;
    let backend = connect_redlock(&url).await?;
    alias_proxy.clear_faults();
    peer_proxy.reject_connections();
    wait_until("the duplicate server to be detected", || async {
        let result = backend.acquire(&build_exclusive_claim("x")?).await;
        assert!(result.is_err(), "one server formed a quorum: {result:?}");
        expect_error(result, Config, &["same server"]).map(drop)
    })
    .await
}

async fn credentials_and_database_apply_to_every_server(_: Context) -> Result<()> {
    let options = [
        "--user",
        "locks",
        "on",
        ">p@ss",
        "~*",
        "&*",
        "+@all",
        "--requirepass",
        "other",
    ];
    let servers = try_join_all((0..3).map(|_| RedisServer::start(&options))).await?;
    let hosts = Vec::from_iter(servers.iter().map(format_address)).join(",");
    let build_url =
        |password, database| format!("redlock://locks:{password}@{hosts}/{database}?grace=0");
    let result = connect_redlock(&build_url("hunter2", 1)).await;
    let error = expect_error(result, Config, &["password"])?;
    ensure!(!error.message().contains("hunter2"), "{error}");
    let backend = connect_redlock(&build_url("p%40ss", 1)).await?;
    expect_held(backend.acquire(&build_exclusive_claim("x")?).await?)?;
    run_all_scripts(&connect_redlock(&build_url("p%40ss", 2)).await?).await
}

async fn quorum_error_lists_each_server_failure(cx: Context) -> Result<()> {
    let (backend, servers) = (cx.backend().await?, get_servers(&cx)?);
    servers[0].server().kill()?;
    servers[2].server().freeze()?;
    let expected = [
        "requires 2 of its 3",
        &format!("{}: Connection refused", format_address(&servers[0])),
        &format!("{} did not respond", format_address(&servers[2])),
    ];
    expect_error(connect_redlock(&cx.url()?).await, Unavailable, &expected)?;
    let result = backend.acquire(&build_exclusive_claim("x")?).await;
    expect_error(result, Unavailable, &expected).map(drop)
}

/// If each request waited for the 5 s response timeout, the workload would take over 15 minutes.
async fn unresponsive_minority_does_not_delay_requests(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let existing_backend = connect_redlock(&cx.url()?).await?;
    get_servers(&cx)?[0].server().freeze()?;
    let workload = async {
        for _ in 0..20 {
            run_all_scripts(&existing_backend).await?;
            run_all_scripts(&connect_redlock(&cx.url()?).await?).await?;
        }
        anyhow::Ok(())
    };
    timeout(Duration::from_mins(1), workload).await?
}

/// The holder's claim is on servers 0 and 1 only. Standard Redlock is unsafe if one of them
/// restarts, because the restarted server and server 2 form a second quorum.
async fn restart_within_a_minimal_quorum_preserves_mutual_exclusion(cx: Context) -> Result<()> {
    let (url, _proxies) = open_partitioned_proxies(&cx, 2).await?;
    let (holder, contender) = (cx.client_at(&url).await?, cx.client().await?);
    let old_guard = holder.lock("x").await?;
    cx.store()?.inject(Fault::MinorityDown).await?;
    cx.store()?.recover(Fault::MinorityDown).await?;
    let new_guard = contender.lock("x").timeout(WAIT_TIMEOUT).await?;
    ensure!(!old_guard.is_held() && new_guard.token() > old_guard.token());
    Ok(())
}

async fn differing_tickets_are_raised_to_the_maximum(cx: Context) -> Result<()> {
    let cx = widen_clock_window(cx).await?;
    let admins = connect_raw_clients(&cx).await?;
    let counter = compute_future_ticket(&admins[0]).await?;
    insert_issued_ticket(&cx, &admins[0], counter).await?;
    let (first_backend, _proxies) = connect_partitioned_backend(&cx, 2).await?;
    let claim = build_exclusive_claim("x")?;
    let ticket = expect_held(first_backend.acquire(&claim).await?)?;
    ensure!(ticket == counter + SERVER_0_TICKET_STEP);
    ensure!(first_backend.release(&claim, NO_LINGER).await?);

    // The two quorums share only server 1, so the next ticket is higher only if the raise
    // increased that server's counter.
    let (second_backend, _proxies) = connect_partitioned_backend(&cx, 0).await?;
    ensure!(expect_held(second_backend.acquire(&build_exclusive_claim("x")?).await?)? > ticket);
    Ok(())
}

async fn ticket_raise_notifies_the_unblocked_waiter(cx: Context) -> Result<()> {
    let cx = widen_clock_window(cx).await?;
    let admins = connect_raw_clients(&cx).await?;
    let (backend, proxies) = connect_partitioned_backend(&cx, 2).await?;
    let (waiter_url, _waiter_proxies) = open_partitioned_proxies(&cx, 0).await?;
    let (raised_claim, waiter) = (
        build_exclusive_claim("x")?,
        cx.client_at(&waiter_url).await?,
    );
    insert_issued_ticket(&cx, &admins[0], compute_future_ticket(&admins[0]).await?).await?;
    proxies[0].pause_replies();
    let raised_task = tokio::spawn(async move { backend.acquire(&raised_claim).await });
    wait_for_key(&admins[1], &build_key(&cx, ":x")).await?;
    let waiter_task =
        tokio::spawn(async move { waiter.lock("x").await.map(|guard| (guard, waiter)) });
    wait_for_key(&admins[1], &build_key(&cx, "/line:x")).await?;
    proxies[0].clear_faults();
    // The waiter's first heartbeat is due after 30 s, so only a notification meets this timeout.
    let _guard = timeout(Duration::from_secs(20), waiter_task).await???;
    expect_waiting(raised_task.await??)
}

/// Awaits `acquire`, a request to servers 0 and 1, and makes server 1 reject its ticket raise. In
/// production, two servers can issue the same ticket if clients list them in different orders.
async fn run_with_ticket_collision<T>(
    cx: &Context,
    proxies: &[FaultProxy],
    acquire: impl Future<Output = T>,
) -> Result<T> {
    let admins = connect_raw_clients(cx).await?;
    let counter = compute_future_ticket(&admins[0]).await?;
    insert_issued_ticket(cx, &admins[0], counter).await?;
    proxies[0].pause_replies();
    let inject_collision = async {
        wait_for_key(&admins[1], &build_key(cx, ":x")).await?;
        insert_issued_ticket(cx, &admins[1], counter + SERVER_0_TICKET_STEP).await?;
        proxies[0].clear_faults();
        anyhow::Ok(())
    };
    let (output, injection_result) = tokio::join!(acquire, inject_collision);
    injection_result.map(|()| output)
}

async fn raise_to_an_already_issued_ticket_is_rejected(cx: Context) -> Result<()> {
    let cx = widen_clock_window(cx).await?;
    let (backend, proxies) = connect_partitioned_backend(&cx, 2).await?;
    let claim = build_exclusive_claim("x")?;
    let result = run_with_ticket_collision(&cx, &proxies, backend.acquire(&claim)).await?;
    expect_error(result, Unavailable, &["no majority"])?;
    for (index, admin) in connect_raw_clients(&cx).await?.iter().enumerate() {
        ensure!(
            !admin.has_key(&build_key(&cx, ":x")).await?,
            "server {index} has an orphaned claim"
        );
    }
    Ok(())
}

async fn try_lock_succeeds_after_a_rejected_ticket_raise(cx: Context) -> Result<()> {
    let cx = widen_clock_window(cx).await?;
    let (url, proxies) = open_partitioned_proxies(&cx, 2).await?;
    let client = cx.client_at(&url).await?;
    let guard = run_with_ticket_collision(&cx, &proxies, client.try_lock("x")).await??;
    ensure!(guard.is_some());
    Ok(())
}

/// `later_claim` is behind `earlier_claim` on server 0, but ahead of it on server 2, which rejects
/// the ticket raise. If server 2 kept that entry, the claims would deadlock while both are renewed.
async fn entry_with_a_rejected_ticket_raise_does_not_deadlock(cx: Context) -> Result<()> {
    let cx = widen_clock_window(cx).await?;
    let admins = connect_raw_clients(&cx).await?;
    let (url, proxies) = open_proxies(&cx).await?;
    let later_backend = connect_redlock(&url).await?;
    let (earlier_backend, _proxies) = connect_partitioned_backend(&cx, 1).await?;
    let (later_claim, earlier_claim) = (build_exclusive_claim("x")?, build_exclusive_claim("x")?);
    let counter = compute_future_ticket(&admins[0]).await?;
    // Loads the script on server 2, so that a request runs there without a `NOSCRIPT` round trip.
    expect_held(
        earlier_backend
            .acquire(&build_exclusive_claim("y")?)
            .await?,
    )?;
    proxies[0].blackhole();
    proxies[1].blackhole();
    proxies[2].pause_replies();
    let enqueue_earlier_claim = async {
        wait_for_key(&admins[2], &build_key(&cx, ":x")).await?;
        expect_waiting(earlier_backend.acquire(&earlier_claim).await?)?;
        insert_issued_ticket(&cx, &admins[0], counter).await?;
        insert_issued_ticket(&cx, &admins[1], counter).await?;
        insert_issued_ticket(&cx, &admins[2], counter + SERVER_0_TICKET_STEP).await?;
        proxies[..2].iter().for_each(|proxy| proxy.clear_faults());
        anyhow::Ok(())
    };
    let (response, enqueue_result) =
        tokio::join!(later_backend.acquire(&later_claim), enqueue_earlier_claim);
    enqueue_result.and(expect_waiting(response?))?;
    proxies[2].clear_faults();
    wait_until("earlier_claim to hold the lock", || async {
        expect_waiting(later_backend.renew(&later_claim).await?)?;
        expect_held(earlier_backend.renew(&earlier_claim).await?)
    })
    .await?;
    ensure!(earlier_backend.release(&earlier_claim, NO_LINGER).await?);
    expect_held(later_backend.renew(&later_claim).await?).map(drop)
}

/// Returns when `backend` has received the responses to all earlier acquires from the two servers
/// whose proxies are not paused. Runs one script on each server.
///
/// Releasing an unknown claim takes two responses, and each connection's responses are in order.
async fn wait_for_pending_responses(backend: &RedlockBackend) -> Result<()> {
    let unknown_claim = build_exclusive_claim("barrier")?;
    ensure!(!backend.release(&unknown_claim, NO_LINGER).await?);
    Ok(())
}

/// Server 0 has a stale lock key, as if it had not yet run a release that servers 1 and 2 have
/// acknowledged. After the conflicting responses of servers 0 and 1, the first round must wait for
/// server 2. Further rounds without it would report an unlocked name as locked within about 30 ms.
async fn try_acquire_awaits_the_third_response_when_the_first_two_conflict(
    cx: Context,
) -> Result<()> {
    // On a single-threaded runtime, no response arrives and no timer fires during a poll.
    spawn_blocking(move || {
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(check_try_acquire_awaits_server_2(cx))
    })
    .await?
}

/// Polls the acquire manually, so the 250 ms limit on its wait cannot affect the result: the
/// response of server 2 has been received before the last poll, however late that poll is.
async fn check_try_acquire_awaits_server_2(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let admins = connect_raw_clients(&cx).await?;
    let (url, proxies) = open_proxies(&cx).await?;
    let backend = connect_redlock(&url).await?;
    // Loads the scripts on every server. Server 2 responds last, which clears its lagging flag.
    for paused_index in [2, 0] {
        proxies[paused_index].pause_replies();
        let warm_up_claim = build_exclusive_claim(&format!("warm-up-{paused_index}"))?;
        expect_held(backend.acquire(&warm_up_claim).await?)?;
        wait_for_pending_responses(&backend).await?;
        proxies[paused_index].clear_faults();
    }
    admins[0]
        .run_command(&["SET", &build_key(&cx, ":x"), "stale"])
        .await?;
    let initial_script_count = admins[1].count_commands("eval").await?;

    let claim = Claim {
        waits: false,
        ..build_exclusive_claim("x")?
    };
    let mut acquire = pin!(unconstrained(backend.acquire(&claim)));
    let mut poll_acquire = || acquire.as_mut().now_or_never();
    proxies[2].pause_replies();
    ensure!(
        poll_acquire().is_none(),
        "acquire completed with no response"
    );
    wait_for_pending_responses(&backend).await?;
    ensure!(
        poll_acquire().is_none(),
        "acquire completed without the response of server 2"
    );
    proxies[0].pause_replies();
    proxies[2].clear_faults();
    wait_for_pending_responses(&backend).await?;

    // `wait_for_pending_responses` ran two of the scripts.
    let round_count = admins[1].count_commands("eval").await? - initial_script_count - 2;
    ensure!(
        round_count == 1,
        "expected 1 round, got {round_count}: acquire did not wait for server 2"
    );
    let result = poll_acquire().context("acquire is pending after all three responses")?;
    expect_held(result?).map(drop)
}

async fn ticket_outside_the_clock_window_is_rejected(cx: Context) -> Result<()> {
    let cx = widen_clock_window(cx).await?;
    for admin in &connect_raw_clients(&cx).await?[..2] {
        let future_ticket = admin.get_time_micros().await? + 3_600_000_000;
        insert_issued_ticket(&cx, admin, future_ticket).await?;
    }
    let result = cx
        .backend()
        .await?
        .acquire(&build_exclusive_claim("x")?)
        .await;
    expect_error(result, Unavailable, &["clocks"]).map(drop)
}

/// Each of three claims is on a different pair of servers, so no queue exceeds the limit of 2.
async fn semaphore_counts_permits_over_the_union_of_the_queues(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let connections =
        try_join_all((0..3).map(|index| connect_partitioned_backend(&cx, index))).await?;
    let (backends, _proxies): (Vec<_>, Vec<_>) = connections.into_iter().unzip();
    let share = Share {
        permits: 1,
        limit: 2,
    };
    let claims = [
        build_claim("x", share)?,
        build_claim("x", share)?,
        build_claim("x", share)?,
    ];
    expect_held(backends[0].acquire(&claims[0]).await?)?;
    expect_held(backends[1].acquire(&claims[1]).await?)?;
    expect_waiting(backends[2].acquire(&claims[2]).await?)?;
    ensure!(backends[0].release(&claims[0], NO_LINGER).await?);
    expect_held(backends[2].renew(&claims[2]).await?).map(drop)
}

async fn renew_does_not_copy_a_claim_to_another_server(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (backend, proxies) = connect_partitioned_backend(&cx, 2).await?;
    let claim = build_exclusive_claim("x")?;
    expect_held(backend.acquire(&claim).await?)?;
    // When `cautions` reports server 2 as unreachable, the earlier acquire has failed there too.
    ensure!(backend.cautions().await?.len() == 1);
    proxies[2].clear_faults();
    proxies[0].reject_connections();
    let unreachable_address = proxies[0].address().to_string();
    expect_error(
        backend.renew(&claim).await,
        Unavailable,
        &[&unreachable_address],
    )?;
    let admins = connect_raw_clients(&cx).await?;
    ensure!(!admins[2].has_key(&build_key(&cx, ":x")).await?);
    Ok(())
}
