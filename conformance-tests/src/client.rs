//! A client under test.

use std::{ops::Deref, time::Duration};

use anyhow::Result;
use leasehold_core::{Locks, Settings, backend::ClaimId};
use tokio::sync::watch;

use crate::{
    recording::{ClaimLog, RecordingBackend},
    wait::{WAIT_TIMEOUT, with_timeout},
};

/// [`Locks`] with a dedicated backend, and a log of the claim states that the store has reported.
#[derive(Clone)]
pub struct Client {
    locks: Locks,
    claim_log: watch::Sender<ClaimLog>,
}

impl Client {
    pub(crate) fn new(recorder: RecordingBackend, settings: &Settings) -> Self {
        let claim_log = recorder.claim_log.clone();
        let locks = Locks::builder(recorder).settings(settings).build();
        Self { locks, claim_log }
    }

    /// Returns the maximum time that a claim stays in the queue after its last renewal.
    pub fn expiry(&self) -> Duration {
        self.ttl() + self.guarantees().expiry_slack
    }

    /// Returns the total number of claims that this client has enqueued.
    pub fn enqueue_count(&self) -> usize {
        self.claim_log.borrow().enqueued.len()
    }

    /// Waits until [`enqueue_count`](Self::enqueue_count) reaches `count`.
    pub async fn wait_for_enqueued(&self, count: usize) -> Result<()> {
        self.wait_until(WAIT_TIMEOUT, "a claim to be enqueued", |claim_log| {
            claim_log.enqueued.len() >= count
        })
        .await
    }

    /// Returns the ids of the claims that have been sent and are not confirmed to be released or
    /// absent.
    pub(crate) fn outstanding_claim_ids(&self) -> Vec<ClaimId> {
        self.claim_log
            .borrow()
            .outstanding
            .iter()
            .copied()
            .collect()
    }

    /// Waits up to `timeout` for the store to confirm the release of every claim of this client.
    pub(crate) async fn wait_for_releases(&self, timeout: Duration) -> Result<()> {
        self.wait_until(timeout, "every claim to be released", |claim_log| {
            claim_log.outstanding.is_empty()
        })
        .await
    }

    /// Waits until the store confirms the next renewal.
    pub(crate) async fn wait_for_renewal(&self) -> Result<()> {
        let initial_count = self.claim_log.borrow().renewal_count;
        self.wait_until(WAIT_TIMEOUT, "a renewal", |claim_log| {
            claim_log.renewal_count > initial_count
        })
        .await
    }

    async fn wait_until(
        &self,
        timeout: Duration,
        description: &str,
        condition: impl FnMut(&ClaimLog) -> bool,
    ) -> Result<()> {
        with_timeout(
            timeout,
            description,
            self.claim_log.subscribe().wait_for(condition),
        )
        .await??;
        Ok(())
    }
}

impl Deref for Client {
    type Target = Locks;

    fn deref(&self) -> &Locks {
        &self.locks
    }
}
