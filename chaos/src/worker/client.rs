//! A common interface to the Leasehold client and the textbook lock.

use std::time::Duration;

use leasehold::{Locks, Request, Result, target::Target};

use super::textbook::{TextbookClient, TextbookGuard};
use crate::{
    history::{Lock, LockMode, SEMAPHORE_LIMIT},
    subject::Subject,
};

pub(super) enum Client {
    Leasehold(Locks),
    Textbook(Box<TextbookClient>),
}

pub(super) enum Guard {
    Leasehold(leasehold::Guard),
    Textbook(Box<TextbookGuard>),
}

impl Client {
    pub(super) async fn connect(subject: &Subject, url: &str) -> Result<Self> {
        Ok(if subject.is_textbook {
            Self::Textbook(Box::new(TextbookClient::new(&url.parse()?)?))
        } else {
            Self::Leasehold(subject.connect_client(url).await?)
        })
    }

    pub(super) async fn acquire_lock(
        &self,
        lock: Lock,
        mode: LockMode,
        timeout: Option<Duration>,
    ) -> Result<Guard> {
        let name = lock.name();
        let locks = match self {
            Self::Leasehold(locks) => locks,
            // The textbook lock is always exclusive, so `mode` is ignored.
            Self::Textbook(textbook) => {
                return Ok(Guard::Textbook(Box::new(
                    textbook.acquire_lock(name, timeout).await?,
                )));
            }
        };
        Ok(Guard::Leasehold(match mode {
            LockMode::Exclusive => apply_timeout(timeout, locks.lock(name)).await?,
            LockMode::Read => apply_timeout(timeout, locks.read(name)).await?,
            LockMode::Permits(permits) => {
                apply_timeout(
                    timeout,
                    locks.semaphore(name, SEMAPHORE_LIMIT).permits(permits),
                )
                .await?
            }
        }))
    }
}

fn apply_timeout<T: Target>(timeout: Option<Duration>, request: Request<T>) -> Request<T> {
    match timeout {
        Some(timeout) => request.timeout(timeout),
        None => request,
    }
}

impl Guard {
    pub(super) fn token(&self) -> Option<u64> {
        match self {
            Self::Leasehold(guard) => Some(guard.token().into()),
            Self::Textbook(_) => None,
        }
    }

    pub(super) fn is_held(&self) -> bool {
        match self {
            Self::Leasehold(guard) => guard.is_held(),
            Self::Textbook(guard) => guard.is_held(),
        }
    }

    /// Releases the lock and waits for the store's response. If `by_drop` is true, a Leasehold
    /// guard is dropped instead, which releases it in the background.
    pub(super) async fn release(self, by_drop: bool) -> Result<()> {
        match self {
            Self::Leasehold(_) if by_drop => Ok(()),
            Self::Leasehold(guard) => guard.release().await,
            Self::Textbook(guard) => guard.release().await,
        }
    }
}
