//! A future that is dropped at any await point leaves no orphaned claim.

use leasehold_core::{Guarantees, Locks, backend::Waking};
use tokio::time::{sleep, timeout};

use crate::harness::{Delivery, Network, Operation, TTL, cancel_after_polls, ms};

/// Cancels `scenario` at each of its await points, with and without polling, contention and the
/// loss of the first acquire response.
async fn assert_cancel_safe(scenario: impl AsyncFn(&Locks)) {
    let mut cancellation_count = 0;
    for variant in 0..16 {
        let [is_polled, is_contended, drops_response, drop_immediately] =
            [1, 2, 4, 8].map(|bit| variant & bit != 0);
        for max_polls in 0.. {
            let network = Network::default();
            let notification_mode = if is_polled {
                Waking::Polled
            } else {
                Waking::Pushed
            };
            let (locks, transport) =
                network.create_client_with(notification_mode, Guarantees::default());
            if is_contended {
                let competing_guard = network.create_client().0.lock("y").await.unwrap();
                tokio::spawn(async move {
                    sleep(ms(20)).await;
                    drop(competing_guard);
                });
            }
            if drops_response {
                transport.set_next_delivery(Operation::Acquire, Delivery::RESPONSE_LOST);
            }
            let is_finished = cancel_after_polls(scenario(&locks), max_polls, drop_immediately)
                .await
                .is_some();

            sleep(ms(60)).await;
            assert!(
                network.is_empty().await,
                "variant {variant} left a claim when dropped at poll {max_polls}"
            );
            let renewal_count = transport.get_requests(Operation::Renew).len();
            sleep(2 * TTL).await;
            assert_eq!(
                transport.get_requests(Operation::Renew).len(),
                renewal_count,
                "variant {variant} renews an orphan when dropped at poll {max_polls}"
            );
            assert!(
                locks
                    .lock_all(["x", "y"])
                    .try_acquire()
                    .await
                    .unwrap()
                    .is_some()
            );
            if is_finished {
                break;
            }
            cancellation_count += 1;
        }
    }
    assert!(
        cancellation_count >= 32,
        "only {cancellation_count} await points were tested"
    );
}

#[tokio::test(start_paused = true)]
async fn lock_and_release_are_cancel_safe() {
    assert_cancel_safe(async |locks| locks.lock("y").await.unwrap().release().await.unwrap()).await;
}

#[tokio::test(start_paused = true)]
async fn try_lock_is_cancel_safe() {
    assert_cancel_safe(async |locks| drop(locks.try_lock("y").await.unwrap())).await;
}

#[tokio::test(start_paused = true)]
async fn local_handoff_is_cancel_safe() {
    assert_cancel_safe(async |locks| {
        let run_locked = async || locks.lock("y").run(|_| sleep(ms(1))).await.unwrap();
        tokio::join!(run_locked(), run_locked(), run_locked());
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn downgrade_is_cancel_safe() {
    assert_cancel_safe(async |locks| locks.lock("y").await.unwrap().downgrade().await.unwrap())
        .await;
}

#[tokio::test(start_paused = true)]
async fn lock_all_is_cancel_safe() {
    assert_cancel_safe(async |locks| {
        locks
            .lock_all(["x", "y", "z"])
            .run(|_| sleep(ms(1)))
            .await
            .unwrap()
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn reentrant_locks_are_cancel_safe() {
    assert_cancel_safe(async |locks| {
        let owner = locks.owner();
        let _outer = owner.lock("y").await.unwrap();
        owner.lock("y").run(|_| sleep(ms(1))).await.unwrap();
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn once_is_cancel_safe() {
    assert_cancel_safe(async |locks| {
        assert_eq!(
            locks
                .once("y", ms(10), async |_| Ok::<_, ()>(1))
                .await
                .unwrap(),
            Ok(Some(1))
        );
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn release_is_not_sent_before_its_slow_acquire_completes() {
    let network = Network::default();
    let (locks, transport) = network.create_client();
    transport.set_next_delivery(Operation::Acquire, Delivery::with_latency(ms(400)));
    assert!(timeout(ms(1), locks.lock("job")).await.is_err());
    sleep(ms(410)).await;
    assert!(network.is_empty().await);
}

#[tokio::test(start_paused = true)]
async fn timed_out_min_hold_request_does_not_linger() {
    let network = Network::default();
    let (locks, _) = network.create_client();
    let _competing_guard = network.create_client().0.lock("y").await.unwrap();
    assert!(
        locks
            .lock_all(["x", "y"])
            .min_hold(100 * TTL)
            .timeout(ms(50))
            .await
            .is_err()
    );
    assert!(locks.inspect("x").await.unwrap().holders.is_empty());
}
