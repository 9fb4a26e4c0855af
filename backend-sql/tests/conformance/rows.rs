//! Log compaction, the sweep of expired rows, and concurrent writes to one row.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use leasehold_conformance::{Case, Context, Need, wait_until};
use leasehold_core::backend::{Claim, Release, Standing};
use tokio::time::Instant;

use crate::support::*;

pub(crate) fn list_cases<DB: TestDatabase>() -> Vec<Case> {
    generic_cases![DB;
        log_length_is_bounded,
        snapshot_of_records_lost_in_crash_is_not_applied,
        grant_by_poll_invalidates_delayed_renewal,
        row_is_swept_after_grace_period_and_tickets_increase,
        contention_does_not_starve_renewals_or_log_errors: Need::OwnStore,
    ]
}

async fn log_length_is_bounded<DB: TestDatabase>(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let (backend, holder) = (context.backend().await?, build_claim("job"));
    let expected = backend.acquire(&holder).await?;
    for _ in 0..60 {
        assert_eq!(backend.renew(&holder).await?, expected);
    }
    let log = read_log::<DB>(&context, "job").await?;
    ensure!(
        log.len() < 3000,
        "the log was not compacted after renewals: {log}"
    );

    // The lingering holder does not write again, so the rejected acquires must compact the log.
    backend.release(&holder, LONG_LEASE).await?;
    for _ in 0..60 {
        let mut attempt = build_claim("job");
        attempt.waits = false;
        assert_eq!(backend.acquire(&attempt).await?.standing, Standing::Absent);
    }
    let log = read_log::<DB>(&context, "job").await?;
    ensure!(
        log.len() < 3000,
        "the log was not compacted after rejected acquires: {log}"
    );
    Ok(())
}

async fn snapshot_of_records_lost_in_crash_is_not_applied<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    let context = context.with_long_ttl();
    let (holder_client, waiter_client) = (context.backend().await?, context.backend().await?);
    let (holder, waiter) = (build_claim("job"), build_claim("job"));
    let expected = holder_client.acquire(&holder).await?;
    let durable_log = read_log::<DB>(&context, "job").await?;
    // These claims make the log long enough that `holder_client` caches a snapshot for its next write.
    let lost_claims: Vec<_> = (0..6).map(|_| build_claim("job")).collect();
    holder_client.acquire_all(&lost_claims).await;
    write_log::<DB>(&context, "job", &durable_log).await?;

    waiter_client.acquire(&waiter).await?;
    assert_eq!(holder_client.renew(&holder).await?, expected);
    let entries = waiter_client.inspect(&holder.name).await?;
    assert_eq!(
        Vec::from_iter(entries.iter().map(|entry| entry.id)),
        [holder.id, waiter.id]
    );
    Ok(())
}

async fn grant_by_poll_invalidates_delayed_renewal<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    let context = context.with_long_ttl();
    let backend = context.backend().await?;
    let claims = [
        build_claim_with_lease("job", Duration::from_millis(50)),
        build_claim("job"),
    ];
    let enqueued_at = expect_held(backend.acquire_all(&claims).await.remove(0)?)?;
    let poll_waiter = || async { expect_held(backend.look_all(&claims[1..]).await.remove(0)?) };
    let granted_ticket = wait_until("the holder's lease to expire", poll_waiter).await?;

    let delayed_record = format!(
        "\nat {enqueued_at}\nrenew {} 1 600000000\nmark {:016}",
        claims[0].id, 0
    );
    write_log::<DB>(
        &context,
        "job",
        &(read_log::<DB>(&context, "job").await? + &delayed_record),
    )
    .await?;
    assert_eq!(backend.renew(&claims[0]).await?.standing, Standing::Absent);
    assert_eq!(poll_waiter().await?, granted_ticket);
    Ok(())
}

async fn row_is_swept_after_grace_period_and_tickets_increase<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    let (lease, grace) = (Duration::from_millis(100), Duration::from_secs(3));
    let url = context.clone().with_long_ttl().url()?;
    let url = url
        .split_once("&grace=")
        .map_or(&*url, |(prefix, _)| prefix);
    let backend = context
        .backend_at(&format!("{url}&grace={grace:?}"))
        .await?;
    let _sweeping_client = context.backend_at(&format!("{url}&grace=0s")).await?;
    let lingering_claim = build_claim("lingering");
    backend.acquire(&lingering_claim).await?;
    backend.release(&lingering_claim, LONG_LEASE).await?;

    let used_at = Instant::now();
    let first_ticket = acquire_and_release(&*backend, "job", lease).await?;
    wait_until("the sweep", || async {
        ensure!(read_log::<DB>(&context, "job").await?.is_empty());
        Ok(())
    })
    .await?;
    assert!(used_at.elapsed() >= grace);
    assert!(acquire_and_release(&*backend, "job", lease).await? > first_ticket);
    assert_eq!(backend.inspect(&lingering_claim.name).await?.len(), 1);
    Ok(())
}

async fn contention_does_not_starve_renewals_or_log_errors<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    let context = context.with_long_ttl();
    let set_isolation = match DB::SCHEME {
        "postgres" => "ALTER DATABASE postgres SET default_transaction_isolation = serializable",
        "mysql" => "SET GLOBAL TRANSACTION ISOLATION LEVEL SERIALIZABLE",
        _ => "PRAGMA journal_mode = WAL",
    };
    execute_sql::<DB>(&context, set_isolation).await?;
    let (backend, holder) = (context.backend().await?, build_claim("0"));
    let expected = backend.acquire(&holder).await?;

    // Each contender acquires the same names in a different order.
    let run_contender = async |contender_index: usize| {
        let backend = context.backend().await?;
        for _ in 0..25 {
            let build_name = |index: usize| {
                ((contender_index + index * (2 * contender_index + 1)) % 8).to_string()
            };
            let claims: Vec<Claim> = (0..8)
                .map(|index| build_claim(&build_name(index)))
                .collect();
            (backend.acquire_all(&claims).await.into_iter())
                .try_for_each(|result| result.map(drop))?;
            let linger = Duration::ZERO;
            let build_release = |claim| Release { claim, linger };
            let releases: Vec<_> = claims.into_iter().map(build_release).collect();
            for released in backend.release_all(&releases).await {
                assert!(released?);
            }
        }
        backend.close().await;
        anyhow::Ok(())
    };
    let renew_holder = async {
        loop {
            assert_eq!(backend.renew(&holder).await?, expected);
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::select! {
        result = try_join_all((0..8).map(run_contender)) => drop(result?),
        failure = renew_holder => return failure,
    }
    check_server_log(&context)
}
