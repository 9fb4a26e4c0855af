//! A complete backend, with a `main` that runs the conformance suite on it.
//!
//! ```text
//! cargo run -p leasehold-conformance --example custom_backend
//! ```
//!
//! `Table` represents the store and its driver. The backend requires three features of it: a
//! transaction on one record, a counter and a clock.

use std::{
    collections::HashMap,
    process::ExitCode,
    sync::Arc,
    time::{Duration, Instant},
};

use leasehold_conformance::{Subject, Suite};
use leasehold_core::{
    Backend, Name, Result,
    backend::{Answer, Claim, async_trait, line::Line},
};
use parking_lot::Mutex;

/// The number of transactions between sweeps.
const SWEEP_INTERVAL: u64 = 4096;

/// The store.
struct Table {
    queues: HashMap<Name, Line>,
    /// The transaction counter. It is store-wide, so tickets keep increasing after a queue is
    /// deleted.
    revision: u64,
    /// The origin of the store's clock. Lease expiry must never depend on a client's clock.
    start_time: Instant,
}

/// One client of the store.
#[derive(Clone)]
struct TableBackend(Arc<Mutex<Table>>);

impl TableBackend {
    fn new() -> Self {
        Self(Arc::new(Mutex::new(Table {
            queues: HashMap::new(),
            revision: 0,
            start_time: Instant::now(),
        })))
    }

    /// Applies `operation` to the unexpired claims of `name` in one transaction. `operation`
    /// receives the store's time, and a ticket that is greater than every earlier ticket of `name`.
    fn update_queue<T>(
        &self,
        name: &Name,
        operation: impl FnOnce(&mut Line, Duration, u64) -> T,
    ) -> T {
        let mut table = self.0.lock();
        table.revision += 1;
        let (now, ticket) = (table.start_time.elapsed(), table.revision);

        let mut queue = table.queues.remove(name).unwrap_or_default();
        queue.expire(now);
        let result = operation(&mut queue, now, ticket);
        if !queue.entries.is_empty() {
            table.queues.insert(name.clone(), queue);
        }

        // The queues of crashed clients may never be accessed again, so they need a sweep.
        if table.revision.is_multiple_of(SWEEP_INTERVAL) {
            table.queues.retain(|_, queue| queue.ends() > Some(now));
        }
        result
    }
}

#[async_trait]
impl Backend for TableBackend {
    async fn acquire(&self, claim: &Claim) -> Result<Answer> {
        let enqueue = |queue: &mut Line, now, ticket| queue.acquire(claim, now, || ticket);
        Ok(self.update_queue(&claim.name, enqueue).into())
    }

    async fn renew(&self, claim: &Claim) -> Result<Answer> {
        let renew = |queue: &mut Line, now, _| queue.renew(claim, now);
        Ok(self.update_queue(&claim.name, renew).into())
    }

    async fn release(&self, claim: &Claim, linger: Duration) -> Result<bool> {
        let release = |queue: &mut Line, now, _| queue.release(claim.id, linger, now);
        Ok(self.update_queue(&claim.name, release))
    }
}

fn main() -> ExitCode {
    let subject = Subject::in_process("table", TableBackend::new);
    Suite::new().subject(subject).run()
}
