//! The settings and limits that must hold through a wrapper with only the required methods.

use std::time::Duration;

use anyhow::{Result, ensure};
use leasehold_conformance::{Case, Context, cases};
use leasehold_core::{
    ErrorKind,
    backend::{Release, StoreUrl},
};

use crate::support::{
    NO_LINGER, build_claim, build_long_ttl_url, connect_with_long_ttl, expect_error, expect_held,
    poll_claim,
};

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        responses_carry_grace_period_and_token_offset,
        release_rejects_linger_above_limit,
    ]
}

async fn responses_carry_grace_period_and_token_offset(context: Context) -> Result<()> {
    let address = context.store()?.endpoints()[0];
    for (grace, expected_max_lease) in [("3s", Some(Duration::from_secs(3))), ("0s", None)] {
        let url = build_long_ttl_url(&context, address, grace) + "&token_offset=42";
        let client = context.backend_at(&url).await?;
        ensure!(client.settings() == *url.parse::<StoreUrl>()?.settings());
        let [holder, waiter] = [grace; 2].map(build_claim);
        for response in [
            client.acquire(&holder).await?,
            client.renew(&holder).await?,
            client.acquire(&waiter).await?,
            poll_claim(&*client, &waiter).await?,
        ] {
            ensure!(
                response.max_lease == expected_max_lease && response.token_offset == 42,
                "expected max_lease {expected_max_lease:?} and token_offset 42, got {response:?}"
            );
        }
    }
    Ok(())
}

async fn release_rejects_linger_above_limit(context: Context) -> Result<()> {
    let client = connect_with_long_ttl(&context, "3s").await?;
    let max_linger = client.guarantees().max_linger;
    let excessive_linger = max_linger + Duration::from_secs(1);
    let mut releases = Vec::new();
    for (name, linger) in [("x", max_linger), ("y", excessive_linger), ("z", NO_LINGER)] {
        let claim = build_claim(name);
        expect_held(client.acquire(&claim).await?)?;
        releases.push(Release { claim, linger });
    }
    let mut results = client.release_all(&releases).await;
    expect_error(results.remove(1), ErrorKind::InvalidInput, &["29 days"])?;
    ensure!(matches!(results[..], [Ok(true), Ok(true)]), "{results:?}");

    let rejected_claim = &releases[1].claim;
    let result = client.release(rejected_claim, Duration::MAX).await;
    expect_error(result, ErrorKind::InvalidInput, &["29 days"])?;
    expect_held(client.renew(rejected_claim).await?).map(drop)
}
