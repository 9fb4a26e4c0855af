//! The state of one client, and the requests that concern none of its claims.

use std::{sync::Arc, time::Duration};

use backon::Retryable;
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::{
    local_queue::QueueSet,
    manager::ClaimManager,
    transport::{Transport, build_task_error},
};
use crate::{
    backend::{Backend, Guarantees, Notification, NotificationSink, Place},
    error::{ErrorKind, Result},
    lease,
    name::Name,
    settings::Settings,
};

/// The timeout of each of the two phases of [`Engine::close`].
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// One client of one store. Clones share their state.
#[derive(Clone)]
pub(crate) struct Engine {
    pub(super) queues: Arc<QueueSet>,
}

impl Engine {
    pub(crate) fn new(backend: Arc<dyn Backend>, settings: Settings) -> Self {
        let queues = Arc::new(QueueSet::new(ClaimManager::new(backend, settings)));
        Self { queues }
    }

    pub(crate) fn transport(&self) -> &Transport {
        self.queues.manager.transport()
    }

    pub(crate) fn guarantees(&self) -> &Guarantees {
        &self.transport().guarantees
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.transport().settings
    }

    /// Fails in a forked child.
    pub(crate) fn check_process(&self) -> Result<()> {
        self.transport().executor.fork_detector.check_process()
    }

    /// Fails if the client is closed, has invalid settings or is used in a forked child.
    pub(crate) fn check_usable(&self) -> Result<()> {
        self.queues.manager.check_configuration()?;
        self.queues.manager.releaser.registry.check_open()
    }

    /// Returns how long a request without a timeout is retried during an outage. A store that
    /// expires leases late also ends its grace period late.
    pub(crate) fn max_outage(&self) -> Duration {
        let guarantees = self.guarantees();
        let grace_period =
            (guarantees.grace.unwrap_or_default()).saturating_add(guarantees.expiry_slack);
        self.settings().ttl + grace_period.min(lease::MAX_DURATION)
    }

    /// Sends one request with the given `argument`, with a timeout of one ttl.
    pub(crate) async fn send_once<A: Send + Sync + 'static, T: Send + 'static>(
        &self,
        argument: A,
        request: Request<A, T>,
    ) -> Result<T> {
        self.check_usable()?;
        (self.send_with_timeout(self.settings().ttl, argument, request)).await
    }

    /// Sends an idempotent request, and retries it for [`max_outage`](Self::max_outage). Each
    /// attempt first waits for this client's releases of `flushed_name`.
    pub(crate) async fn send_with_retries<A: Clone + Send + Sync + 'static, T: Send + 'static>(
        &self,
        flushed_name: Option<&Name>,
        argument: A,
        request: Request<A, T>,
    ) -> Result<T> {
        self.check_usable()?;
        let deadline = Instant::now() + self.max_outage();
        let send_attempt = || async {
            if let Some(name) = flushed_name {
                self.queues.flush_releases(name).await?;
            }
            (self.send_with_timeout(self.settings().ttl, argument.clone(), request)).await
        };
        send_attempt
            .retry(self.transport().schedule.build_backoff())
            .when(|error| error.kind() == ErrorKind::Unavailable && Instant::now() < deadline)
            .await
    }

    /// Removes the holders of `name` from the store, and ends those that belong to this client.
    pub(crate) async fn force_release(&self, name: Name) -> Result<Vec<Place>> {
        self.check_usable()?;
        // If the release fails, its claim is removed with the other holders.
        let _ = self.queues.flush_releases(&name).await;
        let entries = (self.send_once(name, |backend, name| backend.force(name))).await?;
        let registry = &self.queues.manager.releaser.registry;
        for entry in &entries {
            registry.handle_notification(Notification::Removed(entry.id));
        }
        Ok(entries)
    }

    /// Ends every hold and wait, flushes the releases and closes the backend.
    pub(crate) async fn close(&self) {
        if self.check_process().is_err() {
            return;
        }
        let releaser = &self.queues.manager.releaser;
        releaser.registry.close();
        for claim in releaser.registry.list_claims() {
            releaser.start_release(claim);
        }
        let timeout = CLOSE_TIMEOUT.min(self.settings().ttl);
        releaser.flush_releases(timeout).await;
        let close_backend: Request<(), ()> = |backend, ()| {
            Box::pin(async {
                backend.close().await;
                Ok(())
            })
        };
        let _ = self.send_with_timeout(timeout, (), close_backend).await;
    }

    async fn send_with_timeout<A: Send + Sync + 'static, T: Send + 'static>(
        &self,
        timeout: Duration,
        argument: A,
        request: Request<A, T>,
    ) -> Result<T> {
        let engine = self.clone();
        let task = self.transport().executor.spawn(async move {
            let response = request(engine.transport().backend(), &argument);
            (tokio::time::timeout(timeout, response).await)
                .unwrap_or_else(|_| Err(engine.transport().build_timeout_error(timeout)))
        });
        task.await.ok_or_else(build_task_error)?
    }
}

/// A call of one [`Backend`] method. Its argument is owned, because it runs in another task.
type Request<A, T> = for<'a> fn(&'a dyn Backend, &'a A) -> BoxFuture<'a, Result<T>>;

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine")
            .field("store", &self.guarantees().store)
            .finish_non_exhaustive()
    }
}
