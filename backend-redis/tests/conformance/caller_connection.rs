//! The connection that a client opens on a runtime that sends many requests.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::poll_immediate;
use leasehold_conformance::{Case, Context, cases, proxy::FaultProxies};
use leasehold_core::Locks;
use tokio::{
    runtime::{Builder, Runtime},
    task::spawn_blocking,
};

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        idle_runtime_does_not_delay_other_runtimes,
        request_cancelled_by_a_runtime_shutdown_is_released,
    ]
}

/// Far below the response timeout of a client with the long ttl.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Returns a client, and an idle runtime on which it has opened a connection.
async fn connect_with_caller_connection(cx: &Context) -> Result<(Locks, Runtime, FaultProxies)> {
    let (client, proxies) = cx.proxied_client().await?;
    // The proxy may count the two initial connections only after the first requests.
    client.lock("warm-up").await?.downgrade().await?;
    let (locks, initial_count) = (Locks::clone(&client), proxies.accepted_connections());
    spawn_blocking(move || {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        for _ in 0..200 {
            runtime.block_on(async { locks.lock("warm-up").await?.release().await })?;
        }
        let opened_count = proxies.accepted_connections() - initial_count;
        ensure!(
            opened_count == 1,
            "expected 1 new connection, got {opened_count}"
        );
        Ok((locks, runtime, proxies))
    })
    .await?
}

async fn idle_runtime_does_not_delay_other_runtimes(cx: Context) -> Result<()> {
    let (locks, runtime, _proxies) = connect_with_caller_connection(&cx.with_long_ttl()).await?;
    let result = locks.lock("x").timeout(TIMEOUT).run(async |_| {}).await;
    runtime.shutdown_background();
    Ok(result?)
}

async fn request_cancelled_by_a_runtime_shutdown_is_released(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (locks, runtime, proxies) = connect_with_caller_connection(&cx).await?;
    proxies.delay_replies(Duration::from_millis(200));
    let request = locks.lock("x");
    spawn_blocking(move || {
        let mut request = request.into_future();
        let is_pending = runtime.block_on(async {
            poll_immediate(&mut request).await;
            tokio::task::yield_now().await;
            poll_immediate(&mut request).await.is_none()
        });
        drop(runtime);
        drop(request);
        ensure!(is_pending, "the request completed before the shutdown");
        Ok(())
    })
    .await??;
    locks.lock("x").timeout(TIMEOUT).await?.release().await?;
    Ok(cx
        .client()
        .await?
        .lock("x")
        .timeout(TIMEOUT)
        .run(async |_| {})
        .await?)
}
