//! The transport for Sentinel and Cluster, which sends to the primary that a majority reports.
//!
//! A replaced primary continues to accept writes, so its own role is not reliable. Two rules
//! prevent its holders from overlapping with those of its successor:
//!
//! 1. No command is sent to a server until a majority reports it as the primary. The successor's
//!    grace period starts with its first script call, and therefore no earlier than that poll.
//! 2. No lease starts later than the time at which that poll was sent. Any two majorities share a
//!    voter, so every poll that reports the old primary was sent before the successor's grace
//!    period started, and its leases expire before the grace period ends.
//!
//! Only requests trigger polls, so an idle client sends none.

mod peers;
mod query;
mod quorum;

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use leasehold_core::{
    Error, Result, Settings,
    backend::{Timestamp, runtime},
};
use parking_lot::Mutex;
use redis::Cmd;
use tokio::{sync::Notify, time::Instant};

use self::{
    peers::PeerSet,
    query::{TopologyQuery, format_peer_endpoint, format_store_endpoint},
    quorum::{PollTiming, PrimaryInfo, TopologyReport, elect_primary},
};
use super::{
    lazy::LazyConnection,
    server::ServerConnections,
    transport::{Response, Route, Subscriber, Transport},
};
use crate::config::{Address, DiscoveryConfig, DiscoveryMode};

/// The maximum age of a usable poll, and therefore the maximum delay in detecting a failover.
const MAX_POLL_AGE: Duration = Duration::from_secs(1);

pub(super) struct DiscoveryTransport(Arc<Resolver>);

/// Resolves hash slots to primaries. The transport shares it with the poll tasks.
struct Resolver {
    config: DiscoveryConfig,
    endpoint: String,
    timeout: Duration,
    /// A poll's age is subtracted from every lease, so this limit is a small fraction of the ttl.
    max_poll_age: Duration,
    subscriber: Arc<dyn Subscriber>,
    state: Mutex<ResolverState>,
    poll_completed: Notify,
}

struct ResolverState {
    peers: PeerSet,
    primaries: BTreeMap<Address, Arc<Primary>>,
    /// The cached resolution of each slot. Every completed poll clears this cache.
    resolutions: BTreeMap<u16, Resolution>,
    /// The epoch of the latest resolution.
    epoch: Option<u64>,
}

struct Primary {
    connections: ServerConnections,
    is_verified: AtomicBool,
}

/// The primary that a majority reported for one slot.
#[derive(Clone)]
struct Resolution {
    primary: Arc<Primary>,
    epoch: Option<u64>,
    timing: PollTiming,
    /// Set if polls of the primary itself time out. Its requests then fail immediately, because a
    /// batch that waited for it would delay the names on the other shards.
    timeout_error: Option<Error>,
}

impl DiscoveryTransport {
    /// Polls the seeds, and returns when a majority reports the same primary.
    pub(super) async fn connect(
        config: DiscoveryConfig,
        settings: &Settings,
        subscriber: Arc<dyn Subscriber>,
    ) -> Result<Self> {
        let resolver = Arc::new(Resolver {
            endpoint: format_store_endpoint(&config.mode, &config.seeds),
            timeout: settings.response_timeout(),
            max_poll_age: MAX_POLL_AGE.min(settings.ttl / 10),
            subscriber,
            state: Mutex::new(ResolverState {
                peers: PeerSet::new(config.seeds.clone()),
                primaries: BTreeMap::new(),
                resolutions: BTreeMap::new(),
                epoch: None,
            }),
            poll_completed: Notify::new(),
            config,
        });
        resolver.resolve_slot(0).await?;
        Ok(Self(resolver))
    }
}

#[async_trait]
impl Transport for DiscoveryTransport {
    fn endpoint(&self) -> &str {
        &self.0.endpoint
    }

    fn is_cluster(&self) -> bool {
        matches!(self.0.config.mode, DiscoveryMode::Cluster)
    }

    fn epoch(&self) -> Option<u64> {
        self.0.state.lock().epoch
    }

    async fn send_command(&self, route: Route, command: &Cmd) -> Result<Response> {
        let resolution = self.0.resolve_slot(route.slot).await?;
        if let Some(error) = resolution.timeout_error {
            return Err(error);
        }
        let Primary {
            connections,
            is_verified,
        } = &*resolution.primary;
        if route.epoch.is_some() && route.epoch != resolution.epoch {
            return Err(Error::unavailable(format_args!(
                "{} failed over to {} before the request was sent",
                self.endpoint(),
                connections.endpoint()
            )));
        }
        if !is_verified.load(Relaxed) {
            connections.verify_version().await?;
            is_verified.store(true, Relaxed);
        }
        Ok(Response {
            value: connections.send_command(route.role, command).await?,
            lease_start: Some(Instant::now() - resolution.timing.sent_at.elapsed()),
        })
    }

    fn close(&self) {
        let state = self.0.state.lock();
        state.peers.close_connections();
        state.close_primaries();
    }
}

impl Resolver {
    /// Returns the primary of `slot` as soon as a majority of recent reports agrees on one. Fails
    /// if there is no majority after every peer has been polled.
    async fn resolve_slot(self: &Arc<Self>, slot: u16) -> Result<Resolution> {
        let started_at = Timestamp::now();
        loop {
            let poll_completed = self.poll_completed.notified();
            if let Some(resolution) = self.try_resolve_slot(slot, started_at)? {
                return Ok(resolution);
            }
            poll_completed.await;
        }
    }

    fn try_resolve_slot(
        self: &Arc<Self>,
        slot: u16,
        started_at: Timestamp,
    ) -> Result<Option<Resolution>> {
        let state = &mut *self.state.lock();
        let resolution = match state.resolutions.get(&slot) {
            Some(resolution) => Some(resolution.clone()),
            None => self.compute_resolution(state, slot)?,
        };
        if let Some(resolution) = resolution
            && resolution.timing.completed_at + self.max_poll_age >= started_at
        {
            // Reports are refreshed before they expire, so a busy client never waits for a poll.
            self.poll_peers(&mut state.peers, self.max_poll_age / 2, started_at)?;
            Ok(Some(resolution))
        } else if state.peers.are_all_polled_since(started_at) {
            Err((state.peers).build_no_quorum_error(&self.endpoint, &self.config.mode, slot))
        } else {
            self.poll_peers(&mut state.peers, Duration::ZERO, started_at)?;
            Ok(None)
        }
    }

    fn compute_resolution(
        &self,
        state: &mut ResolverState,
        slot: u16,
    ) -> Result<Option<Resolution>> {
        let reports = state.peers.collect_reports();
        let Some((PrimaryInfo { address, epoch }, timing)) = elect_primary(&reports, slot) else {
            return Ok(None);
        };
        state.primaries.retain(|address, _| {
            (reports.iter().flat_map(|(report, _)| &report.primaries))
                .any(|(_, primary)| primary.address == *address)
        });
        let primary = match state.primaries.entry(address.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let client = self.config.primary_config.build_client(address)?;
                let subscriber = self.subscriber.clone();
                entry.insert(Arc::new(Primary {
                    connections: ServerConnections::new(&client, self.timeout, subscriber)?,
                    is_verified: AtomicBool::new(false),
                }))
            }
        };
        let resolution = Resolution {
            primary: primary.clone(),
            epoch: *epoch,
            timing,
            timeout_error: (state.peers.find_recent_timeout(address, self.timeout)).cloned(),
        };
        state.epoch = resolution.epoch;
        state.resolutions.insert(slot, resolution.clone());
        state.peers.remove_unreported_peers();
        Ok(Some(resolution))
    }

    /// Polls the peers whose last poll is older than `max_age`. Each poll runs in its own task, so
    /// neither an unresponsive peer nor a dropped caller delays the other polls.
    fn poll_peers(
        self: &Arc<Self>,
        peers: &mut PeerSet,
        max_age: Duration,
        now: Timestamp,
    ) -> Result<()> {
        // A renewal cannot be sent without a recent poll.
        let runtime = runtime::get_renewal_handle()?;
        for (address, peer) in peers.select_stale_peers(max_age, now) {
            let connection = match &peer.connection {
                Some(connection) => connection.clone(),
                None => {
                    let client = self.config.peer_config.build_client(address)?;
                    let endpoint = format_peer_endpoint(&self.config.mode, address).into();
                    let connection =
                        LazyConnection::new(&client, endpoint, self.timeout, None, runtime)?;
                    peer.connection.insert(Arc::new(connection)).clone()
                }
            };
            let (resolver, address) = (self.clone(), address.clone());
            peer.poll_task = Some(runtime.spawn(async move {
                let sent_at = Timestamp::now();
                let query = TopologyQuery {
                    mode: &resolver.config.mode,
                    address: &address,
                    connection: &connection,
                };
                let result = query.fetch_report(resolver.config.seeds.len()).await;
                resolver.record_poll(&address, result, sent_at);
            }));
        }
        Ok(())
    }

    fn record_poll(&self, address: &Address, result: Result<TopologyReport>, sent_at: Timestamp) {
        let mut state = self.state.lock();
        let was_unreachable = state.peers.is_majority_unreachable();
        let timing = PollTiming {
            sent_at,
            completed_at: Timestamp::now(),
        };
        state.peers.record_poll(address, result, timing);
        state.resolutions.clear();
        let became_unreachable = !was_unreachable && state.peers.is_majority_unreachable();
        // The fault that broke the polls has probably broken the primaries' connections too, and
        // a lease is too short to wait for a second timeout.
        if became_unreachable {
            state.close_primaries();
        }
        drop(state);
        if became_unreachable {
            self.subscriber.handle_interruption();
        }
        self.poll_completed.notify_waiters();
    }
}

impl ResolverState {
    fn close_primaries(&self) {
        for primary in self.primaries.values() {
            primary.connections.close();
        }
    }
}
