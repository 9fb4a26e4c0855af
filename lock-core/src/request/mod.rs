//! A request for a lock: its options, and the four ways to execute it.

mod target;

use std::{fmt, time::Duration};

use futures_util::future::BoxFuture;

pub(crate) use self::target::RequestOptions;
pub use self::target::{Lock, Semaphore, Target};
use crate::{
    backend::Label,
    error::{Error, Result},
    held::{Held, finish_hold, run_while_held},
};

/// A request for a lock that has not been sent yet.
///
/// Set any options, then execute it in one of four ways:
///
/// | | Waits | Does not wait |
/// |---|---|---|
/// | Returns a guard | `.await` | [`try_acquire`](Self::try_acquire) |
/// | Runs a closure | [`run`](Self::run) | [`try_run`](Self::try_run) |
///
/// Without a [`timeout`](Self::timeout), each retries during an outage for a ttl plus the store's
/// grace period, and then fails as `Unavailable`.
///
/// # Cancel safety
///
/// Each future may be dropped at any await point. The request then loses its queue position, and
/// its claims are released in the background. A future that is kept but no longer polled blocks no
/// other name, and blocks other clients for at most a ttl after its grant. As with tokio's `Mutex`,
/// it blocks this client's plain exclusive requests that are queued behind it.
#[must_use = "a request does nothing until it is awaited"]
pub struct Request<T = Lock> {
    pub(crate) target: T,
    pub(crate) options: RequestOptions,
}

impl<T: Target> Request<T> {
    pub(crate) fn new(target: T) -> Self {
        Self {
            target,
            options: RequestOptions::default(),
        }
    }

    /// Fails after `timeout`: as `TimedOut` if another claim holds the lock, and as `Unavailable` if
    /// the store does not respond. It also bounds the release after [`run`](Self::run), but not the
    /// work.
    ///
    /// Zero makes one attempt, which is bounded by the store's
    /// [response timeout](crate::Settings::response_timeout). `Duration::MAX` waits indefinitely, during any outage.
    ///
    /// The request may take up to 500 ms longer, to get the store's first response and to release
    /// its claim. So a free lock is granted with any timeout, and a request that timed out has left
    /// the queue when it returns.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let _guard = locks.lock("import").await?;
    /// let result = locks.lock("import").timeout(Duration::from_millis(10)).await;
    /// assert_eq!(result.unwrap_err().kind(), leasehold_core::ErrorKind::TimedOut);
    /// # Ok(()) }
    /// ```
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// Uses a separate claim, so that the request is granted in strict FIFO order among all clients.
    ///
    /// Otherwise the tasks of one client share a claim, and hand off the lock among themselves for
    /// up to 25 ms or 255 holds before the next client is granted.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let guard = locks.lock("tickets").fair().await?;
    /// # drop(guard);
    /// # Ok(()) }
    /// ```
    pub fn fair(mut self) -> Self {
        self.options.is_fair = true;
        self
    }

    /// Ends the hold `max_hold` after the grant, and releases the lock even if the guard exists.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let guard = locks.lock("import").max_hold(Duration::from_millis(10)).await?;
    /// guard.lost().await;
    /// assert!(!guard.is_held());
    /// # Ok(()) }
    /// ```
    pub fn max_hold(mut self, max_hold: Duration) -> Self {
        self.options.max_hold = Some(max_hold);
        self
    }

    /// Keeps the name locked until `min_hold` after the grant, even if it is released earlier and
    /// the process exits. A holder that crashes is still replaced within a ttl.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// locks.lock("cron").min_hold(Duration::from_secs(30)).await?.release().await?;
    /// assert!(locks.try_lock("cron").await?.is_none());
    /// # Ok(()) }
    /// ```
    pub fn min_hold(mut self, min_hold: Duration) -> Self {
        self.options.min_hold = Some(min_hold).filter(|min_hold| !min_hold.is_zero());
        self
    }

    /// Sets up to 1024 bytes of text that [`inspect`](crate::Locks::inspect) shows for the claim.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let _guard = locks.lock("deploy").label("build 512").await?;
    /// assert_eq!(locks.inspect("deploy").await?.holders[0].label, "build 512");
    /// # Ok(()) }
    /// ```
    pub fn label(mut self, label: impl AsRef<str>) -> Self {
        self.options.label = Some(Label::new(label.as_ref()));
        self
    }

    /// Acquires the lock if no conflicting claim holds it or waits for it.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let _writer = locks.lock("catalogue").await?;
    /// assert!(locks.read("catalogue").try_acquire().await?.is_none());
    /// # Ok(()) }
    /// ```
    pub async fn try_acquire(self) -> Result<Option<T::Guard>> {
        self.target.acquire(self.options.start_request(false)).await
    }

    /// Waits for the lock, runs `work` under it, and awaits the release.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let message = locks.lock("sku/42").run(async |hold| format!("token {}", hold.token())).await?;
    /// assert!(message.starts_with("token"));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `Lost` if the hold ended before the release. Unfinished work is then dropped at its current
    /// await point, and finished work may have overlapped with another holder. A release that only
    /// fails to reach the store never replaces the result.
    pub async fn run<F: Future>(
        self,
        work: impl FnOnce(<T::Guard as Held>::Hold) -> F,
    ) -> Result<F::Output> {
        let timeout = self.options.timeout;
        run_and_release(self.acquire_guard().await?, timeout, work).await
    }

    /// Like [`run`](Self::run) if the lock is free, and otherwise returns `None`.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// match locks.lock("cleanup").try_run(async |_hold| 3).await? {
    ///     Some(row_count) => println!("deleted {row_count} rows"),
    ///     None => println!("another process is running the cleanup"),
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn try_run<F: Future>(
        self,
        work: impl FnOnce(<T::Guard as Held>::Hold) -> F,
    ) -> Result<Option<F::Output>> {
        let timeout = self.options.timeout;
        match self.try_acquire().await? {
            Some(guard) => run_and_release(guard, timeout, work).await.map(Some),
            None => Ok(None),
        }
    }

    pub(crate) async fn acquire_guard(self) -> Result<T::Guard> {
        let waits = self.options.timeout != Some(Duration::ZERO);
        let guard = self
            .target
            .acquire(self.options.start_request(waits))
            .await?;
        guard.ok_or_else(Error::busy)
    }
}

impl Request<Semaphore> {
    /// Acquires `permits` permits atomically, in place of one.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let _guard = locks.semaphore("memory_gb", 8).permits(6).await?;
    /// assert!(locks.semaphore("memory_gb", 8).permits(3).try_acquire().await?.is_none());
    /// # Ok(()) }
    /// ```
    pub fn permits(mut self, permits: u32) -> Self {
        self.target.0.share.permits = permits;
        self
    }
}

impl<T: Target> IntoFuture for Request<T> {
    type Output = Result<T::Guard>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.acquire_guard())
    }
}

impl<T: fmt::Debug> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request")
            .field(&self.target)
            .field(&self.options)
            .finish()
    }
}

async fn run_and_release<G: Held, F: Future>(
    guard: G,
    timeout: Option<Duration>,
    work: impl FnOnce(G::Hold) -> F,
) -> Result<F::Output> {
    let output = run_while_held(&guard, work).await?;
    finish_hold(guard, timeout).await?;
    Ok(output)
}
