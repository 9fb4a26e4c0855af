//! Reentrant locks.

use std::{
    ops::Deref,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{
    backend::Share,
    engine::Engine,
    error::{Error, Result},
    fork::ForkDetector,
    guard::Guard,
    held::{Held, Sealed},
    hold::Hold,
    locks::Locks,
    name::Name,
    request::{Lock, Request, RequestOptions, Target},
    weak_map::WeakMap,
};

impl Locks {
    /// Creates an identity whose locks are reentrant.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let owner = locks.owner();
    /// let outer = owner.lock("ledger").await?;
    /// let inner = owner.lock("ledger").await?;
    /// assert_eq!(inner.token(), outer.token());
    /// # Ok(()) }
    /// ```
    pub fn owner(&self) -> Owner {
        Owner {
            engine: self.engine.clone(),
            entries: Arc::default(),
        }
    }
}

/// Acquires locks that it already holds again, without waiting and with the same token. A name is
/// released when its last guard is released or dropped.
///
/// Async code has no thread identity, so this value is the identity: pass a reference down the call
/// stack. It is not `Clone`, because all code that shares it is in the critical section together.
///
/// The options of the request that first acquired a name stay in effect. A name that was lost is
/// acquired again, with a new token.
#[derive(Debug)]
pub struct Owner {
    engine: Engine,
    entries: Arc<WeakMap<Entry>>,
}

impl Owner {
    /// Requests the exclusive lock on `name`. Fails as `InvalidInput` while this owner holds a read
    /// lock on it, which would deadlock.
    pub fn lock(&self, name: impl AsRef<str>) -> Request<OwnedLock> {
        self.create_request(name.as_ref(), Share::EXCLUSIVE)
    }

    /// Requests a read lock on `name`. If this owner holds it exclusively, that hold is reused.
    pub fn read(&self, name: impl AsRef<str>) -> Request<OwnedLock> {
        self.create_request(name.as_ref(), Share::READ)
    }

    fn create_request(&self, name: &str, share: Share) -> Request<OwnedLock> {
        Request::new(OwnedLock {
            lock: Lock::new(&self.engine, name, share),
            entries: Arc::clone(&self.entries),
        })
    }
}

/// One name of one owner. It exists while a request or guard for the name does.
#[derive(Debug)]
struct Entry {
    name: Name,
    entries: Arc<WeakMap<Entry>>,
    /// The latest hold, while any of its guards exists.
    current_hold: Mutex<Option<(Share, Weak<Guard>)>>,
    acquired: Notify,
    fork_detector: ForkDetector,
}

impl Entry {
    fn get_or_create(entries: &Arc<WeakMap<Self>>, name: &Name) -> Arc<Self> {
        entries.get_or_create(name, || {
            Arc::new(Self {
                name: name.clone(),
                entries: Arc::clone(entries),
                current_hold: Mutex::default(),
                acquired: Notify::new(),
                fork_detector: ForkDetector::default(),
            })
        })
    }

    async fn wait_for_hold(&self) -> (Share, Arc<Guard>) {
        loop {
            let acquired = self.acquired.notified();
            if let Some(hold) = upgrade_if_held(self.current_hold.lock().as_ref()) {
                return hold;
            }
            acquired.await;
        }
    }

    /// Stores `guard` as the owner's hold, unless a concurrent read has just stored one.
    fn store_guard(&self, share: Share, guard: Guard) -> (Share, Arc<Guard>) {
        let mut current_hold = self.current_hold.lock();
        upgrade_if_held(current_hold.as_ref()).unwrap_or_else(|| {
            let guard = Arc::new(guard);
            *current_hold = Some((share, Arc::downgrade(&guard)));
            self.acquired.notify_waiters();
            (share, guard)
        })
    }
}

fn upgrade_if_held(hold: Option<&(Share, Weak<Guard>)>) -> Option<(Share, Arc<Guard>)> {
    let (share, guard) = hold?;
    Some((*share, guard.upgrade().filter(|guard| guard.is_held())?))
}

impl Drop for Entry {
    fn drop(&mut self) {
        if !self.fork_detector.is_forked() {
            self.entries.prune(&self.name);
        }
    }
}

/// The target of [`Owner::lock`] and [`Owner::read`].
#[derive(Debug)]
pub struct OwnedLock {
    lock: Lock,
    entries: Arc<WeakMap<Entry>>,
}

impl Sealed for OwnedLock {}

impl Target for OwnedLock {
    type Guard = OwnerGuard;

    async fn acquire(self, options: RequestOptions) -> Result<Option<OwnerGuard>> {
        self.lock.engine.check_process()?;
        let (name, share) = (self.lock.name.clone()?, self.lock.share);
        let entry = Entry::get_or_create(&self.entries, &name);
        // Concurrent requests each wait with their own options, and all share the first grant.
        let (held_share, guard) = tokio::select! {
            biased;
            hold = entry.wait_for_hold() => hold,
            result = self.lock.acquire(options) => match result? {
                Some(guard) => entry.store_guard(share, guard),
                None => return Ok(None),
            },
        };
        if (held_share, share) == (Share::READ, Share::EXCLUSIVE) {
            return Err(Error::invalid_input(format_args!(
                "this owner holds a read lock on {name:?}, so its exclusive lock would deadlock: \
                 release the read lock first"
            )));
        }
        Ok(Some(OwnerGuard { guard, entry }))
    }
}

/// One reference to an [`Owner`]'s hold. Derefs to the [`Hold`].
#[derive(Debug)]
#[must_use = "dropping the last guard releases the lock"]
pub struct OwnerGuard {
    guard: Arc<Guard>,
    entry: Arc<Entry>,
}

impl OwnerGuard {
    /// Drops this reference, and [releases](Guard::release) the lock if it was the last.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future is equivalent to dropping the guard.
    pub async fn release(self) -> Result<()> {
        let was_held = self.is_held();
        match Arc::into_inner(self.guard) {
            Some(last_guard) => last_guard.release().await,
            None if was_held => Ok(()),
            None => Err(Error::lost(&self.entry.name)),
        }
    }
}

impl Deref for OwnerGuard {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.guard
    }
}

impl Sealed for OwnerGuard {}

impl Held for OwnerGuard {
    type Hold = Hold;

    fn hold(&self) -> Hold {
        self.guard.hold()
    }

    fn check_held(&self) -> Result<()> {
        self.guard.check_held()
    }

    fn wait_for_loss(&self) -> impl Future<Output = Error> + Send {
        self.guard.wait_for_loss()
    }

    fn release_guard(self) -> impl Future<Output = Result<()>> + Send {
        self.release()
    }
}
