//! Scale tests that would take minutes against a real server.

use futures_util::future::try_join_all;
use leasehold_core::{Locks, Memory};
use tokio::time::{sleep, timeout};

use crate::harness::{Network, TTL, ms};

fn create_clients<const N: usize>() -> [Locks; N] {
    let store = Memory::new();
    [(); N].map(|()| Locks::builder(store.clone()).ttl(TTL).build())
}

#[tokio::test(start_paused = true)]
async fn five_hundred_waiters_keep_their_order_for_several_ttls() {
    let [holder, waiter_clients @ ..] = create_clients::<4>();
    let first = holder.lock("job").await.unwrap();
    let mut waiters = Vec::new();
    for locks in waiter_clients.iter().cycle().take(500) {
        let request = locks.lock("job").fair();
        waiters.push(tokio::spawn(request.run(async |hold| hold.token())));
        sleep(ms(1)).await;
    }
    sleep(3 * TTL).await;
    let ticket = u64::from(first.token()) / 256;
    drop(first);
    let tokens = try_join_all(waiters).await.unwrap();
    let tickets = tokens
        .into_iter()
        .map(|token| u64::from(token.unwrap()) / 256);
    // A waiter that was enqueued a second time would have a higher ticket.
    assert!(tickets.eq(ticket + 1..=ticket + 500));
}

#[tokio::test(start_paused = true)]
async fn five_thousand_waiters_on_distinct_names_are_granted() {
    let [holder, locks] = create_clients();
    let generate_names = || (0..5000).map(|index| index.to_string());
    let guards = holder.lock_all(generate_names()).await.unwrap();
    let waiters =
        Vec::from_iter(generate_names().map(|name| tokio::spawn(locks.lock(name).into_future())));
    sleep(TTL).await;
    assert!(!waiters.iter().any(|waiter| waiter.is_finished()));
    guards.release().await.unwrap();
    let granted = timeout(ms(10), try_join_all(waiters)).await.unwrap();
    assert!(
        granted
            .unwrap()
            .into_iter()
            .all(|guard| guard.unwrap().is_held())
    );
}

#[tokio::test(start_paused = true)]
async fn lock_all_in_opposite_orders_does_not_deadlock() {
    let network = Network::default();
    let run_rounds = async |names: [&str; 2]| {
        let (locks, _) = network.create_client();
        for _ in 0..500 {
            locks.lock_all(names).run(|_| sleep(ms(1))).await.unwrap();
        }
    };
    let both_clients = async { tokio::join!(run_rounds(["x", "y"]), run_rounds(["y", "x"])) };
    timeout(10 * TTL, both_clients).await.unwrap();
}

#[test]
fn releasing_a_hundred_thousand_names_frees_their_memory() {
    const NAME_COUNT: i64 = 100_000;
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().unwrap();
    let [locks] = create_clients();
    let acquire_token = || runtime.block_on(locks.lock("first").run(async |hold| hold.token()));
    let first = acquire_token().unwrap();
    // `measure` counts only the allocations of this thread, which runs both the client and the store.
    let allocations = allocation_counter::measure(|| {
        runtime.block_on(async {
            let mut guards = Vec::new();
            for index in 0..NAME_COUNT {
                guards.push(locks.lock(index.to_string()).await.unwrap());
            }
            for guard in guards {
                guard.release().await.unwrap();
            }
            sleep(TTL).await;
        });
    });
    assert!(
        allocations.bytes_max > 100 * NAME_COUNT.unsigned_abs(),
        "{allocations:?}"
    );
    assert!(
        allocations.bytes_current < 3 * NAME_COUNT,
        "{allocations:?}"
    );
    assert!(acquire_token().unwrap() > first);
}
