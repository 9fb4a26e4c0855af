//! The task that renews all claims of one client.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use scopeguard::ScopeGuard;
use tokio::time::{Instant, timeout, timeout_at};

use super::{
    claim::{HeartbeatAction, LiveClaim, Operation},
    release::Releaser,
};
use crate::{backend::runtime, clock::Timestamp, lease};

/// The maximum number of renewal batches that are awaited concurrently.
const MAX_CONCURRENT_BATCHES: usize = 4;

/// The latest renewal batch that got a response.
///
/// It distinguishes a slow store from an unresponsive one. A renewal without a response must be
/// repeated, but repeating one that is only queued would grow the queue until every lease expired.
#[derive(Clone, Copy)]
struct CompletedBatch {
    sent_at: Timestamp,
    completed_at: Timestamp,
}

struct Heartbeat {
    releaser: Arc<Releaser>,
    latest_batch: Mutex<Option<CompletedBatch>>,
}

/// Spawns the heartbeat, which runs while the client has claims.
pub(super) fn spawn_heartbeat(releaser: &Arc<Releaser>) {
    let heartbeat = Arc::new(Heartbeat {
        releaser: Arc::clone(releaser),
        latest_batch: Mutex::default(),
    });
    // If the caller's runtime drops the task, the next claim starts a new heartbeat.
    let heartbeat = scopeguard::guard(heartbeat, |heartbeat| {
        heartbeat.releaser.registry.mark_heartbeat_stopped();
    });
    releaser
        .dispatcher
        .transport
        .executor
        .spawn_on(runtime::get_renewal_handle, async move {
            heartbeat.run_ticks().await;
            ScopeGuard::into_inner(heartbeat);
        });
}

impl Heartbeat {
    async fn run_ticks(self: &Arc<Self>) {
        let mut shortest_lease = self
            .releaser
            .dispatcher
            .transport
            .shortest_lease
            .subscribe();
        let mut tick_time = Instant::now();
        loop {
            let interval = lease::compute_tick_interval(*shortest_lease.borrow_and_update());
            let _ = timeout_at(tick_time + interval, shortest_lease.changed()).await;
            tick_time = Instant::now();
            if !self.releaser.registry.continue_heartbeat() {
                return;
            }
            let resend_delay = lease::compute_resend_delay(*shortest_lease.borrow());
            self.renew_due_claims(resend_delay).await;
        }
    }

    async fn renew_due_claims(self: &Arc<Self>, resend_delay: Duration) {
        let transport = &self.releaser.dispatcher.transport;
        // If the store responded recently, later renewals are queued behind that response. Earlier
        // ones have been overtaken, and may be lost.
        let in_flight_since = (*self.latest_batch.lock())
            .filter(|batch| transport.executor.clock().now() - batch.completed_at < resend_delay)
            .map(|batch| batch.sent_at);
        let mut due_claims = Vec::new();
        for claim in self.releaser.registry.list_claims() {
            match claim.choose_heartbeat_action(in_flight_since) {
                HeartbeatAction::Skip => {}
                HeartbeatAction::Renew => due_claims.push(claim),
                // Also after a local expiry: renewals whose responses were lost may have extended
                // the stored lease.
                HeartbeatAction::Release => drop(self.releaser.start_release(claim)),
            }
        }
        let batches = Vec::from_iter(due_claims.chunks(transport.batch_size()).map(<[_]>::to_vec));
        stream::iter(batches)
            .for_each_concurrent(MAX_CONCURRENT_BATCHES, |batch| {
                self.renew_batch(batch, resend_delay)
            })
            .await;
    }

    /// Sends `batch` past the batch queues, so that no backlog delays it. After a failure or
    /// `resend_delay`, its claims are still due at the next tick. A late response still applies.
    async fn renew_batch(self: &Arc<Self>, batch: Vec<Arc<LiveClaim>>, resend_delay: Duration) {
        let heartbeat = Arc::clone(self);
        let task = tokio::spawn(async move {
            let transport = &heartbeat.releaser.dispatcher.transport;
            let sent_at = transport.executor.clock().now();
            let results = transport.send_batch(Operation::Renew, &batch).await;
            if results.iter().any(|result| matches!(result, Ok(true))) {
                *heartbeat.latest_batch.lock() = Some(CompletedBatch {
                    sent_at,
                    completed_at: transport.executor.clock().now(),
                });
            }
        });
        let _ = timeout(resend_delay, task).await;
    }
}
