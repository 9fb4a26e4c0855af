//! Helpers for cases that call a [`Backend`] directly, without the engine.

use std::{panic::Location, time::Duration};

use anyhow::{Result, bail};
use leasehold_core::{
    Backend, Name,
    backend::{Answer, Claim, Share, Standing, TICKET_LIMIT},
};
use tokio::time::sleep;

use crate::context::Context;

pub(super) fn build_claim(cx: &Context, name: &str, share: Share) -> Result<Claim> {
    Ok(Claim::new(Name::new(name)?, share, cx.settings().ttl))
}

pub(super) fn build_exclusive_claim(cx: &Context) -> Result<Claim> {
    build_claim(cx, "x", Share::EXCLUSIVE)
}

#[track_caller]
pub(super) fn expect_held(response: Answer) -> Result<u64> {
    match response.standing {
        Standing::Held { ticket } if ticket < TICKET_LIMIT => Ok(ticket),
        actual => bail!(
            "{}: expected Held with a ticket below TICKET_LIMIT, actual {actual:?}",
            Location::caller()
        ),
    }
}

#[track_caller]
pub(super) fn expect_waiting(response: Answer) -> Result<()> {
    match response.standing {
        Standing::Waiting { behind: 1.., .. } => Ok(()),
        actual => bail!(
            "{}: expected Waiting, actual {actual:?}",
            Location::caller()
        ),
    }
}

/// Returns the ttl that the store negotiated, or else the configured ttl.
pub(super) fn get_effective_ttl(cx: &Context, backend: &dyn Backend) -> Duration {
    (backend.guarantees().negotiated_ttl).unwrap_or(cx.settings().ttl)
}

/// Returns the maximum time that a claim stays in the queue after its last renewal.
pub(super) fn get_expiry_bound(cx: &Context, backend: &dyn Backend) -> Duration {
    get_effective_ttl(cx, backend) + backend.guarantees().expiry_slack
}

/// Enqueues `claim`, renews it until it is held, and returns its ticket.
pub(super) async fn poll_until_held(backend: &dyn Backend, claim: &Claim) -> Result<u64> {
    loop {
        match backend.acquire(claim).await?.standing {
            Standing::Held { ticket } => return Ok(ticket),
            _ => sleep(Duration::from_millis(50)).await,
        }
    }
}
