//! The stored layout, and the handling of keys written by other applications.

use anyhow::{Result, ensure};
use leasehold_conformance::{Case, Context, cases};
use leasehold_core::{
    ErrorKind::Config,
    backend::{Claim, ClaimId, Share, Standing},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::support::{
    NO_LINGER, RawClient, build_claim, build_exclusive_claim, build_key, expect_error, expect_held,
    expect_waiting, get_server,
};

/// The value that a simulated third-party library stores in a lock key.
const FOREIGN_TOKEN: &str = "foreign token";
/// A substring of the error for a key that contains another application's data.
const FOREIGN_DATA_MESSAGE: &str = "data that Leasehold did not write";

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        queue_key_exists_only_under_contention,
        hold_blocks_set_nx,
        set_nx_blocks_claims_and_preserves_queue_order,
        foreign_lock_can_be_inspected_and_force_released,
        deleting_the_lock_key_removes_holders_and_promotes_the_next_waiter,
        foreign_data_fails_only_its_claim_and_is_not_modified,
        newer_layout_version_is_rejected,
        layout_version_1_is_readable,
        corrupt_values_return_a_response_or_a_config_error,
    ]
}

/// Locks `lock_key` with `SET NX`, as other libraries do. Returns true on success.
async fn acquire_foreign_lock(client: &RawClient, lock_key: &str) -> Result<bool> {
    client
        .send_command(&["SET", lock_key, FOREIGN_TOKEN, "NX", "PX", "600000"])
        .await
}

async fn queue_key_exists_only_under_contention(cx: Context) -> Result<()> {
    let (backend, namespace) = (cx.backend().await?, &cx.settings().namespace);
    let count_keys = || async { anyhow::Ok(get_server(&cx)?.keys(namespace).await?.len()) };
    let (holder, waiter) = (build_exclusive_claim("x")?, build_exclusive_claim("x")?);
    expect_held(backend.acquire(&holder).await?)?;
    let try_claim = Claim {
        waits: false,
        ..build_exclusive_claim("x")?
    };
    ensure!(backend.acquire(&try_claim).await?.standing == Standing::Absent);
    expect_held(backend.renew(&holder).await?)?;
    ensure!(
        count_keys().await? == 2,
        "expected only the marker key and the lock key"
    );
    expect_waiting(backend.acquire(&waiter).await?)?;
    ensure!(count_keys().await? == 3);
    ensure!(backend.release(&holder, NO_LINGER).await?);
    ensure!(backend.release(&waiter, NO_LINGER).await?);
    ensure!(count_keys().await? == 1);
    Ok(())
}

async fn hold_blocks_set_nx(cx: Context) -> Result<()> {
    let (admin, backend) = (
        RawClient::connect(get_server(&cx)?).await?,
        cx.backend().await?,
    );
    let lock_key = build_key(&cx, ":x");
    let (writer, reader) = (build_exclusive_claim("x")?, build_claim("x", Share::READ)?);
    for claim in [&writer, &reader] {
        backend.acquire(claim).await?;
        ensure!(!acquire_foreign_lock(&admin, &lock_key).await?);
    }
    backend.release(&writer, NO_LINGER).await?;
    ensure!(!acquire_foreign_lock(&admin, &lock_key).await?);
    backend.release(&reader, NO_LINGER).await?;
    ensure!(acquire_foreign_lock(&admin, &lock_key).await?);
    Ok(())
}

async fn set_nx_blocks_claims_and_preserves_queue_order(cx: Context) -> Result<()> {
    let (admin, backend) = (
        RawClient::connect(get_server(&cx)?).await?,
        cx.backend().await?,
    );
    let (lock_key, waiter) = (build_key(&cx, ":x"), build_claim("x", Share::READ)?);
    ensure!(acquire_foreign_lock(&admin, &lock_key).await?);
    let status = backend.acquire(&waiter).await?.standing;
    ensure!(
        matches!(status, Standing::Waiting { look_in: Some(delay), .. } if delay.as_millis() <= 20),
        "expected Waiting with a poll delay of at most 20 ms, got {status:?}"
    );
    expect_waiting(backend.renew(&waiter).await?)?;
    ensure!(admin.send_command::<String>(&["GET", &lock_key]).await? == FOREIGN_TOKEN);

    admin.run_command(&["DEL", &lock_key]).await?;
    expect_waiting(backend.acquire(&build_exclusive_claim("x")?).await?)?;
    expect_held(backend.renew(&waiter).await?).map(drop)
}

async fn foreign_lock_can_be_inspected_and_force_released(cx: Context) -> Result<()> {
    let (admin, backend) = (
        RawClient::connect(get_server(&cx)?).await?,
        cx.backend().await?,
    );
    let waiter = build_exclusive_claim("x")?;
    // The key has no expiry, which is redis-py's default.
    admin
        .run_command(&["SET", &build_key(&cx, ":x"), FOREIGN_TOKEN])
        .await?;
    expect_waiting(backend.acquire(&waiter).await?)?;
    let removed_entries = backend.force(&waiter.name).await?;
    let actual = removed_entries
        .iter()
        .map(|entry| (entry.ticket, entry.time_left, entry.label.text()));
    ensure!(
        actual.eq([(None, None, FOREIGN_TOKEN)]),
        "{removed_entries:?}"
    );
    expect_held(backend.renew(&waiter).await?).map(drop)
}

async fn deleting_the_lock_key_removes_holders_and_promotes_the_next_waiter(
    cx: Context,
) -> Result<()> {
    let (admin, backend) = (
        RawClient::connect(get_server(&cx)?).await?,
        cx.backend().await?,
    );
    let (holder, waiter) = (build_exclusive_claim("x")?, build_exclusive_claim("x")?);
    expect_held(backend.acquire(&holder).await?)?;
    expect_waiting(backend.acquire(&waiter).await?)?;
    admin.run_command(&["DEL", &build_key(&cx, ":x")]).await?;
    ensure!(backend.renew(&holder).await?.standing == Standing::Absent);
    expect_held(backend.renew(&waiter).await?).map(drop)
}

async fn foreign_data_fails_only_its_claim_and_is_not_modified(cx: Context) -> Result<()> {
    let (admin, backend) = (
        RawClient::connect(get_server(&cx)?).await?,
        cx.backend().await?,
    );
    let foreign_keys = [":hash", "/line:set", "/line:text"].map(|suffix| build_key(&cx, suffix));
    let [hash_key, set_key, string_key] = &foreign_keys;
    admin
        .run_command(&["HSET", hash_key, "field", "value"])
        .await?;
    admin.run_command(&["ZADD", set_key, "1", "member"]).await?;
    admin.run_command(&["SET", string_key, "value"]).await?;
    let take_snapshot = || async {
        let mut snapshot = Vec::new();
        for key in &foreign_keys {
            let dump: Vec<u8> = admin.send_command(&["DUMP", key]).await?;
            let ttl_millis: i64 = admin.send_command(&["PTTL", key]).await?;
            snapshot.push((dump, ttl_millis));
        }
        anyhow::Ok(snapshot)
    };
    let initial_snapshot = take_snapshot().await?;

    let claims = ["hash", "set", "text", "valid"].map(build_exclusive_claim);
    let claims = claims.into_iter().collect::<Result<Vec<_>>>()?;
    for mut responses in [
        backend.acquire_all(&claims).await,
        backend.renew_all(&claims).await,
    ] {
        expect_held(responses.remove(3)?)?;
        for (claim, response) in claims.iter().zip(responses) {
            expect_error(response, Config, &[FOREIGN_DATA_MESSAGE, &claim.name])?;
            let result = backend.release(claim, NO_LINGER).await;
            expect_error(result, Config, &[FOREIGN_DATA_MESSAGE])?;
            let result = backend.force(&claim.name).await;
            expect_error(result, Config, &[FOREIGN_DATA_MESSAGE])?;
        }
    }
    ensure!(take_snapshot().await? == initial_snapshot);

    let marker_key = build_key(&cx, "/marker");
    admin.run_command(&["SET", &marker_key, "value"]).await?;
    let result = backend.ready().await;
    expect_error(result, Config, &[FOREIGN_DATA_MESSAGE, &marker_key]).map(drop)
}

async fn newer_layout_version_is_rejected(cx: Context) -> Result<()> {
    let (admin, backend) = (
        RawClient::connect(get_server(&cx)?).await?,
        cx.backend().await?,
    );
    let [lock_key, queue_key, marker_key] =
        [":lock", "/line:queue", "/marker"].map(|suffix| build_key(&cx, suffix));
    admin
        .run_command(&["SET", &lock_key, "leasehold/2 anything"])
        .await?;
    admin
        .run_command(&["ZADD", &queue_key, "0", "leasehold/2"])
        .await?;
    let expected = ["leasehold/2", "upgrade"];
    for name in ["lock", "queue"] {
        let result = backend.acquire(&build_exclusive_claim(name)?).await;
        expect_error(result, Config, &expected)?;
    }
    admin
        .run_command(&["SET", &marker_key, "leasehold/2 anything"])
        .await?;
    let result = backend.acquire(&build_exclusive_claim("unlocked")?).await;
    expect_error(result, Config, &expected).map(drop)
}

/// Values in layout version 1: the lock key of an uncontended claim, the lock key of a queue, and
/// that queue's members. Claim 1 holds and claim 2 waits. Both leases expire in the year 2100.
const V1_FIXTURE: [&str; 9] = [
    "leasehold/1 0000000000000007 00000000000000000000000000000001 1 0000000001 00000000000000aa 9@host job",
    "leasehold/1 line 0000000000000001",
    "leasehold/1",
    "c 00000000000000000000000000000001 0000000000000007 0004102444800000 h leased 1 0000000001 00000000000000aa 9@host job",
    "c 00000000000000000000000000000002 0000000000000008 0004102444800000 w leased 1 4294967295 00000000000000aa 9@host ",
    "e 0004102444800000 00000000000000000000000000000001 leased",
    "e 0004102444800000 00000000000000000000000000000002 leased",
    "h 0000000001 00000000000000000000000000000001 0000000000000007 1",
    "w 0000000000000008 00000000000000000000000000000002 1 4294967295",
];

/// Stores `values`, ordered as in [`V1_FIXTURE`], under the names `single` and `queue`. Returns the
/// uncontended claim, the queue's holder and the queue's waiter.
async fn write_fixture(
    cx: &Context,
    admin: &RawClient,
    values: &[impl AsRef<str>],
) -> Result<[Claim; 3]> {
    let lock_keys = [":single", ":queue"].map(|suffix| build_key(cx, suffix));
    let queue_key = build_key(cx, "/line:queue");
    admin
        .run_command(&["DEL", &queue_key, &build_key(cx, "/line:single")])
        .await?;
    for (key, value) in lock_keys.iter().zip(values) {
        admin
            .run_command(&["SET", key, value.as_ref(), "PX", "600000"])
            .await?;
    }
    let mut zadd_command = vec!["ZADD", &queue_key];
    zadd_command.extend(values[2..].iter().flat_map(|member| ["0", member.as_ref()]));
    admin.run_command(&zadd_command).await?;
    let build_claim_with_id = |name, id| {
        anyhow::Ok(Claim {
            id: ClaimId(id),
            ..build_exclusive_claim(name)?
        })
    };
    Ok([
        build_claim_with_id("single", 1)?,
        build_claim_with_id("queue", 1)?,
        build_claim_with_id("queue", 2)?,
    ])
}

async fn layout_version_1_is_readable(cx: Context) -> Result<()> {
    let (admin, backend) = (
        RawClient::connect(get_server(&cx)?).await?,
        cx.backend().await?,
    );
    let [uncontended_claim, holder, waiter] = write_fixture(&cx, &admin, &V1_FIXTURE).await?;
    for claim in [&uncontended_claim, &holder] {
        ensure!(backend.inspect(&claim.name).await?[0].label.text() == "job");
        ensure!(expect_held(backend.renew(claim).await?)? == 7);
    }
    expect_waiting(backend.renew(&waiter).await?)?;
    ensure!(backend.release(&holder, NO_LINGER).await?);
    ensure!(expect_held(backend.renew(&waiter).await?)? == 8);
    Ok(())
}

async fn corrupt_values_return_a_response_or_a_config_error(cx: Context) -> Result<()> {
    let (admin, backend) = (
        RawClient::connect(get_server(&cx)?).await?,
        cx.backend().await?,
    );
    let replacements = ["", " ", "-", "x", "9", "99999999999999999999999", "\n", "é"];
    let mut error_count = 0;
    for seed in 0..200 {
        let (mut rng, mut values) = (StdRng::seed_from_u64(seed), V1_FIXTURE.map(String::from));
        let value = &mut values[rng.random_range(..V1_FIXTURE.len())];
        let start = rng.random_range(..value.len());
        let end = value.len().min(start + rng.random_range(..20_usize));
        value.replace_range(
            start..end,
            replacements[rng.random_range(..replacements.len())],
        );
        let claims = write_fixture(&cx, &admin, &values).await?;

        let mut results = Vec::new();
        for claim in &claims {
            results.push(backend.inspect(&claim.name).await.map(drop));
            results.push(backend.acquire(claim).await.map(drop));
            results.push(backend.release(claim, NO_LINGER).await.map(drop));
        }
        for error in results.into_iter().filter_map(Result::err) {
            ensure!(
                error.kind() == Config,
                "seed {seed}: {error} from {values:#?}"
            );
            error_count += 1;
        }
    }
    ensure!(
        error_count > 100,
        "expected more than 100 errors, got {error_count}"
    );
    Ok(())
}
