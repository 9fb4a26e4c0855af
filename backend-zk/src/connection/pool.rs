//! The session pool. It normally contains one session, which is replaced after it expires. It opens
//! more only when the ephemeral paths of one session would exceed `MAX_SESSION_PATH_BYTES`.

use std::{mem, sync::Arc, time::Duration};

use futures_util::future::join_all;
use leasehold_core::{Error, Result, Settings, backend::Timestamp};
use parking_lot::Mutex;
use zookeeper_client::SessionState;

use super::{
    ensemble::{open_client, probe_tick},
    session::{NamespaceInitializer, RECONNECT_TIMEOUT, Reservation, Session, SessionConfig},
};
use crate::{
    config::{EnsembleConfig, MIN_SESSION_TIMEOUT},
    error::Endpoint,
    layout::Layout,
};

/// Closing a session is one transaction that lists all of its ephemeral paths. A server cannot read
/// a transaction above 2 MiB, from the leader or from its own log, and then fails to start.
const MAX_SESSION_PATH_BYTES: usize = 1792 * 1024;

/// The maximum number of tick probes in `connect`. The maintenance task sends any further probes.
const INITIAL_TICK_PROBES: usize = 3;

pub(crate) struct SessionPool {
    ensemble: EnsembleConfig,
    pub(crate) config: SessionConfig,
    /// An upper bound on the servers' tick, or `None` until a probe succeeds.
    probed_tick: Mutex<Option<Duration>>,
    sessions: Mutex<Vec<Arc<Session>>>,
    /// True after `close_sessions`. The mutex also serializes the opening of sessions.
    is_closed: tokio::sync::Mutex<bool>,
}

impl SessionPool {
    /// Opens the first session, whose negotiated timeout becomes the ttl.
    pub(crate) async fn connect(
        ensemble: EnsembleConfig,
        settings: &Settings,
        initialize_namespace: NamespaceInitializer,
    ) -> Result<Self> {
        let started_at = Timestamp::now();
        let session_timeout = settings.ttl.max(MIN_SESSION_TIMEOUT);
        let client = open_client(&ensemble, session_timeout, settings.response_timeout()).await?;
        let mut negotiated_settings = settings.clone();
        negotiated_settings.ttl = client.session_timeout();
        if negotiated_settings.ttl != settings.ttl {
            tracing::info!(
                "{} negotiated a session timeout of {:?}, which replaces ttl={:?}",
                ensemble.endpoint,
                negotiated_settings.ttl,
                settings.ttl,
            );
        }
        let pool = Self {
            config: SessionConfig {
                endpoint: ensemble.endpoint.clone(),
                layout: Layout::new(&ensemble.chroot, &settings.namespace),
                namespace_acls: ensemble.namespace_acls.clone(),
                ttl: negotiated_settings.ttl,
                response_timeout: negotiated_settings.response_timeout(),
                initialize_namespace,
            },
            ensemble,
            probed_tick: Mutex::default(),
            sessions: Mutex::default(),
            is_closed: false.into(),
        };
        for _ in 0..INITIAL_TICK_PROBES {
            pool.probe_tick_if_unknown().await;
        }
        let session = Session::new(client, &pool.config, started_at, pool.estimate_tick()).await?;
        pool.sessions.lock().push(Arc::new(session));
        Ok(pool)
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.config.endpoint
    }

    /// Returns an upper bound on the servers' tick. A session timeout is at least two ticks, so the
    /// bound is at most `ttl / 2`.
    pub(crate) fn estimate_tick(&self) -> Duration {
        let max_tick = self.config.ttl / 2;
        (self.probed_tick.lock()).map_or(max_tick, |tick| tick.min(max_tick))
    }

    /// Probes the tick unless a probe has succeeded. The maintenance task repeats this call, so that
    /// high latency at startup does not shorten every later lease by half.
    pub(crate) async fn probe_tick_if_unknown(&self) {
        if self.probed_tick.lock().is_none() {
            // A shorter timeout gives a tighter bound, but must allow time for the handshake.
            let tick = probe_tick(&self.ensemble, self.config.ttl / 4).await;
            *self.probed_tick.lock() = tick;
        }
    }

    /// Returns a connected session, and opens one if necessary.
    pub(crate) async fn get_session(&self) -> Result<Arc<Session>> {
        Ok(Arc::clone(self.reserve_capacity(0).await?.session()))
    }

    /// Reserves `path_bytes` of ephemeral paths in a connected session.
    pub(crate) async fn reserve_capacity(&self, path_bytes: usize) -> Result<Reservation> {
        let reservation = match self.try_reserve_capacity(path_bytes) {
            Some(reservation) => reservation,
            None => Box::pin(self.reserve_in_new_session(path_bytes)).await?,
        };
        reservation
            .session()
            .wait_until_connected(RECONNECT_TIMEOUT)
            .await?;
        Ok(reservation)
    }

    fn try_reserve_capacity(&self, path_bytes: usize) -> Option<Reservation> {
        let sessions = self.sessions.lock();
        let session = sessions.iter().find(|session| {
            !session.is_terminated()
                && session.reserved_bytes() + path_bytes <= MAX_SESSION_PATH_BYTES
        })?;
        Some(Reservation::new(session, path_bytes))
    }

    async fn reserve_in_new_session(&self, path_bytes: usize) -> Result<Reservation> {
        let is_closed = self.is_closed.lock().await;
        if *is_closed {
            return Err(Error::unavailable(format_args!(
                "the client of {} is closed",
                self.endpoint()
            )));
        }
        if let Some(reservation) = self.try_reserve_capacity(path_bytes) {
            return Ok(reservation);
        }
        let (config, started_at) = (&self.config, Timestamp::now());
        let client = open_client(&self.ensemble, config.ttl, config.response_timeout).await?;
        let session = Session::new(client, config, started_at, self.estimate_tick()).await?;
        let session = Arc::new(session);
        let reservation = Reservation::new(&session, path_bytes);
        self.sessions.lock().push(session);
        Ok(reservation)
    }

    /// Removes terminated sessions, and unused sessions other than the first. Returns the remainder.
    pub(crate) fn prune_sessions(&self) -> Vec<Arc<Session>> {
        let mut sessions = self.sessions.lock();
        sessions.retain(|session| !session.is_terminated());
        let mut is_first = true;
        sessions.retain(|session| mem::take(&mut is_first) || session.reserved_bytes() > 0);
        sessions.clone()
    }

    /// Drops the sessions and waits until they disconnect. The driver closes a session when its last
    /// handle is dropped.
    pub(crate) async fn close_sessions(&self) {
        *self.is_closed.lock().await = true;
        let sessions = mem::take(&mut *self.sessions.lock());
        let state_watchers =
            Vec::from_iter((sessions.into_iter()).map(|session| session.client.state_watcher()));
        let disconnects = state_watchers.into_iter().map(|mut watcher| async move {
            while watcher.state() == SessionState::SyncConnected {
                watcher.changed().await;
            }
        });
        join_all(disconnects).await;
    }
}
