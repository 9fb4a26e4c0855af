//! The registry of this client's claims.
//!
//! An ephemeral node exists until its session ends, so it would outlive a lease that is not renewed.
//! Each claim is therefore registered when its create request is sent, and stays registered until
//! its node's deletion is confirmed. The maintenance task deletes the nodes of expired claims.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use leasehold_core::{
    Name,
    backend::{Claim, ClaimId},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::connection::{Reservation, Session};

#[derive(Default)]
pub(super) struct ClaimRegistry(Mutex<HashMap<ClaimId, RegistryEntry>>);

struct RegistryEntry {
    name: Name,
    reservation: Reservation,
    node: Option<CachedNode>,
    expires_at: Instant,
    /// True if a release without a linger has started.
    is_released: bool,
    /// Incremented each time that the claim's create request is sent again.
    generation: u32,
}

/// The last observed state of a claim's node.
#[derive(Clone, Debug)]
pub(super) struct CachedNode {
    pub(super) name: Arc<str>,
    pub(super) ticket: u64,
    pub(super) limit: u32,
    pub(super) is_holder: bool,
    /// True if the release also deletes the queue node, provided that it has no other children.
    pub(super) deletes_queue: bool,
}

/// A copy of one registry entry.
pub(super) struct ClaimRecord {
    pub(super) id: ClaimId,
    pub(super) name: Name,
    pub(super) session: Arc<Session>,
    /// `None` until the response to the create request is received.
    pub(super) node: Option<CachedNode>,
    /// True if the lease expired before a release started.
    pub(super) is_expired: bool,
    generation: u32,
}

impl RegistryEntry {
    fn is_live(&self, now: Instant) -> bool {
        now < self.expires_at && !self.is_released && !self.is_session_terminated()
    }

    fn is_session_terminated(&self) -> bool {
        self.reservation.session().is_terminated()
    }

    fn to_record(&self, id: ClaimId, now: Instant) -> ClaimRecord {
        ClaimRecord {
            id,
            name: self.name.clone(),
            session: Arc::clone(self.reservation.session()),
            node: self.node.clone(),
            is_expired: self.expires_at <= now && !self.is_released,
            generation: self.generation,
        }
    }
}

impl ClaimRegistry {
    pub(super) fn contains(&self, id: ClaimId) -> bool {
        self.0.lock().contains_key(&id)
    }

    /// Registers `claim`. The caller must not await between sending the create request and this call.
    pub(super) fn register_claim(&self, claim: &Claim, reservation: Reservation) {
        let mut entries = self.0.lock();
        let previous_entry = entries.get(&claim.id);
        let entry = RegistryEntry {
            name: claim.name.clone(),
            reservation,
            node: None,
            expires_at: Instant::now() + claim.lease,
            is_released: false,
            generation: previous_entry.map_or(0, |entry| entry.generation.wrapping_add(1)),
        };
        entries.insert(claim.id, entry);
    }

    /// Removes claim `id` after the server aborted its create transaction.
    pub(super) fn remove_aborted_claim(&self, id: ClaimId) {
        self.0.lock().remove(&id);
    }

    pub(super) fn cache_node(&self, id: ClaimId, node: CachedNode) {
        if let Some(entry) = self.0.lock().get_mut(&id) {
            entry.node = Some(node);
        }
    }

    /// Extends the lease of `claim`. Returns `None` if the claim is not registered or not live.
    pub(super) fn extend_lease(&self, claim: &Claim) -> Option<ClaimRecord> {
        let (mut entries, now) = (self.0.lock(), Instant::now());
        let entry = entries.get_mut(&claim.id)?;
        (entry.name == claim.name && entry.is_live(now)).then(|| {
            entry.expires_at = entry.expires_at.max(now + claim.lease);
            entry.to_record(claim.id, now)
        })
    }

    /// Returns the record of `claim` for a release. If `linger` is zero, later renewals are rejected.
    pub(super) fn begin_release(&self, claim: &Claim, linger: Duration) -> Option<ClaimRecord> {
        let (mut entries, now) = (self.0.lock(), Instant::now());
        let entry = (entries.get_mut(&claim.id)).filter(|entry| entry.name == claim.name)?;
        if linger.is_zero() && entry.is_live(now) {
            entry.is_released = true;
        }
        Some(entry.to_record(claim.id, now))
    }

    /// Removes a claim whose node no longer exists, unless its create request was sent again after
    /// `record` was copied.
    pub(super) fn remove_deleted_claim(&self, record: &ClaimRecord) {
        let mut entries = self.0.lock();
        if (entries.get(&record.id)).is_some_and(|entry| entry.generation == record.generation) {
            entries.remove(&record.id);
        }
    }

    /// Returns the claims whose leases have expired and whose sessions are still open.
    ///
    /// A claim of a terminated session is retained for `ttl` after its expiry, so that its release
    /// needs no request. This call then removes it.
    pub(super) fn collect_expired_claims(&self, ttl: Duration) -> Vec<ClaimRecord> {
        let (mut entries, now) = (self.0.lock(), Instant::now());
        entries.retain(|_, entry| now < entry.expires_at + ttl || !entry.is_session_terminated());
        let target_capacity = (entries.len() * 4).max(1024);
        entries.shrink_to(target_capacity);
        (entries.iter())
            .filter(|(_, entry)| entry.expires_at <= now && !entry.is_session_terminated())
            .map(|(&id, entry)| entry.to_record(id, now))
            .collect()
    }

    pub(super) fn clear(&self) {
        self.0.lock().clear();
    }
}
