//! The context that each case receives.

use std::{any::Any, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, bail};
use futures_util::future::{BoxFuture, try_join_all};
use leasehold_core::{Backend, Namespace, Settings, backend::StoreUrl};

use crate::{
    client::Client,
    proxy::{FaultControls, FaultProxies},
    recording::RecordingBackend,
    skip::Skip,
    store::{Store, client_url},
    wait::retry_while_unavailable,
};

/// The default ttl and grace period of the suite's clients. It is long enough that no hold expires
/// on a heavily loaded machine.
pub const TTL: Duration = Duration::from_secs(3);

pub(crate) type Connector = Arc<
    dyn Fn(StoreUrl) -> BoxFuture<'static, leasehold_core::Result<Arc<dyn Backend>>> + Send + Sync,
>;
pub(crate) type BackendFactory = Arc<dyn Fn() -> Arc<dyn Backend> + Send + Sync>;

/// The store under test, with a namespace that is unique to one case.
#[derive(Clone)]
pub struct Context {
    subject_name: Arc<str>,
    access: StoreAccess,
    settings: Settings,
}

#[derive(Clone)]
pub(crate) enum StoreAccess {
    Served(Arc<dyn Store>, Connector),
    InProcess(BackendFactory),
}

impl Context {
    pub(crate) fn new(subject_name: &str, access: StoreAccess) -> Self {
        let mut settings = Settings::default();
        settings.namespace = generate_namespace();
        settings.ttl = TTL;
        settings.grace = TTL;
        Self {
            subject_name: subject_name.into(),
            access,
            settings,
        }
    }

    /// Returns the case's namespace, ttl and grace period.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Sets a ttl of 40 s and disables the grace period. No heartbeat or expiry can then cause an
    /// event within the next few seconds, and no scheduling stall can end a hold.
    #[must_use]
    pub fn with_long_ttl(mut self) -> Self {
        self.settings.ttl = Duration::from_secs(40);
        self.settings.grace = Duration::ZERO;
        self
    }

    /// Sets `ttl`, and sets the grace period to the same value unless it is disabled.
    #[must_use]
    pub fn with_ttl(mut self, ttl: Duration) -> Self {
        self.settings.ttl = ttl;
        if !self.settings.grace.is_zero() {
            self.settings.grace = ttl;
        }
        self
    }

    /// Selects another unique namespace, whose clients may use a different grace period.
    pub(crate) fn with_new_namespace(mut self) -> Self {
        self.settings.namespace = generate_namespace();
        self
    }

    /// Returns the running store. The error for an in-process backend skips the case.
    pub fn store(&self) -> Result<&dyn Store> {
        match &self.access {
            StoreAccess::Served(store, _) => Ok(&**store),
            StoreAccess::InProcess(_) => Err(Skip::NotApplicable("the store is in-process").into()),
        }
    }

    /// Returns the running store, downcast to the type `S` that its topology starts.
    pub fn store_as<S: Store>(&self) -> Result<&S> {
        let store: &dyn Any = self.store()?;
        (store.downcast_ref())
            .with_context(|| format!("the store is not a {}", std::any::type_name::<S>()))
    }

    /// Builds a store URL with the case's settings.
    pub fn url(&self) -> Result<String> {
        self.url_at(&self.store()?.endpoints())
    }

    /// Builds a store URL with the case's settings and with other `endpoints`, such as fault
    /// proxies.
    pub fn url_at(&self, endpoints: &[SocketAddr]) -> Result<String> {
        Ok(client_url(self.store()?, endpoints, &self.settings))
    }

    /// Starts fault proxies in front of the store, for use by one client.
    pub async fn open_proxies(&self) -> Result<FaultProxies> {
        FaultProxies::open(self.store()?).await
    }

    /// Creates a backend with dedicated connections, and waits for the grace period to end.
    pub async fn backend(&self) -> Result<Arc<dyn Backend>> {
        match &self.access {
            StoreAccess::Served(..) => self.backend_at(&self.url()?).await,
            StoreAccess::InProcess(create_backend) => Ok(create_backend()),
        }
    }

    /// Connects a backend to `url`, and waits for the grace period to end.
    pub async fn backend_at(&self, url: &str) -> Result<Arc<dyn Backend>> {
        connect_when_ready(self.connector()?, &url.parse()?).await
    }

    /// Creates a client with a dedicated [backend](Self::backend).
    pub async fn client(&self) -> Result<Client> {
        Ok(Client::new(
            RecordingBackend::new(self.backend().await?),
            &self.settings,
        ))
    }

    /// Creates a client with a dedicated backend, using the address and settings in `url`.
    pub async fn client_at(&self, url: &str) -> Result<Client> {
        let settings = url.parse::<StoreUrl>()?.settings().clone();
        Ok(Client::new(
            RecordingBackend::new(self.backend_at(url).await?),
            &settings,
        ))
    }

    /// Creates `N` [clients](Self::client).
    pub async fn clients<const N: usize>(&self) -> Result<[Client; N]> {
        let clients = try_join_all([(); N].map(|()| self.client())).await?;
        (clients.try_into().ok()).context("the client count differs from N")
    }

    /// Creates a client with a [proxied backend](Self::proxied_backend).
    pub async fn proxied_client(&self) -> Result<(Client, FaultProxies)> {
        let (recorder, proxies) = self.create_proxied_recorder().await?;
        Ok((Client::new(recorder, &self.settings), proxies))
    }

    /// Creates a client that discards all notifications.
    pub(crate) async fn create_client_without_notifications(&self) -> Result<Client> {
        let mut recorder = RecordingBackend::new(self.backend().await?);
        recorder.discards_notifications = true;
        Ok(Client::new(recorder, &self.settings))
    }

    pub(crate) fn connector(&self) -> Result<&Connector> {
        match &self.access {
            StoreAccess::Served(_, connect) => Ok(connect),
            StoreAccess::InProcess(_) => Err(Skip::NotApplicable("the store has no URL").into()),
        }
    }

    pub(crate) fn subject_name(&self) -> &str {
        &self.subject_name
    }

    /// Creates a backend behind fault proxies. For a store with no endpoints, the faults are
    /// injected around each backend call instead.
    pub async fn proxied_backend(&self) -> Result<(Arc<dyn Backend>, FaultProxies)> {
        let (recorder, proxies) = self.create_proxied_recorder().await?;
        Ok((Arc::new(recorder), proxies))
    }

    async fn create_proxied_recorder(&self) -> Result<(RecordingBackend, FaultProxies)> {
        if self.has_endpoints() {
            let proxies = self.open_proxies().await?;
            let backend = self.backend_at(&self.url_at(&proxies.endpoints())?).await?;
            return Ok((RecordingBackend::new(backend), proxies));
        }
        let (mut recorder, proxies) = (
            RecordingBackend::new(self.backend().await?),
            FaultProxies::default(),
        );
        if recorder.guarantees().negotiated_ttl.is_some() {
            bail!(Skip::NotApplicable(
                "claims are bound to a session, and no fault proxy can interrupt it"
            ));
        }
        recorder.fault_controls = Some(FaultControls::clone(&proxies));
        Ok((recorder, proxies))
    }

    pub(crate) fn has_endpoints(&self) -> bool {
        self.store()
            .is_ok_and(|store| !store.endpoints().is_empty())
    }
}

fn generate_namespace() -> Namespace {
    (format!("conformance-{:016x}", rand::random::<u64>()).parse())
        .expect("letters, digits and a dash are valid in a namespace")
}

/// Connects to `url` with retries, and waits for the grace period to end.
pub(crate) async fn connect_when_ready(
    connect: &Connector,
    url: &StoreUrl,
) -> Result<Arc<dyn Backend>> {
    let backend = retry_while_unavailable("a connection", || connect(url.clone())).await?;
    retry_while_unavailable("the store to be ready", || backend.ready()).await?;
    Ok(backend)
}
