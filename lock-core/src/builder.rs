//! Creates a client from a backend.

use std::{fmt, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use crate::{
    backend::Backend, engine::Engine, error::Result, locks::Locks, settings::Settings, telemetry,
};

impl Locks {
    /// Returns a builder for a client of `backend`.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use leasehold_core::{Locks, Memory};
    /// let locks = Locks::builder(Memory::new()).ttl(Duration::from_secs(5)).build();
    /// assert_eq!(locks.ttl(), Duration::from_secs(5));
    /// ```
    pub fn builder(backend: impl Backend) -> Builder {
        Builder::new(Arc::new(backend))
    }
}

/// Builds [`Locks`] on any [`Backend`]. The defaults are the backend's
/// [settings](Backend::settings), such as the options of its URL.
#[must_use]
pub struct Builder {
    backend: Arc<dyn Backend>,
    settings: Settings,
}

impl Builder {
    /// Like [`Locks::builder`], for a backend that is chosen at run time. `backend` must not be
    /// shared with another client, because it sends notifications to one client only.
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        let settings = backend.settings();
        Self { backend, settings }
    }

    /// Sets the lease duration, after which a crashed holder is replaced: 100 ms to 24 h. It does
    /// not limit how long a lock is held. A [negotiated](crate::Guarantees::negotiated_ttl) ttl
    /// overrides it.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.settings.ttl = ttl;
        self
    }

    /// Adds `token_offset` to every token, so that tokens keep increasing after a migration from
    /// another store. All clients of a namespace must use the same value. If the backend has a
    /// higher offset, that one applies.
    pub fn token_offset(mut self, token_offset: u64) -> Self {
        self.settings.token_offset = token_offset.max(self.backend.settings().token_offset);
        self
    }

    /// Sets the ttl and the token offset from `settings`. The other settings belong to the backend.
    pub fn settings(self, settings: &Settings) -> Self {
        self.ttl(settings.ttl).token_offset(settings.token_offset)
    }

    /// Returns the client without contacting the store. If the settings are invalid, each request
    /// fails with a `Config` error, which [`connect`](Self::connect) returns immediately.
    pub fn build(self) -> Locks {
        let engine = Engine::new(self.backend, self.settings);
        Locks { engine }
    }

    /// Validates the settings, and returns the client once the store would grant a lock. If the
    /// store is in its grace period, this logs the reason and waits for it to end.
    ///
    /// # Cancel safety
    ///
    /// It creates no claim.
    pub async fn connect(self) -> Result<Locks> {
        let locks = self.build();
        let engine = &locks.engine;
        let mut deadline = None;
        while let Err(error) = engine.send_once((), |backend, ()| backend.ready()).await {
            let Some(remaining) = error.grace_left() else {
                return Err(error);
            };
            let deadline = *deadline.get_or_insert_with(|| {
                telemetry::log_grace_wait(&error);
                Instant::now() + remaining + engine.max_outage()
            });
            if Instant::now() > deadline {
                return Err(error);
            }
            sleep(remaining.max(Duration::from_millis(5))).await;
        }
        Ok(locks)
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("ttl", &self.settings.ttl)
            .finish_non_exhaustive()
    }
}
