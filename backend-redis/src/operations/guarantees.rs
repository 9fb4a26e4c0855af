//! The guarantees and cautions that both backends report.

use std::time::Duration;

use leasehold_core::{Caution, Guarantees, Result, Settings, backend::Answer};

/// Adds the token offset to each response, and limits its lease to the grace period, which a holder
/// must not outlast after the server has lost its claim.
pub(crate) fn apply_settings(
    mut responses: Vec<Result<Answer>>,
    settings: &Settings,
) -> Vec<Result<Answer>> {
    for response in responses.iter_mut().flatten() {
        response.max_lease = Some(settings.grace).filter(|grace| !grace.is_zero());
        response.token_offset = settings.token_offset;
    }
    responses
}

pub(crate) fn build_guarantees(endpoint: &str, settings: &Settings) -> Guarantees {
    Guarantees {
        store: endpoint.to_owned(),
        // A lease is rounded up to a millisecond, and is valid until the end of its last one.
        expiry_slack: Duration::from_millis(2),
        grace: Some(settings.grace),
        can_list: true,
        ..Guarantees::default()
    }
}

pub(crate) fn build_cautions(settings: &Settings) -> Vec<Caution> {
    let risk =
        "evictable=true accepts a server that may evict live locks and grant a second holder";
    Vec::from_iter(settings.evictable.then(|| Caution {
        risk: risk.to_owned(),
        fix: "set maxmemory-policy to noeviction, and remove evictable=true".to_owned(),
    }))
}
