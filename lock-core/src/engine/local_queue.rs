//! Local hand-off: the tasks of one client queue in memory behind one claim.
//!
//! Plain exclusive requests for a name share a local queue, and hand off its claim for one time
//! slice. Any other request has a private local queue.

use std::sync::Arc;

use tokio::runtime::Handle;

use super::{
    claim::{Grant, LiveClaim},
    manager::ClaimManager,
    release::{ReleaseOutcome, ReleaseTask},
    slot::ClaimSlot,
    transport::build_task_error,
};
use crate::{
    error::{Error, Result},
    name::Name,
    weak_map::WeakMap,
};

/// The shared local queues of one client, and the manager of their claims.
pub(crate) struct QueueSet {
    pub(crate) manager: ClaimManager,
    shared_queues: crossbeam_utils::CachePadded<WeakMap<LocalQueue>>,
}

impl QueueSet {
    pub(super) fn new(manager: ClaimManager) -> Self {
        Self {
            manager,
            shared_queues: Default::default(),
        }
    }

    pub(super) fn get_shared_queue(self: &Arc<Self>, name: &Name) -> Arc<LocalQueue> {
        (self.shared_queues).get_or_create(name, || LocalQueue::new(self, name, true))
    }

    pub(super) fn create_private_queue(self: &Arc<Self>, name: &Name) -> Arc<LocalQueue> {
        LocalQueue::new(self, name, false)
    }

    /// Starts the deferred release of a dropped guard on `name`, and then
    /// [waits](super::release::Releaser::wait_for_releases) for all releases of that name.
    pub(super) async fn flush_releases(&self, name: &Name) -> Result<()> {
        if let Some(queue) = self.shared_queues.get(name) {
            queue.release_if_unused();
        }
        self.manager.releaser.wait_for_releases(name).await
    }
}

pub(crate) struct LocalQueue {
    pub(crate) set: Arc<QueueSet>,
    pub(crate) name: Name,
    is_shared: bool,
    /// The FIFO queue of tasks. The task that holds this mutex sends the claim's requests.
    pub(super) front: tokio::sync::Mutex<()>,
    pub(super) slot: ClaimSlot,
}

impl LocalQueue {
    fn new(set: &Arc<QueueSet>, name: &Name, is_shared: bool) -> Arc<Self> {
        Arc::new(Self {
            set: Arc::clone(set),
            name: name.clone(),
            is_shared,
            front: tokio::sync::Mutex::new(()),
            slot: ClaimSlot::default(),
        })
    }

    pub(crate) fn is_forked(&self) -> bool {
        (self.set.manager.transport().executor.fork_detector).is_forked()
    }

    pub(super) fn start_release(&self, claim: Arc<LiveClaim>) -> Option<ReleaseTask> {
        self.set.manager.releaser.start_release(claim)
    }

    /// Ends a hold and awaits the release. Returns `None` if a waiting task takes over the claim.
    pub(crate) async fn release_hold(
        &self,
        claim: &LiveClaim,
        handoff_index: u8,
    ) -> Result<Option<ReleaseOutcome>> {
        let (was_held, task) =
            (self.slot).end_hold(claim, handoff_index, |claim| self.start_release(claim));
        match task.flatten() {
            _ if !was_held => Err(Error::lost(&self.name)),
            None => Ok(None),
            Some(task) => task.await.ok_or_else(build_task_error)?.map(Some),
        }
    }

    /// Ends the hold of a dropped guard.
    ///
    /// The release is deferred to a task on the caller's runtime. Until that task runs the time
    /// slice continues, so a loop that locks the name again immediately gets a local hand-off.
    pub(crate) fn drop_hold(self: &Arc<Self>, claim: &LiveClaim, handoff_index: u8) {
        let release = |claim| drop(self.start_release(claim));
        if !self.is_shared {
            self.slot.end_hold(claim, handoff_index, release);
        } else if self.slot.end_hold_deferred(claim, handoff_index, release) {
            // Also releases the claim if there is no runtime, or if the runtime drops the task.
            let queue = scopeguard::guard(Arc::clone(self), |queue| {
                if !queue.is_forked() {
                    queue.release_if_unused();
                }
            });
            if let Ok(handle) = Handle::try_current() {
                handle.spawn(async move { drop(queue) });
            }
        }
    }

    /// Downgrades an exclusive hold to a read hold, on a new private queue.
    pub(crate) fn downgrade_hold(
        &self,
        claim: &LiveClaim,
        handoff_index: u8,
    ) -> Option<(Arc<Self>, Grant)> {
        let private_queue = self.set.create_private_queue(&self.name);
        let grant = (self.slot).downgrade_hold(claim, handoff_index, &private_queue.slot)?;
        Some((private_queue, grant))
    }

    fn release_if_unused(&self) -> Option<ReleaseTask> {
        (self.slot).release_if_unused(|claim| self.start_release(claim))?
    }
}

impl Drop for LocalQueue {
    fn drop(&mut self) {
        if self.is_shared && !self.is_forked() {
            self.set.shared_queues.prune(&self.name);
        }
    }
}
