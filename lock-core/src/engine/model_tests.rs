//! Checks the claim state machine and the local queue under every thread interleaving, with loom.

use std::{sync::Arc, time::Duration};

use loom::{
    future::block_on,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    thread,
};

use super::{
    claim::{Grant, HeartbeatAction, LiveClaim, Operation, Response, Step},
    schedule::PollSchedule,
    slot::ClaimSlot,
};
use crate::{
    backend::{Claim, Share, Standing, Waking},
    clock::Clock,
    fork::ForkDetector,
    name::Name,
};

const TTL: Duration = Duration::from_secs(10);
const HELD: Standing = Standing::Held { ticket: 7 };
const WAITING: Standing = Standing::Waiting {
    behind: 1,
    look_in: None,
};

loom::lazy_static! {
    static ref CLOCK_SECONDS: AtomicU32 = AtomicU32::new(0);
    static ref RELEASE_COUNT: AtomicU32 = AtomicU32::new(0);
}

/// A read-modify-write, because loom lets a plain load return a stale value and a clock never does.
fn read_clock() -> Duration {
    Duration::from_secs(CLOCK_SECONDS.fetch_add(0, SeqCst).into())
}

fn create_claim() -> Arc<LiveClaim> {
    let claim = Claim::new(Name::new("job").unwrap(), Share::EXCLUSIVE, TTL);
    let clock = Clock::Manual(read_clock);
    Arc::new(LiveClaim::new(claim, clock, ForkDetector::default()))
}

/// Sends `operation`, and returns a function that applies a response with `status`. Returns `None`
/// if the claim has ended.
fn send_request(
    claim: &Arc<LiveClaim>,
    operation: Operation,
    status: Standing,
) -> Option<impl FnOnce() + use<>> {
    if operation == Operation::Acquire {
        assert!(claim.begin_acquire());
    }
    let (claim, sent_at) = (Arc::clone(claim), claim.clock.now());
    claim.prepare_request(operation, sent_at)?;
    Some(move || {
        let schedule = PollSchedule::new(TTL, 1.0);
        schedule.set_waking(Waking::Pushed);
        let response = Response {
            status,
            lease_start: sent_at,
            lease_duration: TTL,
            token_offset: 0,
        };
        let _ = claim.apply_result(operation, sent_at, Ok(response), &schedule);
    })
}

/// Returns a slot with a granted claim, and the claim's first hold.
fn create_held_slot() -> (Arc<ClaimSlot>, Arc<LiveClaim>, Grant) {
    let (slot, claim) = (Arc::new(ClaimSlot::default()), create_claim());
    slot.set_claim(Arc::clone(&claim));
    send_request(&claim, Operation::Acquire, HELD).unwrap()();
    let Step::Hold(grant) = slot.take_step(&claim, true, false, release_claim) else {
        panic!("expected a hold on a granted claim");
    };
    (slot, claim, grant)
}

fn release_claim(claim: Arc<LiveClaim>) {
    claim.end();
    RELEASE_COUNT.fetch_add(1, SeqCst);
}

/// Does what the front task does. Returns `None` if the slot's claim can give no hold.
fn wait_for_hold(slot: &ClaimSlot) -> Option<Grant> {
    slot.add_waiter();
    let grant = slot.get_claim().and_then(|claim| {
        loop {
            let changed = claim.wait_for_change();
            match slot.take_step(&claim, true, true, release_claim) {
                Step::Hold(grant) => return Some(grant),
                Step::Wait(_) => block_on(changed),
                Step::Replace => return None,
                step => panic!("unexpected step {step:?}"),
            }
        }
    });
    slot.remove_waiter(release_claim);
    grant
}

#[test]
fn renewal_does_not_restore_a_hold_whose_expiry_was_observed() {
    loom::model(|| {
        let (_, claim, grant) = create_held_slot();
        CLOCK_SECONDS.store(5, SeqCst);
        let renewal = thread::spawn(send_request(&claim, Operation::Renew, HELD).unwrap());
        CLOCK_SECONDS.swap(11, SeqCst);
        let was_held = claim.get_remaining_time(grant.handoff_index).is_some();
        renewal.join().unwrap();
        assert_eq!(
            claim.get_remaining_time(grant.handoff_index).is_some(),
            was_held
        );
    });
}

#[test]
fn grant_notification_reaches_the_waiter_in_any_order_with_an_older_response() {
    loom::model(|| {
        let (slot, claim) = (ClaimSlot::default(), create_claim());
        slot.set_claim(Arc::clone(&claim));
        let apply_response = send_request(&claim, Operation::Acquire, WAITING).unwrap();
        let notifier = thread::spawn(move || claim.apply_grant(7));
        apply_response();
        assert_eq!(wait_for_hold(&slot).unwrap().ticket, 7);
        notifier.join().unwrap();
    });
}

#[test]
fn release_never_overtakes_the_acquire_of_its_claim() {
    loom::model(|| {
        let (claim, is_stored) = (create_claim(), Arc::new(AtomicU32::new(0)));
        let acquirer = thread::spawn({
            let (claim, is_stored) = (Arc::clone(&claim), Arc::clone(&is_stored));
            move || {
                if let Some(apply_response) = send_request(&claim, Operation::Acquire, HELD) {
                    is_stored.swap(1, SeqCst);
                    apply_response();
                }
            }
        });
        if claim.end() && block_on(claim.wait_until_releasable()) {
            is_stored.swap(0, SeqCst);
        }
        acquirer.join().unwrap();
        assert_eq!(is_stored.swap(0, SeqCst), 0);
    });
}

#[test]
fn hold_is_either_handed_off_or_released_exactly_once() {
    loom::model(|| {
        let (slot, claim, first_grant) = create_held_slot();
        let holder = thread::spawn({
            let (slot, claim) = (Arc::clone(&slot), Arc::clone(&claim));
            move || {
                slot.end_hold(&claim, first_grant.handoff_index, release_claim)
                    .0
            }
        });
        let second_grant = wait_for_hold(&slot);
        assert!(holder.join().unwrap());
        assert_eq!(claim.get_remaining_time(first_grant.handoff_index), None);
        if let Some(grant) = second_grant {
            assert!(grant.handoff_index > first_grant.handoff_index);
            assert_eq!(RELEASE_COUNT.load(SeqCst), 0);
            assert!(slot.end_hold(&claim, grant.handoff_index, release_claim).0);
        }
        assert_eq!(RELEASE_COUNT.load(SeqCst), 1);
    });
}

#[test]
fn claim_is_released_once_when_the_last_waiter_and_the_holder_leave_concurrently() {
    loom::model(|| {
        let (slot, claim, grant) = create_held_slot();
        slot.add_waiter();
        let waiter = thread::spawn({
            let slot = Arc::clone(&slot);
            move || slot.remove_waiter(release_claim)
        });
        if slot.end_hold_deferred(&claim, grant.handoff_index, release_claim) {
            slot.release_if_unused(release_claim);
        }
        waiter.join().unwrap();
        assert_eq!(RELEASE_COUNT.load(SeqCst), 1);
    });
}

#[test]
fn heartbeat_releases_an_idle_claim_only_if_no_new_hold_has_started() {
    loom::model(|| {
        let (slot, claim, grant) = create_held_slot();
        assert!(slot.end_hold_deferred(&claim, grant.handoff_index, release_claim));
        let heartbeat = thread::spawn(move || claim.choose_heartbeat_action(None));
        let has_new_hold = wait_for_hold(&slot).is_some();
        let is_released = heartbeat.join().unwrap() == HeartbeatAction::Release;
        assert_ne!(has_new_hold, is_released);
    });
}

#[test]
fn waiter_never_gets_an_exclusive_hold_on_a_downgraded_claim() {
    loom::model(|| {
        let (slot, claim, grant) = create_held_slot();
        let holder = thread::spawn({
            let slot = Arc::clone(&slot);
            move || {
                let read_slot = ClaimSlot::default();
                let read_grant = slot.downgrade_hold(&claim, grant.handoff_index, &read_slot);
                read_slot.end_hold(&claim, read_grant.unwrap().handoff_index, release_claim);
            }
        });
        assert!(wait_for_hold(&slot).is_none());
        holder.join().unwrap();
        assert_eq!(RELEASE_COUNT.load(SeqCst), 1);
    });
}
