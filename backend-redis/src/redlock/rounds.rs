//! Acquires and renews a batch of claims, in one or more rounds of requests to all nodes.

use std::{mem, sync::Arc, time::Duration};

use foldhash::{HashSet, HashSetExt};
use leasehold_core::{
    Error, Result,
    backend::{Answer, Claim, Release, Standing},
};
use tokio::time::{Instant, sleep};

use super::{
    nodes::NodeSet,
    protocol::{ClaimRequest, NodeStatuses, Phase, execute_phase},
    quorum::{Decision, QuorumState, Vote},
    registry::QuorumRegistry,
    responses::{Progress, Responses, select_errors, select_item_results},
};
use crate::{connection::ConnectionRole, operations::MAX_BATCH_SIZE};

/// The delay before each additional round of a non-waiting claim that races with other claims.
const RACE_BACKOFF_MS: [u64; 6] = [0, 1, 2, 4, 8, 16];

/// The result of one round for one claim.
#[derive(Clone)]
enum RoundOutcome {
    Final(Result<Standing>),
    /// The claim needs another round, which raises it to its final ticket.
    RaiseTicket,
    /// The claim waits, possibly only until concurrent claims have their final tickets.
    Racing(Standing),
}

/// Runs the Redlock protocol for one client's claims.
pub(super) struct Coordinator {
    nodes: Arc<NodeSet>,
    registry: Arc<QuorumRegistry>,
}

impl Coordinator {
    /// Creates a coordinator whose registry receives the notifications of all `nodes`.
    pub(super) fn new(nodes: Arc<NodeSet>) -> Self {
        let registry = Arc::<QuorumRegistry>::default();
        for node_index in 0..nodes.node_count() {
            let registry = registry.clone();
            (nodes[node_index].dispatcher).set_listener(move |notification| {
                registry.handle_notification(node_index, notification);
            });
        }
        Self { nodes, registry }
    }

    pub(super) fn registry(&self) -> &QuorumRegistry {
        &self.registry
    }

    pub(super) async fn acquire_claims(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        let mut responses = Vec::with_capacity(claims.len());
        for chunk in claims.chunks(MAX_BATCH_SIZE) {
            let statuses = self.run_rounds(Phase::Propose, chunk).await;
            // An absent claim may exist on a minority, where it blocks others until it is released.
            let orphans = select_absent_claims(chunk, &statuses).map(|claim| Release {
                claim: claim.clone(),
                linger: Duration::ZERO,
            });
            self.release_claims(&Vec::from_iter(orphans)).await;
            responses.extend(statuses.into_iter().map(|status| match status? {
                // Non-waiting claims are enqueued too, so `Absent` does not imply another holder.
                Standing::Absent => Err(Error::unplaced(format_args!(
                    "{}: no majority accepted the claim's ticket",
                    self.nodes.endpoint()
                ))),
                status => Ok(status.into()),
            }));
        }
        responses
    }

    pub(super) async fn renew_claims(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        let mut responses = Vec::with_capacity(claims.len());
        for chunk in claims.chunks(MAX_BATCH_SIZE) {
            let phase = Phase::Confirm(ConnectionRole::Heartbeat);
            let statuses = self.run_rounds(phase, chunk).await;
            let absent_ids = select_absent_claims(chunk, &statuses).map(|claim| claim.id);
            self.registry.remove_claims(absent_ids);
            responses.extend(statuses.into_iter().map(|status| status.map(Answer::from)));
        }
        responses
    }

    pub(super) async fn release_claims(&self, releases: &[Release]) -> Vec<Result<bool>> {
        if releases.is_empty() {
            return Vec::new();
        }
        (self.registry).remove_claims(releases.iter().map(|release| release.claim.id));
        self.nodes.release_claims(releases).await
    }

    /// Returns the status of each of at most [`MAX_BATCH_SIZE`] `claims`. A claim needs one round,
    /// or two if the nodes issued different tickets.
    async fn run_rounds(&self, mut phase: Phase, claims: &[Claim]) -> Vec<Result<Standing>> {
        let role = match phase {
            Phase::Propose => ConnectionRole::Main,
            Phase::Confirm(role) => role,
        };
        let mut statuses = vec![Ok(Standing::Absent); claims.len()];
        let mut pending_indexes = Vec::from_iter(0..claims.len());
        let mut backoff_delays = RACE_BACKOFF_MS.into_iter().map(Duration::from_millis);
        loop {
            let requests = self.build_requests(phase, claims, &mut pending_indexes);
            if requests.is_empty() {
                return statuses;
            }
            let outcomes = self.run_round(phase, requests).await;
            let has_race =
                (outcomes.iter()).any(|outcome| matches!(outcome, RoundOutcome::Racing(_)));
            let delay =
                (backoff_delays.next()).filter(|_| has_race && role == ConnectionRole::Main);
            for (index, outcome) in mem::take(&mut pending_indexes).into_iter().zip(outcomes) {
                match outcome {
                    RoundOutcome::Final(status) => statuses[index] = status,
                    RoundOutcome::Racing(status) if delay.is_none() => statuses[index] = Ok(status),
                    RoundOutcome::Racing(_) | RoundOutcome::RaiseTicket => {
                        pending_indexes.push(index);
                    }
                }
            }
            if let Some(delay) = delay
                && !delay.is_zero()
            {
                sleep(delay).await;
            }
            phase = Phase::Confirm(role);
        }
    }

    /// Builds a request for each claim at `pending_indexes`, and removes the indexes of claims that
    /// are no longer in the registry.
    fn build_requests(
        &self,
        phase: Phase,
        claims: &[Claim],
        pending_indexes: &mut Vec<usize>,
    ) -> Arc<[ClaimRequest]> {
        let mut states = self.registry.lock_states();
        let mut requests = Vec::with_capacity(pending_indexes.len());
        let (mut proposed_ticket, mut names) =
            (None, HashSet::with_capacity(pending_indexes.len()));
        pending_indexes.retain(|&index| {
            let claim = &claims[index];
            let (ticket, state) = if phase == Phase::Propose {
                // Claims on different names can share a ticket. A repeated name needs a new one.
                if !names.insert(&claim.name) {
                    proposed_ticket = None;
                }
                let ticket = *proposed_ticket.get_or_insert_with(|| self.nodes.propose_ticket());
                let state = (states.entry(claim.id))
                    .or_insert_with(|| QuorumState::new(claim.share, self.nodes.node_count()));
                (ticket, &*state)
            } else if let Some(state) = states.get(&claim.id) {
                (state.ticket().unwrap_or_default(), state)
            } else {
                return false;
            };
            requests.push(ClaimRequest {
                claim: claim.clone(),
                ticket,
                is_held: state.is_held(),
            });
            true
        });
        requests.into()
    }

    async fn run_round(&self, phase: Phase, requests: Arc<[ClaimRequest]>) -> Vec<RoundOutcome> {
        let send_request = |nodes: Arc<NodeSet>, node_index: usize| {
            let requests = requests.clone();
            async move {
                let (executor, sent_at) = (&nodes[node_index].store.executor, Instant::now());
                let params = nodes.get_ticket_params(node_index);
                let (statuses, identity) =
                    execute_phase(executor, phase, &requests, params).await?;
                nodes.validate_identity(node_index, identity, sent_at)?;
                Ok(statuses)
            }
        };
        let mut outcomes = vec![None; requests.len()];
        let check_progress = |responses: &Responses<NodeStatuses>| {
            if responses.iter().flatten().count() < self.nodes.quorum_size() {
                return Progress::Incomplete;
            }
            self.update_outcomes(phase, &requests, responses, &mut outcomes);
            Progress::from_items(outcomes.iter().map(|outcome| match outcome {
                None => Progress::Incomplete,
                // A node with a pending release reports a free lock as held. A non-waiting claim
                // cannot rely on a notification from the late vote that would complete its quorum.
                Some(RoundOutcome::Racing(_)) => Progress::Sufficient,
                Some(_) => Progress::Complete,
            }))
        };
        let handle_late_response = {
            let (registry, requests) = (self.registry.clone(), requests.clone());
            move |node_index, statuses: NodeStatuses| {
                for (request, status) in requests.iter().zip(&statuses) {
                    if let Ok(status) = status {
                        registry.record_async_status(node_index, request.claim.id, status);
                    }
                }
            }
        };
        (self.nodes)
            .broadcast_until(send_request, check_progress, handle_late_response)
            .await;
        // No outcome is `None` here, because no decision is pending once all nodes have responded.
        outcomes.into_iter().flatten().collect()
    }

    /// Recomputes every outcome, because a later vote can change a waiter into a holder.
    fn update_outcomes(
        &self,
        phase: Phase,
        requests: &[ClaimRequest],
        responses: &Responses<NodeStatuses>,
        outcomes: &mut [Option<RoundOutcome>],
    ) {
        let mut states = self.registry.lock_states();
        let mut votes = Vec::with_capacity(responses.len());
        for (index, (request, outcome)) in requests.iter().zip(outcomes).enumerate() {
            let Some(state) = states.get_mut(&request.claim.id) else {
                *outcome = Some(RoundOutcome::Final(Ok(Standing::Absent)));
                continue;
            };
            let results = select_item_results(responses, index);
            votes.clear();
            votes.extend(results.clone().map(|result| match result {
                None => Vote::Pending,
                Some(Err(_)) => Vote::Failed,
                Some(Ok(status)) => Vote::Received(status),
            }));
            let sent_ticket = (phase != Phase::Propose).then_some(request.ticket);
            *outcome = match state.evaluate_votes(&votes, sent_ticket) {
                Decision::Pending => None,
                Decision::RaiseTicket => Some(RoundOutcome::RaiseTicket),
                Decision::Final(status @ Standing::Waiting { .. })
                    if !request.claim.waits && state.is_racing(&votes) =>
                {
                    Some(RoundOutcome::Racing(status))
                }
                Decision::Final(status) => Some(RoundOutcome::Final(Ok(status))),
                Decision::NoQuorum => {
                    let error = self.nodes.build_no_quorum_error(select_errors(results));
                    Some(RoundOutcome::Final(Err(error)))
                }
            };
        }
    }
}

fn select_absent_claims<'a>(
    claims: &'a [Claim],
    statuses: &[Result<Standing>],
) -> impl Iterator<Item = &'a Claim> {
    (claims.iter().zip(statuses))
        .filter_map(|(claim, status)| matches!(status, Ok(Standing::Absent)).then_some(claim))
}
