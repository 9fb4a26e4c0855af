//! The connection pool, with the backend called directly and not through the engine.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use futures_util::poll;
use leasehold_conformance::{Case, Context, cases, proxy::FaultProxy, supervise::Port};
use leasehold_core::{Backend, ErrorKind};
use leasehold_memcached::MemcachedBackend;
use tokio::{runtime, task::spawn_blocking, time::timeout};

use crate::support::{
    NO_LINGER, build_claim, build_long_ttl_url, connect_with_long_ttl, expect_error, expect_held,
};

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        connections_outlive_runtime_of_caller,
        parked_futures_do_not_block_other_requests,
        one_failure_discards_stale_connections_of_both_roles,
        rejected_new_connection_does_not_close_renewal_connection,
    ]
}

async fn connections_outlive_runtime_of_caller(context: Context) -> Result<()> {
    connect_with_long_ttl(&context, "3s").await?;
    let url = build_long_ttl_url(&context, context.store()?.endpoints()[0], "3s");
    let open_connections = async move {
        let (client, holder) = (
            MemcachedBackend::connect(url.parse()?).await?,
            build_claim("x"),
        );
        expect_held(client.acquire(&holder).await?)?;
        expect_held(client.renew(&holder).await?)?;
        anyhow::Ok((client, holder))
    };
    let run_on_temporary_runtime = || {
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(open_connections)
    };
    let (client, holder) = spawn_blocking(run_on_temporary_runtime).await??;
    expect_held(client.renew(&holder).await?)?;
    ensure!(client.release(&holder, NO_LINGER).await?);
    Ok(())
}

async fn parked_futures_do_not_block_other_requests(context: Context) -> Result<()> {
    let client = connect_with_long_ttl(&context, "3s").await?;
    // Each role gets more requests than it has connections, and `cautions` takes the probe lock.
    let claims = ["parked"; 8].map(build_claim);
    let mut parked_requests = Vec::new();
    for claim in &claims {
        parked_requests.extend([client.acquire(claim), client.renew(claim)]);
    }
    for request in &mut parked_requests {
        let _ = poll!(request);
    }
    let mut parked_probe = client.cautions();
    let _ = poll!(&mut parked_probe);

    let send_requests = async {
        let holder = build_claim("x");
        client.cautions().await?;
        expect_held(client.acquire(&holder).await?)?;
        expect_held(client.renew(&holder).await?).map(drop)
    };
    (timeout(Duration::from_secs(15), send_requests).await)
        .context("a parked future blocked another request")?
}

async fn one_failure_discards_stale_connections_of_both_roles(context: Context) -> Result<()> {
    let proxy = FaultProxy::open(context.store()?.endpoints()[0]).await?;
    let url = build_long_ttl_url(&context, proxy.address(), "3s");
    let (client, holder) = (context.backend_at(&url).await?, build_claim("x"));
    expect_held(client.acquire(&holder).await?)?;
    expect_held(client.renew(&holder).await?)?;
    proxy.blackhole_open_connections();
    let result = client.inspect(&holder.name).await;
    expect_error(result, ErrorKind::Unavailable, &["did not respond"])?;
    expect_held(client.renew(&holder).await?)?;
    ensure!(client.release(&holder, NO_LINGER).await?);
    Ok(())
}

async fn rejected_new_connection_does_not_close_renewal_connection(context: Context) -> Result<()> {
    let proxy = FaultProxy::open(context.store()?.endpoints()[0]).await?;
    let url = build_long_ttl_url(&context, proxy.address(), "3s");
    let (client, holder) = (context.backend_at(&url).await?, build_claim("x"));
    expect_held(client.acquire(&holder).await?)?;
    // After these two calls, the only open connection is the one for renewals.
    client.close().await;
    expect_held(client.renew(&holder).await?)?;
    let closed_port = Port::reserve()?;
    proxy.retarget(closed_port.address());
    let result = client.inspect(&holder.name).await;
    expect_error(result, ErrorKind::Unavailable, &[])?;
    expect_held(client.renew(&holder).await?).map(drop)
}
