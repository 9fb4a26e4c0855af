//! The blocking client, with its owners and elections.

use std::time::Duration;

use futures_util::{StreamExt, stream::BoxStream};

use super::{
    block_on::BlockingRuntime,
    request::{Guard, Request},
};
use crate::{
    backend::{Caution, Guarantees, runtime},
    error::Result,
    hold::Hold,
    inspection::{Claimant, Inspection},
    recipes::{LockAll, OwnedLock},
    request::{Semaphore, Target},
};

/// A client of one store. Clones are cheap and share their state.
#[derive(Clone, Debug)]
pub struct Locks {
    locks: crate::Locks,
    runtime: BlockingRuntime,
}

impl Locks {
    /// Awaits `connect` in the context of the background runtime, and wraps its client.
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let token = locks.lock("job").run(|hold| hold.token())?;
    /// assert!(locks.lock("job").acquire()?.token() > token);
    /// locks.close();
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn start(connect: impl Future<Output = Result<crate::Locks>>) -> Result<Self> {
        let runtime = BlockingRuntime(runtime::get_handle()?);
        Ok(Self {
            locks: runtime.block_on(connect)?,
            runtime,
        })
    }

    /// See [`Locks::lock`](crate::Locks::lock).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let guard = locks.lock("import").acquire()?;
    /// assert!(guard.is_held());
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn lock(&self, name: impl AsRef<str>) -> Request {
        self.wrap_request(self.locks.lock(name))
    }

    /// See [`Locks::try_lock`](crate::Locks::try_lock).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// assert!(locks.try_lock("row/7")?.is_some());
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn try_lock(&self, name: impl AsRef<str>) -> Result<Option<Guard>> {
        self.lock(name).try_acquire()
    }

    /// See [`Locks::read`](crate::Locks::read).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let _first_reader = locks.read("catalogue").acquire()?;
    /// let _second_reader = locks.read("catalogue").acquire()?;
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn read(&self, name: impl AsRef<str>) -> Request {
        self.wrap_request(self.locks.read(name))
    }

    /// See [`Locks::semaphore`](crate::Locks::semaphore).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let _permit = locks.semaphore("exports", 2).acquire()?;
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn semaphore(&self, name: impl AsRef<str>, limit: u32) -> Request<Semaphore> {
        self.wrap_request(self.locks.semaphore(name, limit))
    }

    /// See [`Locks::lock_all`](crate::Locks::lock_all).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let guards = locks.lock_all(["account/9", "account/2"]).acquire()?;
    /// assert!(guards.is_held());
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn lock_all(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Request<LockAll> {
        self.wrap_request(self.locks.lock_all(names))
    }

    /// See [`Locks::owner`](crate::Locks::owner).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let owner = locks.owner();
    /// let outer = owner.lock("ledger").acquire()?;
    /// assert_eq!(owner.lock("ledger").acquire()?.token(), outer.token());
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn owner(&self) -> Owner {
        Owner {
            owner: self.locks.owner(),
            locks: self.clone(),
        }
    }

    /// See [`Locks::once`](crate::Locks::once).
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let result = locks.once("report", Duration::from_hours(24), |_hold| Ok::<_, String>(7))?;
    /// assert_eq!(result, Ok(Some(7)));
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn once<T, E>(
        &self,
        name: impl AsRef<str>,
        keep: Duration,
        work: impl FnOnce(Hold) -> Result<T, E>,
    ) -> Result<Result<Option<T>, E>> {
        self.lock(name).once(keep, work)
    }

    /// See [`Locks::election`](crate::Locks::election).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let _term = locks.election("scheduler").campaign("10.0.0.7:8080")?;
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn election(&self, name: impl AsRef<str>) -> Election {
        Election {
            election: self.locks.election(name),
            runtime: self.runtime,
        }
    }

    /// See [`Locks::release`](crate::Locks::release).
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let receipt = locks.lock("seat/14C").acquire()?.detach(Duration::from_mins(10))?;
    /// assert!(locks.release(&receipt)?);
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn release(&self, receipt: impl AsRef<str>) -> Result<bool> {
        self.runtime.block_on(self.locks.release(receipt))
    }

    /// See [`Locks::inspect`](crate::Locks::inspect).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// assert!(locks.inspect("import")?.holders.is_empty());
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn inspect(&self, name: impl AsRef<str>) -> Result<Inspection> {
        self.runtime.block_on(self.locks.inspect(name))
    }

    /// See [`Locks::list`](crate::Locks::list).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// for inspection in locks.list("sku/") {
    ///     println!("{}", inspection?.name);
    /// }
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn list<P: AsRef<str>>(
        &self,
        prefix: P,
    ) -> impl Iterator<Item = Result<Inspection>> + Send + use<P> {
        iterate_stream(self.runtime, self.locks.list(prefix))
    }

    /// See [`Locks::force_release`](crate::Locks::force_release).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let _guard = locks.lock("import").acquire()?;
    /// assert_eq!(locks.force_release("import")?.len(), 1);
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn force_release(&self, name: impl AsRef<str>) -> Result<Vec<Claimant>> {
        self.runtime.block_on(self.locks.force_release(name))
    }

    /// See [`Locks::guarantees`](crate::Locks::guarantees).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// assert!(locks.guarantees().can_list);
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn guarantees(&self) -> &Guarantees {
        self.locks.guarantees()
    }

    /// See [`Locks::cautions`](crate::Locks::cautions).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// assert!(locks.cautions()?.is_empty());
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn cautions(&self) -> Result<Vec<Caution>> {
        self.runtime.block_on(self.locks.cautions())
    }

    /// See [`Locks::ttl`](crate::Locks::ttl).
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// assert_eq!(locks.ttl(), Duration::from_secs(10));
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn ttl(&self) -> Duration {
        self.locks.ttl()
    }

    /// See [`Locks::close`](crate::Locks::close).
    ///
    /// ```
    /// # use leasehold_core::{Locks, Memory, blocking};
    /// # let locks = blocking::Locks::start(Locks::builder(Memory::new()).connect())?;
    /// let guard = locks.lock("import").acquire()?;
    /// locks.close();
    /// assert!(!guard.is_held());
    /// # Ok::<(), leasehold_core::Error>(())
    /// ```
    pub fn close(&self) {
        self.runtime.block_on(self.locks.close());
    }

    fn wrap_request<T: Target>(&self, request: crate::Request<T>) -> Request<T> {
        Request {
            request,
            runtime: self.runtime,
        }
    }
}

/// See [`Owner`](crate::Owner).
#[derive(Debug)]
pub struct Owner {
    owner: crate::Owner,
    locks: Locks,
}

impl Owner {
    /// See [`Owner::lock`](crate::Owner::lock).
    pub fn lock(&self, name: impl AsRef<str>) -> Request<OwnedLock> {
        self.locks.wrap_request(self.owner.lock(name))
    }

    /// See [`Owner::read`](crate::Owner::read).
    pub fn read(&self, name: impl AsRef<str>) -> Request<OwnedLock> {
        self.locks.wrap_request(self.owner.read(name))
    }
}

/// See [`Election`](crate::Election).
#[derive(Clone, Debug)]
pub struct Election {
    election: crate::Election,
    runtime: BlockingRuntime,
}

impl Election {
    /// See [`Election::campaign`](crate::Election::campaign).
    pub fn campaign(&self, value: impl AsRef<str>) -> Result<Guard> {
        let guard = self.runtime.block_on(self.election.campaign(value))?;
        Ok(Guard::new(guard, self.runtime, None))
    }

    /// See [`Election::leader`](crate::Election::leader).
    pub fn leader(&self) -> Result<Option<Claimant>> {
        self.runtime.block_on(self.election.leader())
    }

    /// See [`Election::watch`](crate::Election::watch).
    pub fn watch(&self) -> impl Iterator<Item = Result<Option<Claimant>>> + Send + use<> {
        iterate_stream(self.runtime, self.election.watch())
    }
}

fn iterate_stream<T>(
    runtime: BlockingRuntime,
    stream: BoxStream<'static, T>,
) -> impl Iterator<Item = T> + Send {
    let mut stream = stream.fuse();
    std::iter::from_fn(move || runtime.block_on(stream.next()))
}
