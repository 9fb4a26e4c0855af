use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;
use crate::history::{
    HoldEnd, Injection,
    LockMode::{Exclusive, Permits, Read},
    UnexpectedError,
};

fn build_hold(mode: LockMode, token: u64, granted_at: Micros, confirmed_at: Micros) -> Hold {
    Hold {
        worker: 0,
        lock: Lock::Mutex,
        mode,
        token: Some(token),
        requested_at: granted_at,
        granted_at,
        confirmed_at: Some(confirmed_at),
        is_pinned: false,
        end: Some(HoldEnd::Released),
    }
}

fn build_history_from_holds(holds: impl Into<Vec<Hold>>) -> History {
    History {
        holds: holds.into(),
        ..History::default()
    }
}

/// Builds a history with two workers and a grant on every lock at time 10.
fn build_valid_history() -> History {
    let build_grant = |(index, lock)| Hold {
        worker: index % 2,
        lock,
        ..build_hold(Exclusive, 1, 10, 20)
    };
    History {
        worker_count: 2,
        ..build_history_from_holds(Vec::from_iter(
            Lock::ALL.into_iter().enumerate().map(build_grant),
        ))
    }
}

fn build_history_from_updates(values: &[(u64, Option<u64>)]) -> History {
    let build_update = |(timestamp, &(unfenced, fenced))| CounterUpdate {
        timestamp,
        worker: 0,
        lock: Lock::Mutex,
        unfenced,
        fenced,
    };
    History {
        updates: (0..).zip(values).map(build_update).collect(),
        ..build_valid_history()
    }
}

fn build_injection(ended_at: Micros) -> Injection {
    Injection {
        started_at: 0,
        cleared_at: 0,
        ended_at,
        recovered_at: ended_at,
        evidence: String::new(),
    }
}

fn find_violation_times(kind: ViolationKind, history: &History) -> Vec<Micros> {
    let violations = check_history(history)
        .into_iter()
        .filter(|violation| violation.kind == kind);
    violations.map(|violation| violation.timestamp).collect()
}

fn find_overlap_times(holds: impl Into<Vec<Hold>>) -> Vec<Micros> {
    find_violation_times(ViolationKind::Overlap, &build_history_from_holds(holds))
}

/// Builds consecutive holds from `holds`, and returns the indices of those with misordered tokens.
fn find_misordered_indices(holds: &[(LockMode, u64)]) -> Vec<Micros> {
    let holds = (0..)
        .zip(holds)
        .map(|(time, &(mode, token))| build_hold(mode, token, time, time));
    find_violation_times(
        ViolationKind::TokenOrder,
        &build_history_from_holds(Vec::from_iter(holds)),
    )
}

#[test]
fn valid_history_has_no_violation() {
    assert!(check_history(&build_valid_history()).is_empty());
}

#[test]
fn one_microsecond_overlap_is_detected_and_adjacent_holds_pass() {
    let first_hold = build_hold(Exclusive, 1, 0, 10);
    assert_eq!(
        find_overlap_times([first_hold.clone(), build_hold(Exclusive, 2, 9, 20)]),
        [9]
    );
    assert!(find_overlap_times([first_hold, build_hold(Exclusive, 2, 10, 20)]).is_empty());
}

#[test]
fn nested_holds_overlap_regardless_of_recording_order() {
    let nested_holds = [
        build_hold(Exclusive, 3, 50, 50),
        build_hold(Exclusive, 2, 10, 20),
    ];
    let holds = [&nested_holds[..], &[build_hold(Exclusive, 1, 0, 100)]].concat();
    assert_eq!(find_overlap_times(holds), [10, 50]);
}

#[test]
fn readers_conflict_only_with_writers() {
    let readers = [build_hold(Read, 1, 0, 10), build_hold(Read, 2, 1, 10)];
    assert!(find_overlap_times(readers.clone()).is_empty());
    assert_eq!(
        find_overlap_times([&readers[..], &[build_hold(Exclusive, 3, 5, 6)]].concat()),
        [5]
    );
    assert_eq!(
        find_overlap_times([build_hold(Exclusive, 1, 0, 9), build_hold(Read, 2, 5, 6)]),
        [5]
    );
}

#[test]
fn permits_overlap_only_above_the_limit() {
    let holds_at_limit = [
        build_hold(Permits(2), 1, 0, 10),
        build_hold(Permits(1), 2, 1, 10),
    ];
    assert!(find_overlap_times(holds_at_limit.clone()).is_empty());
    assert_eq!(
        find_overlap_times([&holds_at_limit[..], &[build_hold(Permits(1), 3, 2, 3)]].concat()),
        [2]
    );
}

#[test]
fn holds_on_different_locks_do_not_conflict() {
    let other_hold = Hold {
        lock: Lock::ReadWrite,
        ..build_hold(Exclusive, 1, 5, 20)
    };
    let history = build_history_from_holds([build_hold(Exclusive, 2, 0, 10), other_hold]);
    assert!(
        check_history(&history)
            .iter()
            .all(|violation| violation.kind == ViolationKind::NoProgress)
    );
}

#[test]
fn lost_or_killed_hold_ends_at_its_last_confirmation() {
    for end in [HoldEnd::Lost(90), HoldEnd::Killed(90)] {
        let interrupted_hold = Hold {
            end: Some(end),
            ..build_hold(Exclusive, 1, 0, 10)
        };
        assert!(
            find_overlap_times([interrupted_hold.clone(), build_hold(Exclusive, 2, 50, 60)])
                .is_empty()
        );
        assert_eq!(
            find_overlap_times([interrupted_hold, build_hold(Exclusive, 2, 5, 60)]),
            [5]
        );
    }
}

#[test]
fn unconfirmed_hold_is_ignored() {
    let unconfirmed_hold = Hold {
        confirmed_at: None,
        ..build_hold(Exclusive, 1, 50, 50)
    };
    let history = build_history_from_holds([build_hold(Exclusive, 2, 40, 60), unconfirmed_hold]);
    assert!(
        check_history(&history)
            .iter()
            .all(|violation| violation.kind == ViolationKind::NoProgress)
    );
}

#[test]
fn repeated_or_decreasing_token_is_detected() {
    assert_eq!(
        find_misordered_indices(&[(Exclusive, 5), (Exclusive, 5)]),
        [1]
    );
    assert_eq!(
        find_misordered_indices(&[
            (Exclusive, 5),
            (Exclusive, 1),
            (Exclusive, 2),
            (Exclusive, 6)
        ]),
        [1, 2]
    );
    assert_eq!(
        find_misordered_indices(&[(Permits(SEMAPHORE_LIMIT), 5), (Permits(1), 4)]),
        [1]
    );
}

#[test]
fn tokens_are_compared_with_more_than_53_bits_of_precision() {
    let large_token = 1 << 62;
    assert!(
        find_misordered_indices(&[(Exclusive, large_token), (Exclusive, large_token + 1)])
            .is_empty()
    );
    assert_eq!(
        find_misordered_indices(&[(Exclusive, large_token + 1), (Exclusive, large_token)]),
        [1]
    );
}

#[test]
fn reader_tokens_are_ordered_only_against_writer_tokens() {
    assert!(
        find_misordered_indices(&[(Exclusive, 1), (Read, 3), (Read, 2), (Exclusive, 4)]).is_empty()
    );
    assert_eq!(find_misordered_indices(&[(Read, 3), (Exclusive, 2)]), [1]);
    assert_eq!(find_misordered_indices(&[(Exclusive, 3), (Read, 2)]), [1]);
}

#[test]
fn stale_write_loses_updates_unless_the_fence_rejects_it() {
    let history = build_history_from_updates(&[
        (1, Some(1)),
        (2, Some(2)),
        (3, Some(3)),
        (2, None),
        (3, Some(4)),
    ]);
    assert_eq!(
        find_violation_times(ViolationKind::UnfencedLoss, &history),
        [3]
    );
    assert_eq!(
        count_lost_updates(&history, |update| Some(update.unfenced)),
        2
    );
    assert_eq!(count_lost_updates(&history, |update| update.fenced), 0);
    assert!(
        !check_history(&history)
            .iter()
            .any(|violation| violation.kind.violates_guarantee())
    );
}

#[test]
fn stale_write_accepted_by_the_fence_is_detected() {
    let history = build_history_from_updates(&[(1, Some(1)), (2, Some(1))]);
    assert_eq!(
        find_violation_times(ViolationKind::FencedLoss, &history),
        [1]
    );
    assert_eq!(count_lost_updates(&history, |update| update.fenced), 1);
}

#[test]
fn history_without_grants_reports_no_progress() {
    assert_eq!(
        find_violation_times(ViolationKind::NoProgress, &History::default()).len(),
        Lock::ALL.len()
    );
}

#[test]
fn every_lock_and_worker_requires_a_grant_after_the_last_injection() {
    let mut history = build_valid_history();
    history.injections = vec![build_injection(5)];
    assert!(check_history(&history).is_empty());

    history.injections.push(build_injection(15));
    history.holds.push(build_hold(Exclusive, 2, 30, 40));
    let actual = Vec::from_iter(
        check_history(&history)
            .into_iter()
            .map(|violation| violation.detail),
    );
    let expected = ["the read-write lock", "the semaphore lock", "worker 1"];
    assert_eq!(
        actual,
        expected.map(|subject| format!("{subject} had no grant after the fault"))
    );
}

#[test]
fn aborted_history_reports_no_progress_only_after_a_grant_timeout() {
    let mut history = History {
        is_aborted: true,
        ..History::default()
    };
    assert!(check_history(&history).is_empty());
    history.missing_grant = Some("no worker acquired the mutex".to_owned());
    assert_eq!(
        find_violation_times(ViolationKind::NoProgress, &history).len(),
        1
    );
}

#[test]
fn orphans_and_unexpected_errors_violate_guarantees() {
    let mut history = build_valid_history();
    history.orphaned_locks.push(Lock::Semaphore);
    history.unexpected_errors.push(UnexpectedError {
        timestamp: 7,
        worker: 1,
        lock: Lock::Mutex,
        message: "Config".to_owned(),
    });
    let kinds = Vec::from_iter(
        check_history(&history)
            .iter()
            .map(|violation| violation.kind),
    );
    assert_eq!(
        kinds,
        [ViolationKind::Orphan, ViolationKind::UnexpectedError]
    );
    assert!(kinds.iter().all(|kind| kind.violates_guarantee()));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn first_overlap_is_the_first_instant_with_permits_above_the_limit(
        intervals in vec((1..=SEMAPHORE_LIMIT, 0..60_u64, 1..12_u64), 0..8),
    ) {
        let count_permits_at = |instant| {
            let active_intervals = intervals.iter().filter(|(_, start, duration)| (*start..start + duration).contains(&instant));
            active_intervals.map(|(permits, ..)| permits).sum::<u32>()
        };
        let holds = intervals.iter().map(|&(permits, start, duration)| build_hold(Permits(permits), 0, start, start + duration));
        let first_overlap = find_overlap_times(Vec::from_iter(holds)).first().copied();
        prop_assert_eq!(first_overlap, (0..80).find(|&instant| count_permits_at(instant) > SEMAPHORE_LIMIT));
    }
}
