use leasehold_core::{
    ErrorKind,
    backend::{ClaimId, Standing},
};
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

/// A log in layout version 1. Every later release must replay it to the same queue.
const VERSION_1_LOG: &str = "leasehold-sql/1
leasehold/1
00000000000000000000000000000001 900 1 1 1500 leased 7@a first
00000000000000000000000000000002 901 1 1 1100 leased 7@a dead

ticket 901
mark 00000000000000aa
at 1000
join 00000000000000000000000000000003 1 4294967295 5000 wait 8@b two%0Arows
join 00000000000000000000000000000004 1 1 5000 try 8@b refused
join 00000000000000000000000000000005 1 1 5000 wait 8@b
mark 00000000000000bb
at 1200
renew 00000000000000000000000000000002 1 5000
renew 00000000000000000000000000000001 4294967295 5000
release 00000000000000000000000000000003 9000
mark 00000000000000cc";

fn build_name() -> Name {
    Name::new("job").unwrap()
}

fn replay_log(log: &str) -> Result<Replay> {
    Replay::of(&build_name(), log, &"the row")
}

fn append_record(log: &mut String, now: u64, claim: &Claim, verb: Verb) {
    *log += &format!("{AT}{now}{}", record([Call { claim, verb }]));
}

fn build_claim() -> Claim {
    Claim::new(build_name(), Share::EXCLUSIVE, Duration::from_micros(100))
}

fn get_status(log: &str, claim: &Claim) -> Standing {
    let replay = replay_log(log).unwrap();
    replay.line.standing(claim.id, replay.now)
}

fn build_proptest_config() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

#[test]
fn version_1_log_replays_to_expected_snapshot() {
    assert_eq!(
        replay_log(VERSION_1_LOG).unwrap().snapshot(),
        "leasehold-sql/1
leasehold/1
00000000000000000000000000000001 900 1 4294967295 6200 leased 7@a first
00000000000000000000000000000003 1000 1 4294967295 10200 lingering 8@b two%0Arows
00000000000000000000000000000005 1001 1 1 6000 leased 8@b

ticket 1001
mark 00000000000000cc"
    );
}

#[test]
fn newer_layout_version_is_rejected() {
    let error = replay_log("leasehold-sql/2\nanything").unwrap_err();
    assert!(error.message().contains(r#"version "2""#), "{error}");
}

#[test]
fn tickets_increase_on_empty_queue_after_clock_steps_back() {
    let (first, second, mut log) = (build_claim(), build_claim(), HEADER.to_owned());
    let linger = Duration::ZERO;
    append_record(&mut log, 5000, &first, Verb::Join);
    append_record(&mut log, 5001, &first, Verb::Release { linger });
    log = replay_log(&log).unwrap().snapshot();
    append_record(&mut log, 10, &second, Verb::Join);
    assert_eq!(get_status(&log, &second), Standing::Held { ticket: 5001 });
}

#[test]
fn delayed_renewal_with_earlier_timestamp_does_not_restore_claim() {
    let (first, second, mut log) = (build_claim(), build_claim(), HEADER.to_owned());
    append_record(&mut log, 1000, &first, Verb::Join);
    append_record(&mut log, 1100, &second, Verb::Join);
    append_record(&mut log, 1099, &first, Verb::Renew);
    assert_eq!(get_status(&log, &first), Standing::Absent);
    assert_eq!(get_status(&log, &second), Standing::Held { ticket: 1100 });
}

#[test]
fn only_immediate_release_by_holder_is_not_durable() {
    let is_durable = |claim, verb| Call { claim, verb }.must_last();
    let build_release = |secs| Verb::Release {
        linger: Duration::from_secs(secs),
    };
    let (holder, mut by_receipt) = (build_claim(), build_claim());
    by_receipt.lease = Duration::ZERO;
    assert!(is_durable(&holder, Verb::Join) && is_durable(&holder, Verb::Renew));
    assert!(is_durable(&holder, build_release(1)) && is_durable(&by_receipt, build_release(0)));
    assert!(!is_durable(&holder, build_release(0)));
}

proptest! {
    #![proptest_config(build_proptest_config())]

    #[test]
    fn corrupt_log_does_not_panic(
        offset in 0..VERSION_1_LOG.len(),
        removed_len in 0..40_usize,
        patch in "(\\PC|\n| |[0-9]{1,25}){0,6}",
    ) {
        let log = [&VERSION_1_LOG[..offset], &patch, VERSION_1_LOG.get(offset + removed_len..).unwrap_or("")].concat();
        match replay_log(&log) {
            Ok(replay) => drop(replay.snapshot()),
            Err(error) => prop_assert_eq!(error.kind(), ErrorKind::Config),
        }
    }

    #[test]
    fn snapshot_at_any_mark_preserves_replay_result(
        steps in prop::collection::vec((0..6_u128, 0..5_u8, 1..4_u32, 0..60_u64, any::<String>()), 1..40),
    ) {
        let (mut full_log, mut compacted_log, mut now) = (HEADER.to_owned(), HEADER.to_owned(), 0);
        for (id, verb, limit, time_step, label) in steps {
            let mut claim = build_claim();
            (claim.id, claim.share.limit, claim.waits) = (ClaimId(id), limit, verb == 0);
            claim.label = Label::from_stored(&format!("{label}\n\nat 1"));
            let verb = match verb {
                0 | 1 => Verb::Join,
                2 => Verb::Renew,
                _ => Verb::Release { linger: Duration::from_micros(u64::from(verb - 3) * 50) },
            };
            now += time_step;
            let mut new_record = String::new();
            append_record(&mut new_record, now, &claim, verb);
            full_log += &new_record;
            compacted_log += &new_record;
            let snapshot = replay_log(&compacted_log).unwrap().snapshot();
            prop_assert_eq!(&snapshot, &replay_log(&full_log).unwrap().snapshot());
            prop_assert!(snapshot.ends_with(&new_record[new_record.len() - MARK_LEN..]));
            if time_step % 3 == 0 {
                compacted_log = snapshot;
            }
        }
    }
}
