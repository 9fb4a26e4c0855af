//! Requests and guards that block the calling thread.

use std::{ops::Deref, time::Duration};

use super::block_on::BlockingRuntime;
use crate::{
    error::Result,
    held::{Held, finish_hold, limit_wait},
    hold::Hold,
    recipes::OnceAttempt,
    request::{Lock, Semaphore, Target},
};

const GUARD_IS_PRESENT: &str = "only methods that consume the guard take the inner guard";

/// See [`Request`](crate::Request). [`acquire`](Self::acquire) replaces `.await`.
#[derive(Debug)]
#[must_use = "a request does nothing until it is acquired or run"]
pub struct Request<T = Lock> {
    pub(super) request: crate::Request<T>,
    pub(super) runtime: BlockingRuntime,
}

impl<T: Target> Request<T> {
    /// See [`Request::timeout`](crate::Request::timeout).
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let _guard = locks.lock("import").timeout(Duration::from_secs(2)).acquire()?;
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn timeout(self, timeout: Duration) -> Self {
        Self {
            request: self.request.timeout(timeout),
            ..self
        }
    }

    /// See [`Request::fair`](crate::Request::fair).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let _guard = locks.lock("tickets").fair().acquire()?;
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn fair(self) -> Self {
        Self {
            request: self.request.fair(),
            ..self
        }
    }

    /// See [`Request::max_hold`](crate::Request::max_hold).
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let _guard = locks.lock("import").max_hold(Duration::from_mins(5)).acquire()?;
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn max_hold(self, max_hold: Duration) -> Self {
        Self {
            request: self.request.max_hold(max_hold),
            ..self
        }
    }

    /// See [`Request::min_hold`](crate::Request::min_hold).
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// locks.lock("cron").min_hold(Duration::from_secs(30)).acquire()?.release()?;
    /// assert!(locks.try_lock("cron")?.is_none());
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn min_hold(self, min_hold: Duration) -> Self {
        Self {
            request: self.request.min_hold(min_hold),
            ..self
        }
    }

    /// See [`Request::label`](crate::Request::label).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let _guard = locks.lock("deploy").label("build 512").acquire()?;
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn label(self, label: impl AsRef<str>) -> Self {
        Self {
            request: self.request.label(label),
            ..self
        }
    }

    /// Waits for the lock.
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// assert!(locks.lock("import").acquire()?.is_held());
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn acquire(self) -> Result<Guard<T::Guard>> {
        let timeout = self.request.options.timeout;
        let guard = self.runtime.block_on(self.request.into_future())?;
        Ok(Guard::new(guard, self.runtime, timeout))
    }

    /// See [`Request::try_acquire`](crate::Request::try_acquire).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// assert!(locks.read("catalogue").try_acquire()?.is_some());
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn try_acquire(self) -> Result<Option<Guard<T::Guard>>> {
        let timeout = self.request.options.timeout;
        let guard = self.runtime.block_on(self.request.try_acquire())?;
        Ok(guard.map(|guard| Guard::new(guard, self.runtime, timeout)))
    }

    /// Waits for the lock, runs `work` under it, and releases it.
    ///
    /// Synchronous work cannot be cancelled, so it runs to completion even if the hold is lost, and
    /// the result is then `Lost`. It should check [`Hold::is_held`] between steps and fence its
    /// writes.
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// assert!(locks.lock("import").run(|hold| hold.is_held())?);
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn run<R>(self, work: impl FnOnce(<T::Guard as Held>::Hold) -> R) -> Result<R> {
        self.acquire()?.run_and_release(work)
    }

    /// Like [`run`](Self::run) if the lock is free, and otherwise returns `None`.
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// assert_eq!(locks.lock("cleanup").try_run(|_hold| 3)?, Some(3));
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn try_run<R>(self, work: impl FnOnce(<T::Guard as Held>::Hold) -> R) -> Result<Option<R>> {
        (self.try_acquire()?.map(|guard| guard.run_and_release(work))).transpose()
    }
}

impl Request {
    /// See [`Request::once`](crate::Request::once).
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let request = locks.lock("migration/7").timeout(Duration::from_secs(30));
    /// assert_eq!(request.once(Duration::from_hours(1), |_| Ok::<_, String>(7))?, Ok(Some(7)));
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn once<T, E>(
        self,
        keep: Duration,
        work: impl FnOnce(Hold) -> Result<T, E>,
    ) -> Result<Result<Option<T>, E>> {
        let Some(attempt) = (self.runtime).block_on(OnceAttempt::begin(self.request, keep))? else {
            return Ok(Ok(None));
        };
        let result = work(attempt.guard.hold());
        self.runtime.block_on(attempt.finish(result.is_ok()))?;
        Ok(result.map(Some))
    }
}

impl Request<Semaphore> {
    /// See [`Request::permits`](crate::Request::permits).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let _guard = locks.semaphore("memory_gb", 8).permits(6).acquire()?;
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn permits(self, permits: u32) -> Self {
        Self {
            request: self.request.permits(permits),
            ..self
        }
    }
}

/// A held lock. It derefs to its hold, and dropping it waits for the release.
#[derive(Debug)]
#[must_use = "dropping a guard releases the lock"]
pub struct Guard<G: Held = crate::Guard> {
    /// Present until a method or `Drop` consumes the guard.
    guard: Option<G>,
    hold: G::Hold,
    runtime: BlockingRuntime,
    /// The request's timeout, which bounds the wait for an implicit release.
    timeout: Option<Duration>,
}

impl<G: Held> Guard<G> {
    pub(super) fn new(guard: G, runtime: BlockingRuntime, timeout: Option<Duration>) -> Self {
        Self {
            hold: guard.hold(),
            guard: Some(guard),
            runtime,
            timeout,
        }
    }

    /// See [`Guard::release`](crate::Guard::release).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// locks.lock("import").acquire()?.release()?;
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn release(mut self) -> Result<()> {
        let guard = self.take_guard();
        self.runtime.block_on(guard.release_guard())
    }

    /// Blocks until the hold is [lost](Hold::lost).
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let guard = locks.lock("import").max_hold(Duration::from_millis(10)).acquire()?;
    /// guard.wait_until_lost();
    /// assert!(!guard.is_held());
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn wait_until_lost(&self) {
        if let Some(guard) = &self.guard {
            self.runtime.block_on(guard.wait_for_loss());
        }
    }

    fn run_and_release<R>(mut self, work: impl FnOnce(G::Hold) -> R) -> Result<R> {
        let output = work(self.hold.clone());
        let guard = self.take_guard();
        self.runtime.block_on(finish_hold(guard, self.timeout))?;
        Ok(output)
    }

    fn take_guard(&mut self) -> G {
        self.guard.take().expect(GUARD_IS_PRESENT)
    }
}

impl Guard {
    /// See [`Guard::downgrade`](crate::Guard::downgrade).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let mut guard = locks.lock("catalogue").acquire()?;
    /// guard.downgrade()?;
    /// assert!(locks.read("catalogue").try_acquire()?.is_some());
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn downgrade(&mut self) -> Result<()> {
        let guard = self.guard.as_mut().expect(GUARD_IS_PRESENT);
        let result = self.runtime.block_on(guard.downgrade());
        self.hold = guard.hold();
        result
    }

    /// See [`Guard::detach`](crate::Guard::detach).
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let receipt = locks.lock("seat/14C").acquire()?.detach(Duration::from_mins(10))?;
    /// assert!(locks.release(&receipt)?);
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn detach(mut self, linger: Duration) -> Result<String> {
        let guard = self.take_guard();
        self.runtime.block_on(guard.detach(linger))
    }
}

impl<G: Held> Deref for Guard<G> {
    type Target = G::Hold;

    fn deref(&self) -> &G::Hold {
        &self.hold
    }
}

impl<G: Held> Drop for Guard<G> {
    fn drop(&mut self) {
        if let Some(guard) = self.guard.take() {
            // The engine logs any error.
            (self.runtime).block_on(limit_wait(self.timeout, guard.release_guard()));
        }
    }
}
