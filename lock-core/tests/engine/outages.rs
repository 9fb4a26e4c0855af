//! Errors distinguish an outage from contention, and requests are retried during a short outage.

use futures_util::future::join_all;
use leasehold_core::{Error, ErrorKind, Guarantees, backend::Waking};
use tokio::time::{Instant, sleep, timeout};

use crate::harness::{Delivery, Network, Operation, TTL, get_error_kind, ms};

#[tokio::test(start_paused = true)]
async fn every_task_in_a_local_queue_gets_the_error_kind_of_the_cause() {
    // A request that times out on a responsive store also awaits its release.
    for (delivery, expected, expected_duration) in [
        (Delivery::NORMAL, ErrorKind::TimedOut, ms(2002)),
        (Delivery::REJECTED, ErrorKind::Unavailable, ms(2000)),
        (Delivery::UNRESPONSIVE, ErrorKind::Unavailable, ms(2000)),
    ] {
        let network = Network::default();
        let _competing_guard = network.create_client().0.lock("job").await.unwrap();
        let (locks, transport) = network.create_client();
        transport.set_policy(move |_| delivery);
        let start = Instant::now();
        let results = join_all(
            [2000, 500, 2000]
                .map(|timeout_ms| locks.lock("job").timeout(ms(timeout_ms)).into_future()),
        )
        .await;
        assert_eq!(
            Vec::from_iter(results.into_iter().map(get_error_kind)),
            [expected; 3]
        );
        assert_eq!(start.elapsed(), expected_duration);
    }
}

#[tokio::test(start_paused = true)]
async fn outage_that_starts_during_the_wait_is_unavailable() {
    for delivery in [Delivery::REJECTED, Delivery::UNRESPONSIVE] {
        let network = Network::default();
        let _competing_guard = network.create_client().0.lock("job").await.unwrap();
        let (locks, transport) = network.create_client();
        let (result, ()) = tokio::join!(locks.lock("job").timeout(2 * TTL - ms(500)), async {
            sleep(ms(100)).await;
            transport.set_policy(move |_| delivery);
        });
        assert_eq!(get_error_kind(result), ErrorKind::Unavailable);
    }
}

#[tokio::test(start_paused = true)]
async fn requests_without_a_timeout_fail_together_after_ttl_plus_grace() {
    let volatile_guarantees = Guarantees {
        grace: Some(2 * TTL),
        ..Guarantees::default()
    };
    let (locks, transport) =
        Network::default().create_client_with(Waking::Pushed, volatile_guarantees);
    transport.set_policy(|_| Delivery::REJECTED);
    let start = Instant::now();
    for result in join_all((0..100).map(|_| locks.lock("job").into_future())).await {
        assert!(
            result
                .unwrap_err()
                .to_string()
                .contains("injected network failure")
        );
    }
    assert!(
        (3 * TTL..3 * TTL + ms(300)).contains(&start.elapsed()),
        "{:?}",
        start.elapsed()
    );
}

#[tokio::test(start_paused = true)]
async fn campaign_retries_during_an_outage_of_any_duration() {
    let (locks, transport) = Network::default().create_client();
    transport.set_policy(|_| Delivery::REJECTED);
    let election = locks.election("primary");
    let (leader_guard, ()) = tokio::join!(election.campaign("me"), async {
        sleep(50 * TTL).await;
        transport.set_policy(|_| Delivery::NORMAL);
    });
    assert!(leader_guard.unwrap().is_held());
}

#[tokio::test(start_paused = true)]
async fn try_lock_behind_a_local_waiter_is_unavailable_during_an_outage() {
    let (locks, transport) = Network::default().create_client();
    transport.set_policy(|_| Delivery::REJECTED);
    let (_, try_result) = tokio::join!(locks.lock("job"), locks.try_lock("job"));
    assert_eq!(get_error_kind(try_result), ErrorKind::Unavailable);
    assert_eq!(
        get_error_kind(locks.lock("job").timeout(ms(0)).await),
        ErrorKind::Unavailable
    );
}

#[tokio::test(start_paused = true)]
async fn lost_responses_cause_no_duplicate_claim_or_error() {
    let network = Network::default();
    let (locks, transport) = network.create_client();
    transport.set_next_delivery(Operation::Acquire, Delivery::RESPONSE_LOST);
    let guard = locks.try_lock("job").await.unwrap().unwrap();
    assert_eq!(
        (
            network.inspect_queue("job").await.len(),
            transport.get_requests(Operation::Acquire).len()
        ),
        (1, 2)
    );
    transport.set_next_delivery(Operation::Release, Delivery::RESPONSE_LOST);
    guard.release().await.unwrap();
    assert_eq!(transport.get_requests(Operation::Release).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn failed_release_does_not_replace_the_result_of_run() {
    let (locks, transport) = Network::default().create_client();
    let work = async |_| {
        transport.set_policy(|_| Delivery::REJECTED);
        7
    };
    assert_eq!(locks.lock("job").run(work).await.unwrap(), 7);
}

#[tokio::test(start_paused = true)]
async fn close_ends_holds_and_waits_and_times_out_on_an_unresponsive_store() {
    let network = Network::default();
    let _competing_guard = network.create_client().0.lock("remote").await.unwrap();
    let (locks, transport) = network.create_client();
    let guard = locks.lock("local").await.unwrap();
    let waiters =
        ["local", "remote", "remote"].map(|name| tokio::spawn(locks.lock(name).into_future()));
    sleep(ms(10)).await;
    transport.set_policy(|_| Delivery::UNRESPONSIVE);
    let start = Instant::now();
    locks.close().await;
    assert_eq!(start.elapsed(), ms(2000));
    assert!(!guard.is_held());
    for waiter in waiters {
        assert!(waiter.is_finished());
        assert!(
            waiter
                .await
                .unwrap()
                .unwrap_err()
                .to_string()
                .contains("closed")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn zero_timeout_makes_one_attempt_regardless_of_earlier_failures() {
    let (locks, transport) = Network::default().create_client();
    let _lost_guard = locks.lock("job").await.unwrap();
    transport.set_policy(|_| Delivery::REJECTED);
    assert_eq!(
        get_error_kind(locks.lock("job").await),
        ErrorKind::Unavailable
    );
    transport.set_policy(|_| Delivery::NORMAL);
    sleep(2 * TTL).await;
    assert!(locks.lock("job").timeout(ms(0)).await.is_ok());
}

/// The heartbeat may detect the expiry before the waiter does, so `phase_ms` varies the start time
/// relative to the heartbeat tick.
#[tokio::test(start_paused = true)]
async fn claim_expiry_on_an_unresponsive_store_is_unavailable() {
    for phase_ms in (0..200).step_by(20) {
        let network = Network::default();
        let _competing_guard = network.create_client().0.lock("taken").await.unwrap();
        let (locks, transport) = network.create_client();
        let _renewed_guard = locks.lock("held").await.unwrap();
        sleep(ms(phase_ms)).await;
        let (queued_result, enqueue_result, single_attempt) = tokio::join!(
            locks.lock("taken").timeout(TTL + ms(100)),
            async {
                sleep(ms(5)).await;
                transport.set_policy(|_| Delivery::UNRESPONSIVE);
                locks.lock("free").timeout(TTL + ms(100)).await
            },
            async {
                sleep(ms(200)).await;
                timeout(TTL + ms(110), locks.lock("other").timeout(ms(0))).await
            }
        );
        assert_eq!(
            [queued_result, enqueue_result, single_attempt.unwrap()].map(get_error_kind),
            [ErrorKind::Unavailable; 3],
            "phase_ms={phase_ms}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn process_stall_during_a_request_is_not_an_outage() {
    let (locks, _) = Network::default().create_client();
    let (guard, ()) = tokio::join!(biased; locks.lock("job"), tokio::time::advance(10 * TTL));
    assert!(guard.unwrap().is_held());
}

#[tokio::test(start_paused = true)]
async fn lock_all_awaits_the_response_for_a_free_name_after_its_timeout() {
    let network = Network::default();
    let competing_guard = network.create_client().0.lock("x").await.unwrap();
    let (locks, transport) = network.create_client();
    let (result, ()) = tokio::join!(locks.lock_all(["x", "y"]).timeout(ms(500)), async {
        sleep(ms(480)).await;
        transport.set_next_delivery(Operation::Acquire, Delivery::with_latency(ms(40)));
        drop(competing_guard);
    });
    assert!(result.unwrap().is_held());
}

/// A retry loop that never yields would prevent its runtime from shutting down.
#[tokio::test(start_paused = true)]
async fn retry_loop_on_a_closed_client_yields_to_other_tasks() {
    let (locks, _) = Network::default().create_client();
    locks.close().await;
    let other_task = tokio::spawn(async {});
    for _ in 0..1000 {
        assert_eq!(
            get_error_kind(locks.lock("job").await),
            ErrorKind::Unavailable
        );
    }
    assert!(other_task.is_finished());
}

#[tokio::test(start_paused = true)]
async fn once_timeout_covers_releasing_the_completion_record_probe() {
    let (locks, transport) = Network::default().create_client();
    transport.set_policy(|operation| match operation {
        Operation::Release => Delivery::UNRESPONSIVE,
        _ => Delivery::NORMAL,
    });
    let start = Instant::now();
    let once = (locks.lock("job").timeout(ms(500))).once(TTL, async |_| Ok::<_, ()>(()));
    assert_eq!(once.await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert!(start.elapsed() < ms(1100), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn claim_that_was_not_enqueued_is_retried_with_a_new_id() {
    let (locks, transport) = Network::default().create_client();
    transport.set_next_error(Error::unplaced("no quorum"));
    transport.set_next_delivery(Operation::Acquire, Delivery::REJECTED);
    assert!(locks.try_lock("job").await.unwrap().is_some());
    let acquire_requests = transport.get_requests(Operation::Acquire);
    assert_ne!(acquire_requests[0].ids, acquire_requests[1].ids);
}
