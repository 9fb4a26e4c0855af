//! The interface that standalone, Sentinel and Cluster connections share.

use async_trait::async_trait;
use leasehold_core::Result;
use redis::{Cmd, Value};
use tokio::time::Instant;

/// Sends commands to one primary, or to the primaries of a cluster.
///
/// A transport keeps its [`Subscriber`] subscribed, drops a connection after a timeout, and
/// reconnects automatically.
#[async_trait]
pub(crate) trait Transport: Send + Sync + 'static {
    /// Returns the store's kind and address without a password: `Redis at localhost:6379`.
    fn endpoint(&self) -> &str;

    /// Returns true if keys must be distributed over hash slots.
    fn is_cluster(&self) -> bool {
        false
    }

    /// Returns the configuration epoch, if a primary can be replaced and restored without being
    /// reconfigured in between.
    fn epoch(&self) -> Option<u64> {
        None
    }

    /// Sends `command`, which must be idempotent. An error response is a [`Value::ServerError`].
    async fn send_command(&self, route: Route, command: &Cmd) -> Result<Response>;

    /// Closes the transport's connections and stops its tasks.
    fn close(&self);
}

/// Receives the messages of one pub/sub channel. The methods must not block.
pub(crate) trait Subscriber: Send + Sync + 'static {
    fn channel(&self) -> &str;

    fn handle_message(&self, message: &[u8]);

    /// Called when the subscription ends or restarts, because messages may have been lost.
    fn handle_interruption(&self);
}

/// Selects the server and the connection for a command.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub(crate) role: ConnectionRole,
    /// The hash slot of the command's keys, on a cluster.
    pub(crate) slot: u16,
    /// The [epoch](Transport::epoch) in the command's arguments. The command is not sent if the
    /// current epoch differs.
    pub(crate) epoch: Option<u64>,
}

/// Selects a connection to a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ConnectionRole {
    /// Carries all requests except renewals.
    Main,
    /// Carries renewals, so that a backlog of other requests cannot delay them.
    Heartbeat,
}

/// A server's response to one command.
#[derive(Debug)]
pub(crate) struct Response {
    pub(crate) value: Value,
    /// The last time at which the server was known to be the primary, from which leases count.
    /// Set only if a replaced primary can continue to accept writes.
    pub(crate) lease_start: Option<Instant>,
}
