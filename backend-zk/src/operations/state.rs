//! The state that the operations and the maintenance task share.

use std::sync::{Arc, atomic::AtomicBool};

use foldhash::{HashMap, HashSet};
use leasehold_core::{
    Name, Result,
    backend::{Claim, Standing},
};
use parking_lot::Mutex;
use tokio::{runtime::Handle, time::Instant};
use tokio_util::sync::CancellationToken;

use super::registry::{CachedNode, ClaimRegistry};
use crate::{
    connection::{Session, SessionPool},
    layout::snapshot::QueueSnapshot,
    notify::WatcherRegistry,
};

pub(crate) struct ClientState {
    pub(crate) sessions: SessionPool,
    pub(super) claims: ClaimRegistry,
    pub(crate) watchers: WatcherRegistry,
    /// The time at which each queue node was last observed. `acquire` does not try to create these
    /// nodes, and the sweep deletes those that are idle and empty.
    pub(super) recent_queues: Mutex<HashMap<Name, Instant>>,
    /// The queues that a release has deleted since the last sweep. If one is recreated in that
    /// interval, the next release keeps it: a loop that created and deleted the node on every
    /// iteration could abort other clients' enqueue transactions indefinitely.
    pub(super) deleted_queues: Mutex<HashSet<Name>>,
    /// True if this client has released a claim with a linger.
    pub(super) has_used_linger: AtomicBool,
    /// Stops the background tasks when the backend is closed or dropped.
    pub(crate) shutdown: CancellationToken,
}

impl ClientState {
    pub(super) fn new(sessions: SessionPool, runtime_handle: &'static Handle) -> Self {
        let shutdown = CancellationToken::new();
        Self {
            sessions,
            claims: ClaimRegistry::default(),
            watchers: WatcherRegistry::new(runtime_handle, shutdown.clone()),
            recent_queues: Mutex::default(),
            deleted_queues: Mutex::default(),
            has_used_linger: AtomicBool::new(false),
            shutdown,
        }
    }

    pub(super) fn record_recent_queues<'a>(&self, names: impl IntoIterator<Item = &'a Name>) {
        let now = Instant::now();
        let entries = names.into_iter().map(|name| (name.clone(), now));
        self.recent_queues.lock().extend(entries);
    }

    /// Computes the status of `claim` in `snapshot`, caches `node`, and registers a waiting claim
    /// for a notification.
    pub(super) fn update_claim_status(
        &self,
        session: &Arc<Session>,
        claim: &Claim,
        mut node: CachedNode,
        snapshot: &Arc<QueueSnapshot>,
    ) -> Result<Standing> {
        let status = snapshot.compute_status(claim.id, node.ticket)?;
        node.is_holder = matches!(status, Standing::Held { .. });
        if claim.waits && matches!(status, Standing::Waiting { .. }) {
            (self.watchers).register_waiter(session, claim, node.ticket, snapshot);
        }
        self.claims.cache_node(claim.id, node);
        Ok(status)
    }
}
