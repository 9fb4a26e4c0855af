//! Tracks the known sentinels or cluster nodes, and the last poll result of each.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use leasehold_core::{Error, ErrorKind, Result, backend::Timestamp};
use tokio::task::JoinHandle;

use super::quorum::{PollTiming, TopologyReport, compute_quorum_size};
use crate::{
    error::attach_first_cause,
    {
        config::{Address, DiscoveryMode},
        connection::lazy::LazyConnection,
    },
};

/// The seeds in the URL, and all peers discovered through them.
pub(super) struct PeerSet {
    seeds: Vec<Address>,
    peers: BTreeMap<Address, Peer>,
}

/// A sentinel or a cluster node.
#[derive(Default)]
pub(super) struct Peer {
    /// A dedicated connection, so that a backlog of requests cannot delay a poll.
    pub(super) connection: Option<Arc<LazyConnection>>,
    pub(super) poll_task: Option<JoinHandle<()>>,
    last_poll: Option<(Result<TopologyReport>, PollTiming)>,
}

impl Peer {
    /// Returns true if the last poll completed no more than `max_age` before `now`.
    fn has_recent_poll(&self, max_age: Duration, now: Timestamp) -> bool {
        (self.last_poll.as_ref()).is_some_and(|(_, timing)| timing.completed_at + max_age >= now)
    }

    fn last_error(&self) -> Option<&Error> {
        self.last_poll.as_ref()?.0.as_ref().err()
    }
}

impl PeerSet {
    pub(super) fn new(seeds: Vec<Address>) -> Self {
        let peers = seeds.iter().map(|seed| (seed.clone(), Peer::default()));
        Self {
            peers: peers.collect(),
            seeds,
        }
    }

    /// Returns the peers that have no poll in flight, and whose last poll completed more than
    /// `max_age` before `now`.
    pub(super) fn select_stale_peers(
        &mut self,
        max_age: Duration,
        now: Timestamp,
    ) -> impl Iterator<Item = (&Address, &mut Peer)> {
        self.peers.iter_mut().filter(move |(_, peer)| {
            (peer.poll_task.as_ref()).is_none_or(JoinHandle::is_finished)
                && !peer.has_recent_poll(max_age, now)
        })
    }

    /// Stores the poll `result` of the peer at `address`, and adds the peers that it reports.
    pub(super) fn record_poll(
        &mut self,
        address: &Address,
        result: Result<TopologyReport>,
        timing: PollTiming,
    ) {
        for voter_address in result.iter().flat_map(|report| &report.voter_addresses) {
            self.peers.entry(voter_address.clone()).or_default();
        }
        if let Some(peer) = self.peers.get_mut(address) {
            (peer.poll_task, peer.last_poll) = (None, Some((result, timing)));
        }
    }

    /// Removes the peers that are neither seeds nor in any report. Call this only after a majority
    /// has responded: during an outage there are no reports, and the seeds may never recover.
    pub(super) fn remove_unreported_peers(&mut self) {
        let reports = self.collect_reports();
        let mut known_addresses: Vec<_> = (reports.iter())
            .flat_map(|(report, _)| &report.voter_addresses)
            .chain(&self.seeds)
            .collect();
        known_addresses.sort_unstable();
        let unreported_addresses: Vec<_> = (self.peers.keys())
            .filter(|address| known_addresses.binary_search(address).is_err())
            .cloned()
            .collect();
        for address in unreported_addresses {
            self.peers.remove(&address);
        }
    }

    /// Returns the report of each peer whose last poll succeeded.
    pub(super) fn collect_reports(&self) -> Vec<(&TopologyReport, PollTiming)> {
        (self.peers.values())
            .filter_map(|peer| peer.last_poll.as_ref())
            .filter_map(|(result, timing)| Some((result.as_ref().ok()?, *timing)))
            .collect()
    }

    /// Returns true if a poll of every peer has completed since `start_time`.
    pub(super) fn are_all_polled_since(&self, start_time: Timestamp) -> bool {
        (self.peers.values()).all(|peer| peer.has_recent_poll(Duration::ZERO, start_time))
    }

    /// Returns true if the last poll failed for more than half of the peers.
    pub(super) fn is_majority_unreachable(&self) -> bool {
        let error_count = self.peers.values().filter_map(Peer::last_error).count();
        2 * error_count > self.peers.len()
    }

    /// Returns the error of the peer at `address` if its last poll recently exceeded `timeout`.
    pub(super) fn find_recent_timeout(
        &self,
        address: &Address,
        timeout: Duration,
    ) -> Option<&Error> {
        let (result, timing) = self.peers.get(address)?.last_poll.as_ref()?;
        let is_recent_timeout = timing.completed_at - timing.sent_at >= timeout
            && timing.completed_at.elapsed() < 2 * timeout;
        result.as_ref().err().filter(|_| is_recent_timeout)
    }

    /// Builds the error for a `slot` that has no elected primary, with each peer's poll result.
    ///
    /// The kind is `Config` only if every peer returned a `Config` error, because one
    /// misconfigured peer is an ordinary outage.
    pub(super) fn build_no_quorum_error(
        &self,
        endpoint: &str,
        mode: &DiscoveryMode,
        slot: u16,
    ) -> Error {
        let errors = self.peers.values().filter_map(Peer::last_error);
        attach_first_cause(self.summarize_polls(endpoint, mode, slot), errors)
    }

    fn summarize_polls(&self, endpoint: &str, mode: &DiscoveryMode, slot: u16) -> Error {
        let describe_poll = |(address, peer): (&Address, &Peer)| {
            Some(match &peer.last_poll.as_ref()?.0 {
                Err(error) => error.message().to_owned(),
                Ok(report) => match (report.find_primary(slot), &report.voter_id) {
                    (None, _) => format!("{address} reports no primary for slot {slot}"),
                    (Some(_), None) => format!("{address} is not a voter"),
                    (Some(primary), Some(_)) => format!("{address} reports {}", primary.address),
                },
            })
        };
        let details = Vec::from_iter(self.peers.iter().filter_map(describe_poll)).join("; ");
        let has_config_error = |peer: &Peer| {
            (peer.last_error()).is_some_and(|error| error.kind() == ErrorKind::Config)
        };
        if self.peers.values().all(has_config_error) {
            return Error::config(details);
        }
        let reports = self.collect_reports();
        if reports.is_empty() {
            return Error::unavailable(format_args!("{endpoint} is unreachable: {details}"));
        }
        let voter_kind = match mode {
            DiscoveryMode::Sentinel { .. } => "sentinels",
            DiscoveryMode::Cluster => "primaries",
        };
        Error::unavailable(format_args!(
            "{endpoint} has no primary that a majority of its {voter_kind} reports ({} votes \
             required): {details}",
            compute_quorum_size(&reports)
        ))
    }

    pub(super) fn close_connections(&self) {
        for connection in self.peers.values().flat_map(|peer| &peer.connection) {
            connection.close();
        }
    }
}
