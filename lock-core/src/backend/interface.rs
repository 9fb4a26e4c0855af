//! The [`Backend`] trait and its default methods.

use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::{BoxFuture, join_all};

use super::{
    batch::{group_by_key, restore_order},
    claim::{Claim, Release},
    errors,
    guarantees::{Caution, Guarantees},
    line,
    notifier::{WakeUps, Waking},
    response::{Answer, Page, Place},
    runtime::Scheduling,
};
use crate::{clock::Timestamp, error::Result, name::Name, settings::Settings};

/// A store of claim queues.
///
/// Three methods are required. The others have defaults, and a backend overrides them for speed or
/// to offer more operations. Safety depends only on the required three: each [`Answer`] carries the
/// bounds of its lease.
///
/// # What the engine does for a backend
///
/// - It retries [`Unavailable`](crate::ErrorKind::Unavailable) errors, so every request must be
///   idempotent by claim id, and a backend needs no retry loop for outages.
/// - It polls a request to completion even if the caller is dropped, and drops it only after a
///   whole ttl. A backend should close an unresponsive connection after
///   [`Settings::response_timeout`], and reconnect by itself.
/// - It polls requests on the [background runtime](super::runtime), unless
///   [`scheduling`](Self::scheduling) is overridden.
/// - It never has two acquires of one claim in flight.
/// - It releases every claim that it has sent, unless the store reported the claim as absent.
/// - It counts a lease from the time at which the request was sent.
#[async_trait]
pub trait Backend: Send + Sync + 'static {
    /// Enqueues `claim`. If the claim is already stored, acts as [`renew`](Self::renew).
    ///
    /// A claim that does not [wait](Claim::waits) should be enqueued only if it would hold, and is
    /// otherwise [`Absent`](super::Standing::Absent). A store that cannot determine that in advance
    /// may enqueue it and return [`Waiting`](super::Standing::Waiting); the engine then releases
    /// it. Both statuses mean that another claim holds the lock, so a claim that is not enqueued
    /// for any other reason is [an error](crate::Error::unplaced).
    async fn acquire(&self, claim: &Claim) -> Result<Answer>;

    /// Extends the lease to [`Claim::lease`] from now, and applies a limit that is higher than the
    /// stored one. Never creates a claim or changes a lingering one: the status of a missing,
    /// expired or lingering claim is [`Absent`](super::Standing::Absent).
    async fn renew(&self, claim: &Claim) -> Result<Answer>;

    /// Removes `claim` from its queue: immediately if `linger` is zero, and otherwise after
    /// `linger`, even if the client exits. Returns false if the claim was not stored.
    ///
    /// The name and id alone identify the claim, because any client with the receipt may end a
    /// linger early. Such a claim has a zero lease, as does one that is force-released, and its
    /// release should be durable across a crash of the store.
    ///
    /// A linger may end before the lease would have, so a backend that [pushes](Waking::Pushed)
    /// notifications should request a [poll](WakeUps::look) from the next waiter.
    async fn release(&self, claim: &Claim, linger: Duration) -> Result<bool>;

    /// Returns the backend that this one wraps, if any.
    ///
    /// The default methods forward to it, so a wrapper needs only this and the three required
    /// methods. The batch methods and [`force`](Self::force) are the exceptions: their defaults
    /// call the wrapper's own methods, one claim at a time.
    fn wrapped_backend(&self) -> Option<&dyn Backend> {
        None
    }

    /// Applies [`acquire`](Self::acquire) to each claim, and returns the results in order. Claims
    /// on one name are enqueued in the order given. No batch contains a claim twice.
    async fn acquire_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        run_grouped_by_name(claims, |claim| &claim.name, |claim| self.acquire(claim)).await
    }

    /// Applies [`renew`](Self::renew) to each claim, and returns the results in order.
    ///
    /// The heartbeat calls this, so it should use a connection that no other request can occupy.
    async fn renew_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        run_grouped_by_name(claims, |claim| &claim.name, |claim| self.renew(claim)).await
    }

    /// Applies [`release`](Self::release) to each claim, and returns the results in order.
    async fn release_all(&self, releases: &[Release]) -> Vec<Result<bool>> {
        run_grouped_by_name(
            releases,
            |release| &release.claim.name,
            |release| self.release(&release.claim, release.linger),
        )
        .await
    }

    /// Polls the status of each waiting claim, and returns the results in order. It may renew the
    /// claims, but the engine does not rely on that.
    async fn look_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        self.renew_all(claims).await
    }

    /// Returns the maximum number of claims in one batch.
    fn batch_size(&self) -> usize {
        self.wrapped_backend().map_or(128, Backend::batch_size)
    }

    /// Passes the handle through which the backend can notify this client's waiters. Called once,
    /// before any claim is sent.
    fn attach(&self, notifier: WakeUps) -> Waking {
        (self.wrapped_backend()).map_or(Waking::Polled, |backend| backend.attach(notifier))
    }

    /// Returns the unexpired claims on `name`, in queue order.
    async fn inspect(&self, name: &Name) -> Result<Vec<Place>> {
        match self.wrapped_backend() {
            Some(backend) => backend.inspect(name).await,
            None => Err(self.guarantees().build_unsupported_error("inspect")),
        }
    }

    /// Returns one page of the queues whose names start with `prefix`, in any order. `cursor` is
    /// from the previous page. An empty page is not necessarily the last.
    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        match self.wrapped_backend() {
            Some(backend) => backend.list(prefix, cursor).await,
            None => Err(self.guarantees().build_unsupported_error("list")),
        }
    }

    /// Removes the claims that hold `name`, from any client, and returns them.
    ///
    /// The engine never retries this, because a second attempt would remove the next holder. The
    /// default repeats only its idempotent steps, once each, in case a connection was stale.
    async fn force(&self, name: &Name) -> Result<Vec<Place>> {
        let (entries, _) = retry_if_stale(|| self.inspect(name)).await?;
        let mut removed_entries = Vec::new();
        for entry in line::retain_holders(entries) {
            let claim = Claim::from_id(name.clone(), entry.id);
            let (was_stored, was_retried) =
                retry_if_stale(|| self.release(&claim, Duration::ZERO)).await?;
            // After a retry, the first attempt may have removed the claim.
            if was_stored || was_retried {
                removed_entries.push(entry);
            }
        }
        Ok(removed_entries)
    }

    /// Checks that the store would grant a lock now. A store in its grace period returns
    /// [`Error::in_grace`](crate::Error::in_grace).
    async fn ready(&self) -> Result<()> {
        match self.wrapped_backend() {
            Some(backend) => backend.ready().await,
            None => Ok(()),
        }
    }

    /// Returns the store's settings that weaken a guarantee.
    async fn cautions(&self) -> Result<Vec<Caution>> {
        match self.wrapped_backend() {
            Some(backend) => backend.cautions().await,
            None => Ok(Vec::new()),
        }
    }

    /// Returns the store's properties and limits.
    fn guarantees(&self) -> Guarantees {
        (self.wrapped_backend()).map_or_else(Guarantees::default, Backend::guarantees)
    }

    /// Returns the settings with which the backend was created, such as the options of its URL.
    /// They are the defaults of its [`Builder`](crate::Builder).
    fn settings(&self) -> Settings {
        (self.wrapped_backend()).map_or_else(Settings::default, Backend::settings)
    }

    /// Returns where the engine polls this backend's futures.
    fn scheduling(&self) -> Scheduling {
        (self.wrapped_backend()).map_or(Scheduling::Background, Backend::scheduling)
    }

    /// Closes the backend's connections and stops its tasks. Called after the last release.
    async fn close(&self) {
        if let Some(backend) = self.wrapped_backend() {
            backend.close().await;
        }
    }
}

/// Sends `requests` concurrently across names and sequentially within a name, so that requests on
/// one name keep their order and do not contend with each other.
async fn run_grouped_by_name<'a, R, T>(
    requests: &'a [R],
    get_name: impl Fn(&'a R) -> &'a Name,
    send_request: impl Fn(&'a R) -> BoxFuture<'a, T>,
) -> Vec<T> {
    let mut sequences = Vec::new();
    for (_, group) in group_by_key(requests, |request| get_name(request)) {
        let futures = (group.into_iter()).map(|(index, request)| (index, send_request(request)));
        sequences.push(run_sequentially(futures.collect()));
    }
    restore_order(join_all(sequences).await.into_iter().flatten())
}

async fn run_sequentially<F: Future>(futures: Vec<(usize, F)>) -> Vec<(usize, F::Output)> {
    let mut results = Vec::with_capacity(futures.len());
    for (index, future) in futures {
        results.push((index, future.await));
    }
    results
}

/// Returns the output of `send_request`, and true if it took a second attempt.
async fn retry_if_stale<'a, T>(
    send_request: impl Fn() -> BoxFuture<'a, Result<T>>,
) -> Result<(T, bool)> {
    let sent_at = Timestamp::now();
    match send_request().await {
        Err(error) if errors::may_be_stale_connection(&error, sent_at.elapsed()) => {
            Ok((send_request().await?, true))
        }
        result => Ok((result?, false)),
    }
}
