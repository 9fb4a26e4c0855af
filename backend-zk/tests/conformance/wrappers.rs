//! A wrapper that forwards only the required methods, so its client gets no negotiated ttl.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use leasehold_conformance::{Case, Context, cases};
use leasehold_core::{
    Backend, Error, Locks,
    backend::{Answer, Claim, Share, async_trait},
};
use tokio::time::sleep;

use crate::support::*;

/// The test server's `maxSessionTimeout`.
const MAX_SESSION_TIMEOUT: Duration = Duration::from_secs(60);
const CLIENT_TTL: Duration = Duration::from_secs(90);

struct MinimalWrapper(Arc<dyn Backend>);

#[async_trait]
impl Backend for MinimalWrapper {
    async fn acquire(&self, claim: &Claim) -> Result<Answer, Error> {
        self.0.acquire(claim).await
    }

    async fn renew(&self, claim: &Claim) -> Result<Answer, Error> {
        self.0.renew(claim).await
    }

    async fn release(&self, claim: &Claim, linger: Duration) -> Result<bool, Error> {
        self.0.release(claim, linger).await
    }
}

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        responses_contain_the_negotiated_timeout_and_the_token_offset,
        ttl_above_the_session_timeout_gives_one_holder_in_a_partition,
    ]
}

async fn responses_contain_the_negotiated_timeout_and_the_token_offset(
    context: Context,
) -> Result<()> {
    let context = context.with_ttl(CLIENT_TTL);
    let url = format!("{}&token_offset=7", context.url()?);
    let backend = context.backend_at(&url).await?;
    let settings = backend.settings();
    assert_eq!((settings.ttl, settings.token_offset), (CLIENT_TTL, 7));

    let holder_claim = build_claim(&context, "a", Share::EXCLUSIVE)?;
    let waiter_claim = build_claim(&context, "a", Share::EXCLUSIVE)?;
    for claim in [holder_claim, waiter_claim] {
        for response in [backend.acquire(&claim).await?, backend.renew(&claim).await?] {
            assert_eq!(response.max_lease, Some(MAX_SESSION_TIMEOUT));
            assert_eq!(response.token_offset, 7);
        }
    }
    Ok(())
}

/// The session timeout is the suite's ttl instead of `MAX_SESSION_TIMEOUT`, to keep the test short.
async fn ttl_above_the_session_timeout_gives_one_holder_in_a_partition(
    context: Context,
) -> Result<()> {
    let (backend, proxies) = context.proxied_backend().await?;
    let client = Locks::builder(MinimalWrapper(backend))
        .ttl(CLIENT_TTL)
        .build();
    let old_guard = client.lock("a").await?;
    let waiter = spawn_waiter(&connect_client(&context).await?, "a");
    sleep(context.settings().ttl * 3 / 2).await;
    assert!(old_guard.is_held());
    assert!(!waiter.is_finished());

    proxies.blackhole();
    let new_guard = waiter.await??;
    assert!(!old_guard.is_held());
    assert!(new_guard.token() > old_guard.token());
    Ok(())
}
