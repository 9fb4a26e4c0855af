//! The claims of one client, from before their first request until their release has finished.

use std::{
    collections::{VecDeque, hash_map::Entry},
    sync::Arc,
};

use crossbeam_utils::CachePadded;
use foldhash::HashMap;
use parking_lot::Mutex;

use super::claim::LiveClaim;
use crate::{
    backend::{ClaimId, Notification, NotificationSink},
    clock::Timestamp,
    error::{Error, Result},
    name::Name,
    weak_map::shrink_if_sparse,
};

#[derive(Default)]
pub(super) struct ClaimRegistry(CachePadded<Mutex<RegistryState>>);

#[derive(Default)]
struct RegistryState {
    /// The claims that the heartbeat renews.
    active_claims: HashMap<ClaimId, Arc<LiveClaim>>,
    pending_releases: HashMap<Name, VecDeque<PendingRelease>>,
    is_heartbeat_running: bool,
    is_closed: bool,
}

#[derive(Clone)]
pub(super) struct PendingRelease {
    pub(super) claim: Arc<LiveClaim>,
    pub(super) started_at: Timestamp,
}

impl ClaimRegistry {
    /// Adds `claim`, and returns true if the caller must start the heartbeat.
    pub(super) fn register_claim(&self, claim: &Arc<LiveClaim>) -> Result<bool> {
        let mut state = self.0.lock();
        state.check_open()?;
        state.active_claims.insert(claim.id, Arc::clone(claim));
        Ok(!std::mem::replace(&mut state.is_heartbeat_running, true))
    }

    pub(super) fn unregister_claim(&self, id: ClaimId) {
        self.0.lock().active_claims.remove(&id);
    }

    pub(super) fn find_claim(&self, id: ClaimId) -> Option<Arc<LiveClaim>> {
        self.0.lock().active_claims.get(&id).cloned()
    }

    pub(super) fn list_claims(&self) -> Vec<Arc<LiveClaim>> {
        self.0.lock().active_claims.values().cloned().collect()
    }

    /// Moves the claim `id` to the pending releases. Returns false if it was not active.
    pub(super) fn begin_release(&self, id: ClaimId, started_at: Timestamp) -> bool {
        let mut state = self.0.lock();
        let Some(claim) = state.active_claims.remove(&id) else {
            return false;
        };
        let releases = state.pending_releases.entry(claim.name.clone());
        (releases.or_default()).push_back(PendingRelease { claim, started_at });
        true
    }

    pub(super) fn finish_release(&self, claim: &LiveClaim) {
        let name = claim.name.clone();
        if let Entry::Occupied(mut entry) = self.0.lock().pending_releases.entry(name) {
            let releases = entry.get_mut();
            if let Some(index) = (releases.iter()).position(|release| release.claim.id == claim.id)
            {
                releases.remove(index);
            }
            if releases.is_empty() {
                entry.remove();
            }
        }
    }

    pub(super) fn list_pending_releases(&self, name: &Name) -> VecDeque<PendingRelease> {
        (self.0.lock().pending_releases.get(name).cloned()).unwrap_or_default()
    }

    pub(super) fn find_oldest_release(&self, name: &Name) -> Option<PendingRelease> {
        self.0.lock().pending_releases.get(name)?.front().cloned()
    }

    /// Frees spare capacity, and returns true if the heartbeat has claims left. Otherwise the next
    /// [`register_claim`](Self::register_claim) starts a new heartbeat.
    pub(super) fn continue_heartbeat(&self) -> bool {
        let mut state = self.0.lock();
        shrink_if_sparse(&mut state.active_claims);
        shrink_if_sparse(&mut state.pending_releases);
        state.is_heartbeat_running =
            !state.active_claims.is_empty() || !state.pending_releases.is_empty();
        state.is_heartbeat_running
    }

    pub(super) fn mark_heartbeat_stopped(&self) {
        self.0.lock().is_heartbeat_running = false;
    }

    pub(super) fn check_open(&self) -> Result<()> {
        self.0.lock().check_open()
    }

    /// Rejects all later registrations.
    pub(super) fn close(&self) {
        self.0.lock().is_closed = true;
    }
}

impl RegistryState {
    fn check_open(&self) -> Result<()> {
        if self.is_closed {
            return Err(Error::unavailable("this client has been closed"));
        }
        Ok(())
    }
}

impl NotificationSink for ClaimRegistry {
    fn handle_notification(&self, notification: Notification) {
        match notification {
            Notification::Granted { id, ticket } if let Some(claim) = self.find_claim(id) => {
                claim.apply_grant(ticket);
            }
            Notification::Changed(id) if let Some(claim) = self.find_claim(id) => {
                claim.request_poll();
            }
            Notification::Removed(id) if let Some(claim) = self.find_claim(id) => {
                claim.mark_removed();
            }
            Notification::AllChanged => {
                (self.list_claims().iter()).for_each(|claim| claim.request_poll());
            }
            _ => {}
        }
    }
}
