//! A backend under test, with its server topology.

use std::sync::Arc;

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use leasehold::{Backend, Builder, Locks, Result, backend::StoreUrl, redis::RedisBackend};
use leasehold_conformance::{Topology, servers::Redis};

type ConnectFn =
    Box<dyn Fn(StoreUrl) -> BoxFuture<'static, Result<Arc<dyn Backend>>> + Send + Sync>;

/// A backend under test and the server topology that it runs on.
#[must_use]
pub struct Subject {
    pub(crate) name: String,
    pub(crate) aliases: Vec<String>,
    pub(crate) topology: Box<dyn Topology>,
    /// True if the workers use the textbook lock instead of the backend.
    pub(crate) is_textbook: bool,
    connect: ConnectFn,
}

impl Subject {
    /// Creates a subject whose clients call `connect` with the URLs of `topology`. Its default name
    /// is the topology's name.
    pub fn new<B, F>(
        topology: impl Topology,
        connect: impl Fn(StoreUrl) -> F + Send + Sync + 'static,
    ) -> Self
    where
        B: Backend,
        F: Future<Output = Result<B>> + Send + 'static,
    {
        Self::dynamic(topology, move |url| {
            connect(url).map_ok(|backend| Arc::new(backend) as Arc<dyn Backend>)
        })
    }

    /// Like [`new`](Self::new), for a `connect` that selects the backend type at run time.
    pub fn dynamic<F>(
        topology: impl Topology,
        connect: impl Fn(StoreUrl) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Arc<dyn Backend>>> + Send + 'static,
    {
        Self {
            name: topology.name(),
            aliases: Vec::new(),
            topology: Box::new(topology),
            is_textbook: false,
            connect: Box::new(move |url| connect(url).boxed()),
        }
    }

    /// Creates the control subject: `SET NX PX` on one Redis server. The run is inconclusive unless
    /// a data-loss fault gives this lock two concurrent holders.
    pub fn textbook() -> Self {
        Self {
            is_textbook: true,
            ..Self::new(Redis::SINGLE, RedisBackend::connect).named("textbook")
        }
    }

    /// Sets the name that appears in reports and that `--backend` accepts.
    pub fn named(mut self, name: &str) -> Self {
        self.name = name.to_owned();
        self
    }

    /// Adds an alternative name that `--backend` accepts.
    pub fn alias(mut self, alias: &str) -> Self {
        self.aliases.push(alias.to_owned());
        self
    }

    pub(crate) async fn connect_client(&self, url: &str) -> Result<Locks> {
        let url: StoreUrl = url.parse()?;
        let settings = url.settings().clone();
        let builder = Builder::new((self.connect)(url).await?);
        builder.settings(&settings).connect().await
    }
}
