//! Server crashes, freezes, data loss and failovers while a lock is held.

use std::time::Duration;

use anyhow::Result;
use leasehold_core::{ErrorKind, Guard};
use tokio::time::sleep;

use super::{
    checker::ExclusionChecker,
    errors::expect_error_at_timeout,
    exclusion::lock_repeatedly,
    support::{
        OBSERVATION_PERIOD, STALL_ALLOWANCE, Waiter, check, expect_success, is_locked, join_tasks,
        spawn_task,
    },
};
use crate::{
    case::{Case, Need},
    client::Client,
    context::{Context, TTL},
    store::Fault,
    wait::{WAIT_TIMEOUT, with_timeout},
};

/// Covers both trials. Each has two grace periods, a recovery and a lease expiry.
const RECOVERY_CASE_TIMEOUT: Duration = Duration::from_mins(7);

pub(super) fn list_cases() -> Vec<Case> {
    fn build_case<F>(name: &str, fault: Fault, body: fn(Context, Fault) -> F) -> Case
    where
        F: Future<Output = Result<()>> + 'static,
    {
        let name = format!("outages::{}_{name}", fault.to_string().replace('-', "_"));
        Case::new(&name, move |cx| body(cx, fault)).needs(Need::Fault(fault))
    }

    let short_outages = [
        Fault::Crash,
        Fault::Wipe,
        Fault::Rollback,
        Fault::Flush,
        Fault::Failover,
    ]
    .map(|fault| {
        build_case(
            "preserves_mutual_exclusion",
            fault,
            preserves_mutual_exclusion,
        )
        .with_timeout(RECOVERY_CASE_TIMEOUT)
    });
    let long_outages = [Fault::Crash, Fault::Freeze, Fault::MajorityDown].map(|fault| {
        build_case(
            "expires_holds_and_clients_recover",
            fault,
            expires_holds_and_clients_recover,
        )
    });
    let minority_outage = build_case(
        "does_not_affect_clients",
        Fault::MinorityDown,
        does_not_affect_clients,
    );
    short_outages
        .into_iter()
        .chain(long_outages)
        .chain([minority_outage])
        .collect()
}

/// Acquires `x`, with retries during an outage, and records the hold in `checker`.
async fn acquire_and_record(client: Client, checker: ExclusionChecker) -> Result<Guard> {
    let guard = client.lock("x").timeout(WAIT_TIMEOUT).await?;
    checker.record_exclusive(&guard)?;
    Ok(guard)
}

/// The store must recover before the holder's deadline, so that a premature grant would overlap its
/// hold. A trial lasts over two ttls, so the first uses a short ttl. The second runs only if the
/// first found no violation and its recovery was too slow to be conclusive.
async fn preserves_mutual_exclusion(cx: Context, fault: Fault) -> Result<()> {
    let recovery_timeout = cx.store()?.recovery_timeout();
    let short_ttl = (recovery_timeout / 4).max(TTL);
    if run_exclusion_trial(cx.clone().with_ttl(short_ttl), fault).await? >= short_ttl / 2 {
        return Ok(());
    }
    let cx = cx.with_new_namespace().with_ttl(recovery_timeout);
    check!(
        !run_exclusion_trial(cx, fault).await?.is_zero(),
        "the hold expired before the store recovered, so an overlapping grant cannot be \
         detected: Store::recovery_timeout is {recovery_timeout:?}"
    );
    Ok(())
}

/// Injects `fault` during a hold, and checks each later grant. Returns the time that the hold had
/// left when the store had recovered.
async fn run_exclusion_trial(cx: Context, fault: Fault) -> Result<Duration> {
    let ttl = cx.settings().ttl;
    let ((client_a, proxies), [client_b, client_c]) =
        (cx.proxied_client().await?, cx.clients().await?);
    let (store, checker) = (cx.store()?, ExclusionChecker::default());
    lock_repeatedly(client_c.clone(), checker.clone(), 1).await?;
    if fault == Fault::Rollback {
        store.inject(fault).await?;
    }
    // A store that resets its counter would issue these tokens again.
    lock_repeatedly(client_b.clone(), checker.clone(), 20).await?;
    let guard = acquire_and_record(client_a.clone(), checker.clone()).await?;
    let spawn_contender = |client: &Client| {
        // The grant follows the recovery, and then a grace period or a lease expiry.
        let request = client.lock("x").timeout(2 * ttl + WAIT_TIMEOUT);
        let checker = checker.clone();
        spawn_task(async move { checker.record_exclusive(&*request.await?) })
    };
    let expected_count = client_b.enqueue_count() + 1;
    let waiter = spawn_contender(&client_b);
    client_b.wait_for_enqueued(expected_count).await?;

    client_a.wait_for_renewal().await?;
    // The holder cannot detect the fault, so its guard stays valid until the deadline.
    proxies.blackhole();
    if fault != Fault::Rollback {
        store.inject(fault).await?;
    }
    let late_contender = spawn_contender(&client_c);
    store.recover(fault).await?;
    let remaining_validity = guard.valid_for();
    join_tasks([waiter, late_contender]).await?;
    check!(!guard.is_held());
    proxies.clear_faults();
    drop(acquire_and_record(client_a, checker.clone()).await?);
    drop(acquire_and_record(cx.client().await?, checker).await?);
    Ok(remaining_validity)
}

async fn expires_holds_and_clients_recover(cx: Context, fault: Fault) -> Result<()> {
    let ([client_a, client_b, client_c], store, checker) = (
        cx.clients().await?,
        cx.store()?,
        ExclusionChecker::default(),
    );
    let guard = acquire_and_record(client_a.clone(), checker.clone()).await?;
    let waiter = Waiter::enqueue(&client_b, client_b.lock("x").timeout(WAIT_TIMEOUT)).await?;
    store.inject(fault).await?;
    with_timeout(
        client_a.ttl() + STALL_ALLOWANCE,
        "lost() to resolve",
        guard.lost(),
    )
    .await?;
    expect_error_at_timeout(&client_c, ErrorKind::Unavailable).await?;

    store.recover(fault).await?;
    checker.record_exclusive(&*waiter.wait_for_result().await?)?;
    check!(!guard.is_held());
    drop(acquire_and_record(client_a, checker.clone()).await?);
    acquire_and_record(client_c, checker).await.map(drop)
}

async fn does_not_affect_clients(cx: Context, fault: Fault) -> Result<()> {
    let ([client_a, client_b], store, checker) = (
        cx.clients().await?,
        cx.store()?,
        ExclusionChecker::default(),
    );
    let guard = acquire_and_record(client_a.clone(), checker.clone()).await?;
    client_a.wait_for_renewal().await?;
    store.inject(fault).await?;
    sleep(client_a.ttl() + OBSERVATION_PERIOD).await;
    check!(guard.is_held() && is_locked(&client_b, "x").await?);
    guard.release().await?;

    let new_client = cx.client().await?;
    for client in [&client_b, &new_client] {
        expect_success(lock_repeatedly(client.clone(), checker.clone(), 10)).await?;
    }
    store.recover(fault).await?;
    acquire_and_record(client_a, checker).await.map(drop)
}
