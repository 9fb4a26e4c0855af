//! A read-only view of a hold, for the code that runs under it.

use std::{fmt, future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Duration};

use tokio::time::timeout;

use crate::{engine::LiveClaim, name::Name, token::Token};

/// Reports whether a lock is still held, and its token.
///
/// The hold ends with its [`Guard`](crate::Guard), however many clones of this exist. No method
/// sends a request to the store.
#[derive(Clone)]
pub struct Hold {
    pub(crate) claim: Arc<LiveClaim>,
    pub(crate) handoff_index: u8,
    pub(crate) token: Token,
}

impl Hold {
    /// Returns the lock's name.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let guard = locks.lock("import").await?;
    /// assert_eq!(guard.name().as_str(), "import");
    /// # Ok(()) }
    /// ```
    pub fn name(&self) -> Name {
        self.claim.name.clone()
    }

    /// Returns the fencing token, to send with every write that the lock protects.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let first_token = locks.lock("import").await?.token();
    /// assert!(locks.lock("import").await?.token() > first_token);
    /// # Ok(()) }
    /// ```
    pub fn token(&self) -> Token {
        self.token
    }

    /// Returns true if the lock is held at this instant. Once false, it stays false.
    ///
    /// The process can stall after the check. Only the [token](Self::token) protects against that.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let guard = locks.lock("import").await?;
    /// let hold = guard.clone();
    /// assert!(hold.is_held());
    /// drop(guard);
    /// assert!(!hold.is_held());
    /// # Ok(()) }
    /// ```
    pub fn is_held(&self) -> bool {
        self.get_remaining_time().is_some()
    }

    /// Returns how long the hold lasts if no further renewal succeeds, or zero if it has ended.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let guard = locks.lock("import").await?;
    /// assert!(guard.valid_for() <= locks.ttl());
    /// # Ok(()) }
    /// ```
    pub fn valid_for(&self) -> Duration {
        self.get_remaining_time().unwrap_or_default()
    }

    /// Resolves when the hold has ended, by loss or release. If the store is unreachable, that is
    /// before any other claim can be granted the lock.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// # async fn import_rows() {}
    /// let guard = locks.lock("import").await?;
    /// tokio::select! {
    ///     () = guard.lost() => eprintln!("the import was interrupted"),
    ///     () = import_rows() => guard.release().await?,
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn lost(&self) {
        loop {
            let changed = self.claim.wait_for_change();
            let Some(remaining) = self.get_remaining_time() else {
                return;
            };
            let mut changed = pin!(timeout(remaining, changed));
            let mut is_first_poll = true;
            poll_fn(|context| {
                // The timer stops during a suspend, so each later poll reads the clock again.
                if !std::mem::take(&mut is_first_poll) && !self.is_held() {
                    return Poll::Ready(());
                }
                changed.as_mut().poll(context).map(drop)
            })
            .await;
        }
    }

    fn get_remaining_time(&self) -> Option<Duration> {
        self.claim.get_remaining_time(self.handoff_index)
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hold")
            .field("name", &self.name())
            .field("token", &self.token)
            .field("valid_for", &self.valid_for())
            .finish()
    }
}
