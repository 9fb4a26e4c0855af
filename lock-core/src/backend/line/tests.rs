use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::{error::ErrorKind, name::Name};

const READ: Share = Share::READ;
const WRITE: Share = Share::EXCLUSIVE;

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn build_claim(share: Share) -> Claim {
    Claim::new(Name::new("job").unwrap(), share, secs(10))
}

#[test]
fn grant_rule_implements_mutex_read_write_lock_and_semaphore() {
    let build_share = |permits, limit| Share { permits, limit };
    assert_eq!(count_holders([]), 0);
    assert_eq!(count_holders([WRITE, WRITE]), 1);
    assert_eq!(count_holders([WRITE, READ]), 1);
    assert_eq!(
        count_holders([READ, READ, WRITE, READ]),
        2,
        "a reader must not be granted before an earlier writer"
    );
    assert_eq!(
        count_holders([build_share(2, 5), build_share(4, 5), build_share(1, 5)]),
        1,
        "a claim for 1 permit must not be granted before an earlier claim for 4"
    );
    assert_eq!(
        count_holders([build_share(1, 2), build_share(1, 9), build_share(1, 9)]),
        2,
        "the minimum limit must apply"
    );
    assert_eq!(
        count_holders([build_share(u32::MAX, u32::MAX), READ]),
        1,
        "the permit sum must not overflow"
    );
}

#[test]
fn repeated_acquire_renews_the_lease_and_keeps_the_ticket() {
    let (mut queue, claim) = (Line::default(), build_claim(WRITE));
    queue.acquire(&claim, secs(0), || 1);
    assert_eq!(
        queue.acquire(&claim, secs(8), || 2),
        Standing::Held { ticket: 1 }
    );
    assert_eq!((queue.entries.len(), queue.ends()), (1, Some(secs(18))));
}

#[test]
fn waiting_status_has_queue_position_and_earliest_expiry_ahead() {
    let mut queue = Line::default();
    queue.acquire(&build_claim(WRITE), secs(0), || 1);
    queue.acquire(&build_claim(WRITE), secs(1), || 2);
    let status = queue.acquire(&build_claim(WRITE), secs(3), || 3);
    assert_eq!(
        status,
        Standing::Waiting {
            behind: 2,
            look_in: Some(secs(7))
        }
    );
}

#[test]
fn delayed_renewal_neither_recreates_an_entry_nor_changes_its_linger() {
    let (mut queue, claim) = (Line::default(), build_claim(WRITE));
    queue.acquire(&claim, secs(0), || 1);
    assert!(queue.release(claim.id, secs(2), secs(1)));
    assert_eq!(queue.renew(&claim, secs(2)), Standing::Absent);
    assert_eq!(queue.ends(), Some(secs(3)));
    queue.expire(secs(3));
    assert_eq!(queue.renew(&claim, secs(3)), Standing::Absent);
    assert_eq!(queue, Line::default());
}

#[test]
fn delayed_renewal_does_not_revert_a_downgrade() {
    let (mut queue, writer) = (Line::default(), build_claim(WRITE));
    queue.acquire(&writer, secs(0), || 1);
    queue.renew(
        &Claim {
            share: READ,
            ..writer.clone()
        },
        secs(1),
    );
    queue.renew(&writer, secs(2));
    assert_eq!(queue.entries[0].share, READ);
}

#[test]
fn layout_version_1_is_decoded_and_version_2_is_rejected() {
    let encoded =
        "leasehold/1\n000000000000000000000000000000ff 7 2 5 1500000 lingering 42@web 100%25%0A";
    let expected_entry = Entry {
        id: ClaimId(255),
        ticket: 7,
        share: Share {
            permits: 2,
            limit: 5,
        },
        label: Label::from_stored("42@web 100%\n"),
        ends: Duration::from_millis(1500),
        lingering: true,
    };
    assert_eq!(
        Line::decode(encoded.as_bytes(), "the row").unwrap().entries,
        [expected_entry]
    );
    let error = Line::decode(b"leasehold/2", "the row").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.message().contains("upgrade"), "{error}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_label_round_trips_through_encoding(text in ".{0,40}") {
        let mut queue = Line::default();
        queue.acquire(&Claim { label: Label::new(&text).unwrap(), ..build_claim(READ) }, secs(1), || 1);
        let decoded = Line::decode(queue.encode().as_bytes(), "the row").unwrap();
        prop_assert_eq!(decoded.entries[0].label.text(), text);
        prop_assert_eq!(decoded, queue);
    }

    #[test]
    fn corrupted_encoding_is_a_config_error_or_round_trips(offset in 0..70_usize, replacement in prop::collection::vec(any::<u8>(), 0..8)) {
        let mut encoded = b"leasehold/1\n000000000000000000000000000000ff 7 2 5 1500000 leased 42@web a".to_vec();
        encoded.splice(offset..offset + 2, replacement);
        match Line::decode(&encoded, "the row") {
            Ok(queue) => prop_assert_eq!(Line::decode(queue.encode().as_bytes(), "the row").unwrap(), queue),
            Err(error) => prop_assert_eq!(error.kind(), ErrorKind::Config),
        }
    }
}
