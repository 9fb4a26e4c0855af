//! A backend wrapper that records responses, and injects faults for a store with no socket.

use std::{collections::HashSet, slice, sync::Arc, time::Duration};

use leasehold_core::{
    Backend, Caution, Error, Name, Result,
    backend::{
        Answer, Claim, ClaimId, Page, Place, Release, Standing, WakeUps, Waking, async_trait,
    },
};
use tokio::sync::watch;

use crate::proxy::{FaultChannel, FaultControls};

/// Forwards every method, so that the cases exercise the wrapped backend's own batch methods.
#[derive(Clone)]
pub(crate) struct RecordingBackend {
    pub(crate) backend: Arc<dyn Backend>,
    /// Set if faults are injected around each call instead of by a TCP proxy.
    pub(crate) fault_controls: Option<FaultControls>,
    /// If true, the notifier is never attached, so the client receives no notification.
    pub(crate) discards_notifications: bool,
    pub(crate) claim_log: watch::Sender<ClaimLog>,
}

/// The claim states that the store has reported to one client. Cases use it to detect enqueued
/// claims, because `inspect` is optional.
#[derive(Debug, Default)]
pub(crate) struct ClaimLog {
    /// Every claim that has been enqueued, including released ones.
    pub(crate) enqueued: HashSet<ClaimId>,
    /// The claims that have been sent and are not confirmed to be released or absent.
    pub(crate) outstanding: HashSet<ClaimId>,
    /// The number of renewals that the store has confirmed.
    pub(crate) renewal_count: usize,
}

impl RecordingBackend {
    pub(crate) fn new(backend: Arc<dyn Backend>) -> Self {
        Self {
            backend,
            fault_controls: None,
            discards_notifications: false,
            claim_log: watch::Sender::default(),
        }
    }

    async fn forward_request<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(fault_controls) = &self.fault_controls else {
            return request.await;
        };
        (FaultChannel::new(fault_controls).transmit(request).await).map_err(|error| {
            Error::unavailable(format_args!("{}: {error}", self.guarantees().store))
        })?
    }

    async fn forward_batch<T: Clone>(
        &self,
        batch_size: usize,
        request: impl Future<Output = Vec<Result<T>>>,
    ) -> Vec<Result<T>> {
        let results = self.forward_request(async { Ok(request.await) }).await;
        results.unwrap_or_else(|error| vec![Err(error); batch_size])
    }

    fn record_requests(&self, claims: &[Claim]) {
        let ids = claims.iter().map(|claim| claim.id);
        self.claim_log
            .send_modify(|claim_log| claim_log.outstanding.extend(ids));
    }

    fn record_responses(&self, claims: &[Claim], responses: &[Result<Answer>], is_renewal: bool) {
        self.claim_log.send_modify(|claim_log| {
            for (claim, response) in claims.iter().zip(responses) {
                match response.as_ref().map(|response| response.standing) {
                    Ok(Standing::Absent) => _ = claim_log.outstanding.remove(&claim.id),
                    Ok(_) => {
                        claim_log.enqueued.insert(claim.id);
                        claim_log.renewal_count += usize::from(is_renewal);
                    }
                    Err(_) => {}
                }
            }
        });
    }

    fn record_release(&self, claim: &Claim, result: &Result<bool>) {
        (self.claim_log).send_if_modified(|claim_log| {
            result.is_ok() && claim_log.outstanding.remove(&claim.id)
        });
    }
}

#[async_trait]
impl Backend for RecordingBackend {
    async fn acquire(&self, claim: &Claim) -> Result<Answer> {
        self.record_requests(slice::from_ref(claim));
        let response = self.forward_request(self.backend.acquire(claim)).await;
        self.record_responses(slice::from_ref(claim), slice::from_ref(&response), false);
        response
    }

    async fn renew(&self, claim: &Claim) -> Result<Answer> {
        let response = self.forward_request(self.backend.renew(claim)).await;
        self.record_responses(slice::from_ref(claim), slice::from_ref(&response), true);
        response
    }

    async fn release(&self, claim: &Claim, linger: Duration) -> Result<bool> {
        let result = self
            .forward_request(self.backend.release(claim, linger))
            .await;
        self.record_release(claim, &result);
        result
    }

    async fn acquire_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        self.record_requests(claims);
        let responses = self
            .forward_batch(claims.len(), self.backend.acquire_all(claims))
            .await;
        self.record_responses(claims, &responses, false);
        responses
    }

    async fn renew_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        let responses = self
            .forward_batch(claims.len(), self.backend.renew_all(claims))
            .await;
        self.record_responses(claims, &responses, true);
        responses
    }

    async fn release_all(&self, releases: &[Release]) -> Vec<Result<bool>> {
        let results = self
            .forward_batch(releases.len(), self.backend.release_all(releases))
            .await;
        for (release, result) in releases.iter().zip(&results) {
            self.record_release(&release.claim, result);
        }
        results
    }

    async fn look_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        let responses = self
            .forward_batch(claims.len(), self.backend.look_all(claims))
            .await;
        self.record_responses(claims, &responses, false);
        responses
    }

    fn wrapped_backend(&self) -> Option<&dyn Backend> {
        Some(&*self.backend)
    }

    fn attach(&self, notifier: WakeUps) -> Waking {
        if self.discards_notifications {
            return Waking::Pushed;
        }
        self.backend.attach(notifier)
    }

    async fn inspect(&self, name: &Name) -> Result<Vec<Place>> {
        self.forward_request(self.backend.inspect(name)).await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        self.forward_request(self.backend.list(prefix, cursor))
            .await
    }

    async fn force(&self, name: &Name) -> Result<Vec<Place>> {
        self.forward_request(self.backend.force(name)).await
    }

    async fn ready(&self) -> Result<()> {
        self.forward_request(self.backend.ready()).await
    }

    async fn cautions(&self) -> Result<Vec<Caution>> {
        self.forward_request(self.backend.cautions()).await
    }
}
