//! Tests of the blocking API.

use std::{
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    thread,
};

use leasehold_core::{ErrorKind, Memory, blocking::Locks};

use crate::harness::{TTL, get_error_kind, ms};

fn create_client(store: &Memory) -> Locks {
    Locks::start(
        leasehold_core::Locks::builder(store.clone())
            .ttl(TTL)
            .connect(),
    )
    .unwrap()
}

#[test]
fn lease_is_renewed_during_synchronous_work_and_drop_blocks_until_released() {
    let store = Memory::new();
    let guard = create_client(&store).lock("job").acquire().unwrap();
    thread::sleep(TTL + ms(500));
    assert!(guard.is_held());
    let other_client = create_client(&store);
    assert_eq!(
        get_error_kind(other_client.lock("job").timeout(ms(10)).acquire()),
        ErrorKind::TimedOut
    );
    drop(guard);
    assert!(other_client.try_lock("job").unwrap().is_some());
}

#[test]
fn threads_are_mutually_exclusive() {
    let store = Memory::new();
    let (clients, counter) = (
        [create_client(&store), create_client(&store)],
        AtomicU32::new(0),
    );
    let increment_counter = |_| {
        let value = counter.load(SeqCst);
        thread::yield_now();
        counter.store(value + 1, SeqCst);
    };
    thread::scope(|scope| {
        for locks in clients.iter().cycle().take(6) {
            scope
                .spawn(|| (0..100).for_each(|_| locks.lock("job").run(increment_counter).unwrap()));
        }
    });
    assert_eq!(counter.into_inner(), 600);
}

#[test]
fn every_primitive_has_a_blocking_form_that_can_be_nested() {
    let store = Memory::new();
    let locks = create_client(&store);
    let mut writer = locks.lock("document").label("editor").acquire().unwrap();
    writer.downgrade().unwrap();
    assert!(writer.is_held() && locks.read("document").try_run(|_| ()).unwrap().is_some());
    assert_eq!(locks.force_release("document").unwrap()[0].label, "editor");
    writer.wait_until_lost();
    assert_eq!(get_error_kind(writer.release()), ErrorKind::Lost);

    let count_nested_holds = |_| locks.lock_all(["x", "y"]).run(|holds| holds.iter().len());
    assert_eq!(
        locks
            .once("report", TTL, count_nested_holds)
            .unwrap()
            .unwrap(),
        Some(2)
    );
    assert_eq!(
        locks
            .once("report", 10 * TTL, count_nested_holds)
            .unwrap()
            .unwrap(),
        None
    );

    let receipt = locks
        .semaphore("pool", 2)
        .permits(2)
        .acquire()
        .unwrap()
        .detach(10 * TTL)
        .unwrap();
    assert_eq!(locks.list("poo").count(), 1);
    assert!(locks.release(receipt).unwrap() && locks.inspect("pool").unwrap().holders.is_empty());

    let owner = locks.owner();
    assert_eq!(
        owner
            .lock("job")
            .run(|outer| owner
                .read("job")
                .run(|inner| inner.token() == outer.token()))
            .unwrap()
            .ok(),
        Some(true)
    );

    let leader_guard = locks.election("primary").campaign("me").unwrap();
    assert_eq!(
        locks
            .election("primary")
            .watch()
            .next()
            .unwrap()
            .unwrap()
            .unwrap()
            .token,
        Some(leader_guard.token())
    );
    locks.close();
    assert!(!leader_guard.is_held());
}

#[tokio::test]
async fn blocking_call_from_async_code_neither_panics_nor_deadlocks() {
    let locks = create_client(&Memory::new());
    for _ in 0..300 {
        assert!(locks.lock("job").acquire().unwrap().is_held());
    }
}
