//! The traits through which the suite starts a store, connects to it and injects faults.

use std::{any::Any, fmt, fs::File, net::SocketAddr, time::Duration};

use anyhow::{Result, bail};
use async_trait::async_trait;
use leasehold_core::{Namespace, Settings};

use crate::supervise::Program;

/// A deployment of a store, such as a single Redis server or a ZooKeeper ensemble.
#[async_trait]
pub trait Topology: Send + Sync + 'static {
    /// Returns the prefix of the test names, such as `redis` or `zookeeper-ensemble`.
    fn name(&self) -> String;

    /// Returns the programs that must be installed.
    fn programs(&self) -> Vec<Program> {
        Vec::new()
    }

    /// Returns the faults that the store can [inject](Store::inject). The guarantees must hold
    /// under each of them.
    fn faults(&self) -> Vec<Fault> {
        Vec::new()
    }

    /// Returns true if each call of [`start`](Self::start) creates a new store with no other users.
    fn is_throwaway(&self) -> bool {
        true
    }

    /// Returns true if the cases that inject no server fault share one store. Return false if the
    /// store is cheap to start and its namespaces block each other, as in a file with a single
    /// writer.
    fn is_shared(&self) -> bool {
        true
    }

    /// Starts a store, and waits until it accepts requests.
    async fn start(&self) -> Result<Box<dyn Store>>;
}

/// A running store. Dropping it terminates its servers and removes their files.
#[async_trait]
pub trait Store: Any + Send + Sync {
    /// Returns every address that a client may connect to, in a stable order. The result is empty
    /// for a store with no socket.
    fn endpoints(&self) -> Vec<SocketAddr>;

    /// Builds the URL that connects to `endpoints`, which correspond by index to the store's [own
    /// endpoints](Self::endpoints). [`client_url`] adds Leasehold's options.
    fn url(&self, endpoints: &[SocketAddr]) -> String;

    /// Returns the strings that encode `endpoint` in responses, for a store with server discovery.
    /// [`FaultProxies`](crate::proxy::FaultProxies) replace them with the proxy's address, so that
    /// no connection bypasses the proxy. Each string must contain enough context to match nothing
    /// else.
    fn address_patterns(&self, _endpoint: SocketAddr) -> Vec<String> {
        Vec::new()
    }

    /// Counts the keys, rows or nodes in `namespace`. Returns `None` if they cannot be counted.
    async fn stored(&self, _namespace: &Namespace) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Blocks all writes until the returned file lock is dropped, for a store that clients write to
    /// directly. A client that is frozen during a write would otherwise block every other client.
    async fn block_writes(&self) -> Result<Option<File>> {
        Ok(None)
    }

    /// Injects `fault`, and waits until it is in effect.
    async fn inject(&self, fault: Fault) -> Result<()> {
        bail!("this store does not support the fault {fault}")
    }

    /// Ends `fault`, which was injected last, and waits until every server responds again.
    async fn recover(&self, fault: Fault) -> Result<()> {
        bail!("this store does not support the fault {fault}")
    }

    /// Returns an upper bound on [`inject`](Self::inject) followed by [`recover`](Self::recover) on
    /// a heavily loaded machine. It sets the ttl of the cases in which the store must recover
    /// before a holder's deadline, so a larger value makes them slower.
    fn recovery_timeout(&self) -> Duration {
        Duration::from_secs(20)
    }

    /// Returns the log output of all servers.
    fn log(&self) -> String {
        String::new()
    }
}

/// A server fault, which lasts from [`Store::inject`] until [`Store::recover`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fault {
    /// Every server is killed. Recovery restarts them with the data that they had persisted.
    Crash,
    /// Every server is killed. Recovery restarts them with no data.
    Wipe,
    /// A snapshot is saved while the servers keep running. Recovery restarts them from that
    /// snapshot.
    Rollback,
    /// Every server is suspended with SIGSTOP, and its connections stay open.
    Freeze,
    /// A command deletes all data on the running servers. Recovery is a no-op.
    Flush,
    /// The primary or leader is killed and another server is promoted. Recovery restarts the killed
    /// server as a follower.
    Failover,
    /// The largest number of servers that still leaves a quorum is killed.
    MinorityDown,
    /// Enough servers are killed that no quorum is left.
    MajorityDown,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Crash => "crash",
            Self::Wipe => "wipe",
            Self::Rollback => "rollback",
            Self::Freeze => "freeze",
            Self::Flush => "flush",
            Self::Failover => "failover",
            Self::MinorityDown => "minority-down",
            Self::MajorityDown => "majority-down",
        })
    }
}

/// Builds the URL for `store` at `endpoints`, with the namespace, ttl and grace period of
/// `settings`.
pub fn client_url(store: &dyn Store, endpoints: &[SocketAddr], settings: &Settings) -> String {
    let url = store.url(endpoints);
    format!(
        "{url}{}namespace={}&ttl={}ms&grace={}ms",
        if url.contains('?') { '&' } else { '?' },
        settings.namespace,
        settings.ttl.as_millis(),
        settings.grace.as_millis(),
    )
}
