//! Receives notifications. Each client has a pub/sub channel, on which scripts publish its grants.

use std::sync::OnceLock;

use leasehold_core::{
    Namespace,
    backend::{ClaimId, TICKET_LIMIT, WakeUps, Waking},
};

use crate::{connection::Subscriber, layout::ClientId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notification {
    /// The claim holds on the server that published this notification.
    Granted {
        id: ClaimId,
        ticket: u64,
        /// True if no claim precedes it in that server's queue.
        is_first: bool,
    },
    /// The claim still waits, but must poll now because its poll delay may be too long.
    Poll(ClaimId),
    /// The subscription has ended or restarted, so notifications may have been lost.
    Interrupted,
}

impl Notification {
    /// Parses `ID TICKET alone|shared` or `ID look`.
    fn parse_message(message: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(message).ok()?.split(' ');
        let id = fields.next()?.parse().ok()?;
        Some(match fields.next()? {
            "look" => Self::Poll(id),
            ticket => Self::Granted {
                id,
                ticket: (ticket.parse().ok()).filter(|&ticket| ticket < TICKET_LIMIT)?,
                is_first: fields.next()? == "alone",
            },
        })
    }
}

type Listener = Box<dyn Fn(Notification) + Send + Sync>;

/// Parses the messages of one client's channel, and passes them to one listener.
pub(crate) struct NotificationDispatcher {
    client_id: ClientId,
    channel: String,
    listener: OnceLock<Listener>,
}

impl NotificationDispatcher {
    pub(crate) fn new(namespace: &Namespace) -> Self {
        let client_id = ClientId::new_random();
        Self {
            client_id,
            channel: client_id.build_channel_name(namespace),
            listener: OnceLock::new(),
        }
    }

    pub(crate) fn client_id(&self) -> ClientId {
        self.client_id
    }

    /// Sets the `listener`, which must not block. Returns false if a listener is already set.
    pub(crate) fn set_listener(
        &self,
        listener: impl Fn(Notification) + Send + Sync + 'static,
    ) -> bool {
        self.listener.set(Box::new(listener)).is_ok()
    }

    /// Forwards all notifications to `notifier`. Returns `Polled` if a listener is already set.
    pub(crate) fn attach_notifier(&self, notifier: WakeUps) -> Waking {
        let is_attached = self.set_listener(move |notification| match notification {
            Notification::Granted { id, ticket, .. } => notifier.granted(id, ticket),
            Notification::Poll(id) => notifier.look(id),
            Notification::Interrupted => notifier.look_all(),
        });
        if is_attached {
            Waking::Pushed
        } else {
            Waking::Polled
        }
    }

    fn dispatch_notification(&self, notification: Notification) {
        if let Some(listener) = self.listener.get() {
            listener(notification);
        }
    }
}

impl Subscriber for NotificationDispatcher {
    fn channel(&self) -> &str {
        &self.channel
    }

    fn handle_message(&self, message: &[u8]) {
        if let Some(notification) = Notification::parse_message(message) {
            self.dispatch_notification(notification);
        }
    }

    fn handle_interruption(&self) {
        self.dispatch_notification(Notification::Interrupted);
    }
}
