//! The client.

use std::{collections::HashSet, fmt, time::Duration};

use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};

use crate::{
    backend::{Caution, Claim, Guarantees, Share},
    engine::Engine,
    error::{Error, Result},
    guard::Guard,
    inspection::{Claimant, Inspection},
    name::Name,
    receipt,
    request::{Lock, Request, Semaphore},
};

/// A client of one store. Clones are cheap and share their state.
///
/// Renewals run on a thread that the library owns, so a client can be used from any number of tokio
/// runtimes, and keeps its holds when one of them blocks or shuts down. In a forked child, its
/// methods fail as `Unsupported`.
#[derive(Clone)]
pub struct Locks {
    pub(crate) engine: Engine,
}

impl Locks {
    /// Requests the exclusive lock on `name`, which is also the write side of [`read`](Self::read).
    ///
    /// It is not reentrant: a task that requests it twice deadlocks. See [`Owner`](crate::Owner).
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let guard = locks.lock("sku/42").await?;
    /// println!("locked with token {}", guard.token());
    /// guard.release().await?;
    /// # Ok(()) }
    /// ```
    pub fn lock(&self, name: impl AsRef<str>) -> Request {
        Request::new(Lock::new(&self.engine, name.as_ref(), Share::EXCLUSIVE))
    }

    /// Short for `lock(name).try_acquire()`.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let guard = locks.try_lock("row/7").await?;
    /// assert!(guard.is_some());
    /// assert!(locks.try_lock("row/7").await?.is_none());
    /// # Ok(()) }
    /// ```
    pub fn try_lock<N: AsRef<str>>(
        &self,
        name: N,
    ) -> impl Future<Output = Result<Option<Guard>>> + Send + use<N> {
        self.lock(name).try_acquire()
    }

    /// Requests a lock on `name` that is shared with other readers. A reader never overtakes a
    /// waiting writer.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let first_reader = locks.read("catalogue").await?;
    /// let second_reader = locks.read("catalogue").await?;
    /// assert!(first_reader.is_held() && second_reader.is_held());
    /// # Ok(()) }
    /// ```
    pub fn read(&self, name: impl AsRef<str>) -> Request {
        Request::new(Lock::new(&self.engine, name.as_ref(), Share::READ))
    }

    /// Requests one permit, or [several](Request::permits), of the `limit` that `name` has.
    ///
    /// Clients may use different limits, as in a rolling deploy. The lowest among the holders applies.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let _first_permit = locks.semaphore("exports", 2).await?;
    /// let _second_permit = locks.semaphore("exports", 2).await?;
    /// assert!(locks.semaphore("exports", 2).try_acquire().await?.is_none());
    /// # Ok(()) }
    /// ```
    pub fn semaphore(&self, name: impl AsRef<str>, limit: u32) -> Request<Semaphore> {
        let share = Share { permits: 1, limit };
        Request::new(Semaphore(Lock::new(&self.engine, name.as_ref(), share)))
    }

    /// Ends the linger for which [`Guard::detach`] returned `receipt`. Returns false if it had
    /// already ended. A stale receipt never releases another claim.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let receipt = locks.lock("seat/14C").await?.detach(Duration::from_mins(10)).await?;
    /// assert!(locks.release(&receipt).await?);
    /// assert!(!locks.release(&receipt).await?);
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the release may still happen. Repeating it is safe.
    pub async fn release(&self, receipt: impl AsRef<str>) -> Result<bool> {
        let (name, id) = receipt::read(receipt.as_ref())?;
        self.engine
            .send_with_retries(None, Claim::from_id(name, id), |backend, claim| {
                backend.release(claim, Duration::ZERO)
            })
            .await
    }

    /// Returns the holders and waiters of `name`. Tasks that share a claim appear as one.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let _guard = locks.lock("import").label("nightly").await?;
    /// let inspection = locks.inspect("import").await?;
    /// assert_eq!(inspection.holders[0].label, "nightly");
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// It only reads.
    pub async fn inspect(&self, name: impl AsRef<str>) -> Result<Inspection> {
        let name = Name::new(name.as_ref())?;
        let entries = (self.engine)
            .send_with_retries(Some(&name), name.clone(), |backend, name| {
                backend.inspect(name)
            })
            .await?;
        Ok(Inspection::new(
            name,
            entries,
            self.engine.settings().token_offset,
        ))
    }

    /// Streams every lock that has a holder or waiter and whose name starts with `prefix`, once each
    /// and in no fixed order. It reads one page at a time, so it is not a snapshot.
    ///
    /// Fails as `Unsupported` unless the store [can list](Guarantees::can_list).
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// use futures_util::TryStreamExt;
    ///
    /// let _guard = locks.lock("sku/42").await?;
    /// let inspections: Vec<_> = locks.list("sku/").try_collect().await?;
    /// assert_eq!(inspections[0].name.as_str(), "sku/42");
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// It only reads.
    pub fn list(&self, prefix: impl AsRef<str>) -> BoxStream<'static, Result<Inspection>> {
        let first_request = (
            self.engine.clone(),
            prefix.as_ref().to_owned(),
            None::<String>,
        );
        let pages = stream::try_unfold(Some(first_request), async |request| {
            let Some((engine, prefix, cursor)) = request else {
                return Ok::<_, Error>(None);
            };
            let page = engine
                .send_with_retries(
                    None,
                    (prefix.clone(), cursor),
                    |backend, (prefix, cursor)| backend.list(prefix, cursor.as_deref()),
                )
                .await?;
            let token_offset = engine.settings().token_offset;
            let inspections = (page.lines.into_iter())
                .filter(|(_, entries)| !entries.is_empty())
                .map(move |(name, entries)| Ok(Inspection::new(name, entries, token_offset)));
            let next_request = page.next.map(|cursor| (engine, prefix, Some(cursor)));
            Ok(Some((
                stream::iter(Vec::from_iter(inspections)),
                next_request,
            )))
        });
        // A cursor over a changing store may return a name twice.
        let mut seen_names = HashSet::new();
        pages
            .try_flatten()
            .try_filter(move |lock| std::future::ready(seen_names.insert(lock.name.clone())))
            .boxed()
    }

    /// Removes the holders of `name`, including lingering claims, and returns them. The next waiter
    /// is granted immediately.
    ///
    /// A removed holder detects that at its next renewal or release. Until then there are two
    /// holders, and only [tokens](crate::Token) protect the resource.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let guard = locks.lock("import").await?;
    /// assert_eq!(locks.force_release("import").await?.len(), 1);
    /// assert!(!guard.is_held());
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped or fails, the holders may still be removed. It is not retried during
    /// an outage, because a later attempt would remove the next holder.
    pub async fn force_release(&self, name: impl AsRef<str>) -> Result<Vec<Claimant>> {
        let entries = self.engine.force_release(Name::new(name.as_ref())?).await?;
        Ok(Claimant::from_entries(
            entries,
            self.engine.settings().token_offset,
        ))
    }

    /// Returns the store's properties and limits.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// if locks.guarantees().can_forget() {
    ///     println!("a restart of {} deletes lingering claims", locks.guarantees().store);
    /// }
    /// # Ok(()) }
    /// ```
    pub fn guarantees(&self) -> &Guarantees {
        self.engine.guarantees()
    }

    /// Queries the store for settings that weaken a guarantee.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// for caution in locks.cautions().await? {
    ///     eprintln!("warning: {caution}");
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// It only reads.
    pub async fn cautions(&self) -> Result<Vec<Caution>> {
        (self
            .engine
            .send_with_retries(None, (), |backend, ()| backend.cautions()))
        .await
    }

    /// Returns the lease duration, after which a crashed holder is replaced: the client's setting,
    /// or the value that the store negotiated.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// assert_eq!(locks.ttl(), Duration::from_secs(10));
    /// # Ok(()) }
    /// ```
    pub fn ttl(&self) -> Duration {
        self.engine.settings().ttl
    }

    /// Ends all holds and waits of this client, and sends their releases. It stops waiting if the
    /// store does not respond for two seconds. Later requests fail as `Unavailable`.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let guard = locks.lock("import").await?;
    /// locks.close().await;
    /// assert!(!guard.is_held());
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// The first poll closes the client, and the releases continue in the background.
    pub async fn close(&self) {
        self.engine.close().await;
    }
}

impl fmt::Debug for Locks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Locks")
            .field("store", &self.guarantees().store)
            .field("ttl", &self.ttl())
            .finish()
    }
}
