//! The interface that every contender implements.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use futures_util::future::{BoxFuture, join_all};
use tokio::sync::Mutex;

/// The peers' lease duration, which equals Leasehold's default ttl.
pub(super) const TTL: Duration = Duration::from_secs(10);

/// A future that owns a guard, and releases it when awaited.
pub(crate) type ReleaseFuture<'a> = BoxFuture<'a, Result<()>>;

/// Models one application process: a set of connections shared by that process's tasks.
#[async_trait]
pub(crate) trait Client: Send + Sync {
    /// Waits until the lock on `name` is granted.
    async fn acquire_lock<'a>(&'a self, name: &'a str) -> Result<ReleaseFuture<'a>>;

    async fn close(&self) {}
}

#[async_trait]
impl Client for Mutex<()> {
    async fn acquire_lock<'a>(&'a self, _name: &'a str) -> Result<ReleaseFuture<'a>> {
        let guard = self.lock().await;
        Ok(Box::pin(async move {
            drop(guard);
            Ok(())
        }))
    }
}

/// The clients of one contender.
pub(crate) struct ClientGroup {
    pub(crate) clients: Vec<Arc<dyn Client>>,
    pub(crate) tasks_per_client: usize,
}

impl ClientGroup {
    /// Returns the client of each task, in round-robin order.
    pub(crate) fn task_clients(&self) -> impl Iterator<Item = Arc<dyn Client>> {
        (0..self.tasks_per_client).flat_map(|_| self.clients.iter().cloned())
    }

    pub(crate) async fn close(self) {
        join_all(self.clients.iter().map(|client| client.close())).await;
    }
}
