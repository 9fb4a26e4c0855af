//! The owner of a hold.

use std::{fmt, ops::Deref, sync::Arc, time::Duration};

use crate::{
    backend::Share,
    clock::Timestamp,
    engine::{Acquired, Grant, LocalQueue, ReleaseOutcome},
    error::{Error, Result},
    held::{Held, Sealed},
    hold::Hold,
    lease, receipt, telemetry,
    token::Token,
};

/// A held lock, renewed in the background until it is released or dropped. Derefs to its [`Hold`].
///
/// Dropping it ends the hold immediately and releases the lock in the background, on any thread and
/// without blocking. A process can exit before that release is sent, so end a program with
/// [`Locks::close`](crate::Locks::close). Dropping a copy in a forked child has no effect.
#[must_use = "dropping a guard releases the lock"]
pub struct Guard {
    hold: Hold,
    queue: Arc<LocalQueue>,
    granted_at: Timestamp,
    is_released: bool,
}

impl Guard {
    pub(crate) fn new(acquired: Acquired) -> Result<Self> {
        let Acquired {
            queue,
            claim,
            grant,
        } = acquired;
        let token = compute_token(&queue, grant)
            .inspect_err(|_| queue.drop_hold(&claim, grant.handoff_index))?;
        Ok(Self {
            hold: Hold {
                claim,
                handoff_index: grant.handoff_index,
                token,
            },
            queue,
            granted_at: grant.granted_at,
            is_released: false,
        })
    }

    /// Starts counting `min_hold` and `max_hold` from now.
    pub(crate) fn apply_hold_limits(&self, min_hold: Option<Duration>, max_hold: Option<Duration>) {
        if let Some(min_hold) = min_hold {
            self.claim.extend_linger(self.handoff_index, min_hold);
        }
        if let Some(max_hold) = max_hold.filter(|max_hold| *max_hold <= lease::MAX_DURATION) {
            self.queue.set.manager.limit_hold(&self.claim, max_hold);
        }
    }

    /// Renews the claim now, so that a removal from the store ends the hold.
    pub(crate) async fn renew_claim(&self) {
        self.queue.set.manager.renew_claim(&self.claim).await;
    }

    /// Releases the lock, and waits until the store confirms it or another task of this client has
    /// taken over the claim.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let guard = locks.lock("import").await?;
    /// guard.release().await?;
    /// assert!(locks.try_lock("import").await?.is_some());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `Lost` if the hold had ended before this call. `Unavailable` if the store was unreachable
    /// for a ttl, by when the lease has expired.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future is equivalent to dropping the guard.
    pub async fn release(mut self) -> Result<()> {
        match self.release_hold().await? {
            Some(ReleaseOutcome::Absent) => Err(Error::lost(&self.queue.name)),
            _ => Ok(()),
        }
    }

    /// Converts an exclusive hold to a read hold, with no writer in between. Readers that are next
    /// in the queue are granted too. A read hold is unchanged.
    ///
    /// Clones of the exclusive [`Hold`] end, and the guard derefs to a new one with a higher token.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let mut guard = locks.lock("catalogue").await?;
    /// guard.downgrade().await?;
    /// assert!(locks.read("catalogue").try_acquire().await?.is_some());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `Lost` if the hold has ended. `InvalidInput` for a semaphore's permits.
    ///
    /// # Cancel safety
    ///
    /// The first poll makes the change, and it reaches the store even if the future is dropped.
    pub async fn downgrade(&mut self) -> Result<()> {
        self.check_process()?;
        match self.claim.share() {
            Share::READ => self.check_held(),
            Share::EXCLUSIVE => {
                let (queue, grant) = (self.queue.downgrade_hold(&self.claim, self.handoff_index))
                    .ok_or_else(|| Error::lost(&self.queue.name))?;
                (self.queue, self.hold.handoff_index) = (queue, grant.handoff_index);
                self.hold.token = compute_token(&self.queue, grant)?;
                // The renewal stores the raised limit.
                self.renew_claim().await;
                self.check_held()
            }
            _ => Err(Error::invalid_input(format_args!(
                "the hold on {:?} is a semaphore permit, and only an exclusive hold can be downgraded",
                self.queue.name
            ))),
        }
    }

    /// Ends the hold but keeps the name locked for `linger`, even if this process exits. Returns a
    /// receipt, with which any client of the namespace can [release](crate::Locks::release) it
    /// earlier.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let receipt = locks.lock("seat/14C").await?.detach(Duration::from_mins(10)).await?;
    /// assert!(locks.try_lock("seat/14C").await?.is_none());
    /// assert!(locks.release(&receipt).await?);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `Lost` if the hold had ended. `InvalidInput` if `linger` is zero or above the store's
    /// [limit](crate::Guarantees::max_linger), and then the lock is released.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped or fails as `Unavailable`, the name may stay locked for `linger`.
    pub async fn detach(mut self, linger: Duration) -> Result<String> {
        self.check_process()?;
        (self.queue.set.manager.transport().guarantees).check_linger("detach", linger)?;
        self.claim.extend_linger(self.handoff_index, linger);
        match self.release_hold().await? {
            Some(ReleaseOutcome::Present) => Ok(receipt::write(&self.queue.name, self.claim.id)),
            _ => Err(Error::lost(&self.queue.name)),
        }
    }

    async fn release_hold(&mut self) -> Result<Option<ReleaseOutcome>> {
        self.check_process()?;
        self.is_released = true;
        (self.queue.release_hold(&self.claim, self.handoff_index)).await
    }

    fn check_process(&self) -> Result<()> {
        (self.queue.set.manager.transport().executor.fork_detector).check_process()
    }
}

/// Uses the higher of the client's and the backend's offset, so that neither can lower a token.
fn compute_token(queue: &LocalQueue, grant: Grant) -> Result<Token> {
    let client_offset = queue.set.manager.transport().settings.token_offset;
    let offset = client_offset.max(grant.token_offset);
    Token::new(grant.ticket, grant.handoff_index, offset)
}

impl Sealed for Guard {}

impl Held for Guard {
    type Hold = Hold;

    fn hold(&self) -> Hold {
        self.hold.clone()
    }

    fn check_held(&self) -> Result<()> {
        if self.is_held() {
            Ok(())
        } else {
            Err(Error::lost(&self.queue.name))
        }
    }

    async fn wait_for_loss(&self) -> Error {
        self.lost().await;
        Error::lost(&self.queue.name)
    }

    fn release_guard(self) -> impl Future<Output = Result<()>> + Send {
        self.release()
    }
}

impl Deref for Guard {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.hold
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if self.queue.is_forked() {
            return;
        }
        let get_duration = || self.claim.clock.now() - self.granted_at;
        telemetry::record_release(&self.queue.name, self.token, get_duration);
        if !self.is_released {
            self.queue.drop_hold(&self.claim, self.handoff_index);
        }
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.hold).finish()
    }
}
