//! Tests each primitive on the memory backend with a paused clock, as an application's tests would.
//! The conformance suite covers the remaining behaviour.

use std::future::pending;

use futures_util::{StreamExt, TryStreamExt, future::join_all};
use leasehold_core::{ErrorKind, Locks, Memory};
use tokio::time::{Instant, sleep};

use crate::harness::{Delivery, Network, Operation, TTL, get_error_kind, ms};

fn create_clients() -> (Memory, Locks, Locks) {
    let store = Memory::new();
    let create_client = || Locks::builder(store.clone()).ttl(TTL).build();
    (store.clone(), create_client(), create_client())
}

#[tokio::test(start_paused = true)]
async fn expiring_a_name_cancels_run_and_grants_the_next_waiter() {
    let (store, client_a, client_b) = create_clients();
    let (work, next, ()) = tokio::join!(
        client_a.lock("job").run(|_| pending::<()>()),
        client_b.lock("job"),
        async {
            sleep(ms(10)).await;
            store.expire("job");
        }
    );
    assert_eq!(get_error_kind(work), ErrorKind::Lost);
    assert!(next.unwrap().is_held());
}

#[tokio::test(start_paused = true)]
async fn max_hold_releases_the_lock_and_min_hold_delays_the_release() {
    let (_, client_a, client_b) = create_clients();
    let start = Instant::now();
    let max_hold_guard = client_a.lock("job").max_hold(ms(5000)).await.unwrap();
    drop(client_b.lock("job").min_hold(ms(7000)).await.unwrap());
    assert_eq!(
        (start.elapsed(), max_hold_guard.is_held()),
        (ms(5000), false)
    );
    let _guard = client_a.lock("job").await.unwrap();
    assert!(
        (ms(12_000)..ms(12_005)).contains(&start.elapsed()),
        "{:?}",
        start.elapsed()
    );
}

#[tokio::test(start_paused = true)]
async fn lock_all_restarts_if_an_acquired_name_is_lost_while_waiting() {
    let (store, client_a, client_b) = create_clients();
    let competing_guard = client_b.lock("y").await.unwrap();
    let (guards, ()) = tokio::join!(client_a.lock_all(["y", "x", "y"]), async {
        sleep(ms(10)).await;
        store.expire("x");
        drop(competing_guard);
    });
    let guards = guards.unwrap();
    assert!(guards.is_held() && guards.token("x").is_some() && guards.token("z").is_none());
}

#[tokio::test(start_paused = true)]
async fn concurrent_requests_of_one_owner_share_one_hold() {
    let (_, client_a, client_b) = create_clients();
    let competing_guard = client_b.lock("job").await.unwrap();
    let owner = client_a.owner();
    let (first, second, ()) = tokio::join!(owner.lock("job"), owner.lock("job"), async {
        drop(competing_guard)
    });
    let (first, second) = (first.unwrap(), second.unwrap());
    assert_eq!(first.token(), second.token());
    first.release().await.unwrap();
    assert!(client_b.try_lock("job").await.unwrap().is_none());
    second.release().await.unwrap();
    assert!(client_b.try_lock("job").await.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn once_records_success_for_the_keep_duration_with_a_maximum_length_name() {
    let (_, client_a, client_b) = create_clients();
    let name = "n".repeat(1024);
    let run_once =
        async |locks: &Locks, result| locks.once(&name, 10 * TTL, async |_| result).await.unwrap();
    assert_eq!(run_once(&client_a, Err("failed")).await, Err("failed"));
    assert_eq!(
        join_all([run_once(&client_a, Ok(1)), run_once(&client_b, Ok(2))]).await,
        [Ok(Some(1)), Ok(None)]
    );
    sleep(10 * TTL).await;
    assert_eq!(run_once(&client_b, Ok(3)).await, Ok(Some(3)));
}

#[tokio::test(start_paused = true)]
async fn election_watch_yields_each_leader_change() {
    let (store, client_a, client_b) = create_clients();
    let mut leaders = client_b
        .election("primary")
        .watch()
        .map(|leader| leader.unwrap().map(|leader| leader.label));
    assert_eq!(leaders.next().await, Some(None));
    let _first = client_a.election("primary").campaign("a").await.unwrap();
    assert_eq!(leaders.next().await, Some(Some("a".to_owned())));
    store.expire("primary");
    let _second = client_b.election("primary").campaign("b").await.unwrap();
    assert_eq!(leaders.next().await, Some(Some("b".to_owned())));
}

#[tokio::test(start_paused = true)]
async fn list_returns_all_pages_for_a_prefix() {
    let (_, client_a, client_b) = create_clients();
    let _guards = client_a
        .lock_all(
            (0..2500)
                .map(|index| format!("in/{index}"))
                .chain(["out".to_owned()]),
        )
        .await
        .unwrap();
    assert_eq!(
        client_b
            .list("in/")
            .try_collect::<Vec<_>>()
            .await
            .unwrap()
            .len(),
        2500
    );
}

#[tokio::test(start_paused = true)]
async fn token_offset_applies_to_holds_and_inspections() {
    let locks = Locks::builder(Memory::new())
        .token_offset(1_000_000)
        .build();
    let guard = locks.semaphore("pool", 3).permits(2).await.unwrap();
    assert_eq!(u64::from(guard.token()), 1_000_256);
    let holder = locks.inspect("pool").await.unwrap().holders.remove(0);
    assert_eq!(
        (holder.token, holder.permits, holder.limit),
        (Some(guard.token()), 2, Some(3))
    );
}

#[tokio::test(start_paused = true)]
async fn every_request_of_an_owner_is_unavailable_during_an_outage() {
    let (store, client_a, _) = create_clients();
    store.set_available(false);
    let owner = client_a.owner();
    let (long_timeout_result, short_timeout_result, try_result) = tokio::join!(
        owner.lock("job").timeout(3 * TTL),
        owner.lock("job").timeout(ms(500)),
        owner.lock("job").try_acquire(),
    );
    assert_eq!(
        [
            get_error_kind(long_timeout_result),
            get_error_kind(short_timeout_result),
            get_error_kind(try_result)
        ],
        [ErrorKind::Unavailable; 3]
    );
}

#[tokio::test(start_paused = true)]
async fn concurrent_reads_of_one_owner_share_a_hold_and_its_write_is_rejected() {
    let (locks, _) = Network::default().create_client();
    let owner = locks.owner();
    let (first, second, write) =
        tokio::join!(owner.read("job"), owner.read("job"), owner.lock("job"));
    assert_eq!(first.unwrap().token(), second.unwrap().token());
    assert_eq!(get_error_kind(write), ErrorKind::InvalidInput);
    assert!(owner.lock("job").await.unwrap().is_held());
}

#[tokio::test(start_paused = true)]
async fn lock_all_respects_its_timeout_when_releases_get_no_response() {
    let network = Network::default();
    let ((client_a, transport), (client_b, _)) = (network.create_client(), network.create_client());
    let _competing_guard = client_b.lock("y").await.unwrap();
    transport.set_policy(|operation| match operation {
        Operation::Release => Delivery::UNRESPONSIVE,
        _ => Delivery::NORMAL,
    });
    let start = Instant::now();
    assert!(
        client_a
            .lock_all(["x", "y", "z"])
            .timeout(ms(200))
            .await
            .is_err()
    );
    // The timeout, plus the 500 ms in which a responsive store would confirm the releases.
    assert_eq!(start.elapsed(), ms(700));
}

#[tokio::test(start_paused = true)]
async fn once_counts_an_outage_against_its_timeout() {
    let (store, client_a, client_b) = create_clients();
    let _competing_guard = client_b.lock("job").await.unwrap();
    store.set_available(false);
    let start = Instant::now();
    let work = async |_| Ok::<_, ()>(());
    let (result, ()) = tokio::join!(client_a.lock("job").timeout(TTL).once(TTL, work), async {
        sleep(ms(500)).await;
        store.set_available(true);
    });
    assert_eq!(get_error_kind(result), ErrorKind::TimedOut);
    assert!(start.elapsed() < TTL + ms(10), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn election_watch_yields_the_leader_again_after_an_error() {
    let (store, client_a, _) = create_clients();
    let mut leaders = client_a.election("primary").watch();
    assert_eq!(leaders.next().await.unwrap().unwrap(), None);
    store.set_available(false);
    assert_eq!(
        get_error_kind(leaders.next().await.unwrap()),
        ErrorKind::Unavailable
    );
    store.set_available(true);
    let update = tokio::time::timeout(TTL, leaders.next()).await.unwrap();
    assert_eq!(update.unwrap().unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn tasks_can_be_spawned_with_borrowed_names_and_async_closures() {
    async fn count_operations(locks: &Locks, names: &[String]) -> leasehold_core::Result<usize> {
        let (name, owner, mut operation_count) = (names[0].as_str(), locks.owner(), 0);
        let work = async |_| {
            sleep(ms(1)).await;
            operation_count += 1;
        };
        locks.lock(name).run(work).await?;
        let borrowed_names = names.iter().map(String::as_str);
        let request = locks.lock_all(borrowed_names);
        request
            .run(async |holds| operation_count += holds.iter().len())
            .await?;
        owner
            .read(&names[1])
            .try_run(async |_| operation_count += 1)
            .await?;
        let once = locks.once(name, TTL, async |_| Ok::<_, ()>(&names[1]));
        operation_count += once.await?.into_iter().flatten().count();
        let leader_guard = locks.election(name).campaign(&names[1]).await?;
        operation_count += locks.inspect(name).await?.holders.len();
        locks.release(&leader_guard.detach(TTL).await?).await?;
        Ok(operation_count + locks.force_release(&names[0]).await?.len())
    }

    let (_, locks, _) = create_clients();
    let task = async move { count_operations(&locks, &["x".to_owned(), "y".to_owned()]).await };
    assert_eq!(tokio::spawn(task).await.unwrap().unwrap(), 6);
}
