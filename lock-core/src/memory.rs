//! An in-process store, for tests.

use std::{collections::BTreeMap, fmt, ops::Bound, sync::Arc, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use crate::{
    backend::{
        Answer, Backend, Claim, Guarantees, Page, Place, Scheduling, Standing, WakeUps, Waking,
        async_trait, line::Line,
    },
    error::{Error, Result},
    name::Name,
    settings::Settings,
};

const PAGE_SIZE: usize = 1000;

/// The test double: a store that follows tokio's paused clock and fails on demand.
///
/// Clones share one store, so each can be the backend of one client. Its renewals run on the
/// caller's runtime, so a hold expires if that runtime is blocked for a ttl.
///
/// ```
/// # use leasehold_core::{ErrorKind, Locks, Memory};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() {
/// let store = Memory::new();
/// let locks = Locks::builder(store.clone()).build();
/// let result = locks.lock("job").run(async |_| {
///     store.set_available(false);
///     std::future::pending::<()>().await
/// });
/// assert_eq!(result.await.unwrap_err().kind(), ErrorKind::Lost);
/// # }
/// ```
#[derive(Clone, Default)]
pub struct Memory {
    store: Arc<Mutex<Store>>,
    settings: Settings,
}

#[derive(Default)]
struct Store {
    queues: BTreeMap<Name, Line>,
    last_ticket: u64,
    /// Read at first use, because the store may be created outside the runtime that a test pauses.
    epoch: Option<Instant>,
    /// The number of queues above which the expired ones are swept.
    sweep_threshold: usize,
    notifiers: Vec<WakeUps>,
    is_unavailable: bool,
}

impl Memory {
    /// Creates an empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the [settings](Backend::settings) of this handle to the store.
    #[must_use]
    pub fn with_settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Expires the leases of the holders of `name`. Their holds are lost, and then the next waiter
    /// is granted.
    pub fn expire(&self, name: &str) {
        let Ok(name) = Name::new(name) else { return };
        let mut store = self.store.lock();
        let notifiers = store.notifiers.clone();
        store.update_queue(&name, |queue, _, _| {
            let holder_count = queue.holding().len();
            for entry in queue.entries.drain(..holder_count) {
                (notifiers.iter()).for_each(|notifier| notifier.gone(entry.id));
            }
        });
    }

    /// Starts or ends an outage, in which every request fails as `Unavailable` and leases expire.
    pub fn set_available(&self, available: bool) {
        self.store.lock().is_unavailable = !available;
    }

    fn lock_store(&self) -> Result<MutexGuard<'_, Store>> {
        let store = self.store.lock();
        if store.is_unavailable {
            return Err(Error::unavailable(
                "the memory store has been set unavailable",
            ));
        }
        Ok(store)
    }

    fn build_response(&self, status: Standing) -> Answer {
        Answer {
            token_offset: self.settings.token_offset,
            ..status.into()
        }
    }
}

impl Store {
    /// Calls `update` with the queue of `name`, the time and the last ticket. Notifies the waiters
    /// that hold as a result.
    fn update_queue<T>(
        &mut self,
        name: &Name,
        update: impl FnOnce(&mut Line, Duration, &mut u64) -> T,
    ) -> T {
        let now = self.epoch.get_or_insert_with(Instant::now).elapsed();
        let queue = self.queues.entry(name.clone()).or_default();
        let last_holder_ticket = queue.holding().last().map_or(0, |entry| entry.ticket);
        let waiter_tickets = last_holder_ticket + 1..=self.last_ticket;
        queue.expire(now);
        let output = update(queue, now, &mut self.last_ticket);
        for entry in queue.holding() {
            if waiter_tickets.contains(&entry.ticket) {
                (self.notifiers.iter())
                    .for_each(|notifier| notifier.granted(entry.id, entry.ticket));
            }
        }
        if queue.entries.is_empty() {
            self.queues.remove(name);
        }
        if self.queues.len() > self.sweep_threshold {
            self.queues.retain(|_, queue| queue.ends() > Some(now));
            self.sweep_threshold = 2 * self.queues.len();
        }
        output
    }

    fn read_entries(&mut self, name: &Name) -> Vec<Place> {
        self.update_queue(name, |queue, now, _| queue.places(now))
    }
}

#[async_trait]
impl Backend for Memory {
    async fn acquire(&self, claim: &Claim) -> Result<Answer> {
        let enqueue_claim = |queue: &mut Line, now, last_ticket: &mut u64| {
            queue.acquire(claim, now, || {
                *last_ticket += 1;
                *last_ticket
            })
        };
        let status = self.lock_store()?.update_queue(&claim.name, enqueue_claim);
        Ok(self.build_response(status))
    }

    async fn renew(&self, claim: &Claim) -> Result<Answer> {
        let mut store = self.lock_store()?;
        let status = store.update_queue(&claim.name, |queue, now, _| queue.renew(claim, now));
        Ok(self.build_response(status))
    }

    async fn release(&self, claim: &Claim, linger: Duration) -> Result<bool> {
        let mut store = self.lock_store()?;
        let was_stored = store.update_queue(&claim.name, |queue, now, _| {
            queue.release(claim.id, linger, now)
        });
        if !linger.is_zero()
            && let Some(queue) = store.queues.get(&claim.name)
        {
            for waiter in &queue.entries[queue.holding().len()..] {
                (store.notifiers.iter()).for_each(|notifier| notifier.look(waiter.id));
            }
        }
        Ok(was_stored)
    }

    fn attach(&self, notifier: WakeUps) -> Waking {
        let mut store = self.store.lock();
        store.notifiers.retain(|notifier| !notifier.is_detached());
        store.notifiers.push(notifier);
        Waking::Pushed
    }

    async fn inspect(&self, name: &Name) -> Result<Vec<Place>> {
        Ok(self.lock_store()?.read_entries(name))
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        let mut store = self.lock_store()?;
        let start = cursor.map_or(Bound::Included(prefix), Bound::Excluded);
        let names: Vec<_> = (store.queues.range::<str, _>((start, Bound::Unbounded)))
            .map(|(name, _)| name.clone())
            .take_while(|name| name.starts_with(prefix))
            .take(PAGE_SIZE)
            .collect();
        Ok(Page {
            next: names.get(PAGE_SIZE - 1).map(Name::to_string),
            lines: (names
                .iter()
                .map(|name| (name.clone(), store.read_entries(name))))
            .collect(),
        })
    }

    async fn ready(&self) -> Result<()> {
        self.lock_store().map(drop)
    }

    fn guarantees(&self) -> Guarantees {
        Guarantees {
            store: "the memory store".to_owned(),
            can_list: true,
            ..Guarantees::default()
        }
    }

    fn settings(&self) -> Settings {
        self.settings.clone()
    }

    fn scheduling(&self) -> Scheduling {
        Scheduling::Caller
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").finish_non_exhaustive()
    }
}
