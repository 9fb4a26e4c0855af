//! The adapter for Leasehold, which uses only its public API.

use anyhow::Result;
use async_trait::async_trait;
use leasehold::Locks;

use super::client::{Client, ReleaseFuture};

/// The Leasehold API that a client calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RequestKind {
    Lock,
    Fair,
    Read,
    Semaphore { limit: u32 },
    LockAll { name_count: usize },
}

#[async_trait]
impl Client for (Locks, RequestKind) {
    async fn acquire_lock<'a>(&'a self, name: &'a str) -> Result<ReleaseFuture<'a>> {
        let (locks, request_kind) = self;
        let guard = match *request_kind {
            RequestKind::Lock => locks.lock(name).await?,
            RequestKind::Fair => locks.lock(name).fair().await?,
            RequestKind::Read => locks.read(name).await?,
            RequestKind::Semaphore { limit } => locks.semaphore(name, limit).await?,
            RequestKind::LockAll { name_count } => {
                let names = (0..name_count).map(|index| format!("{name}-{index}"));
                let guards = locks.lock_all(names).await?;
                return Ok(Box::pin(async { Ok(guards.release().await?) }));
            }
        };
        Ok(Box::pin(async { Ok(guard.release().await?) }))
    }

    async fn close(&self) {
        self.0.close().await;
    }
}
