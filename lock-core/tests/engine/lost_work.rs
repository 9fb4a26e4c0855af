//! Work whose hold was lost is never reported or recorded as a success.

use leasehold_core::ErrorKind;
use tokio::time::advance;

use crate::harness::{Delivery, Network, Operation, TTL, get_error_kind, ms};

#[tokio::test(start_paused = true)]
async fn run_returns_lost_after_a_force_release_that_no_renewal_has_detected() {
    let network = Network::default();
    let (locks, operator) = (network.create_client().0, network.create_client().0);
    let force_release = async || assert_eq!(operator.force_release("b").await.unwrap().len(), 1);
    let results = [
        locks.lock("b").run(|_| force_release()).await,
        locks
            .lock("b")
            .timeout(ms(0))
            .run(|_| force_release())
            .await,
        (locks.lock("b").try_run(|_| force_release()).await).map(drop),
        locks.lock_all(["a", "b"]).run(|_| force_release()).await,
        locks.owner().lock("b").run(|_| force_release()).await,
    ];
    assert_eq!(results.map(get_error_kind), [ErrorKind::Lost; 5]);
}

#[tokio::test(start_paused = true)]
async fn run_returns_lost_if_the_hold_expires_in_the_last_poll_of_the_work() {
    let (locks, _) = Network::default().create_client();
    let work = async |_| futures_util::future::poll_immediate(advance(2 * TTL)).await;
    assert_eq!(
        get_error_kind(locks.lock("job").run(work).await),
        ErrorKind::Lost
    );
}

#[tokio::test(start_paused = true)]
async fn once_returns_lost_and_stores_no_record_after_a_force_release() {
    let network = Network::default();
    let (locks, operator) = (network.create_client().0, network.create_client().0);
    for work_result in [Ok(1), Err("failed")] {
        let work = async |_| {
            operator.force_release("job").await.unwrap();
            work_result
        };
        assert_eq!(
            get_error_kind(locks.once("job", TTL, work).await),
            ErrorKind::Lost
        );
    }
    let result = operator.once("job", TTL, async |_| Ok::<_, ()>(2)).await;
    assert_eq!(result.unwrap(), Ok(Some(2)));
}

#[tokio::test(start_paused = true)]
async fn once_detects_a_force_release_through_a_stale_connection() {
    let network = Network::default();
    let ((locks, transport), (operator, _)) = (network.create_client(), network.create_client());
    let work = async |_| {
        transport.set_next_delivery(Operation::Renew, Delivery::REJECTED);
        operator.force_release("job").await
    };
    assert_eq!(
        get_error_kind(locks.once("job", TTL, work).await),
        ErrorKind::Lost
    );
    assert!(network.inspect_queue("job#done").await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn outage_after_the_work_does_not_replace_the_result_of_once() {
    let (locks, transport) = Network::default().create_client();
    let work = async |_| {
        transport.set_policy(|_| Delivery::REJECTED);
        Ok::<_, ()>(7)
    };
    assert_eq!(locks.once("job", TTL, work).await.unwrap(), Ok(Some(7)));
}
