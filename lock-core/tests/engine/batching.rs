//! Concurrent requests are batched, and a stalled request does not block the others.

use futures_util::{FutureExt, future::try_join_all};
use leasehold_core::{Guarantees, Guard, Locks, backend::Waking};
use tokio::time::{Instant, sleep, timeout};

use crate::harness::{Delivery, Network, Operation, TTL, Transport, ms};

async fn acquire_locks(locks: &Locks, lock_count: usize) -> Vec<Guard> {
    let tasks =
        (0..lock_count).map(|index| tokio::spawn(locks.lock(format!("job/{index}")).into_future()));
    try_join_all(tasks)
        .await
        .unwrap()
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

fn get_batch_sizes(transport: &Transport, operation: Operation) -> Vec<usize> {
    transport
        .get_requests(operation)
        .iter()
        .map(|request| request.ids.len())
        .collect()
}

#[tokio::test(start_paused = true)]
async fn requests_behind_an_in_flight_request_are_sent_in_full_batches() {
    let (locks, transport) = Network::default().create_client();
    let guards = acquire_locks(&locks, 300).await;
    assert_eq!(
        get_batch_sizes(&transport, Operation::Acquire),
        [1, 128, 128, 43]
    );
    sleep(TTL / 3).await;
    assert_eq!(
        get_batch_sizes(&transport, Operation::Renew)
            .iter()
            .sum::<usize>(),
        300
    );
    assert!(get_batch_sizes(&transport, Operation::Renew).len() <= 4);
    drop(guards);
    locks.close().await;
    assert_eq!(
        get_batch_sizes(&transport, Operation::Release),
        [1, 128, 128, 43]
    );
}

#[tokio::test(start_paused = true)]
async fn stalled_request_or_unpolled_future_does_not_block_other_requests() {
    let (locks, transport) = Network::default().create_client();
    transport.set_next_delivery(Operation::Acquire, Delivery::UNRESPONSIVE);
    let mut unpolled = locks.lock("stalled").into_future();
    assert!((&mut unpolled).now_or_never().is_none());
    timeout(ms(200), acquire_locks(&locks, 10)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn acquire_backlog_does_not_block_the_heartbeat() {
    let (locks, transport) = Network::default().create_client();
    let guard = locks.lock("held").await.unwrap();
    transport.set_policy(|operation| {
        if operation == Operation::Acquire {
            Delivery::UNRESPONSIVE
        } else {
            Delivery::NORMAL
        }
    });
    assert!(
        timeout(TTL - ms(10), acquire_locks(&locks, 3000))
            .await
            .is_err()
    );
    sleep(2 * TTL).await;
    assert!(guard.is_held());
}

#[tokio::test(start_paused = true)]
async fn polling_client_batches_the_polls_of_all_waiters() {
    let network = Network::default();
    let guards = acquire_locks(&network.create_client().0, 100).await;
    let (locks, transport) = network.create_client_with(Waking::Polled, Guarantees::default());
    let waiters = tokio::spawn(async move { acquire_locks(&locks, 100).await });
    sleep(TTL).await;
    let initial_poll_count = transport.get_requests(Operation::Poll).len();
    sleep(ms(1000)).await;
    let poll_count = transport.get_requests(Operation::Poll).len() - initial_poll_count;
    assert!(
        (10..=40).contains(&poll_count),
        "{poll_count} polls per second"
    );
    drop(guards);
    timeout(ms(100), waiters).await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn lock_all_acquires_free_names_in_at_most_six_requests() {
    let (locks, transport) = Network::default().create_client();
    let guards = locks
        .lock_all((0..200).map(|index| index.to_string()))
        .await
        .unwrap();
    assert_eq!(guards.iter().len(), 200);
    assert!(
        transport.get_requests(Operation::Acquire).len() <= 6,
        "{:?}",
        get_batch_sizes(&transport, Operation::Acquire)
    );
}

#[tokio::test(start_paused = true)]
async fn stalled_request_delays_later_requests_only_once() {
    let (locks, transport) = Network::default().create_client();
    transport.set_next_delivery(Operation::Acquire, Delivery::UNRESPONSIVE);
    let _stalled = tokio::spawn(locks.lock("stalled").into_future());
    sleep(ms(1)).await;
    let sequential_requests = async {
        for _ in 0..10 {
            locks.lock("job").run(async |_| {}).await.unwrap();
        }
    };
    timeout(ms(200), sequential_requests).await.unwrap();
}

/// Retrying renewals that are merely queued at the store would grow its backlog until every
/// response missed the deadline.
#[tokio::test(start_paused = true)]
async fn slow_store_is_not_overloaded_by_renewal_retries() {
    for batch_latency in [TTL / 20, TTL / 12, TTL / 9] {
        let (locks, transport) = Network::default().create_client();
        let guards = acquire_locks(&locks, 300).await;
        let mut busy_until = Instant::now();
        transport.set_policy(move |operation| {
            if operation != Operation::Renew {
                return Delivery::NORMAL;
            }
            busy_until = busy_until.max(Instant::now()) + batch_latency;
            Delivery::with_latency(busy_until - Instant::now())
        });
        sleep(10 * TTL).await;
        let lost_count = guards.iter().filter(|guard| !guard.is_held()).count();
        assert_eq!(
            lost_count, 0,
            "holds were lost at {batch_latency:?} per batch"
        );
    }
}

/// The next task in a local queue repeats an acquire that may still be waiting for its batch.
#[tokio::test(start_paused = true)]
async fn batch_contains_no_duplicate_claim() {
    let (locks, transport) = Network::default().create_client();
    transport.set_next_delivery(Operation::Acquire, Delivery::with_latency(ms(50)));
    let (_, cancelled, next) = tokio::join!(
        biased;
        locks.lock("slow"),
        timeout(ms(10), locks.lock("job")),
        locks.lock("job")
    );
    assert!(cancelled.is_err() && next.unwrap().is_held());
    assert_eq!(get_batch_sizes(&transport, Operation::Acquire), [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn large_batch_with_disjoint_names_is_pipelined() {
    let (locks, transport) = Network::default().create_client();
    transport.set_next_delivery(Operation::Acquire, Delivery::with_latency(ms(90)));
    let _slow_request = tokio::spawn(locks.lock("slow").into_future());
    sleep(ms(1)).await;
    timeout(ms(20), acquire_locks(&locks, 40)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn batch_is_not_pipelined_past_a_request_for_the_same_name() {
    let (locks, transport) = Network::default().create_client();
    transport.set_next_delivery(Operation::Acquire, Delivery::with_latency(ms(90)));
    let first = tokio::spawn(locks.lock("job/39").fair().into_future());
    sleep(ms(1)).await;
    let _batch_task = tokio::spawn(async move { acquire_locks(&locks, 40).await });
    sleep(ms(50)).await;
    assert_eq!(get_batch_sizes(&transport, Operation::Acquire), [1]);
    assert!(first.await.unwrap().unwrap().is_held());
}
