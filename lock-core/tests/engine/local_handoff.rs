//! The tasks of one client hand off a lock locally, for at most one time slice.

use futures_util::future::join_all;
use leasehold_core::{Locks, Token};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::harness::{Delivery, Network, Operation, TTL, ms};

async fn hold_lock(locks: &Locks, hold_ms: u64) -> Token {
    let work = async |hold: leasehold_core::Hold| {
        if hold_ms > 0 {
            sleep(ms(hold_ms)).await;
        }
        hold.token()
    };
    locks.lock("job").run(work).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn six_hundred_tasks_are_granted_in_order_with_three_claims() {
    let (locks, transport) = Network::default().create_client();
    let tasks = (0..600).map(|_| {
        let locks = locks.clone();
        tokio::spawn(async move { hold_lock(&locks, 0).await })
    });
    let tokens = Vec::from_iter(join_all(tasks).await.into_iter().map(Result::unwrap));
    assert!(tokens.is_sorted_by(|earlier, later| earlier < later));
    assert_eq!(
        (
            transport.get_requests(Operation::Acquire).len(),
            transport.get_requests(Operation::Release).len()
        ),
        (3, 3)
    );
}

#[tokio::test(start_paused = true)]
async fn other_client_is_granted_after_one_time_slice() {
    let network = Network::default();
    let (busy_client, other_client) = (network.create_client().0, network.create_client().0);
    let (tokens, token) = tokio::join!(
        join_all((0..20).map(|_| hold_lock(&busy_client, 10))),
        async {
            sleep(ms(5)).await;
            hold_lock(&other_client, 0).await
        }
    );
    assert_eq!(tokens.iter().filter(|earlier| **earlier < token).count(), 3);
}

#[tokio::test(start_paused = true)]
async fn reacquire_loop_does_not_starve_another_client() {
    let network = Network::default();
    let (looping_client, other_client) = (network.create_client().0, network.create_client().0);
    let lock_loop = async {
        loop {
            let _guard = looping_client.lock("job").await.unwrap();
            sleep(ms(1)).await;
        }
    };
    tokio::select! {
        biased;
        () = lock_loop => {}
        result = other_client.lock("job").timeout(ms(40)) => assert!(result.unwrap().is_held()),
    }
}

#[tokio::test(start_paused = true)]
async fn client_keeps_its_queue_entry_when_its_first_task_times_out() {
    let network = Network::default();
    let (locks, other_client) = (network.create_client().0, network.create_client().0);
    let first = network.create_client().0.lock("job").await.unwrap();
    let (timed_out, local_token, remote_token, ()) = tokio::join!(
        locks.lock("job").timeout(ms(50)),
        hold_lock(&locks, 0),
        async {
            sleep(ms(10)).await;
            hold_lock(&other_client, 0).await
        },
        async {
            sleep(ms(100)).await;
            drop(first);
        }
    );
    assert!(timed_out.is_err() && local_token < remote_token);
}

#[tokio::test(start_paused = true)]
async fn downgrade_ends_the_time_slice() {
    let network = Network::default();
    let (locks, _) = network.create_client();
    let mut writer = locks.lock("job").await.unwrap();
    let reader = tokio::spawn(network.create_client().0.read("job").into_future());
    let next_writer = tokio::spawn(locks.lock("job").into_future());
    sleep(ms(3)).await;
    writer.downgrade().await.unwrap();
    let reader = reader.await.unwrap().unwrap();
    drop(writer);
    sleep(TTL).await;
    assert!(!next_writer.is_finished());
    drop(reader);
    assert!(next_writer.await.unwrap().unwrap().is_held());
}

#[tokio::test(start_paused = true)]
async fn linger_ends_the_time_slice() {
    let (locks, _) = Network::default().create_client();
    let guard = locks.lock("job").await.unwrap();
    let next = tokio::spawn(locks.lock("job").into_future());
    sleep(ms(1)).await;
    let receipt = guard.detach(10 * TTL).await.unwrap();
    sleep(2 * TTL).await;
    assert!(!next.is_finished());
    assert!(locks.release(&receipt).await.unwrap());
    let next = next.await.unwrap().unwrap();
    assert!(!locks.release(&receipt).await.unwrap() && next.is_held());
}

#[tokio::test(start_paused = true)]
async fn undropped_lost_guard_neither_blocks_nor_releases_the_next_hold() {
    let network = Network::default();
    let (locks, _) = network.create_client();
    let lost_guard = locks.lock("job").await.unwrap();
    network.store.expire("job");
    let new_guard = timeout(TTL, locks.lock("job")).await.unwrap().unwrap();
    assert!(!lost_guard.is_held() && new_guard.token() > lost_guard.token());
    drop(lost_guard);
    sleep(2 * TTL).await;
    assert!(new_guard.is_held());
}

#[tokio::test(start_paused = true)]
async fn request_waits_for_the_pending_release_of_its_own_client() {
    let (locks, transport) = Network::default().create_client();
    transport.set_policy(|operation| {
        if operation == Operation::Release {
            Delivery::with_latency(ms(500))
        } else {
            Delivery::NORMAL
        }
    });
    drop(locks.lock("job").await.unwrap());
    drop(
        locks
            .try_lock("job")
            .await
            .unwrap()
            .expect("try_lock must succeed after an exclusive guard is dropped"),
    );
    drop(
        locks
            .read("job")
            .try_acquire()
            .await
            .unwrap()
            .expect("a read must succeed after an exclusive guard is dropped"),
    );
    drop(
        locks
            .try_lock("job")
            .await
            .unwrap()
            .expect("try_lock must succeed after a read guard is dropped"),
    );
    assert!(locks.inspect("job").await.unwrap().holders.is_empty());
}

#[tokio::test(start_paused = true)]
async fn fair_requests_are_granted_in_fifo_order() {
    let (locks, _) = Network::default().create_client();
    let grant_order = &Mutex::new(Vec::new());
    let run_request = |index| {
        locks
            .lock("job")
            .fair()
            .run(async move |_| grant_order.lock().push(index))
    };
    join_all((0..25).map(run_request)).await;
    assert_eq!(*grant_order.lock(), Vec::from_iter(0..25));
}

/// Two concurrent acquires of one claim would create two ZooKeeper nodes, and the release would
/// delete only one.
#[tokio::test(start_paused = true)]
async fn next_task_awaits_the_in_flight_acquire_of_a_cancelled_task() {
    for fails in [false, true] {
        let (locks, transport) = Network::default().create_client();
        transport.set_next_delivery(
            Operation::Acquire,
            Delivery {
                fails,
                ..Delivery::with_latency(ms(500))
            },
        );
        let (first, next) = tokio::join!(biased; tokio::time::timeout(ms(10), locks.lock("job")), locks.lock("job"));
        assert!(first.is_err() && next.unwrap().is_held());
        let acquire_requests = transport.get_requests(Operation::Acquire);
        assert_eq!(acquire_requests.len(), 1 + usize::from(fails));
        assert!(
            acquire_requests
                .windows(2)
                .all(|pair| pair[1].sent_at >= pair[0].sent_at + ms(500))
        );
    }
}
