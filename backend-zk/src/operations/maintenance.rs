//! Periodic background work: pings, tick probes, and cleanup that the servers do not perform.

use std::{
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join_all;
use leasehold_core::{Result, backend::ClaimId};
use tokio::time::{Instant, sleep};

use super::{inspect::read_name_page, release::release_expired_claims, state::ClientState};
use crate::connection::{
    bulk::{delete_nodes, read_data},
    queue_reader::read_queues,
};

/// The minimum idle time before an empty queue node is deleted, and the interval between sweeps.
/// The delay avoids recreating the node for every claim on a frequently used name.
const QUEUE_IDLE_TIMEOUT: Duration = Duration::from_millis(250);

/// The interval between scans for empty queues and expired lingering nodes of any client.
const SCAN_INTERVAL: Duration = Duration::from_secs(10);

/// Runs each job in a separate loop, so that a slow job does not delay the others. Never returns.
pub(super) async fn run_maintenance(state: Arc<ClientState>) {
    let (pool, ttl) = (&state.sessions, state.sessions.config.ttl);
    let ping_loop = async {
        loop {
            sleep(ttl / 16).await;
            let sessions = pool.prune_sessions();
            join_all(sessions.iter().map(|session| session.send_ping())).await;
        }
    };
    let tick_probe_loop = async {
        loop {
            sleep(ttl / 4).await;
            pool.probe_tick_if_unknown().await;
            for session in pool.prune_sessions() {
                session.set_tick(pool.estimate_tick());
            }
        }
    };
    let expiry_loop = async {
        loop {
            sleep(ttl / 16).await;
            release_expired_claims(&state).await;
        }
    };
    let sweep_loop = async {
        loop {
            sleep(QUEUE_IDLE_TIMEOUT).await;
            log_cleanup_error(sweep_empty_queues(&state, QUEUE_IDLE_TIMEOUT).await);
        }
    };
    let scan_loop = async {
        let mut next_bucket = choose_random_bucket();
        loop {
            sleep(SCAN_INTERVAL).await;
            let result = scan_expired_lingers(&state, next_bucket).await;
            next_bucket = log_cleanup_error(result).unwrap_or_else(choose_random_bucket);
        }
    };
    tokio::join!(
        ping_loop,
        tick_probe_loop,
        expiry_loop,
        sweep_loop,
        scan_loop
    );
}

/// Runs the cleanup jobs once at shutdown. A client that created lingering nodes also scans one
/// page, so that expired nodes are deleted even if no client runs for a whole `SCAN_INTERVAL`.
pub(super) async fn run_final_cleanup(state: &ClientState) {
    if state.has_used_linger.load(Relaxed) {
        log_cleanup_error(scan_expired_lingers(state, choose_random_bucket()).await);
    }
    log_cleanup_error(sweep_empty_queues(state, Duration::ZERO).await);
}

/// Deletes the empty queue nodes that this client has not used for `idle_timeout`. The servers also
/// delete empty containers, but at most 10,000 per minute.
async fn sweep_empty_queues(state: &ClientState, idle_timeout: Duration) -> Result<()> {
    drop(mem::take(&mut *state.deleted_queues.lock()));
    let now = Instant::now();
    let idle_names = {
        let mut recent_queues = state.recent_queues.lock();
        let target_capacity = (recent_queues.len() * 4).max(1024);
        recent_queues.shrink_to(target_capacity);
        let idle_queues = recent_queues.extract_if(|_, used_at| *used_at + idle_timeout <= now);
        Vec::from_iter(idle_queues.map(|(name, _)| name))
    };
    if idle_names.is_empty() {
        return Ok(());
    }
    let session = state.sessions.get_session().await?;
    let paths =
        Vec::from_iter((idle_names.iter()).map(|name| session.layout.build_queue_path(name)));
    let read_results = read_data(&session, &paths).await;
    let mut empty_paths = Vec::new();
    for (path, read_result) in paths.into_iter().zip(read_results) {
        if let Ok(Some((data, stat))) = read_result
            && stat.num_children == 0
            && data.is_empty()
        {
            empty_paths.push(path);
        }
    }
    let delete_results = delete_nodes(&session, &empty_paths).await;
    (delete_results.into_iter()).try_for_each(|result| result.map(drop))
}

/// Reads the page of queues that starts at `first_bucket`, and returns the next page's first bucket.
///
/// Reading a queue deletes its expired lingering nodes. The servers never delete those nodes, and
/// their lock names may never be used again. Empty queues are recorded for the next sweep.
async fn scan_expired_lingers(state: &ClientState, first_bucket: u8) -> Result<u8> {
    let session = state.sessions.get_session().await?;
    let (names, next_bucket) = read_name_page(&session, first_bucket).await?;
    let snapshots = read_queues(&session, Vec::from_iter(&names)).await;
    let is_empty = |name: &&_| (snapshots.get(name)).is_ok_and(|queue| queue.nodes().is_empty());
    state.record_recent_queues(names.iter().filter(is_empty));
    Ok(next_bucket.unwrap_or(0))
}

fn choose_random_bucket() -> u8 {
    ClaimId::random().0.to_be_bytes()[0]
}

/// Logs the error in `result` at debug level, because a later scan repeats the failed cleanup.
fn log_cleanup_error<T>(result: Result<T>) -> Option<T> {
    result
        .inspect_err(|error| tracing::debug!("cleanup is deferred to a later scan: {error}"))
        .ok()
}
