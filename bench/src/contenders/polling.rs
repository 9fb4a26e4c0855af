//! The retry loop that all textbook recipes share.

use std::time::Duration;

use anyhow::{Result, ensure};
use async_trait::async_trait;

use super::client::{Client, ReleaseFuture};

/// The mean interval between acquire attempts.
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// Sleeps for `RETRY_INTERVAL` with ±50% jitter. Without jitter, waiters that started together
/// would retry simultaneously and leave the lock idle between attempts.
pub(super) async fn sleep_before_retry() {
    tokio::time::sleep(RETRY_INTERVAL.mul_f64(rand::random_range(0.5..1.5))).await;
}

/// A lock that expires, and that only its owner can release. It has no renewal and no fencing
/// token.
pub(super) trait Recipe: Send + Sync {
    /// The value that `unlock` uses to verify ownership.
    type OwnerId: Send;

    fn try_lock(&self, name: &str) -> impl Future<Output = Result<Option<Self::OwnerId>>> + Send;

    /// Returns false if the lock was no longer held.
    fn unlock(
        &self,
        name: &str,
        owner_id: Self::OwnerId,
    ) -> impl Future<Output = Result<bool>> + Send;
}

pub(super) struct PollingClient<R>(pub(super) R);

#[async_trait]
impl<R: Recipe> Client for PollingClient<R> {
    async fn acquire_lock<'a>(&'a self, name: &'a str) -> Result<ReleaseFuture<'a>> {
        loop {
            if let Some(owner_id) = self.0.try_lock(name).await? {
                return Ok(Box::pin(async move {
                    ensure!(
                        self.0.unlock(name, owner_id).await?,
                        "lock {name} was lost before its release"
                    );
                    Ok(())
                }));
            }
            sleep_before_retry().await;
        }
    }
}
