//! Administrative operations: `inspect`, `list`, `force_release` and `close`.

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::{TryStreamExt, future::try_join_all};
use leasehold_core::{Claimant, ErrorKind};
use tokio::time::{Instant, sleep};

use super::support::{
    SHORT_TIMEOUT, STALL_ALLOWANCE, Waiter, check, check_eq, create_inspecting_client,
    expect_error, expect_success, is_locked,
};
use crate::{case::Case, cases, client::Client, context::Context, skip::Skip, wait::with_timeout};

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        inspect_returns_holders_and_waiters_in_order,
        inspect_returns_lingering_claims_and_arbitrary_labels,
        inspect_and_list_omit_expired_claims,
        list_paginates_over_all_matching_locks,
        list_support_matches_can_list,
        force_release_removes_holders_and_grants_the_next_waiter,
        force_release_removes_a_lingering_claim,
        close_releases_holds_and_cancels_requests,
        close_returns_on_an_unresponsive_store,
    ]
}

/// Returns the sorted names that `list` yields for `prefix`, or skips the case if `list` is
/// unsupported.
pub(super) async fn list_names(client: &Client, prefix: &str) -> Result<Vec<String>> {
    if !client.guarantees().can_list {
        bail!(Skip::MissingMethod("list"));
    }
    let names = client.list(prefix).map_ok(|lock| lock.name.to_string());
    let mut names: Vec<_> = names.try_collect().await?;
    names.sort();
    Ok(names)
}

fn collect_labels(claimants: &[Claimant]) -> Vec<&str> {
    claimants.iter().map(|claimant| &*claimant.label).collect()
}

async fn inspect_returns_holders_and_waiters_in_order(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (admin_client, [client_a, client_b]) =
        (create_inspecting_client(&cx).await?, cx.clients().await?);
    let reader = client_a.read("x").label("reader").await?;
    let permits = client_b
        .semaphore("x", 5)
        .permits(2)
        .label("permits")
        .await?;
    let _writer = Waiter::enqueue(&client_b, client_b.lock("x").label("writer")).await?;
    let _unlabeled = Waiter::enqueue(&client_a, client_a.read("x")).await?;

    let lock = admin_client.inspect("x").await?;
    check_eq!(collect_labels(&lock.holders), ["reader", "permits"]);
    check_eq!(collect_labels(&lock.waiters), ["writer", ""]);
    let tokens = Vec::from_iter(lock.holders.iter().map(|claimant| claimant.token));
    check_eq!(tokens, [Some(reader.token()), Some(permits.token())]);
    let claimants = [lock.holders, lock.waiters].concat();
    let shares = Vec::from_iter(
        claimants
            .iter()
            .map(|claimant| (claimant.permits, claimant.limit)),
    );
    check_eq!(shares, [(1, None), (2, Some(5)), (1, Some(1)), (1, None)]);
    let lease_range = client_a.ttl() / 2..=client_a.expiry();
    for claimant in claimants {
        check!(
            claimant.pid == Some(std::process::id()) && claimant.host.is_some(),
            "{claimant:?}"
        );
        check!(
            !claimant.lingering
                && claimant
                    .time_left
                    .is_none_or(|time_left| lease_range.contains(&time_left)),
            "{claimant:?}"
        );
    }

    let unused_lock = admin_client.inspect("y").await?;
    check!(unused_lock.holders.is_empty() && unused_lock.waiters.is_empty());
    Ok(())
}

async fn inspect_returns_lingering_claims_and_arbitrary_labels(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (admin_client, client_a) = (create_inspecting_client(&cx).await?, cx.client().await?);
    let linger = Duration::from_secs(120);
    for label in [
        " it's \"%s\" \\ \0\r\n\t|,;:{} 🔒 ".to_owned(),
        "é".repeat(512),
    ] {
        let guard = client_a.lock("x").label(&label).await?;
        let token = guard.token();
        check_eq!(
            collect_labels(&admin_client.inspect("x").await?.holders),
            [&label]
        );
        let receipt = guard.detach(linger).await?;

        let holders = admin_client.inspect("x").await?.holders;
        check_eq!(collect_labels(&holders), [&label]);
        check!(
            holders[0].lingering && holders[0].token == Some(token),
            "{holders:?}"
        );
        let linger_range = linger / 2..=linger + client_a.guarantees().expiry_slack;
        check!(
            holders[0]
                .time_left
                .is_none_or(|time_left| linger_range.contains(&time_left)),
            "{holders:?}"
        );
        check!(client_a.release(receipt).await?);
    }
    Ok(())
}

async fn inspect_and_list_omit_expired_claims(cx: Context) -> Result<()> {
    let (admin_client, (client_a, proxies)) = (
        create_inspecting_client(&cx).await?,
        cx.proxied_client().await?,
    );
    let _guard = client_a.lock("x").await?;
    proxies.reject_connections();
    let deadline = Instant::now() + client_a.expiry() + STALL_ALLOWANCE;
    loop {
        // `list` may also scan the keys of other cases, so the deadline applies only to its start.
        let is_past_deadline = Instant::now() > deadline;
        if admin_client.inspect("x").await?.holders.is_empty()
            && (!admin_client.guarantees().can_list
                || list_names(&admin_client, "").await?.is_empty())
        {
            return Ok(());
        }
        check!(
            !is_past_deadline,
            "an expired claim is still reported by inspect or list"
        );
        sleep(Duration::from_millis(100)).await;
    }
}

async fn list_paginates_over_all_matching_locks(cx: Context) -> Result<()> {
    let [client_a, admin_client] = cx.with_long_ttl().clients().await?;
    check!(list_names(&admin_client, "").await?.is_empty());
    let names: Vec<_> = (0..1200).map(|index| format!("jobs/{index:04}")).collect();
    let _guards = try_join_all(names.iter().map(|name| client_a.lock(name).into_future())).await?;
    let _nonmatching_guards = client_a
        .lock_all(["job", "jobs", "Jobs/1", "old/jobs/1"])
        .await?;
    client_a.lock("jobs/released").await?.release().await?;
    let _waiter =
        Waiter::enqueue(&admin_client, admin_client.lock("jobs/0007").label("next")).await?;

    check!(
        list_names(&admin_client, "jobs/").await? == names,
        "the listed names differ from the locked names"
    );
    check_eq!(list_names(&admin_client, "").await?.len(), names.len() + 4);
    let locks: Vec<_> = admin_client.list("jobs/0007").try_collect().await?;
    let queues = Vec::from_iter(
        locks
            .iter()
            .map(|lock| (lock.holders.len(), collect_labels(&lock.waiters))),
    );
    check_eq!(queues, [(1, vec!["next"])]);
    Ok(())
}

async fn list_support_matches_can_list(cx: Context) -> Result<()> {
    let client_a = cx.client().await?;
    let list_result = client_a.list("").try_next().await;
    if client_a.guarantees().can_list {
        check_eq!(list_result?, None);
        return Ok(());
    }
    expect_error(list_result, ErrorKind::Unsupported).map(drop)
}

async fn force_release_removes_holders_and_grants_the_next_waiter(cx: Context) -> Result<()> {
    let (admin_client, [client_a, client_b]) =
        (create_inspecting_client(&cx).await?, cx.clients().await?);
    check_eq!(admin_client.force_release("x").await?, []);
    let readers = [
        client_a.read("x").label("one").await?,
        client_a.read("x").label("two").await?,
    ];
    let writer = Waiter::enqueue(&client_b, client_b.lock("x")).await?;

    check_eq!(
        collect_labels(&admin_client.force_release("x").await?),
        ["one", "two"]
    );
    let writer = writer.wait_for_grant().await?;
    for reader in readers {
        with_timeout(
            client_a.ttl() / 3 + STALL_ALLOWANCE,
            "the hold to be lost",
            reader.lost(),
        )
        .await?;
        check!(writer.token() > reader.token());
        expect_error(reader.release().await, ErrorKind::Lost)?;
    }
    check!(
        is_locked(&admin_client, "x").await?,
        "the delayed release removed the next holder's claim"
    );
    Ok(writer.release().await?)
}

async fn force_release_removes_a_lingering_claim(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (admin_client, client_a) = (create_inspecting_client(&cx).await?, cx.client().await?);
    let receipt = client_a
        .lock("x")
        .label("detached")
        .await?
        .detach(client_a.ttl())
        .await?;
    let waiter = Waiter::enqueue(&client_a, client_a.lock("x")).await?;
    check_eq!(
        collect_labels(&admin_client.force_release("x").await?),
        ["detached"]
    );
    let _guard = waiter.wait_for_grant().await?;
    check!(!client_a.release(receipt).await?);
    Ok(())
}

async fn close_releases_holds_and_cancels_requests(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let (held_guard, conflicting_guard) = (
        client_a.lock("held").await?,
        client_b.lock("awaited").await?,
    );
    let waiter = Waiter::enqueue(&client_a, client_a.lock("awaited")).await?;
    drop(client_a.lock("dropped").await?);

    client_a.close().await;
    check!(!held_guard.is_held());
    check!(
        with_timeout(
            SHORT_TIMEOUT,
            "the pending request to fail",
            waiter.wait_for_result()
        )
        .await?
        .is_err()
    );
    expect_error(client_a.lock("later").await, ErrorKind::Unavailable)?;
    conflicting_guard.release().await?;
    expect_success(client_b.lock_all(["held", "awaited", "dropped", "later"]))
        .await
        .map(drop)
}

async fn close_returns_on_an_unresponsive_store(cx: Context) -> Result<()> {
    let (client_a, proxies) = cx.with_long_ttl().proxied_client().await?;
    let guard = client_a.lock("x").await?;
    proxies.blackhole();
    with_timeout(SHORT_TIMEOUT, "close() to return", client_a.close()).await?;
    check!(!guard.is_held());
    Ok(())
}
