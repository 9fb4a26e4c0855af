//! A timeout bounds every wait of its request, and `TimedOut` requires evidence of another claim.

use std::{error::Error as _, io, time::Duration};

use futures_util::future::poll_immediate;
use leasehold_core::{Error, ErrorKind};
use tokio::time::{Instant, sleep};

use crate::harness::{Delivery, Network, Operation, TTL, get_error_kind, ms};

#[tokio::test(start_paused = true)]
async fn timeout_shorter_than_a_round_trip_acquires_a_free_lock() {
    for timeout in [Duration::from_nanos(1), ms(20)] {
        let (locks, transport) = Network::default().create_client();
        transport.set_policy(|_| Delivery::with_latency(ms(50)));
        assert!(locks.lock("job").timeout(timeout).await.unwrap().is_held());
    }
}

#[tokio::test(start_paused = true)]
async fn timed_out_request_has_left_the_queue_when_it_returns() {
    for timeout in [Duration::from_nanos(1), ms(10), ms(200)] {
        let network = Network::default();
        let _holder = network.create_client().0.lock("job").await.unwrap();
        let (locks, transport) = network.create_client();
        transport.set_policy(|_| Delivery::with_latency(ms(50)));
        let result = locks.lock("job").timeout(timeout).await;
        assert_eq!(get_error_kind(result), ErrorKind::TimedOut);
        assert_eq!(network.inspect_queue("job").await.len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn short_timeout_on_an_unresponsive_store_names_the_missing_response() {
    let (locks, transport) = Network::default().create_client();
    transport.set_policy(|_| Delivery::UNRESPONSIVE);
    let started_at = Instant::now();
    let error = locks.lock("job").timeout(ms(20)).await.unwrap_err();
    assert!(error.message().contains("did not respond"), "{error}");
    assert_eq!(started_at.elapsed(), ms(500));
}

#[tokio::test(start_paused = true)]
async fn failing_release_does_not_delay_later_requests_on_its_name() {
    let (locks, transport) = Network::default().create_client();
    transport.set_policy(|_| Delivery::REJECTED);
    for _ in 0..5 {
        let started_at = Instant::now();
        let result = locks.lock("job").timeout(Duration::ZERO).await;
        assert_eq!(get_error_kind(result), ErrorKind::Unavailable);
        assert!(started_at.elapsed() < ms(20), "{:?}", started_at.elapsed());
        sleep(ms(300)).await;
    }
    transport.set_policy(|_| Delivery::NORMAL);
    assert!(locks.lock("job").timeout(Duration::ZERO).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn timeout_bounds_the_release_after_run() {
    for delivery in [Delivery::REJECTED, Delivery::UNRESPONSIVE] {
        let (locks, transport) = Network::default().create_client();
        let work = async |_| {
            transport.set_policy(move |_| delivery);
            Instant::now()
        };
        let finished_at = locks.lock("job").timeout(ms(700)).run(work).await.unwrap();
        assert_eq!(finished_at.elapsed(), ms(700));
    }
}

#[tokio::test(start_paused = true)]
async fn one_fast_failure_does_not_use_up_a_short_timeout() {
    for timeout in [Duration::ZERO, Duration::from_nanos(1)] {
        let (locks, transport) = Network::default().create_client();
        transport.set_next_delivery(Operation::Acquire, Delivery::REJECTED);
        assert!(locks.lock("job").timeout(timeout).await.is_ok());
    }
}

#[tokio::test(start_paused = true)]
async fn release_that_is_no_longer_polled_does_not_block_a_try() {
    let (locks, _) = Network::default().create_client();
    let mut release = Box::pin(locks.lock("job").await.unwrap().release());
    assert!(poll_immediate(&mut release).await.is_none());
    let started_at = Instant::now();
    assert!(locks.try_lock("job").await.unwrap().is_some());
    assert!(started_at.elapsed() < TTL / 2);
}

#[tokio::test(start_paused = true)]
async fn clients_retry_with_different_delays() {
    let network = Network::default();
    let mut request_counts = Vec::new();
    for _ in 0..12 {
        let (locks, transport) = network.create_client();
        transport.set_policy(|_| Delivery::REJECTED);
        assert!(locks.lock("job").timeout(10 * TTL).await.is_err());
        request_counts.push(transport.get_requests(Operation::Acquire).len());
    }
    request_counts.dedup();
    assert!(request_counts.len() > 1, "{request_counts:?}");
}

#[tokio::test(start_paused = true)]
async fn error_keeps_the_source_from_the_backend() {
    let (locks, transport) = Network::default().create_client();
    let source = io::Error::from(io::ErrorKind::PermissionDenied);
    transport.set_next_error(Error::config("access denied").with_source(source));
    transport.set_next_delivery(Operation::Acquire, Delivery::REJECTED);
    let error = locks.lock("job").await.unwrap_err();
    let source = error.source().unwrap().downcast_ref::<io::Error>();
    assert_eq!(source.unwrap().kind(), io::ErrorKind::PermissionDenied);
}

#[tokio::test(start_paused = true)]
async fn response_to_a_cancelled_request_is_not_the_error_of_a_contended_one() {
    let network = Network::default();
    let _holder = network.create_client().0.lock("job").await.unwrap();
    let (locks, transport) = network.create_client();
    transport.set_policy(|operation| match operation {
        Operation::Release => Delivery::with_latency(ms(200)),
        _ => Delivery::with_latency(ms(10)),
    });
    assert!(
        poll_immediate(locks.lock("job").fair().into_future())
            .await
            .is_none()
    );
    let result = locks.lock("job").fair().timeout(ms(50)).await;
    assert_eq!(get_error_kind(result), ErrorKind::TimedOut);
}

#[tokio::test(start_paused = true)]
async fn request_that_is_no_longer_polled_blocks_other_clients_for_one_ttl() {
    let network = Network::default();
    let mut request = network.create_client().0.lock("job").into_future();
    let holder = network.create_client().0.lock("job").await.unwrap();
    poll_immediate(&mut request).await;
    sleep(ms(10)).await;
    poll_immediate(&mut request).await;
    holder.release().await.unwrap();
    let contender = network.create_client().0;
    drop(contender.lock("job").timeout(TTL + TTL / 8).await.unwrap());
    assert!(request.await.unwrap().is_held());
}

#[tokio::test(start_paused = true)]
async fn contention_before_an_outage_is_not_reported_as_timed_out() {
    let (locks, transport) = Network::default().create_client();
    let holder = locks.lock("job").await.unwrap();
    let (result, ()) = tokio::join!(locks.lock("job").timeout(ms(2000)), async {
        sleep(ms(100)).await;
        transport.set_policy(|_| Delivery::UNRESPONSIVE);
        drop(holder);
    });
    assert_eq!(get_error_kind(result), ErrorKind::Unavailable);
}
