//! A backend stays safe behind a wrapper, and a `Builder` takes its defaults from the backend.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use leasehold_core::{
    Backend, Builder, Locks,
    backend::{Answer, Claim, async_trait},
};
use tokio::time::{sleep, timeout};

use super::{
    checker::ExclusionChecker,
    support::{OBSERVATION_PERIOD, STALL_ALLOWANCE, Waiter, api_cases, check, check_eq, is_locked},
};
use crate::{
    api::Api,
    case::{Case, Need},
    context::Context,
    skip::Skip,
};

/// The ttl of a wrapped client, which is 30 times the backend's ttl and grace period.
const BUILDER_TTL: Duration = Duration::from_secs(90);
const TOKEN_OFFSET: u64 = 1 << 60;

pub(super) fn list_cases() -> Vec<Case> {
    api_cases![
        minimal_wrapper_loses_its_hold_before_the_next_grant,
        minimal_wrapper_renews_within_the_lease_of_the_store,
        minimal_wrapper_keeps_the_token_offset: Need::Url,
        builder_uses_the_settings_of_the_url: Need::Url,
    ]
}

/// Forwards only the required methods, so the engine sees the default guarantees and settings.
struct MinimalWrapper(Arc<dyn Backend>);

#[async_trait]
impl Backend for MinimalWrapper {
    async fn acquire(&self, claim: &Claim) -> leasehold_core::Result<Answer> {
        self.0.acquire(claim).await
    }

    async fn renew(&self, claim: &Claim) -> leasehold_core::Result<Answer> {
        self.0.renew(claim).await
    }

    async fn release(&self, claim: &Claim, linger: Duration) -> leasehold_core::Result<bool> {
        self.0.release(claim, linger).await
    }
}

fn build_wrapped_client(backend: Arc<dyn Backend>) -> Locks {
    (Locks::builder(MinimalWrapper(backend)).ttl(BUILDER_TTL)).build()
}

async fn minimal_wrapper_loses_its_hold_before_the_next_grant(cx: Context, api: Api) -> Result<()> {
    let ((backend, proxies), contender) = (cx.proxied_backend().await?, cx.client().await?);
    let guarantees = backend.guarantees();
    let client = api.wrap_client(&build_wrapped_client(backend))?;
    let (guard, checker) = (
        client.lock("x").acquire().await?,
        ExclusionChecker::default(),
    );
    checker.record_exclusive(&guard)?;
    let grace = guarantees.grace.filter(|grace| !grace.is_zero());
    for max_lease in [guarantees.negotiated_ttl, grace].into_iter().flatten() {
        let valid_for = guard.valid_for();
        check!(
            valid_for <= max_lease,
            "valid_for={valid_for:?} exceeds the negotiated ttl or grace period of {max_lease:?}: \
             set Answer::max_lease"
        );
    }

    let waiter = Waiter::enqueue(&contender, contender.lock("x")).await?;
    proxies.reject_connections();
    // A store that applies `BUILDER_TTL` grants nothing in this period.
    let period = contender.expiry() + STALL_ALLOWANCE;
    let result = match timeout(period, waiter.wait_for_result()).await {
        Ok(next_guard) => next_guard.and_then(|next_guard| checker.record_exclusive(&next_guard)),
        Err(_) => Ok(()),
    };
    // Dropping a blocking guard waits for its release.
    proxies.clear_faults();
    result
}

async fn minimal_wrapper_renews_within_the_lease_of_the_store(cx: Context, api: Api) -> Result<()> {
    let (backend, contender) = (cx.backend().await?, cx.client().await?);
    let client = api.wrap_client(&build_wrapped_client(backend))?;
    let guard = client.lock("x").acquire().await?;
    sleep(contender.expiry() + OBSERVATION_PERIOD).await;
    check!(guard.is_held(), "the hold was not renewed");
    check!(is_locked(&contender, "x").await?, "two holders");
    Ok(guard.release().await?)
}

/// Connects with `TOKEN_OFFSET` in the URL, or skips the case if the backend has no settings.
async fn connect_with_token_offset(cx: &Context) -> Result<Arc<dyn Backend>> {
    let url = format!("{}&token_offset={TOKEN_OFFSET}", cx.url()?);
    let backend = cx.backend_at(&url).await?;
    if backend.settings() == Default::default() {
        bail!(Skip::MissingMethod("settings"));
    }
    Ok(backend)
}

async fn check_token_offset(cx: &Context, locks: &Locks, api: Api) -> Result<()> {
    let base_token = cx.client().await?.lock("x").await?.token();
    let token = api.wrap_client(locks)?.lock("x").acquire().await?.token();
    check!(
        u64::from(token) > u64::from(base_token) + TOKEN_OFFSET,
        "token {token} is not greater than {base_token} plus token_offset={TOKEN_OFFSET}"
    );
    Ok(())
}

async fn minimal_wrapper_keeps_the_token_offset(cx: Context, api: Api) -> Result<()> {
    let locks = build_wrapped_client(connect_with_token_offset(&cx).await?);
    check_token_offset(&cx, &locks, api).await
}

async fn builder_uses_the_settings_of_the_url(cx: Context, api: Api) -> Result<()> {
    let backend = connect_with_token_offset(&cx).await?;
    let negotiated_ttl = backend.guarantees().negotiated_ttl;
    check_eq!(backend.settings().namespace, cx.settings().namespace);
    check_eq!(backend.settings().token_offset, TOKEN_OFFSET);

    let locks = Builder::new(backend).connect().await?;
    check_eq!(locks.ttl(), negotiated_ttl.unwrap_or(cx.settings().ttl));
    check_token_offset(&cx, &locks, api).await
}
