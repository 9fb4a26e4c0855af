//! Cached facts about this client's claims: the CAS id for a fast release, and the result of the
//! eviction check.
//!
//! A holder without an entry repeats the eviction check, and fails its renewals while the server is
//! short of memory. So an entry is removed only by a release, or after its lease has expired.

use std::time::Duration;

use foldhash::HashMap;
use leasehold_core::backend::{Claim, ClaimId, Timestamp};

use crate::layout::EXPIRY_SLACK;

/// The minimum interval between two scans for expired entries.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// The capacity below which the map is not shrunk, so that small workloads do not reallocate it.
const MIN_CAPACITY: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct ClaimCache {
    entries: HashMap<ClaimId, CacheEntry>,
    last_sweep: Option<Timestamp>,
}

#[derive(Debug)]
struct CacheEntry {
    /// The CAS id of the lease, if it was stored directly at its queue key.
    single_lease_cas: Option<u64>,
    /// The ticket of the grant that passed the eviction check. A claim that expires and is enqueued
    /// again has another ticket.
    verified_ticket: Option<u64>,
    /// The time after which the lease cannot exist on the server.
    expires_at: Timestamp,
}

impl ClaimCache {
    pub(crate) fn record_single_lease(
        &mut self,
        id: ClaimId,
        cas: u64,
        lease: Duration,
        now: Timestamp,
    ) {
        self.upsert_entry(id, lease, now).single_lease_cas = Some(cas);
    }

    pub(crate) fn record_verified_grant(&mut self, claim: &Claim, ticket: u64, now: Timestamp) {
        self.upsert_entry(claim.id, claim.lease, now)
            .verified_ticket = Some(ticket);
    }

    pub(crate) fn is_grant_verified(&self, id: ClaimId, ticket: u64) -> bool {
        (self.entries.get(&id)).is_some_and(|entry| entry.verified_ticket == Some(ticket))
    }

    /// Extends the existing entries of `claims`, whose leases may be rewritten at `now`. Then
    /// removes the expired entries, at most once per [`SWEEP_INTERVAL`].
    pub(crate) fn extend_entries(&mut self, claims: &[Claim], now: Timestamp) {
        for claim in claims {
            if let Some(entry) = self.entries.get_mut(&claim.id) {
                entry.extend_expiry(claim.lease, now);
            }
        }
        if (self.last_sweep).is_none_or(|last_sweep| now - last_sweep >= SWEEP_INTERVAL) {
            self.last_sweep = Some(now);
            self.entries.retain(|_, entry| entry.expires_at >= now);
            self.shrink_if_sparse();
        }
    }

    /// Removes the claim, and returns its CAS id if it was cached as a single lease.
    pub(crate) fn remove_claim(&mut self, id: ClaimId) -> Option<u64> {
        let entry = self.entries.remove(&id)?;
        self.shrink_if_sparse();
        entry.single_lease_cas
    }

    fn upsert_entry(&mut self, id: ClaimId, lease: Duration, now: Timestamp) -> &mut CacheEntry {
        let entry = self.entries.entry(id).or_insert(CacheEntry {
            single_lease_cas: None,
            verified_ticket: None,
            expires_at: now,
        });
        entry.extend_expiry(lease, now);
        entry
    }

    fn shrink_if_sparse(&mut self) {
        let required_capacity = self.entries.len().max(MIN_CAPACITY);
        if self.entries.capacity() > 4 * required_capacity {
            self.entries.shrink_to(required_capacity);
        }
    }
}

impl CacheEntry {
    /// Never reduces the expiry, because a renewal never shortens a stored lease.
    fn extend_expiry(&mut self, lease: Duration, now: Timestamp) {
        self.expires_at = self.expires_at.max(now + lease + EXPIRY_SLACK);
    }
}

#[cfg(test)]
mod tests {
    use leasehold_core::{Name, backend::Share};

    use super::*;

    const LEASE: Duration = Duration::from_secs(10);
    const CLAIM_COUNT: usize = 40_000;
    const TICKET: u64 = 7;

    fn build_populated_cache(claim_count: usize, now: Timestamp) -> (ClaimCache, Vec<Claim>) {
        let template = Claim::new(Name::new("x").unwrap(), Share::EXCLUSIVE, LEASE);
        let build_claim = |index| Claim {
            id: ClaimId(index as u128),
            ..template.clone()
        };
        let claims: Vec<_> = (0..claim_count).map(build_claim).collect();
        let mut cache = ClaimCache::default();
        for claim in &claims {
            cache.record_single_lease(claim.id, 1, LEASE, now);
            cache.record_verified_grant(claim, TICKET, now);
        }
        (cache, claims)
    }

    #[test]
    fn renewed_claims_keep_their_entries() {
        let start = Timestamp::now();
        let (mut cache, claims) = build_populated_cache(CLAIM_COUNT, start);
        for renewal_count in 1..=3 {
            let now = start + (LEASE + EXPIRY_SLACK) * renewal_count;
            cache.extend_entries(&[], now);
            cache.extend_entries(&claims, now);
        }
        for claim in &claims {
            assert!(cache.is_grant_verified(claim.id, TICKET));
            assert_eq!(cache.remove_claim(claim.id), Some(1));
        }
    }

    #[test]
    fn memory_of_expired_claims_is_freed() {
        let start = Timestamp::now();
        let (mut cache, claims) = build_populated_cache(CLAIM_COUNT, start);
        cache.extend_entries(&claims[..10], start + LEASE);
        cache.extend_entries(&[], start + 2 * LEASE);
        assert_eq!(cache.entries.len(), 10);
        assert!(cache.entries.capacity() <= 4 * MIN_CAPACITY);
    }

    #[test]
    fn memory_of_released_claims_is_freed() {
        let (mut cache, claims) = build_populated_cache(CLAIM_COUNT, Timestamp::now());
        for claim in &claims {
            cache.remove_claim(claim.id);
        }
        assert!(cache.entries.is_empty());
        assert!(cache.entries.capacity() <= 4 * MIN_CAPACITY);
    }

    #[test]
    fn grant_with_new_ticket_is_not_verified() {
        let (cache, claims) = build_populated_cache(1, Timestamp::now());
        assert!(!cache.is_grant_verified(claims[0].id, TICKET + 1));
    }
}
