//! A hold ends on the client before the store can grant the lock to another claim.

use leasehold_core::{ErrorKind, Guarantees, backend::Waking};
use tokio::time::{Instant, sleep};

use crate::harness::{Delivery, Network, Operation, TTL, get_error_kind, ms};

#[tokio::test(start_paused = true)]
async fn deadline_is_measured_from_the_request_send_time() {
    let (locks, transport) = Network::default().create_client();
    transport.set_next_delivery(
        Operation::Acquire,
        Delivery {
            request_delay: Some(ms(0)),
            response_delay: ms(700),
            fails: false,
        },
    );
    let guard = locks.lock("job").await.unwrap();
    assert_eq!(guard.valid_for(), TTL - ms(700) - ms(62));
}

#[tokio::test(start_paused = true)]
async fn backend_can_backdate_the_lease_start() {
    sleep(TTL).await;
    let (locks, transport) = Network::default().create_client();
    transport.set_lease_backdate(ms(1500));
    let guard = locks.lock("job").await.unwrap();
    assert!(guard.valid_for() < ms(1500));
    sleep(3 * TTL).await;
    assert!(guard.is_held() && guard.valid_for() < ms(1500));
}

#[tokio::test(start_paused = true)]
async fn partitioned_holder_is_permanently_lost_before_the_next_grant() {
    for delivery in [
        Delivery::REJECTED,
        Delivery::UNRESPONSIVE,
        Delivery::RESPONSE_LOST,
    ] {
        let network = Network::default();
        let (locks, transport) = network.create_client();
        let guard = locks.lock("job").await.unwrap();
        transport.set_policy(move |_| delivery);
        let next_holder = network.create_client().0.lock("job").into_future();
        tokio::pin!(next_holder);
        tokio::select! {
            biased;
            _ = &mut next_holder => panic!("the lock was granted before the previous hold was reported lost"),
            () = guard.lost() => {}
        }
        transport.set_policy(|_| Delivery::NORMAL);
        let next_holder = next_holder.await.unwrap();
        sleep(TTL).await;
        assert!(!guard.is_held());
        assert_eq!(get_error_kind(guard.release().await), ErrorKind::Lost);
        assert!(next_holder.is_held());
    }
}

#[tokio::test(start_paused = true)]
async fn renewals_occur_every_third_of_the_ttl_and_do_not_accumulate() {
    let (locks, transport) = Network::default().create_client();
    let mut previous_sent_at = Instant::now();
    let guard = locks.lock("job").await.unwrap();
    sleep(40 * TTL).await;
    for renewal in transport.get_requests(Operation::Renew) {
        assert!((TTL / 5..=TTL / 3).contains(&(renewal.sent_at - previous_sent_at)));
        previous_sent_at = renewal.sent_at;
    }
    assert!((TTL / 2..TTL).contains(&guard.valid_for()));
}

#[tokio::test(start_paused = true)]
async fn hold_survives_an_outage_of_half_the_ttl_at_any_start_time() {
    for delivery in [Delivery::REJECTED, Delivery::UNRESPONSIVE] {
        for outage_start_ms in (0..1000).step_by(50) {
            let (locks, transport) = Network::default().create_client();
            let guard = locks.lock("job").await.unwrap();
            sleep(ms(outage_start_ms)).await;
            transport.set_policy(move |_| delivery);
            sleep(TTL / 2).await;
            transport.set_policy(|_| Delivery::NORMAL);
            sleep(3 * TTL).await;
            assert!(
                guard.is_held(),
                "the hold was lost in an outage starting at {outage_start_ms} ms"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn response_after_the_deadline_does_not_restore_the_hold() {
    let (locks, transport) = Network::default().create_client();
    let guard = locks.lock("job").await.unwrap();
    transport.set_policy(|_| Delivery {
        request_delay: Some(ms(1)),
        response_delay: TTL - ms(500),
        fails: false,
    });
    guard.lost().await;
    for _ in 0..60 {
        sleep(ms(50)).await;
        assert!(!guard.is_held());
    }
}

/// If the id were reused, a delayed notification for the first queue entry would be accepted as a
/// grant of the second.
#[tokio::test(start_paused = true)]
async fn waiter_with_an_expired_claim_is_enqueued_with_a_new_id() {
    let network = Network::default();
    let (locks, transport) = network.create_client();
    let first_guard = network.create_client().0.lock("job").await.unwrap();
    let waiter = tokio::spawn(locks.lock("job").timeout(100 * TTL).into_future());
    sleep(ms(10)).await;
    transport.set_policy(|operation| {
        if operation == Operation::Notify {
            Delivery::with_latency(6 * TTL)
        } else {
            Delivery::REJECTED
        }
    });
    first_guard.release().await.unwrap();
    let second_guard = network.create_client().0.lock("job").await.unwrap();
    transport.set_policy(|_| Delivery::NORMAL);

    sleep(4 * TTL).await;
    assert!(second_guard.is_held() && !waiter.is_finished());
    second_guard.release().await.unwrap();
    assert!(waiter.await.unwrap().unwrap().valid_for() > TTL / 2);
}

#[tokio::test(start_paused = true)]
async fn stale_waiting_response_after_a_grant_does_not_end_the_hold() {
    let network = Network::default();
    let (locks, transport) = network.create_client();
    let first_guard = network.create_client().0.lock("job").await.unwrap();
    transport.set_next_delivery(
        Operation::Acquire,
        Delivery {
            request_delay: Some(ms(1)),
            response_delay: ms(50),
            fails: false,
        },
    );
    let (guard, ()) = tokio::join!(locks.lock("job"), async {
        sleep(ms(10)).await;
        first_guard.release().await.unwrap();
    });
    assert!(guard.unwrap().is_held());
    assert_eq!(
        (
            transport.get_requests(Operation::Acquire).len(),
            transport.get_requests(Operation::Poll).len()
        ),
        (1, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn hold_ends_before_its_release_or_downgrade_is_sent() {
    let (locks, transport) = Network::default().create_client();
    for should_downgrade in [false, true] {
        transport.set_policy(|_| Delivery::NORMAL);
        let mut guard = locks.lock("job").await.unwrap();
        let hold = (*guard).clone();
        transport.set_policy(move |_| {
            assert!(!hold.is_held());
            Delivery::NORMAL
        });
        if should_downgrade {
            guard.downgrade().await.unwrap();
        }
        guard.release().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn waiter_without_notifications_polls_when_the_preceding_lease_expires() {
    let network = Network::default();
    let (crashed_client, crashed_transport) = network.create_client();
    let start = Instant::now();
    let _guard = crashed_client.lock("job").await.unwrap();
    crashed_transport.set_policy(|_| Delivery::UNRESPONSIVE);
    let (locks, transport) = network.create_client_with(Waking::Pushed, Guarantees::default());
    transport.set_policy(|operation| {
        if operation == Operation::Notify {
            Delivery::UNRESPONSIVE
        } else {
            Delivery::NORMAL
        }
    });
    sleep(ms(100)).await;
    let _next = locks.lock("job").await.unwrap();
    assert!(start.elapsed() < TTL + ms(10), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn grant_does_not_extend_the_lease() {
    let network = Network::default();
    let first_guard = network.create_client().0.lock("job").await.unwrap();
    let (guard, ()) = tokio::join!(network.create_client().0.lock("job"), async {
        sleep(ms(500)).await;
        first_guard.release().await.unwrap();
    });
    assert!(guard.unwrap().valid_for() < TTL - ms(500));
}

/// A later retry could create a second queue entry with the id of the expired first one.
#[tokio::test(start_paused = true)]
async fn acquire_is_retried_with_the_same_id_for_less_than_one_ttl() {
    let (locks, transport) = Network::default().create_client();
    transport.set_policy(|_| Delivery::RESPONSE_LOST);
    let result = locks.lock("job").timeout(3 * TTL).await;
    assert_eq!(get_error_kind(result), ErrorKind::Unavailable);
    let acquire_requests = transport.get_requests(Operation::Acquire);
    for attempts in acquire_requests.chunk_by(|earlier, later| earlier.ids == later.ids) {
        assert!(attempts[attempts.len() - 1].sent_at - attempts[0].sent_at < TTL);
    }
    assert!(acquire_requests.len() > 10);
}
