//! Implements [`Backend`] for Redlock.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use leasehold_core::{
    Backend, Caution, Guarantees, Name, Result, Settings,
    backend::{
        Answer, Claim, Page, Place, Release, StoreUrl, WakeUps, Waking, delegate_to_batch_methods,
    },
};
use redis::Client;

use super::{nodes::NodeSet, rounds::Coordinator};
use crate::{
    config::{ServerClient, parse_redlock_url},
    operations::{MAX_BATCH_SIZE, apply_settings, build_cautions, build_guarantees},
};

/// Stores locks on a majority of 3 to 15 independent Redis servers.
///
/// ```no_run
/// # async fn example() -> leasehold_core::Result<()> {
/// use leasehold_redis::RedlockBackend;
///
/// let backend = RedlockBackend::connect("redlock://east,west,north".parse()?).await?;
/// # Ok(()) }
/// ```
pub struct RedlockBackend {
    nodes: Arc<NodeSet>,
    coordinator: Coordinator,
    settings: Settings,
}

impl RedlockBackend {
    /// Connects to the servers of a `redlock://` URL, or of a `redlocks://` URL over TLS.
    ///
    /// # Errors
    ///
    /// Returns `Unavailable`, with each server's error, if no majority is reachable. Returns
    /// `Config` if a server is listed twice, or if any server rejects the credentials, denies a
    /// permission, is not a primary or may evict live locks.
    pub async fn connect(mut url: StoreUrl) -> Result<Self> {
        Self::from_servers(&parse_redlock_url(&mut url)?, url.settings()).await
    }

    /// Connects to the servers of `clients`, which can have different credentials and TLS
    /// settings. The backend opens two connections of its own to each server.
    ///
    /// # Errors
    ///
    /// Returns the same errors as [`connect`](Self::connect).
    pub async fn from_clients(clients: &[Client], settings: &Settings) -> Result<Self> {
        Self::from_servers(&Vec::from_iter(clients.iter().map(Into::into)), settings).await
    }

    async fn from_servers(servers: &[ServerClient], settings: &Settings) -> Result<Self> {
        let nodes = Arc::new(NodeSet::new(servers, settings)?);
        let coordinator = Coordinator::new(nodes.clone());
        nodes.verify_nodes().await?;
        Ok(Self {
            nodes,
            coordinator,
            settings: settings.clone(),
        })
    }
}

#[async_trait]
impl Backend for RedlockBackend {
    delegate_to_batch_methods!();

    async fn acquire_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        apply_settings(
            self.coordinator.acquire_claims(claims).await,
            &self.settings,
        )
    }

    async fn renew_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        apply_settings(self.coordinator.renew_claims(claims).await, &self.settings)
    }

    async fn release_all(&self, releases: &[Release]) -> Vec<Result<bool>> {
        self.coordinator.release_claims(releases).await
    }

    fn batch_size(&self) -> usize {
        MAX_BATCH_SIZE
    }

    fn attach(&self, notifier: WakeUps) -> Waking {
        self.coordinator.registry().attach_notifier(notifier)
    }

    async fn inspect(&self, name: &Name) -> Result<Vec<Place>> {
        self.nodes.inspect_queue(name).await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        self.nodes.list_queues(prefix, cursor).await
    }

    async fn ready(&self) -> Result<()> {
        self.nodes.check_readiness().await
    }

    async fn cautions(&self) -> Result<Vec<Caution>> {
        let node_cautions = self.nodes.collect_cautions().await;
        Ok([node_cautions, build_cautions(&self.settings)].concat())
    }

    fn guarantees(&self) -> Guarantees {
        build_guarantees(self.nodes.endpoint(), &self.settings)
    }

    fn settings(&self) -> Settings {
        self.settings.clone()
    }

    async fn close(&self) {
        self.nodes.close().await;
    }
}

impl fmt::Debug for RedlockBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_tuple("RedlockBackend")
            .field(&self.nodes.endpoint()))
        .finish()
    }
}
