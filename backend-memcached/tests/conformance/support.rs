//! Claim builders and assertions for the memcached-specific cases.

use std::{net::SocketAddr, slice, sync::Arc, time::Duration};

use anyhow::{Result, bail, ensure};
use leasehold_conformance::Context;
use leasehold_core::{
    Backend, Error, ErrorKind, Name,
    backend::{Answer, Claim, Share, Standing, only},
};

pub(crate) const NO_LINGER: Duration = Duration::ZERO;

/// Builds an exclusive claim whose lease is longer than any case.
pub(crate) fn build_claim(name: &str) -> Claim {
    let name = Name::new(name).expect("the lock name must be valid");
    Claim::new(name, Share::EXCLUSIVE, Duration::from_mins(10))
}

pub(crate) fn build_read_claim(name: &str) -> Claim {
    Claim {
        share: Share::READ,
        ..build_claim(name)
    }
}

pub(crate) async fn poll_claim(backend: &dyn Backend, claim: &Claim) -> Result<Answer, Error> {
    only(backend.look_all(slice::from_ref(claim)).await)
}

/// Returns the ticket if the status in `response` is `Held`, and otherwise an error.
pub(crate) fn expect_held(response: Answer) -> Result<u64> {
    match response.standing {
        Standing::Held { ticket } => Ok(ticket),
        actual => bail!("expected Held, got {actual:?}"),
    }
}

pub(crate) fn expect_waiting(response: Answer) -> Result<()> {
    ensure!(
        matches!(response.standing, Standing::Waiting { .. }),
        "expected Waiting, got {response:?}"
    );
    Ok(())
}

/// Checks that `result` is an error of `kind` whose message contains all `substrings`.
pub(crate) fn expect_error<T>(
    result: Result<T, Error>,
    kind: ErrorKind,
    substrings: &[&str],
) -> Result<()> {
    let Err(error) = result else {
        bail!("expected {kind:?} containing {substrings:?}, got Ok");
    };
    let contains_all = substrings.iter().all(|text| error.message().contains(text));
    ensure!(
        error.kind() == kind && contains_all,
        "expected {kind:?} containing {substrings:?}, got: {error}"
    );
    Ok(())
}

/// Builds a URL for `address` in the case's namespace. Its ttl gives the maximum response timeout.
pub(crate) fn build_long_ttl_url(context: &Context, address: SocketAddr, grace: &str) -> String {
    let namespace = &context.settings().namespace;
    format!("memcached://{address}?namespace={namespace}&ttl=15s&grace={grace}")
}

/// Connects directly to the case's server with the maximum response timeout.
pub(crate) async fn connect_with_long_ttl(
    context: &Context,
    grace: &str,
) -> Result<Arc<dyn Backend>> {
    let url = build_long_ttl_url(context, context.store()?.endpoints()[0], grace);
    context.backend_at(&url).await
}
