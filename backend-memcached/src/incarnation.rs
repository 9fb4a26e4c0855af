//! The marker and the grace period.
//!
//! An incarnation is the interval between two data losses on the server, such as restarts or
//! flushes. A probe reads or creates the marker that identifies the current incarnation.

mod cache;
mod clock;

use std::{sync::Arc, time::Duration};

use leasehold_core::{
    Caution, Error, Result,
    backend::{
        Timestamp,
        errors::with_timeout,
        grace::{self, Finding},
    },
};
use parking_lot::Mutex;

pub(crate) use self::clock::ClockSample;
use self::{cache::ClaimCache, clock::ClockMonitor};
use crate::{
    config::Config,
    connection::{Connection, ServerStats},
    layout::{Keyspace, Marker, build_marker_key, compute_padded_ttl},
};

/// The number of tickets that are available for each second of an incarnation.
const TICKETS_PER_SECOND: u64 = 1_000_000;

/// The result of a probe.
#[derive(Debug)]
pub(crate) struct Incarnation {
    pub(crate) keyspace: Keyspace,
    pub(crate) marker_key: String,
    pub(crate) marker_value: Vec<u8>,
    marker_cas: u64,
    /// The Unix time, in seconds, at which the grace period ends.
    grace_end: u32,
    /// The server's Unix time, in seconds, at `probed_at`.
    server_time: u32,
    pub(crate) probed_at: Timestamp,
    pub(crate) max_item_size: usize,
    pub(crate) eviction_risk: Option<Caution>,
    /// Shared by all probe results of the same incarnation, as is `clock_monitor`.
    pub(crate) claim_cache: Arc<Mutex<ClaimCache>>,
    pub(crate) clock_monitor: Arc<Mutex<ClockMonitor>>,
}

impl Incarnation {
    /// Returns the approximate remainder of the grace period at `probed_at`, or `None` if it had
    /// ended.
    pub(crate) fn estimate_remaining_grace(&self) -> Option<Duration> {
        let seconds =
            (self.grace_end.checked_sub(self.server_time)).filter(|&seconds| seconds > 0)?;
        // An unknown fraction of the current second has elapsed. The estimate is low, so that the
        // engine polls during the last second.
        Some(Duration::from_secs(seconds.into()) - Duration::from_millis(900))
    }

    /// Returns the ticket of the lease that was first stored with the CAS id `cas`.
    pub(crate) fn compute_ticket(&self, cas: u64) -> u64 {
        let first_ticket = u64::from(self.grace_end) * TICKETS_PER_SECOND;
        first_ticket.saturating_add(cas.saturating_sub(self.marker_cas))
    }

    /// Returns true if a later incarnation could issue a ticket that is lower than `ticket`.
    pub(crate) fn is_ticket_ahead_of_clock(&self, ticket: u64) -> bool {
        let now = u64::from(self.server_time) + self.probed_at.elapsed().as_secs();
        ticket / TICKETS_PER_SECOND > now
    }
}

/// Caches the result of the latest probe, and coalesces concurrent probes.
#[derive(Default)]
pub(crate) struct IncarnationTracker {
    /// The latest result, and the start time of its probe.
    latest: Mutex<Option<(Arc<Incarnation>, Timestamp)>>,
    probe_lock: tokio::sync::Mutex<()>,
}

impl IncarnationTracker {
    pub(crate) fn get_cached(&self) -> Option<Arc<Incarnation>> {
        let latest = self.latest.lock();
        latest.as_ref().map(|(incarnation, _)| incarnation.clone())
    }

    /// Returns the result of a probe that started after this call.
    pub(crate) async fn refresh_incarnation(&self, config: &Config) -> Result<Arc<Incarnation>> {
        let requested_at = Timestamp::now();
        let refresh = async {
            let _guard = self.probe_lock.lock().await;
            let previous = self.latest.lock().clone();
            if let Some((incarnation, started_at)) = &previous
                && *started_at > requested_at
            {
                return Ok(incarnation.clone());
            }
            let started_at = Timestamp::now();
            let mut incarnation = probe_server(config, previous.is_some()).await?;
            if let Some((previous, _)) = previous
                && previous.marker_value == incarnation.marker_value
            {
                incarnation.claim_cache = previous.claim_cache.clone();
                incarnation.clock_monitor = previous.clock_monitor.clone();
            }
            let incarnation = Arc::new(incarnation);
            *self.latest.lock() = Some((incarnation.clone(), started_at));
            Ok(incarnation)
        };
        with_timeout(&config.endpoint, config.endpoint.response_timeout, refresh).await
    }
}

/// Reads the marker and the server's statistics. If the marker is missing, creates it and thereby
/// starts the grace period.
///
/// All commands use one new connection, so they all reach the same server process.
///
/// If `had_marker` is true, a missing marker always starts a full grace period. The statistics are
/// not reliable then: they can be reset, and the address may now resolve to another server.
async fn probe_server(config: &Config, had_marker: bool) -> Result<Incarnation> {
    let Config { endpoint, settings } = config;
    let mut connection = Connection::open(endpoint).await?;
    let marker_key = build_marker_key(&settings.namespace);
    let request = format!("stats settings\r\nstats items\r\ngets {marker_key}\r\nstats");
    let build_missing_stat_error = |name| {
        Error::config(format_args!(
            "{endpoint} does not report {name} in its stats"
        ))
    };
    loop {
        connection.write_command(&request).await?;
        let settings_table = connection.reader.read_stats().await?;
        let items_table = connection.reader.read_stats().await?;
        let marker_item = connection.reader.read_item().await?;
        let stats = ServerStats {
            general: connection.reader.read_stats().await?,
            settings: settings_table,
            items: items_table,
        };
        stats.validate_server(endpoint)?;
        let server_time = (stats.server_time()).ok_or_else(|| build_missing_stat_error("time"))?;

        // The marker is written in two steps: `add` of `Pending`, then `cas` to `Initialized`. The
        // `cas` succeeds only if `Pending` has existed since before `stats` was read, which proves
        // that no flush occurred after `stats`.
        let Some((marker_value, marker_cas)) = marker_item else {
            (connection.store_marker(&marker_key, Marker::Pending, None)).await?;
            continue;
        };
        let marker = Marker::decode(&marker_value, &endpoint.describe_key(&marker_key))?;
        let Marker::Initialized {
            incarnation_id,
            grace_end,
        } = marker
        else {
            let finding = match had_marker {
                true => Finding::Disturbed,
                false => stats.classify_missing_marker(),
            };
            let marker = generate_marker(server_time, grace::left(settings.grace, finding));
            (connection.store_marker(&marker_key, marker, Some(marker_cas))).await?;
            continue;
        };
        return Ok(Incarnation {
            keyspace: Keyspace::new(&settings.namespace, incarnation_id),
            marker_key,
            marker_value,
            marker_cas,
            grace_end,
            server_time,
            probed_at: Timestamp::now(),
            max_item_size: (stats.max_item_size())
                .ok_or_else(|| build_missing_stat_error("item_size_max"))?,
            // A builder can raise the ttl, up to the grace period.
            eviction_risk: stats
                .detect_eviction_risk(compute_padded_ttl(settings.ttl.max(settings.grace))),
            claim_cache: Arc::default(),
            clock_monitor: Arc::default(),
        });
    }
}

/// Generates a marker with a random id, whose grace period ends at least `remaining_grace` after
/// `server_time`.
fn generate_marker(server_time: u32, remaining_grace: Duration) -> Marker {
    let grace_seconds = match remaining_grace.is_zero() {
        true => 0,
        false => compute_padded_ttl(remaining_grace),
    };
    Marker::Initialized {
        incarnation_id: rand::random(),
        grace_end: server_time.saturating_add(grace_seconds),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticket_ahead_of_server_clock_is_detected() {
        let incarnation = Incarnation {
            keyspace: Keyspace::new(&"test".parse().unwrap(), 7),
            marker_key: String::new(),
            marker_value: Vec::new(),
            marker_cas: 40,
            grace_end: 1000,
            server_time: 1100,
            probed_at: Timestamp::now(),
            max_item_size: 1 << 20,
            eviction_risk: None,
            claim_cache: Arc::default(),
            clock_monitor: Arc::default(),
        };
        let is_ahead = |cas| incarnation.is_ticket_ahead_of_clock(incarnation.compute_ticket(cas));
        assert_eq!(incarnation.compute_ticket(45), 1_000_000_005);
        assert!(!is_ahead(100_000_000));
        assert!(is_ahead(900_000_000));
    }
}
