//! Lease expiry on a server clock that has a resolution of one second and can stall.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use futures_util::future::try_join_all;
use leasehold_conformance::{
    Case, Context, Fault, Need, cases, servers::MemcachedStore, wait_until,
};
use leasehold_core::{Backend, ErrorKind, backend::Claim};
use tokio::time::{Instant, sleep};

use crate::support::{
    NO_LINGER, build_claim, connect_with_long_ttl, expect_error, expect_held, expect_waiting,
};

const LEASE: Duration = Duration::from_secs(1);

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        lease_does_not_expire_early_at_any_subsecond_offset,
        lease_written_as_server_resumes_does_not_expire_early: Need::OwnStore,
        acquire_fails_while_clock_is_stalled: Need::OwnStore,
        linger_outlives_leases_of_later_claims,
    ]
}

/// Acquires `name` for [`LEASE`], and checks that `contender_client` does not acquire it sooner.
async fn check_lease_duration(
    holder_client: &dyn Backend,
    contender_client: &dyn Backend,
    name: &str,
    contender_waits: bool,
) -> Result<()> {
    let holder = Claim {
        lease: LEASE,
        ..build_claim(name)
    };
    let contender = Claim {
        waits: contender_waits,
        ..build_claim(name)
    };
    let requested_at = Instant::now();
    expect_held(holder_client.acquire(&holder).await?)?;
    let acquire_lock = || async { expect_held(contender_client.acquire(&contender).await?) };
    wait_until("the lease to expire", acquire_lock).await?;
    let elapsed = requested_at.elapsed();
    ensure!(
        elapsed >= LEASE,
        "a lease of {LEASE:?} expired after {elapsed:?}"
    );
    Ok(())
}

async fn lease_does_not_expire_early_at_any_subsecond_offset(context: Context) -> Result<()> {
    let holder_client = &*connect_with_long_ttl(&context, "3s").await?;
    let contender_client = &*connect_with_long_ttl(&context, "3s").await?;
    // A waiting contender moves the lease to a separate item, and a non-waiting one does not.
    let check_offset = |step: u32| async move {
        sleep(Duration::from_millis(50) * step).await;
        let name = format!("offset {step}");
        check_lease_duration(
            holder_client,
            contender_client,
            &name,
            step.is_multiple_of(2),
        )
        .await
    };
    try_join_all((0..20).map(check_offset)).await.map(drop)
}

async fn lease_written_as_server_resumes_does_not_expire_early(context: Context) -> Result<()> {
    let store = context.store()?;
    // Each client has an open connection, so its request bypasses the server's timer thread.
    let clients = try_join_all((0..16).map(|_| connect_with_long_ttl(&context, "0s"))).await?;
    store.inject(Fault::Freeze).await?;
    sleep(5 * LEASE).await;
    let checks = clients.iter().enumerate().map(async |(index, client)| {
        check_lease_duration(&**client, &**client, &format!("name {index}"), false).await
    });
    let resume_server = async {
        sleep(LEASE / 10).await;
        store.recover(Fault::Freeze).await
    };
    tokio::try_join!(try_join_all(checks), resume_server).map(drop)
}

async fn acquire_fails_while_clock_is_stalled(context: Context) -> Result<()> {
    let (client, store) = (
        context.backend().await?,
        context.store_as::<MemcachedStore>()?,
    );
    let keys = store.keys(&context.settings().namespace).await?;
    let clock_key = (keys.iter().find(|key| key.ends_with(":clock")))
        .context("the namespace has no clock key")?;
    // A ttl above the baseline sample makes the client count zero ticks, as in a stall.
    let command = format!("touch {clock_key} {}", i32::MAX);
    ensure!(store.send_command(&command).await? == "TOUCHED\r\n");
    let expect_stall_error = || async {
        let result = client.acquire(&build_claim("x")).await;
        expect_error(result, ErrorKind::Unavailable, &["clock has stopped"])
    };
    wait_until("the clock stall error", expect_stall_error).await
}

async fn linger_outlives_leases_of_later_claims(context: Context) -> Result<()> {
    let client = connect_with_long_ttl(&context, "3s").await?;
    let lease = context.settings().ttl;
    let [holder, waiter] = ["x"; 2].map(|name| Claim {
        lease,
        ..build_claim(name)
    });
    expect_held(client.acquire(&holder).await?)?;
    expect_waiting(client.acquire(&waiter).await?)?;
    ensure!(client.release(&holder, Duration::from_mins(10)).await?);
    // This release rewrites the index. It must not reduce the index's ttl to `min_ttl`, which is
    // twice the waiter's padded lease.
    client.release(&waiter, NO_LINGER).await?;
    sleep(2 * lease + Duration::from_secs(5)).await;
    expect_waiting(client.acquire(&build_claim("x")).await?)
}
