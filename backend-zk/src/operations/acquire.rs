//! The `acquire` operation.
//!
//! A claim whose transaction also creates the queue node is the only entry, so it is a holder without
//! a read. Any other claim reads the queue in the same round trip. The client predicts whether the
//! queue node exists, and corrects the prediction if the transaction aborts.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use futures_util::future::{join, join_all};
use leasehold_core::{
    Name, Result,
    backend::{Claim, Release, Standing},
};
use zookeeper_client::{self as zk, CreateMode, MultiWriteResult};

use super::{
    registry::CachedNode, release::release_claims, renew::renew_claims, state::ClientState,
};
use crate::{
    connection::{
        CommitInfo, RECONNECT_TIMEOUT, Reservation, Session, TransactionOutcome,
        bulk::{read_data, split_into_chunks},
        queue_reader::{QueueSnapshots, read_queues},
    },
    incarnation::initialize_namespace,
    layout::claim_node::{ClaimNode, MAX_EPHEMERAL_NAME_LEN},
    response::ClaimResponse,
};

/// After this many attempts each claim gets its own transaction, so its failure affects no other.
const MAX_BATCHED_ATTEMPTS: usize = 2;
const MAX_ATTEMPTS: usize = 8;

struct PendingAcquire<'a> {
    claim: &'a Claim,
    queue_path: String,
    creates_queue: bool,
    response: Option<Result<ClaimResponse>>,
    /// True if the queue already had a lingering node with this claim's id. The new node must be
    /// released.
    is_duplicate: bool,
}

/// The claims that are enqueued by one multi request.
type Transaction<'a, 'claim> = Vec<&'a mut PendingAcquire<'claim>>;

impl PendingAcquire<'_> {
    /// Returns the maximum number of bytes that the claim adds to its session's close transaction.
    fn count_path_bytes(&self) -> usize {
        size_of::<u32>() + self.queue_path.len() + 1 + MAX_EPHEMERAL_NAME_LEN
    }

    fn needs_rollback(&self) -> bool {
        let is_waiting = matches!(
            &self.response,
            Some(Ok(response)) if matches!(response.status, Standing::Waiting { .. })
        );
        self.is_duplicate || is_waiting && !self.claim.waits
    }
}

pub(crate) async fn acquire_claims(
    state: &ClientState,
    claims: &[Claim],
) -> Vec<Result<ClaimResponse>> {
    let mut requests = Vec::from_iter(claims.iter().map(|claim| PendingAcquire {
        claim,
        queue_path: state.sessions.config.layout.build_queue_path(&claim.name),
        creates_queue: !state.recent_queues.lock().contains_key(&claim.name),
        response: None,
        is_duplicate: false,
    }));
    renew_registered_claims(state, &mut requests).await;

    let chunks = split_into_chunks(&requests, |request| {
        2 * request.count_path_bytes() + request.claim.label.stored().len()
    });
    let chunk_lengths = Vec::from_iter(chunks.into_iter().map(<[_]>::len));
    let mut remaining_requests = &mut requests[..];
    for chunk_length in chunk_lengths {
        let chunk;
        (chunk, remaining_requests) = remaining_requests.split_at_mut(chunk_length);
        if let Err(error) = enqueue_chunk(state, chunk).await {
            for request in chunk.iter_mut().chain(remaining_requests) {
                request.response.get_or_insert_with(|| Err(error.clone()));
            }
            break;
        }
    }
    roll_back_claims(state, &mut requests).await;

    let endpoint = state.sessions.endpoint();
    Vec::from_iter(requests.into_iter().map(|request| {
        (request.response)
            .unwrap_or_else(|| Err(endpoint.build_contention_error(&request.queue_path)))
    }))
}

/// Renews the claims that an earlier request enqueued, so that a retry creates no second node.
async fn renew_registered_claims(state: &ClientState, requests: &mut [PendingAcquire<'_>]) {
    let retried_requests = Vec::from_iter(
        (requests.iter_mut()).filter(|request| state.claims.contains(request.claim.id)),
    );
    if retried_requests.is_empty() {
        return;
    }
    let claims = Vec::from_iter(retried_requests.iter().map(|request| request.claim));
    let responses = Box::pin(renew_claims(state, &claims, RECONNECT_TIMEOUT)).await;
    for (request, response) in retried_requests.into_iter().zip(responses) {
        if response.is_err() || state.claims.contains(request.claim.id) {
            request.response = Some(response);
        }
    }
}

/// Releases duplicates, and non-waiting claims that are not holders. This completes before `acquire`
/// returns, so that their nodes cannot cause a later `try_lock` to fail.
async fn roll_back_claims(state: &ClientState, requests: &mut [PendingAcquire<'_>]) {
    let rollbacks =
        Vec::from_iter((requests.iter_mut()).filter(|request| request.needs_rollback()));
    if rollbacks.is_empty() {
        return;
    }
    let releases = Vec::from_iter(rollbacks.iter().map(|request| Release {
        claim: request.claim.clone(),
        linger: Duration::ZERO,
    }));
    let results = Box::pin(release_claims(state, &releases)).await;
    for (request, result) in rollbacks.into_iter().zip(results) {
        request.response = Some(result.map(|_| ClaimResponse::ABSENT));
    }
}

/// Enqueues the claims in `chunk` that have no response yet.
///
/// All nodes of a transaction have the same zxid, so a transaction contains at most one claim per
/// name. The transaction with the first claim of each name is committed first, which ensures that
/// the queue nodes exist. The other transactions are then pipelined.
async fn enqueue_chunk(state: &ClientState, chunk: &mut [PendingAcquire<'_>]) -> Result<()> {
    let path_bytes = chunk.iter().map(PendingAcquire::count_path_bytes).sum();
    let reservation = state.sessions.reserve_capacity(path_bytes).await?;
    let session = reservation.session();
    session.refresh_stale_liveness().await;

    let mut transactions: Vec<Transaction<'_, '_>> = Vec::new();
    let mut next_index_by_name: HashMap<&Name, usize> = HashMap::default();
    for request in (chunk.iter_mut()).filter(|request| request.response.is_none()) {
        let index = next_index_by_name.entry(&request.claim.name).or_default();
        transactions.resize_with(transactions.len().max(*index + 1), Vec::new);
        request.creates_queue &= *index == 0;
        transactions[*index].push(request);
        *index += 1;
    }
    let pipelined_transactions = transactions.split_off(transactions.len().min(1));
    for mut transactions in [transactions, pipelined_transactions] {
        for attempt in 1..=MAX_ATTEMPTS {
            if transactions.is_empty() {
                break;
            }
            transactions = execute_transactions(state, session, transactions).await?;
            if attempt == MAX_BATCHED_ATTEMPTS {
                let requests = transactions.into_iter().flatten();
                transactions = requests.map(|request| vec![request]).collect();
            }
        }
    }
    Ok(())
}

/// Sends `transactions` followed by the queue reads, and returns the transactions to retry.
async fn execute_transactions<'a, 'claim>(
    state: &ClientState,
    session: &Arc<Session>,
    transactions: Vec<Transaction<'a, 'claim>>,
) -> Result<Vec<Transaction<'a, 'claim>>> {
    let names_to_read = Vec::from_iter(
        (transactions.iter().flatten())
            .filter(|request| !request.creates_queue)
            .map(|request| &request.claim.name),
    );
    state.record_recent_queues(names_to_read.iter().copied());
    let commit_futures = Vec::from_iter(
        (transactions.iter()).map(|requests| send_transaction(state, session, requests)),
    );
    let (outcomes, snapshots) = join(
        join_all(commit_futures),
        read_queues(session, names_to_read),
    )
    .await;

    let mut retries = Vec::new();
    for (mut requests, outcome) in transactions.into_iter().zip(outcomes) {
        match outcome? {
            TransactionOutcome::Committed(results, commit) => {
                let mut results = results.iter();
                for request in requests {
                    let result = results.nth(request.creates_queue.into());
                    let response =
                        record_created_node(state, session, request, result, commit, &snapshots);
                    request.response = Some(response);
                }
            }
            TransactionOutcome::Aborted {
                failed_index,
                error,
            } => {
                for request in &requests {
                    state.claims.remove_aborted_claim(request.claim.id);
                }
                Box::pin(prepare_retry(session, &mut requests, failed_index, error)).await?;
                if requests.iter().any(|request| request.response.is_none()) {
                    retries.push(requests);
                }
            }
        }
    }
    Ok(retries)
}

/// Sends the transaction for `requests` and registers their claims. Both happen before this function
/// returns, so the transaction precedes any later read.
fn send_transaction<'session>(
    state: &ClientState,
    session: &'session Arc<Session>,
    requests: &[&mut PendingAcquire<'_>],
) -> impl Future<Output = Result<TransactionOutcome>> + use<'session> {
    let queue_options = session.build_create_options(CreateMode::Container);
    let claim_options = session.build_create_options(CreateMode::EphemeralSequential);
    let mut transaction = session.client.new_multi_writer();
    let build_result = requests.iter().try_for_each(|request| {
        let (claim, queue_path) = (request.claim, &request.queue_path);
        if request.creates_queue {
            transaction.add_create(queue_path, &[], &queue_options)?;
        }
        let name_prefix = ClaimNode::build_name_prefix(claim.id, claim.share);
        let label = claim.label.stored().as_bytes();
        transaction.add_create(
            &format!("{queue_path}/{name_prefix}"),
            label,
            &claim_options,
        )
    });
    let commit_future = build_result.map(|()| session.commit_transaction(transaction));
    for request in requests {
        let reservation = Reservation::new(session, request.count_path_bytes());
        state.claims.register_claim(request.claim, reservation);
    }
    async move {
        let namespace_path = &session.layout.namespace_path;
        let convert_error = |error| session.endpoint.convert_error(error, namespace_path);
        commit_future.map_err(convert_error)?.await
    }
}

/// Caches the node in `create_result`, and returns the response for `request`.
fn record_created_node(
    state: &ClientState,
    session: &Arc<Session>,
    request: &mut PendingAcquire<'_>,
    create_result: Option<&MultiWriteResult>,
    commit: CommitInfo,
    snapshots: &QueueSnapshots,
) -> Result<ClaimResponse> {
    let (claim, ticket) = (request.claim, commit.zxid);
    let Some(MultiWriteResult::Create { path, .. }) = create_result else {
        let error = zk::Error::MarshallingError;
        return Err(session.endpoint.convert_error(error, &request.queue_path));
    };
    let node = CachedNode {
        name: path.rsplit('/').next().unwrap_or(path).into(),
        ticket,
        limit: claim.share.limit,
        is_holder: request.creates_queue,
        deletes_queue: request.creates_queue && !state.deleted_queues.lock().contains(&claim.name),
    };
    state.claims.cache_node(claim.id, node.clone());
    let status = if request.creates_queue {
        Standing::Held { ticket }
    } else {
        let snapshot = snapshots.get(&claim.name)?;
        request.is_duplicate = snapshot.has_lingering_node(claim.id);
        state.update_claim_status(session, claim, node, &snapshot)?
    };
    Ok(ClaimResponse::new(status, commit.lease))
}

/// Updates `requests` after the operation at `failed_index` aborted their transaction with `error`.
async fn prepare_retry(
    session: &Session,
    requests: &mut [&mut PendingAcquire<'_>],
    failed_index: usize,
    error: zk::Error,
) -> Result<()> {
    if let [request] = requests {
        match (error, failed_index, request.creates_queue) {
            (zk::Error::NodeExists, 0, true) => request.creates_queue = false,
            (zk::Error::NoNode, 0, false) => request.creates_queue = true,
            // The bucket node or the clock node has been deleted.
            (zk::Error::NoNode, ..) => drop(initialize_namespace(session).await?),
            (error, ..) => {
                let error = session.endpoint.convert_error(error, &request.queue_path);
                request.response = Some(Err(error));
            }
        }
        return Ok(());
    }
    let paths = Vec::from_iter(requests.iter().map(|request| request.queue_path.clone()));
    for (request, read_result) in requests.iter_mut().zip(read_data(session, &paths).await) {
        request.creates_queue = matches!(read_result, Ok(None));
    }
    Ok(())
}
