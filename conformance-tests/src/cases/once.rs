//! `once`: an operation that succeeds at most once per retention period.

use std::{
    future::pending,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use anyhow::Result;
use futures_util::future::try_join_all;
use leasehold_core::ErrorKind;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};

use super::support::{
    OBSERVATION_PERIOD, STALL_ALLOWANCE, check, check_eq, expect_error, spawn_task,
};
use crate::{case::Case, cases, client::Client, context::Context, wait::with_timeout};

const RETENTION: Duration = Duration::from_secs(60);

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        one_caller_succeeds_after_others_fail,
        success_is_recorded_for_the_retention_period,
        another_caller_runs_after_the_holder_is_partitioned,
    ]
}

/// Calls `once`, and returns true if this client executed the operation.
async fn try_run_once(client: &Client, retention: Duration) -> Result<bool> {
    Ok(client
        .once("x", retention, |_hold| async { anyhow::Ok(()) })
        .await??
        .is_some())
}

async fn one_caller_succeeds_after_others_fail(cx: Context) -> Result<()> {
    let (clients, attempt_count) = (
        cx.with_long_ttl().clients::<3>().await?,
        AtomicUsize::new(0),
    );
    let work = |_hold| async {
        sleep(Duration::from_millis(20)).await;
        match attempt_count.fetch_add(1, SeqCst) {
            0 | 1 => Err("failed"),
            attempt => Ok(attempt),
        }
    };
    let callers = clients
        .iter()
        .cycle()
        .take(6)
        .map(|client| client.once("x", RETENTION, work));
    let mut results = try_join_all(callers).await?;
    results.sort();
    check_eq!(
        results,
        [
            Ok(None),
            Ok(None),
            Ok(None),
            Ok(Some(2)),
            Err("failed"),
            Err("failed")
        ]
    );
    Ok(())
}

async fn success_is_recorded_for_the_retention_period(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.clients().await?;
    let (start_time, retention) = (Instant::now(), 2 * client_a.ttl());
    check!(try_run_once(&client_a, retention).await?);
    client_a.close().await;
    let second_execution = async {
        while !try_run_once(&client_b, retention).await? {
            sleep(OBSERVATION_PERIOD).await;
        }
        anyhow::Ok(start_time.elapsed())
    };
    let timeout =
        retention + client_b.guarantees().expiry_slack + OBSERVATION_PERIOD + STALL_ALLOWANCE;
    let elapsed = with_timeout(timeout, "the success record to expire", second_execution).await??;
    check!(
        elapsed >= retention.mul_f64(0.98),
        "the success record expired after {elapsed:?}, expected {retention:?}"
    );
    Ok(())
}

async fn another_caller_runs_after_the_holder_is_partitioned(cx: Context) -> Result<()> {
    let ((client_a, proxies), client_b) = (cx.proxied_client().await?, cx.client().await?);
    let (hold_sender, hold_receiver) = oneshot::channel();
    let work = |hold| async {
        let _ = hold_sender.send(hold);
        pending::<Result<()>>().await
    };
    let partitioned_task = spawn_task(async move { client_a.once("x", RETENTION, work).await });
    let hold = hold_receiver.await?;
    proxies.reject_connections();
    check!(
        with_timeout(
            client_b.expiry() + STALL_ALLOWANCE,
            "the takeover",
            try_run_once(&client_b, RETENTION)
        )
        .await??
    );
    check!(!hold.is_held());
    expect_error(partitioned_task.await?, ErrorKind::Lost).map(drop)
}
