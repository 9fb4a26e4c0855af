//! A bounded pool of connections.

use std::iter;

use leasehold_core::{Result, backend::errors::with_timeout};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{
    command::{Command, Response},
    stats::{ServerStats, StatsTable},
    stream::Connection,
};
use crate::config::Endpoint;

/// The maximum number of batches in flight for one role. Further batches wait for a connection.
const MAX_CONNECTIONS: usize = 4;

/// Renewals have separate connections, so that a backlog of other requests does not delay them.
#[derive(Clone, Copy)]
pub(crate) enum ConnectionRole {
    Request,
    Renewal,
}

/// Opens connections on demand and reuses them.
pub(crate) struct ConnectionPool {
    endpoint: Endpoint,
    /// Indexed by [`ConnectionRole`].
    partitions: [Partition; 2],
}

/// The connections of one role.
struct Partition {
    permits: Semaphore,
    idle_connections: Mutex<Vec<Connection>>,
}

impl ConnectionPool {
    pub(crate) fn new(endpoint: Endpoint) -> Self {
        let partitions = [(); 2].map(|()| Partition {
            permits: Semaphore::new(MAX_CONNECTIONS),
            idle_connections: Mutex::default(),
        });
        Self {
            endpoint,
            partitions,
        }
    }

    /// Sends `commands` followed by `stats_commands` in one write on one connection.
    ///
    /// The server executes them in order, but not atomically. After an error, any of them may have
    /// been executed.
    pub(crate) async fn send_batch(
        &self,
        role: ConnectionRole,
        commands: &[Command],
        stats_commands: &[&str],
    ) -> Result<(Vec<Response>, Vec<StatsTable>)> {
        let partition = &self.partitions[role as usize];
        let _permit = partition.permits.acquire().await;
        // The connection is removed from the pool while in use, so cancellation closes it.
        let idle_connection =
            iter::from_fn(|| partition.idle_connections.lock().pop()).find(Connection::is_reusable);
        let is_reused = idle_connection.is_some();
        let request = async {
            let mut connection = match idle_connection {
                Some(connection) => connection,
                None => Connection::open(&self.endpoint).await?,
            };
            let output = connection.send_batch(commands, stats_commands).await?;
            partition.idle_connections.lock().push(connection);
            Ok(output)
        };
        let result = with_timeout(&self.endpoint, self.endpoint.response_timeout, request).await;
        // If a reused connection fails, the other idle ones are probably stale too. If a new one
        // fails, the server may be at its connection limit, and the idle ones cannot be replaced.
        if result.is_err() && is_reused {
            self.close_idle_connections();
        }
        result
    }

    /// Reads the statistics that [`ServerStats::detect_eviction_risk`] needs. `general` is the
    /// response to `stats`, if the caller already has it.
    pub(crate) async fn fetch_eviction_stats(
        &self,
        role: ConnectionRole,
        general: Option<StatsTable>,
    ) -> Result<ServerStats> {
        let general = match general {
            Some(general) => general,
            None => self.send_batch(role, &[], &["stats"]).await?.1.remove(0),
        };
        let mut stats = ServerStats {
            general,
            ..ServerStats::default()
        };
        if stats.has_exhausted_memory() {
            let stats_commands = ["stats settings", "stats items"];
            let (_, mut tables) = self.send_batch(role, &[], &stats_commands).await?;
            (stats.settings, stats.items) = (tables.remove(0), tables.remove(0));
        }
        Ok(stats)
    }

    /// Closes the idle connections of both roles. The next batch opens a new connection.
    pub(crate) fn close_idle_connections(&self) {
        for partition in &self.partitions {
            partition.idle_connections.lock().clear();
        }
    }
}
