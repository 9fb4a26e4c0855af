//! Restarts and flushes, including those between two commands of one request.

use anyhow::{Result, ensure};
use leasehold_conformance::{
    Case, Context, Fault, Need, cases, servers::MemcachedStore, wait_until,
};
use leasehold_core::{Backend, ErrorKind, backend::Standing};
use leasehold_memcached::MemcachedBackend;
use tokio::time::Instant;

use crate::{
    proxy::InterceptingProxy,
    support::{
        NO_LINGER, build_claim, build_long_ttl_url, connect_with_long_ttl, expect_error,
        expect_held,
    },
};

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        flush_or_restart_starts_full_grace_period_and_tickets_increase: Need::OwnStore,
        flush_before_write_prevents_grant: Need::OwnStore,
        flush_during_marker_initialization_is_detected: Need::OwnStore,
        stats_reset_does_not_hide_flush_from_connected_client: Need::OwnStore,
        cas_id_from_previous_incarnation_deletes_nothing: Need::OwnStore,
    ]
}

/// Waits until the server's uptime exceeds the grace period, so that the first use of the case's
/// namespace is not delayed.
async fn wait_for_initial_grace_period(context: &Context) -> Result<()> {
    let url = context.url()?.replace("namespace=", "namespace=other-");
    context.backend_at(&url).await.map(drop)
}

async fn flush_or_restart_starts_full_grace_period_and_tickets_increase(
    context: Context,
) -> Result<()> {
    let (old_client, new_client) = (context.backend().await?, context.backend().await?);
    let (store, server) = (context.store()?, context.store_as::<MemcachedStore>()?);
    let mut holder = build_claim("x");
    let mut old_ticket = expect_held(old_client.acquire(&holder).await?)?;
    for fault in [Fault::Flush, Fault::Wipe, Fault::Wipe] {
        // These writes consume many CAS ids, which a restarted server assigns again.
        let writes = ["set busy 0 0 1 noreply\r\nx"; 5000].join("\r\n");
        server.send_command(&writes).await?;
        let later_claim = build_claim(&format!("after {old_ticket}"));
        old_ticket = old_ticket.max(expect_held(old_client.acquire(&later_claim).await?)?);

        let injected_at = Instant::now();
        store.inject(fault).await?;
        store.recover(fault).await?;
        let next_holder = build_claim("x");
        let acquire_lock = || async { expect_held(new_client.acquire(&next_holder).await?) };
        let new_ticket = wait_until("a grant", acquire_lock).await?;
        let elapsed = injected_at.elapsed();
        ensure!(
            elapsed >= context.settings().grace,
            "the lock was granted {elapsed:?} after a {fault}, within the grace period"
        );
        ensure!(
            new_ticket > old_ticket,
            "expected a ticket above {old_ticket} after a {fault}, got {new_ticket}"
        );
        let renew_holder = || async { Ok(old_client.renew(&holder).await?) };
        let response = wait_until("a renew response", renew_holder).await?;
        ensure!(response.standing == Standing::Absent, "{response:?}");
        ensure!(!old_client.release(&holder, NO_LINGER).await?);
        (holder, old_ticket) = (next_holder, new_ticket);
    }
    Ok(())
}

async fn flush_before_write_prevents_grant(context: Context) -> Result<()> {
    let mut proxy = InterceptingProxy::start(&context).await?;
    let direct_client = context.backend().await?;
    let proxied_client = proxy.connect_backend(&context).await?;
    expect_held(direct_client.acquire(&build_claim("x")).await?)?;
    let (contender, flush) = (build_claim("x"), context.store()?.inject(Fault::Flush));
    let acquire = proxied_client.acquire(&contender);
    let result = proxy.run_with_breakpoint(acquire, "ms ", flush).await?;
    expect_error(result, ErrorKind::Unavailable, &["grace"])
}

async fn flush_during_marker_initialization_is_detected(context: Context) -> Result<()> {
    wait_for_initial_grace_period(&context).await?;
    let mut proxy = InterceptingProxy::start(&context).await?;
    let proxied_url = build_long_ttl_url(&context, proxy.address, "3s").parse()?;
    // At the breakpoint, this client has read statistics that show no flush, and is about to store
    // a marker without a grace period.
    let acquire = async {
        let client = MemcachedBackend::connect(proxied_url).await?;
        client.acquire(&build_claim("x")).await
    };
    let (direct_url, store) = (context.url()?.parse()?, context.store()?);
    let acquire_and_flush = async {
        let client = MemcachedBackend::connect(direct_url).await?;
        expect_held(client.acquire(&build_claim("x")).await?)?;
        store.inject(Fault::Flush).await
    };
    let result = proxy
        .run_with_breakpoint(acquire, "cas ", acquire_and_flush)
        .await?;
    expect_error(result, ErrorKind::Unavailable, &["grace"])
}

async fn stats_reset_does_not_hide_flush_from_connected_client(context: Context) -> Result<()> {
    let (holder_client, contender_client) = (context.backend().await?, context.backend().await?);
    expect_held(holder_client.acquire(&build_claim("x")).await?)?;
    let server = context.store_as::<MemcachedStore>()?;
    server.send_command("flush_all\r\nstats reset").await?;
    let result = contender_client.acquire(&build_claim("x")).await;
    expect_error(result, ErrorKind::Unavailable, &["grace"])
}

async fn cas_id_from_previous_incarnation_deletes_nothing(context: Context) -> Result<()> {
    let extract_cas_id = |ticket: u64| ticket % 1_000_000;
    let (old_client, old_holder) = (
        connect_with_long_ttl(&context, "0s").await?,
        build_claim("x"),
    );
    let old_ticket = expect_held(old_client.acquire(&old_holder).await?)?;
    context.store()?.inject(Fault::Wipe).await?;
    context.store()?.recover(Fault::Wipe).await?;
    let (new_client, new_holder) = (
        connect_with_long_ttl(&context, "0s").await?,
        build_claim("x"),
    );
    let new_ticket = expect_held(new_client.acquire(&new_holder).await?)?;
    ensure!(
        extract_cas_id(old_ticket) == extract_cas_id(new_ticket),
        "expected tickets {old_ticket} and {new_ticket} to have the same CAS id"
    );

    let release_old_holder = || async { Ok(old_client.release(&old_holder, NO_LINGER).await?) };
    ensure!(!wait_until("a release response", release_old_holder).await?);
    ensure!(expect_held(new_client.renew(&new_holder).await?)? == new_ticket);
    let stats = context
        .store_as::<MemcachedStore>()?
        .send_command("stats")
        .await?;
    ensure!(stats.contains("STAT delete_hits 0\r\n"));
    Ok(())
}
