//! Multi-threaded tests: futures are `Send`, and a guard can be dropped on any thread.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::try_join_all;
use leasehold_core::{
    Builder, Election, Error, Guard, Guards, Hold, Holds, Locks, Memory, Owner, OwnerGuard,
};
use tokio::time::sleep;

use crate::harness::{Network, TTL, ms};

const _: () = {
    const fn assert_send_sync<T: Send + Sync + 'static>() {}
    assert_send_sync::<(
        Locks,
        Builder,
        Guard,
        Hold,
        Guards,
        Holds,
        Owner,
        OwnerGuard,
        Election,
        Error,
        Memory,
    )>();
};

#[expect(dead_code, reason = "this is a compile-time check")]
fn assert_futures_are_send(
    locks: &Locks,
    builder: Builder,
    guards: [Guard; 3],
    multi_guard: Guards,
    owner_guard: OwnerGuard,
) -> impl Future + Send {
    async move {
        let [mut downgraded, released, detached] = guards;
        let _ = (
            downgraded.downgrade().await,
            downgraded.lost().await,
            released.release().await,
            detached.detach(ms(1)).await,
        );
        let _ = (
            multi_guard.lost().await,
            multi_guard.release().await,
            owner_guard.release().await,
            builder.connect().await,
        );
        let _ = (
            locks.lock("a").await,
            locks.try_lock("a").await,
            locks.read("a").run(async |_| {}).await,
        );
        let _ = locks
            .semaphore("a", 2)
            .try_run(|hold| async move { hold.token() })
            .await;
        let _ = (
            locks.lock_all(["a"]).run(async |_| {}).await,
            locks.owner().lock("a").run(async |_| {}).await,
        );
        let _ = locks.once("a", ms(1), async |_| Ok::<_, ()>(())).await;
        let _ = (
            locks.election("a").campaign("me").await,
            locks.election("a").leader().await,
        );
        let _ = (
            locks.inspect("a").await,
            locks.force_release("a").await,
            locks.release("a").await,
        );
        let _ = (locks.cautions().await, locks.close().await);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn tasks_on_multiple_threads_are_mutually_exclusive() {
    let store = Memory::new();
    let clients = [(); 3].map(|()| {
        Locks::builder(store.clone())
            .ttl(Duration::from_mins(10))
            .build()
    });
    let counter = Arc::new(AtomicU32::new(0));
    let tasks = (0..12).map(|task_index| {
        let (locks, counter) = (clients[task_index % 3].clone(), Arc::clone(&counter));
        tokio::spawn(async move {
            for round in 0..500 {
                drop(locks.try_lock("job").await.unwrap());
                let guard = locks.lock("job").await.unwrap();
                let value = counter.load(SeqCst);
                tokio::task::yield_now().await;
                counter.store(value + 1, SeqCst);
                if round % 2 == 0 {
                    guard.release().await.unwrap();
                }
            }
        })
    });
    // The timeout is shorter than the renewal interval, so a renewal cannot mask a lost notification.
    tokio::time::timeout(Duration::from_secs(100), try_join_all(tasks))
        .await
        .unwrap()
        .unwrap();
    assert_eq!(counter.load(SeqCst), 12 * 500);
}

#[tokio::test]
async fn guard_dropped_on_another_thread_is_released() {
    let store = Memory::new();
    let create_client = || {
        Locks::builder(store.clone())
            .ttl(Duration::from_mins(10))
            .build()
    };
    let guard = create_client().lock("job").await.unwrap();
    std::thread::spawn(move || drop(guard)).join().unwrap();
    assert!(
        create_client()
            .lock("job")
            .timeout(Duration::from_mins(1))
            .await
            .is_ok()
    );
}

#[tokio::test]
async fn is_held_is_false_after_the_deadline_even_if_the_runtime_is_blocked() {
    let guard = Locks::builder(Memory::new())
        .ttl(ms(200))
        .build()
        .lock("job")
        .await
        .unwrap();
    std::thread::sleep(ms(400));
    assert!(!guard.is_held());
}

#[test]
fn client_renews_its_holds_after_its_first_runtime_has_shut_down() {
    let (locks, _) = Network::default().create_client();
    for name in ["first", "second"] {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(async {
            let guard = locks.lock(name).await.unwrap();
            sleep(2 * TTL).await;
            assert!(guard.is_held());
        });
    }
}
