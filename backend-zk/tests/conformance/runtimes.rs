//! Sessions and queue watchers that a direct call starts from a short-lived runtime.

use std::{assert_matches, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use leasehold_conformance::{Case, Context, cases, wait_until};
use leasehold_core::{
    Backend, Builder,
    backend::{Answer, Claim, Share, Standing},
};
use tokio::{runtime, task::spawn_blocking};

use crate::support::*;

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        replacement_session_outlives_the_callers_runtime,
        queue_watcher_outlives_the_callers_runtime,
    ]
}

async fn acquire_on_new_runtime(backend: &Arc<dyn Backend>, claim: &Claim) -> Result<Answer> {
    let (backend, claim) = (Arc::clone(backend), claim.clone());
    spawn_blocking(move || {
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        Ok(runtime.block_on(backend.acquire(&claim))?)
    })
    .await?
}

async fn replacement_session_outlives_the_callers_runtime(context: Context) -> Result<()> {
    let (backend, proxies) = context.proxied_backend().await?;
    let mut old_claim = build_claim(&context, "a", Share::EXCLUSIVE)?;
    // With this lease, the claim becomes absent only when its session expires.
    old_claim.lease = Duration::from_hours(1);
    expect_held(backend.acquire(&old_claim).await)?;
    proxies.reject_connections();
    wait_until("the expiry of the session", || async {
        ensure!(backend.renew(&old_claim).await?.standing == Standing::Absent);
        Ok(())
    })
    .await?;
    proxies.clear_faults();

    let claim = build_claim(&context, "b", Share::EXCLUSIVE)?;
    let ticket = expect_held(Ok(acquire_on_new_runtime(&backend, &claim).await?))?;
    assert_eq!(expect_held(backend.renew(&claim).await)?, ticket);
    Ok(())
}

async fn queue_watcher_outlives_the_callers_runtime(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let guard = connect_client(&context).await?.lock("a").await?;
    let backend = context.backend().await?;
    let client = Builder::new(Arc::clone(&backend)).build();
    let claim = build_claim(&context, "a", Share::EXCLUSIVE)?;
    let response = acquire_on_new_runtime(&backend, &claim).await?;
    assert_matches!(response.standing, Standing::Waiting { .. });

    let waiter = spawn_waiter(&client, "a");
    let paths = wait_for_node_count(&context, "a", 3).await?;
    backend.release(&claim, Duration::ZERO).await?;
    wait_until_watched(&context, &paths[2]).await?;
    guard.release().await?;
    let _guard = waiter.await??;
    Ok(())
}
