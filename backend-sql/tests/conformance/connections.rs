//! The backend's settings, and the lifetime of its connections.

use std::{pin::pin, time::Duration};

use anyhow::Result;
use futures_util::{future::try_join_all, poll};
use leasehold_conformance::{Case, Context, WAIT_TIMEOUT, cases};
use leasehold_core::Backend;
use leasehold_sql::{SqlBackend, Table};
use tokio::{runtime, task::spawn_blocking, time::timeout};

use crate::support::*;

pub(crate) fn list_cases<DB: TestDatabase>() -> Vec<Case> {
    let mut cases = generic_cases![DB; backend_from_pool_reports_its_settings];
    cases.extend(cases![
        connections_outlive_runtimes_of_callers,
        unpolled_requests_do_not_exhaust_connections,
    ]);
    cases
}

pub(crate) fn list_server_cases() -> Vec<Case> {
    cases![one_failure_discards_stale_connections_of_all_roles]
}

async fn backend_from_pool_reports_its_settings<DB: TestDatabase>(context: Context) -> Result<()> {
    let mut settings = context.clone().with_long_ttl().settings().clone();
    settings.token_offset = 1000;
    let pool = open_pool::<DB>(&context, 1).await?;
    let backend = SqlBackend::from_pool(&pool, Table::default(), &settings).await?;
    assert_eq!(backend.settings(), settings);

    let claims = [build_claim("job")];
    for result in [
        backend.acquire(&claims[0]).await,
        backend.renew(&claims[0]).await,
        backend.look_all(&claims).await.remove(0),
    ] {
        assert_eq!(result?.token_offset, 1000);
    }
    Ok(())
}

/// Runs `future` on a new runtime, and then shuts that runtime down.
fn run_on_new_runtime<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    (runtime::Builder::new_current_thread()
        .enable_all()
        .build()?)
    .block_on(future)
}

async fn connections_outlive_runtimes_of_callers(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let url = context.url()?.parse()?;
    spawn_blocking(|| {
        let backend = run_on_new_runtime(async { Ok(SqlBackend::connect(url).await?) })?;
        for _ in 0..3 {
            // Concurrent requests open more connections.
            let requests =
                ["a", "b", "c", "d"].map(|name| acquire_and_release(&backend, name, LONG_LEASE));
            run_on_new_runtime(try_join_all(requests))?;
        }
        Ok(())
    })
    .await?
}

async fn unpolled_requests_do_not_exhaust_connections(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let backend = context.backend().await?;
    let claims = ["a", "b", "c", "d"].map(build_claim);
    let mut requests = pin!(try_join_all(
        claims.iter().map(|claim| backend.acquire(claim))
    ));
    let _ = poll!(&mut requests);
    timeout(
        WAIT_TIMEOUT,
        acquire_and_release(&*backend, "job", LONG_LEASE),
    )
    .await??;
    Ok(())
}

async fn one_failure_discards_stale_connections_of_all_roles(context: Context) -> Result<()> {
    let (context, holder) = (context.with_long_ttl(), build_claim("job"));
    let (backend, proxies) = context.proxied_backend().await?;
    let expected = backend.acquire(&holder).await?;
    for is_renewal_first in [true, false] {
        try_join_all((0..4).map(|_| backend.acquire(&holder))).await?;
        try_join_all((0..2).map(|_| backend.renew(&holder))).await?;
        proxies.reset();
        // A sweep may use a stale connection first, so this request does not always fail.
        let _ = match is_renewal_first {
            true => backend.renew(&holder).await,
            false => backend.acquire(&holder).await,
        };
        assert_eq!(backend.acquire(&holder).await?, expected);
        assert_eq!(backend.renew(&holder).await?, expected);
    }
    backend.release(&holder, Duration::ZERO).await?;
    Ok(())
}
