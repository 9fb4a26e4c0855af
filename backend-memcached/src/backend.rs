//! The [`Backend`] implementation, which delegates to [`operations`].
//!
//! Each operation is a task on the background runtime. Its sockets and timers therefore outlive the
//! caller's runtime, and a caller that stops polling holds no pool permit and no probe lock.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use futures_util::{FutureExt, future::BoxFuture};
use leasehold_core::{
    Backend, Caution, Guarantees, Name, Result, Settings,
    backend::{Answer, Claim, Place, Release, StoreUrl, delegate_to_batch_methods, runtime},
};

use crate::{
    config::Config,
    layout::{EXPIRY_SLACK, MAX_LINGER},
    operations::{self, Executor},
};

/// An operation that returns one result for each request.
type BatchOperation<R, T> = for<'a> fn(&'a Executor, &'a [R]) -> BoxFuture<'a, Vec<Result<T>>>;

/// A backend that stores locks on one memcached server.
///
/// ```no_run
/// # async fn example() -> leasehold_core::Result<()> {
/// use leasehold_memcached::MemcachedBackend;
///
/// let backend = MemcachedBackend::connect("memcached://localhost?namespace=shop".parse()?).await?;
/// # Ok(())
/// # }
/// ```
pub struct MemcachedBackend {
    executor: Arc<Executor>,
}

impl MemcachedBackend {
    /// Connects to `memcached://HOST[:PORT]`.
    ///
    /// The call succeeds during the server's grace period, which [`ready`](Backend::ready) reports.
    ///
    /// # Errors
    ///
    /// - `Unavailable` if the server does not respond.
    /// - `Config` if the server is older than 1.6.18, requires a password or has CAS disabled.
    /// - `Config` if the server may evict live locks, unless `url` has `evictable=true`.
    pub async fn connect(url: StoreUrl) -> Result<Self> {
        let executor = Arc::new(runtime::run(Executor::connect(Config::from_url(&url)?)).await?);
        Ok(Self { executor })
    }

    /// Runs `operation` on the runtime that `get_handle` returns, with a copy of `requests`.
    async fn run_batch<R: Clone + Send + Sync + 'static, T: Clone + Send + 'static>(
        &self,
        get_handle: runtime::GetHandle,
        requests: &[R],
        operation: BatchOperation<R, T>,
    ) -> Vec<Result<T>> {
        let (executor, batch) = (self.executor.clone(), requests.to_vec());
        (runtime::run_on(
            get_handle,
            async move { Ok(operation(&executor, &batch).await) },
        )
        .await)
            .unwrap_or_else(|error| vec![Err(error); requests.len()])
    }
}

#[async_trait]
impl Backend for MemcachedBackend {
    delegate_to_batch_methods!();

    async fn acquire_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        self.run_batch(runtime::get_handle, claims, |executor, claims| {
            operations::acquire_claims(executor, claims).boxed()
        })
        .await
    }

    async fn renew_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        self.run_batch(runtime::get_renewal_handle, claims, |executor, claims| {
            operations::renew_claims(executor, claims).boxed()
        })
        .await
    }

    async fn release_all(&self, releases: &[Release]) -> Vec<Result<bool>> {
        self.run_batch(runtime::get_handle, releases, |executor, releases| {
            operations::release_claims(executor, releases).boxed()
        })
        .await
    }

    async fn look_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        self.run_batch(runtime::get_handle, claims, |executor, claims| {
            operations::poll_claims(executor, claims).boxed()
        })
        .await
    }

    async fn inspect(&self, name: &Name) -> Result<Vec<Place>> {
        let (executor, name) = (self.executor.clone(), name.clone());
        runtime::run(async move { operations::inspect_queue(&executor, &name).await }).await
    }

    async fn ready(&self) -> Result<()> {
        let executor = self.executor.clone();
        runtime::run(async move { operations::check_readiness(&executor).await }).await
    }

    async fn cautions(&self) -> Result<Vec<Caution>> {
        let executor = self.executor.clone();
        runtime::run(async move { operations::fetch_cautions(&executor).await }).await
    }

    fn guarantees(&self) -> Guarantees {
        let Config { endpoint, settings } = self.executor.config();
        Guarantees {
            store: endpoint.to_string(),
            expiry_slack: EXPIRY_SLACK,
            grace: Some(settings.grace),
            max_linger: MAX_LINGER,
            ..Guarantees::default()
        }
    }

    fn settings(&self) -> Settings {
        self.executor.config().settings.clone()
    }

    async fn close(&self) {
        self.executor.close_connections();
    }
}

impl fmt::Debug for MemcachedBackend {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Config { endpoint, settings } = self.executor.config();
        formatter
            .debug_struct("MemcachedBackend")
            .field("address", &endpoint.address)
            .field("settings", settings)
            .finish_non_exhaustive()
    }
}
