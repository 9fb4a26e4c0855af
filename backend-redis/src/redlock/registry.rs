//! Stores the quorum state of one client's claims, and notifies the engine when one changes.

use std::sync::OnceLock;

use foldhash::HashMap;
use leasehold_core::backend::{ClaimId, WakeUps, Waking};
use parking_lot::{Mutex, MutexGuard};

use super::{quorum::QuorumState, status::NodeStatus};
use crate::notify::Notification;

/// Contains each claim from its first acquire until it is released or reported absent.
#[derive(Default)]
pub(super) struct QuorumRegistry {
    states: Mutex<HashMap<ClaimId, QuorumState>>,
    notifier: OnceLock<WakeUps>,
}

impl QuorumRegistry {
    pub(super) fn lock_states(&self) -> MutexGuard<'_, HashMap<ClaimId, QuorumState>> {
        self.states.lock()
    }

    pub(super) fn remove_claims(&self, ids: impl Iterator<Item = ClaimId>) {
        let mut states = self.lock_states();
        for id in ids {
            states.remove(&id);
        }
        let capacity = (4 * states.len()).max(1024);
        states.shrink_to(capacity);
    }

    /// Sets the `notifier`. Returns `Polled` if another engine has already attached one.
    pub(super) fn attach_notifier(&self, notifier: WakeUps) -> Waking {
        match self.notifier.set(notifier) {
            Ok(()) => Waking::Pushed,
            Err(_) => Waking::Polled,
        }
    }

    /// Handles a `notification` from the node at `node_index`.
    pub(super) fn handle_notification(&self, node_index: usize, notification: Notification) {
        match (notification, self.notifier.get()) {
            (
                Notification::Granted {
                    id,
                    ticket,
                    is_first,
                },
                _,
            ) if is_first => {
                let status = NodeStatus::Admitted {
                    ticket,
                    predecessors: Vec::new(),
                };
                self.record_async_status(node_index, id, &status);
            }
            (Notification::Granted { id, .. } | Notification::Poll(id), Some(notifier)) => {
                notifier.look(id);
            }
            (Notification::Interrupted, Some(notifier)) => notifier.look_all(),
            (_, None) => {}
        }
    }

    /// Records a `status` from a notification or a late response, and notifies the engine if claim
    /// `id` now holds or has become unresolved.
    pub(super) fn record_async_status(&self, node_index: usize, id: ClaimId, status: &NodeStatus) {
        let mut states = self.lock_states();
        let Some(state) = states.get_mut(&id).filter(|state| !state.is_held()) else {
            return;
        };
        let was_unresolved = state.is_unresolved();
        state.record_status(node_index, status);
        let granted_ticket = state.ticket().filter(|_| state.is_held());
        let became_unresolved = state.is_unresolved() && !was_unresolved;
        drop(states);
        match (self.notifier.get(), granted_ticket) {
            (Some(notifier), Some(ticket)) => notifier.granted(id, ticket),
            (Some(notifier), None) if became_unresolved => notifier.look(id),
            _ => {}
        }
    }
}
