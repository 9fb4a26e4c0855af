//! Notifications for waiters: one task for each queue in which a session has waiting claims.
//!
//! The holders are always a prefix of the queue, so a task sets watches only for its first waiter.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    iter,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use leasehold_core::{
    Name,
    backend::{Claim, ClaimId, Standing, WakeUps, Waking},
};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;
use zookeeper_client::{self as zk, EventType};

use crate::{
    connection::{Session, queue_reader::read_queue},
    layout::snapshot::QueueSnapshot,
};

/// The time for which a task runs after its last waiter is granted. Removing the watch on that
/// waiter's node costs a request, which is unnecessary if the release triggers the watch first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// The channel to each [`QueueWatcher`] task, keyed by lock name and session id.
type WatcherChannels = Mutex<HashMap<(Name, i64), UnboundedSender<Waiter>>>;

/// The queue watchers of one client.
pub(crate) struct WatcherRegistry {
    notifier: OnceLock<WakeUps>,
    channels: Arc<WatcherChannels>,
    runtime_handle: &'static Handle,
    shutdown: CancellationToken,
}

struct Waiter {
    id: ClaimId,
    ticket: u64,
    /// The snapshot in which the claim's status was `Waiting`.
    snapshot: Arc<QueueSnapshot>,
}

struct QueueWatcher {
    session: Arc<Session>,
    name: Name,
    notifier: WakeUps,
    /// Ticket order is queue order, so the first entry is the first waiter.
    waiters_by_ticket: BTreeMap<u64, ClaimId>,
    snapshot: Arc<QueueSnapshot>,
    snapshot_time: Instant,
}

/// The result of a watch on a claim node.
enum WatchOutcome {
    Deleted,
    /// The node was modified, or was missing when the watch was set. It may have a replacement.
    PossiblyReplaced,
    Failed,
}

impl WatcherRegistry {
    /// Creates an empty registry. Its tasks run on `runtime_handle` until `shutdown` is cancelled.
    pub(crate) fn new(runtime_handle: &'static Handle, shutdown: CancellationToken) -> Self {
        Self {
            notifier: OnceLock::new(),
            channels: Arc::default(),
            runtime_handle,
            shutdown,
        }
    }

    /// Stores the first `notifier`. Any further client that shares this backend must poll.
    pub(crate) fn attach_notifier(&self, notifier: WakeUps) -> Waking {
        match self.notifier.set(notifier) {
            Ok(()) => Waking::Pushed,
            Err(_) => Waking::Polled,
        }
    }

    /// Registers `claim` for a notification when it becomes a holder. This call is idempotent.
    pub(crate) fn register_waiter(
        &self,
        session: &Arc<Session>,
        claim: &Claim,
        ticket: u64,
        snapshot: &Arc<QueueSnapshot>,
    ) {
        let Some(notifier) = self.notifier.get() else {
            return;
        };
        let mut channels = self.channels.lock();
        let key = (claim.name.clone(), session.id());
        let sender = channels.entry(key).or_insert_with(|| {
            let (sender, receiver) = unbounded_channel();
            let watcher = QueueWatcher {
                session: Arc::clone(session),
                name: claim.name.clone(),
                notifier: notifier.clone(),
                waiters_by_ticket: BTreeMap::new(),
                snapshot: Arc::default(),
                snapshot_time: Instant::now(),
            };
            let task = watcher.run_task(receiver, Arc::clone(&self.channels));
            (self.runtime_handle).spawn(self.shutdown.clone().run_until_cancelled_owned(task));
            sender
        });
        // The send fails only after `shutdown` has cancelled the task.
        let _ = sender.send(Waiter {
            id: claim.id,
            ticket,
            snapshot: Arc::clone(snapshot),
        });
    }
}

impl QueueWatcher {
    /// Watches the queue until the task is idle or fails, then removes the task from `channels`.
    async fn run_task(
        mut self,
        mut receiver: UnboundedReceiver<Waiter>,
        channels: Arc<WatcherChannels>,
    ) {
        let key = (self.name.clone(), self.session.id());
        loop {
            self.watch_queue(&mut receiver).await;
            let mut channels = channels.lock();
            if receiver.is_empty() || !self.waiters_by_ticket.is_empty() {
                channels.remove(&key);
                break;
            }
        }
        // Each remaining waiter polls its status, which registers it with a new task.
        let unreceived_ids = iter::from_fn(|| receiver.try_recv().ok()).map(|waiter| waiter.id);
        for id in self.waiters_by_ticket.into_values().chain(unreceived_ids) {
            self.notifier.look(id);
        }
    }

    /// Returns when there is no waiter, or when an error or a reconnect invalidates the watches.
    async fn watch_queue(&mut self, receiver: &mut UnboundedReceiver<Waiter>) -> Option<()> {
        let (session, name) = (Arc::clone(&self.session), self.name.clone());
        let mut state_watcher = session.client.state_watcher();
        let mut watches = FuturesUnordered::new();
        let mut watched_names = HashSet::new();
        let mut needs_watches = false;
        loop {
            if needs_watches && let Some((_, &first_id)) = self.waiters_by_ticket.first_key_value()
            {
                let own_node = self.snapshot.find_leased_node(first_id);
                let predecessors = self.snapshot.select_nodes_to_watch(first_id);
                for node in own_node.into_iter().chain(predecessors) {
                    if watched_names.insert(node.name.clone()) {
                        watches.push(watch_node(&session, &name, node.name.clone()));
                    }
                }
            }
            needs_watches = true;
            let deadline = if self.waiters_by_ticket.is_empty() {
                Some(Instant::now() + IDLE_TIMEOUT)
            } else {
                (self.snapshot.next_expiry_in)
                    .and_then(|delay| self.snapshot_time.checked_add(delay))
            };
            let first_outcome = tokio::select! {
                biased;
                Some(outcome) = watches.next() => Some(outcome),
                waiter = receiver.recv() => {
                    needs_watches = self.add_waiter(waiter?);
                    continue;
                }
                _ = state_watcher.changed() => return None,
                () = sleep_until(deadline.unwrap_or(self.snapshot_time)), if deadline.is_some() => None,
            };
            let (&ticket, &first_id) = self.waiters_by_ticket.first_key_value()?;

            let (mut deleted_names, mut has_only_deletions) = (Vec::new(), true);
            let ready_outcomes = iter::from_fn(|| watches.next().now_or_never().flatten());
            for (node_name, outcome) in first_outcome.into_iter().chain(ready_outcomes) {
                watched_names.remove(&node_name);
                match outcome {
                    WatchOutcome::Deleted => deleted_names.push(node_name),
                    WatchOutcome::PossiblyReplaced => has_only_deletions = false,
                    WatchOutcome::Failed => return None,
                }
            }
            // After a reconnect, the server reports a node that was replaced during the
            // disconnection as deleted.
            if state_watcher.changed().now_or_never().is_some() {
                return None;
            }
            if has_only_deletions && self.snapshot.is_holder_without(first_id, &deleted_names) {
                self.waiters_by_ticket.pop_first();
                self.notifier.granted(first_id, ticket);
            }
            if !self.waiters_by_ticket.is_empty() {
                self.refresh_snapshot().await?;
            }
        }
    }

    /// Returns true if `waiter` was not registered before and is now the first waiter.
    fn add_waiter(&mut self, waiter: Waiter) -> bool {
        let waiters = &mut self.waiters_by_ticket;
        let is_new = !waiters.contains_key(&waiter.ticket);
        for absent_id in insert_waiter(waiters, &waiter) {
            self.notifier.look(absent_id);
        }
        let is_new_first = is_new && waiters.keys().next() == Some(&waiter.ticket);
        if is_new_first {
            (self.snapshot, self.snapshot_time) = (waiter.snapshot, Instant::now());
        }
        is_new_first
    }

    /// Rereads the queue, and notifies the leading waiters whose status is `Held` or `Absent`.
    /// Returns `None` on an error.
    async fn refresh_snapshot(&mut self) -> Option<()> {
        self.snapshot = read_queue(&self.session, &self.name).await.ok()?;
        self.snapshot_time = Instant::now();
        while let Some((&ticket, &id)) = self.waiters_by_ticket.first_key_value() {
            match self.snapshot.compute_status(id, ticket).ok()? {
                Standing::Waiting { .. } => break,
                Standing::Held { ticket } => self.notifier.granted(id, ticket),
                Standing::Absent => self.notifier.look(id),
            }
            self.waiters_by_ticket.pop_first();
        }
        Some(())
    }
}

/// Inserts `waiter`, then removes and returns earlier waiters that are absent from its snapshot.
///
/// Only the first waiter's node has a watch, so no event reports that another waiter was released.
/// The scan runs only if the map is over twice as long as the queue, which amortizes its cost.
fn insert_waiter(waiters_by_ticket: &mut BTreeMap<u64, ClaimId>, waiter: &Waiter) -> Vec<ClaimId> {
    waiters_by_ticket.insert(waiter.ticket, waiter.id);
    if waiters_by_ticket.len() <= 2 * waiter.snapshot.nodes().len() {
        return Vec::new();
    }
    // The first waiter is removed by its watch. Tickets above `waiter.ticket` are excluded, because
    // their nodes may have been created after the snapshot.
    let first_ticket = waiters_by_ticket.keys().next().copied();
    let absent_waiters = waiters_by_ticket.extract_if(..waiter.ticket, |&ticket, &mut id| {
        Some(ticket) != first_ticket && waiter.snapshot.find_leased_node(id).is_none()
    });
    absent_waiters.map(|(_, id)| id).collect()
}

/// Sets a data watch on `node_name` and waits for it. An existence watch would leak if the node
/// were already deleted.
async fn watch_node(session: &Session, name: &Name, node_name: String) -> (String, WatchOutcome) {
    let path = session.layout.build_claim_path(name, &node_name);
    let response = session.client.get_and_watch_data(&path);
    let outcome = match session.await_response(response).await {
        Ok((.., watcher)) => match watcher.changed().await.event_type {
            EventType::NodeDeleted => WatchOutcome::Deleted,
            EventType::Session => WatchOutcome::Failed,
            _ => WatchOutcome::PossiblyReplaced,
        },
        Err(zk::Error::NoNode) => WatchOutcome::PossiblyReplaced,
        Err(_) => WatchOutcome::Failed,
    };
    (node_name, outcome)
}

#[cfg(test)]
mod tests {
    use leasehold_core::backend::Share;

    use super::*;
    use crate::layout::claim_node::ClaimNode;

    /// Builds the waiter with `ticket` in the queue `queued_tickets`. Each id equals its ticket.
    fn build_waiter(ticket: u64, queued_tickets: &[u64]) -> Waiter {
        let nodes = queued_tickets.iter().map(|&ticket| {
            let prefix = ClaimNode::build_name_prefix(ClaimId(ticket.into()), Share::EXCLUSIVE);
            ClaimNode::parse_name(&format!("{prefix}{ticket:010}")).unwrap()
        });
        Waiter {
            id: ClaimId(ticket.into()),
            ticket,
            snapshot: QueueSnapshot::new(nodes.collect(), None, Duration::ZERO).into(),
        }
    }

    #[test]
    fn released_waiters_do_not_accumulate_behind_a_long_waiter() {
        let mut waiters = BTreeMap::from([(1, ClaimId(1)), (2, ClaimId(2))]);
        for ticket in 3..1000 {
            insert_waiter(&mut waiters, &build_waiter(ticket, &[0, 1, 2, ticket]));
            assert!(waiters.len() <= 8, "actual waiters: {waiters:?}");
            assert!([1, 2, ticket].iter().all(|key| waiters.contains_key(key)));
        }
    }

    #[test]
    fn first_waiter_and_waiters_newer_than_the_snapshot_are_retained() {
        let mut waiters =
            BTreeMap::from_iter((1..=6).map(|ticket| (ticket, ClaimId(ticket.into()))));
        let absent_ids = insert_waiter(&mut waiters, &build_waiter(4, &[0, 4]));
        assert_eq!(absent_ids, [ClaimId(2), ClaimId(3)]);
        assert_eq!(Vec::from_iter(waiters.into_keys()), [1, 4, 5, 6]);
    }
}
