//! A backend that wraps another keeps its safety, and with `wrapped_backend` its optional methods.

use std::{sync::Arc, time::Duration};

use leasehold_core::{
    Backend, Builder, Locks, Memory, Result, Settings,
    backend::{Answer, Claim, Scheduling, async_trait},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::harness::ms;

/// Forwards the required methods, and reports `max_lease` as a store with a session timeout does.
struct Wrapper {
    store: Memory,
    max_lease: Arc<Mutex<Option<Duration>>>,
    exposes_store: bool,
}

impl Wrapper {
    fn new(store: Memory) -> Self {
        Self {
            store,
            max_lease: Arc::default(),
            exposes_store: false,
        }
    }

    fn limit_lease(&self, response: Answer) -> Answer {
        let max_lease = *self.max_lease.lock();
        Answer {
            max_lease,
            ..response
        }
    }
}

#[async_trait]
impl Backend for Wrapper {
    async fn acquire(&self, claim: &Claim) -> Result<Answer> {
        Ok(self.limit_lease(self.store.acquire(claim).await?))
    }

    async fn renew(&self, claim: &Claim) -> Result<Answer> {
        Ok(self.limit_lease(self.store.renew(claim).await?))
    }

    async fn release(&self, claim: &Claim, linger: Duration) -> Result<bool> {
        self.store.release(claim, linger).await
    }

    fn wrapped_backend(&self) -> Option<&dyn Backend> {
        self.exposes_store.then_some(&self.store)
    }

    fn scheduling(&self) -> Scheduling {
        Scheduling::Caller
    }
}

fn create_configured_store() -> Memory {
    let mut settings = Settings::default();
    (settings.ttl, settings.token_offset) = (ms(2000), 1_000_000);
    Memory::new().with_settings(settings)
}

#[tokio::test(start_paused = true)]
async fn max_lease_of_a_response_sets_the_deadline_and_the_renewal_interval() {
    let store = Memory::new();
    let wrapper = Wrapper {
        max_lease: Arc::new(Some(ms(400)).into()),
        ..Wrapper::new(store.clone())
    };
    let locks = Locks::builder(wrapper)
        .ttl(Duration::from_hours(24))
        .build();
    let guard = locks.lock("job").await.unwrap();
    sleep(ms(5000)).await;
    assert!(guard.is_held());
    store.set_available(false);
    let started_at = Instant::now();
    guard.lost().await;
    assert!(started_at.elapsed() < ms(400), "{:?}", started_at.elapsed());
}

#[tokio::test(start_paused = true)]
async fn token_offset_of_the_backend_applies_through_a_minimal_wrapper() {
    let locks = Locks::builder(Wrapper::new(create_configured_store())).build();
    assert_eq!(
        u64::from(locks.lock("job").await.unwrap().token()),
        1_000_256
    );
}

#[tokio::test(start_paused = true)]
async fn optional_methods_are_forwarded_through_pointers_and_wrapped_backend() {
    let wrapper: Box<dyn Backend> = Box::new(Wrapper {
        exposes_store: true,
        ..Wrapper::new(create_configured_store())
    });
    let locks = Builder::new(Arc::new(Arc::new(wrapper))).build();
    assert_eq!(locks.ttl(), ms(2000));
    assert!(locks.guarantees().can_list);
    let guard = locks.lock("job").await.unwrap();
    let removed_holders = locks.force_release("job").await.unwrap();
    assert_eq!(removed_holders[0].token, Some(guard.token()));
}

#[tokio::test(start_paused = true)]
async fn renewal_with_a_shorter_max_lease_moves_the_deadline_earlier() {
    let wrapper = Wrapper::new(Memory::new());
    let max_lease = Arc::clone(&wrapper.max_lease);
    let locks = Locks::builder(wrapper).ttl(ms(60_000)).build();
    let guard = locks.lock("job").await.unwrap();
    *max_lease.lock() = Some(ms(1000));
    sleep(ms(20_000)).await;
    assert!((ms(1)..ms(1000)).contains(&guard.valid_for()), "{guard:?}");
}
