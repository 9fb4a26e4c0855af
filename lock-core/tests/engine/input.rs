//! Invalid input fails immediately with a specific error.

use std::time::Duration;

use leasehold_core::{
    ErrorKind, Guarantees, Locks, Memory, Name, Token, backend::Waking, parse_duration,
};
use proptest::{prelude::*, test_runner::RngSeed};

use crate::harness::{Network, TTL, get_error_kind, ms};

fn create_client() -> Locks {
    Locks::builder(Memory::new()).build()
}

#[tokio::test(start_paused = true)]
async fn unsatisfiable_requests_are_invalid_input() {
    let locks = create_client();
    let owner = locks.owner();
    let _read_guard = owner.read("read").await.unwrap();
    let mut permit = locks.semaphore("pool", 2).await.unwrap();
    let error_kinds = [
        get_error_kind(locks.lock("").await),
        get_error_kind(locks.lock("n".repeat(1025)).await),
        get_error_kind(locks.lock("job").label("l".repeat(1025)).await),
        get_error_kind(locks.lock("job").max_hold(Duration::ZERO).await),
        get_error_kind(locks.lock("job").min_hold(Duration::MAX).await),
        get_error_kind(locks.semaphore("pool", 0).await),
        get_error_kind(locks.semaphore("pool", 2).permits(0).await),
        get_error_kind(locks.semaphore("pool", 2).permits(3).await),
        get_error_kind(locks.lock_all([""; 0]).await),
        get_error_kind(locks.lock("job").await.unwrap().detach(Duration::MAX).await),
        get_error_kind(
            locks
                .once("job", Duration::ZERO, async |_| Ok::<_, ()>(()))
                .await,
        ),
        get_error_kind(locks.read("job").once(TTL, async |_| Ok::<_, ()>(())).await),
        get_error_kind(locks.release("receipt").await),
        get_error_kind(owner.lock("read").await),
        get_error_kind(permit.downgrade().await),
    ];
    assert_eq!(error_kinds, [ErrorKind::InvalidInput; 15]);
    assert!(permit.is_held());
}

#[tokio::test(start_paused = true)]
async fn zero_and_maximum_durations_behave_as_documented() {
    let locks = create_client();
    let guard = locks
        .lock("job")
        .timeout(Duration::MAX)
        .max_hold(Duration::MAX)
        .min_hold(ms(0))
        .await
        .unwrap();
    assert_eq!(
        get_error_kind(locks.lock("job").timeout(Duration::ZERO).await),
        ErrorKind::TimedOut
    );
    guard.release().await.unwrap();
    assert!(
        locks
            .lock("job")
            .timeout(Duration::ZERO)
            .await
            .unwrap()
            .is_held()
    );
}

#[tokio::test(start_paused = true)]
async fn out_of_range_settings_are_config_errors() {
    for ttl in [Duration::ZERO, Duration::from_nanos(1), Duration::MAX] {
        assert_eq!(
            get_error_kind(Locks::builder(Memory::new()).ttl(ttl).connect().await),
            ErrorKind::Config
        );
        assert_eq!(
            get_error_kind(
                Locks::builder(Memory::new())
                    .ttl(ttl)
                    .build()
                    .lock("job")
                    .await
            ),
            ErrorKind::Config
        );
    }
    assert_eq!(
        get_error_kind(
            Locks::builder(Memory::new())
                .token_offset(u64::MAX)
                .connect()
                .await
        ),
        ErrorKind::Config
    );
    let overflowing_client = Locks::builder(Memory::new())
        .token_offset(i64::MAX as u64)
        .build();
    assert_eq!(
        get_error_kind(overflowing_client.lock("job").await),
        ErrorKind::Config
    );
    assert!(
        overflowing_client
            .inspect("job")
            .await
            .unwrap()
            .holders
            .is_empty()
    );
}

#[tokio::test(start_paused = true)]
async fn ttl_above_a_non_zero_grace_period_is_rejected() {
    let build_client = |grace| {
        let guarantees = Guarantees {
            grace: Some(grace),
            ..Guarantees::default()
        };
        Network::default()
            .create_client_with(Waking::Pushed, guarantees)
            .0
    };
    let error = build_client(TTL - ms(1)).lock("job").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.message().contains("set grace=3s"), "{error}");
    let unbounded_client = build_client(Duration::MAX);
    let error = unbounded_client.lock("job").await.unwrap_err();
    assert!(error.message().contains("at most 24h"), "{error}");
    assert!(
        build_client(TTL).lock("job").await.is_ok()
            && build_client(ms(0)).lock("job").await.is_ok()
    );
}

#[test]
fn parse_duration_accepts_common_formats_and_rejects_invalid_text() {
    for text in [
        "90",
        "90s",
        " 90 S ",
        "1.5m",
        "1M30s",
        "1 min 30 sec",
        "90000ms",
        "90.0",
        "90 Seconds",
    ] {
        assert_eq!(parse_duration(text).unwrap(), ms(90_000), "{text}");
    }
    for text in ["", "-1", "soon", "NaN", "inf", "1e400", "1,5s"] {
        assert_eq!(
            get_error_kind(parse_duration(text)),
            ErrorKind::InvalidInput,
            "{text}"
        );
    }
}

fn block_on<F: Future>(future: F) -> F::Output {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(future)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn name_is_preserved_or_rejected_for_its_length(text in "(?s).{0,600}") {
        prop_assert_eq!(Name::new(&text).ok().map(|name| name.to_string()), (1..=1024).contains(&text.len()).then_some(text));
    }

    #[test]
    fn receipt_for_any_name_needs_no_quoting_and_releases_the_lock(name in "(?s).{1,50}") {
        block_on(async {
            let locks = create_client();
            let receipt = locks.lock(&name).await.unwrap().detach(TTL).await.unwrap();
            assert!(receipt.bytes().all(|byte| byte.is_ascii_alphanumeric() || b":%-_./".contains(&byte)));
            assert!(locks.release(format!(" {receipt}\n")).await.unwrap());
        });
    }

    #[test]
    fn forged_receipt_releases_nothing(receipt in "(leasehold[12]:)?[0-9a-f+é]{30,33}:?(%[0-9a-fz]{0,2}|.){0,5}") {
        let result = block_on(async { create_client().release(receipt).await.map_err(|error| error.kind()) });
        prop_assert!(matches!(result, Ok(false) | Err(ErrorKind::InvalidInput)));
    }

    #[test]
    fn token_and_duration_parse_errors_are_invalid_input(text in "[-+0-9.e ]{0,24}[a-zµ]{0,3}") {
        for error in [text.parse::<Token>().err(), parse_duration(&text).err()].into_iter().flatten() {
            prop_assert_eq!(error.kind(), ErrorKind::InvalidInput);
        }
    }

    #[test]
    fn token_round_trips_through_a_string(number in 0..i64::MAX) {
        prop_assert_eq!(i64::from(Token::try_from(number).unwrap().to_string().parse::<Token>().unwrap()), number);
    }
}
