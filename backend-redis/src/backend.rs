//! Implements [`Backend`] for one primary, or for the primaries of a cluster.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use leasehold_core::{
    Backend, Caution, Guarantees, Name, Result, Settings,
    backend::{
        Answer, Claim, Page, Place, Release, Scheduling, StoreUrl, WakeUps, Waking,
        delegate_to_batch_methods,
    },
};

use crate::{
    config::{Deployment, parse_redis_url},
    connection::open_transport,
    notify::NotificationDispatcher,
    operations::{MAX_BATCH_SIZE, QueueStore, apply_settings, build_cautions, build_guarantees},
};

/// Stores locks on Redis or Valkey: a standalone server, Sentinel or Cluster.
///
/// ```no_run
/// # async fn example() -> leasehold_core::Result<()> {
/// use leasehold_redis::RedisBackend;
///
/// let backend = RedisBackend::connect("redis://localhost?namespace=shop".parse()?).await?;
/// # Ok(()) }
/// ```
pub struct RedisBackend {
    store: QueueStore,
    dispatcher: Arc<NotificationDispatcher>,
}

impl RedisBackend {
    /// Connects to the store at `url`.
    ///
    /// # Errors
    ///
    /// Returns `Unavailable` if the server is unreachable. Returns `Config` if the server rejects
    /// the credentials, denies a permission, is not a primary or may evict live locks.
    pub async fn connect(mut url: StoreUrl) -> Result<Self> {
        Self::from_deployment(parse_redis_url(&mut url)?, url.settings()).await
    }

    /// Connects to the server of `client`, with its credentials, database and TLS settings. The
    /// backend opens connections of its own, and does not modify `client`.
    ///
    /// # Errors
    ///
    /// Returns the same errors as [`connect`](Self::connect).
    pub async fn from_client(client: &redis::Client, settings: &Settings) -> Result<Self> {
        Self::from_deployment(Deployment::Standalone(client.into()), settings).await
    }

    async fn from_deployment(deployment: Deployment, settings: &Settings) -> Result<Self> {
        let dispatcher = Arc::new(NotificationDispatcher::new(&settings.namespace));
        let transport = open_transport(deployment, settings, dispatcher.clone()).await?;
        let store = QueueStore::new(transport, dispatcher.client_id(), settings);
        store.markers.check_initial_markers().await?;
        Ok(Self { store, dispatcher })
    }
}

#[async_trait]
impl Backend for RedisBackend {
    delegate_to_batch_methods!();

    async fn acquire_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        apply_settings(
            self.store.acquire_claims(claims).await,
            self.store.executor.settings(),
        )
    }

    async fn renew_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        apply_settings(
            self.store.renew_claims(claims).await,
            self.store.executor.settings(),
        )
    }

    async fn release_all(&self, releases: &[Release]) -> Vec<Result<bool>> {
        self.store.release_claims(releases).await
    }

    fn batch_size(&self) -> usize {
        MAX_BATCH_SIZE
    }

    fn attach(&self, notifier: WakeUps) -> Waking {
        self.dispatcher.attach_notifier(notifier)
    }

    async fn inspect(&self, name: &Name) -> Result<Vec<Place>> {
        self.store.inspect_queue(name).await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        self.store.list_queues(prefix, cursor).await
    }

    async fn ready(&self) -> Result<()> {
        self.store.markers.check_readiness().await
    }

    async fn cautions(&self) -> Result<Vec<Caution>> {
        Ok(build_cautions(self.store.executor.settings()))
    }

    fn guarantees(&self) -> Guarantees {
        build_guarantees(self.store.endpoint(), self.store.executor.settings())
    }

    fn settings(&self) -> Settings {
        self.store.executor.settings().clone()
    }

    fn scheduling(&self) -> Scheduling {
        Scheduling::Inline
    }

    async fn close(&self) {
        self.store.executor.transport().close();
    }
}

impl fmt::Debug for RedisBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_tuple("RedisBackend").field(&self.store.endpoint())).finish()
    }
}
