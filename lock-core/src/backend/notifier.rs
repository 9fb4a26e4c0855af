//! Notifications from a backend to the waiters and holders of one client.

use std::{fmt, sync::Weak};

use super::claim::ClaimId;

/// How a waiter learns that its claim holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waking {
    /// The engine polls with [`look_all`](super::Backend::look_all), most often for the front of
    /// the queue.
    Polled,
    /// The backend calls [`WakeUps`]. The engine still polls when a lease ahead expires and at each
    /// renewal, so a lost notification only adds latency.
    Pushed,
}

pub(crate) enum Notification {
    Granted { id: ClaimId, ticket: u64 },
    Changed(ClaimId),
    AllChanged,
    Removed(ClaimId),
}

pub(crate) trait NotificationSink: Send + Sync {
    fn handle_notification(&self, notification: Notification);
}

/// The handle through which a backend notifies one client.
///
/// It holds a weak reference to the client. Its methods do not block, and ignore unknown ids.
#[derive(Clone)]
pub struct WakeUps {
    sink: Weak<dyn NotificationSink>,
    client_number: u32,
}

impl WakeUps {
    pub(crate) fn new(sink: Weak<dyn NotificationSink>, client_number: u32) -> Self {
        Self {
            sink,
            client_number,
        }
    }

    /// Returns the [`ClaimId::client`] of this client's claims, by which a store can address it.
    pub fn client(&self) -> u32 {
        self.client_number
    }

    /// Reports that the claim `id` now holds with `ticket`. The engine does not verify this with
    /// the store, so it must be as reliable as a response to `renew`. It may be called before
    /// `acquire` has returned.
    pub fn granted(&self, id: ClaimId, ticket: u64) {
        self.send(Notification::Granted { id, ticket });
    }

    /// Requests a poll of the claim `id`, whose status may have changed.
    pub fn look(&self, id: ClaimId) {
        self.send(Notification::Changed(id));
    }

    /// Requests a poll of every claim, because notifications may have been lost, as in a reconnect.
    pub fn look_all(&self) {
        self.send(Notification::AllChanged);
    }

    /// Reports that the claim `id` is no longer stored. Its hold ends immediately.
    pub fn gone(&self, id: ClaimId) {
        self.send(Notification::Removed(id));
    }

    /// Returns true if the client has been dropped.
    pub fn is_detached(&self) -> bool {
        self.sink.strong_count() == 0
    }

    fn send(&self, notification: Notification) {
        if let Some(sink) = self.sink.upgrade() {
            sink.handle_notification(notification);
        }
    }
}

impl fmt::Debug for WakeUps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WakeUps")
            .field("client", &self.client_number)
            .finish_non_exhaustive()
    }
}
