//! The marker key and the events that start a grace period. The shared suite checks mutual
//! exclusion across a grace period.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use leasehold_conformance::{Case, Context, Fault, Need, cases, supervise::Port, wait_until};
use leasehold_core::{Backend, ErrorKind::Unavailable};

use crate::support::{
    NO_LINGER, RawClient, build_exclusive_claim, build_key, connect_backend, expect_error,
    expect_held, expect_waiting, format_address, get_server,
};

/// The value of `grace=1h`, a grace period that does not end during a test.
const LONG_GRACE_PERIOD: Duration = Duration::from_hours(1);

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        uptime_shortens_the_grace_period_only_without_flush_or_stats_reset: Need::OwnStore,
        failback_to_the_same_process_starts_a_grace_period: Need::OwnStore,
        grace_period_disables_renewals_and_notifications: Need::OwnStore,
        tickets_start_one_grace_period_ahead_of_the_clock: Need::OwnStore,
        tickets_increase_from_a_counter_ahead_of_the_clock,
    ]
}

/// Connects to the unused `namespace` with `grace=1h`, and returns the remaining grace period.
async fn get_remaining_grace_period(cx: &Context, namespace: &str) -> Result<Duration> {
    let address = format_address(get_server(cx)?);
    let url = format!("redis://{address}?grace=1h&namespace={namespace}");
    let error = expect_error(
        connect_backend(&url).await?.ready().await,
        Unavailable,
        &["grace"],
    )?;
    error.grace_left().context("grace_left() returned None")
}

async fn uptime_shortens_the_grace_period_only_without_flush_or_stats_reset(
    cx: Context,
) -> Result<()> {
    let admin = RawClient::connect(get_server(&cx)?).await?;
    let min_uptime = Duration::from_secs(2);
    tokio::time::sleep(min_uptime + Duration::from_secs(1)).await;
    ensure!(
        get_remaining_grace_period(&cx, "before-flush").await? <= LONG_GRACE_PERIOD - min_uptime
    );
    // `CONFIG RESETSTAT` clears the `FLUSHDB` call count, so it must be detected separately.
    let commands = [&["FLUSHDB"][..], &["CONFIG", "RESETSTAT"]];
    for (index, command) in commands.iter().enumerate() {
        admin.run_command(command).await?;
        let start_time = Instant::now();
        let remaining = get_remaining_grace_period(&cx, &format!("after-flush{index}")).await?;
        ensure!(
            remaining + start_time.elapsed() >= LONG_GRACE_PERIOD,
            "the remaining grace period is only {remaining:?} after {command:?}"
        );
    }
    Ok(())
}

async fn failback_to_the_same_process_starts_a_grace_period(cx: Context) -> Result<()> {
    let (admin, backend) = (
        RawClient::connect(get_server(&cx)?).await?,
        cx.backend().await?,
    );
    let unused_port = Port::reserve()?;
    for _ in 0..2 {
        wait_until("the grace period to end", || async {
            Ok(backend.ready().await?)
        })
        .await?;
        admin
            .run_command(&["REPLICAOF", "127.0.0.1", &unused_port.to_string()])
            .await?;
        let result = backend.acquire(&build_exclusive_claim("x")?).await;
        expect_error(result, Unavailable, &["replica"])?;
        admin.run_command(&["REPLICAOF", "NO", "ONE"]).await?;
        let result = backend.acquire(&build_exclusive_claim("x")?).await;
        expect_error(result, Unavailable, &["grace"])?;
    }
    Ok(())
}

async fn grace_period_disables_renewals_and_notifications(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let backend = cx.backend().await?;
    let (holder, waiter) = (build_exclusive_claim("x")?, build_exclusive_claim("x")?);
    expect_held(backend.acquire(&holder).await?)?;
    expect_waiting(backend.acquire(&waiter).await?)?;
    cx.store()?.inject(Fault::Crash).await?;
    cx.store()?.recover(Fault::Crash).await?;

    let backend = connect_backend(&cx.url()?.replace("grace=0ms", "grace=1h")).await?;
    expect_error(backend.renew(&holder).await, Unavailable, &["grace"])?;
    ensure!(
        backend.release(&holder, NO_LINGER).await?,
        "the queue was not restored from the snapshot"
    );
    let admin = RawClient::connect(get_server(&cx)?).await?;
    ensure!(admin.count_commands("publish").await? == 0);
    Ok(())
}

/// The offset keeps new tickets above those issued before a data loss, even if the server's clock
/// has stepped back.
async fn tickets_start_one_grace_period_ahead_of_the_clock(cx: Context) -> Result<()> {
    let admin = RawClient::connect(get_server(&cx)?).await?;
    let grace_micros = u64::try_from(cx.settings().grace.as_micros())?;
    admin.run_command(&["FLUSHALL"]).await?;
    let grace_end_micros = admin.get_time_micros().await? + grace_micros;
    let ticket = expect_held(
        cx.backend()
            .await?
            .acquire(&build_exclusive_claim("x")?)
            .await?,
    )?;
    ensure!(ticket >= grace_end_micros + grace_micros);
    Ok(())
}

/// The counter is just below 2^53, where Lua's default 14-digit formatting would lose precision.
async fn tickets_increase_from_a_counter_ahead_of_the_clock(cx: Context) -> Result<()> {
    let (admin, backend) = (
        RawClient::connect(get_server(&cx)?).await?,
        cx.backend().await?,
    );
    let (marker_key, counter) = (build_key(&cx, "/marker"), 9_007_199_254_740_001_u64);
    let marker: String = admin.send_command(&["GET", &marker_key]).await?;
    let (prefix, _) = marker
        .rsplit_once(' ')
        .context("the marker has no counter field")?;
    admin
        .run_command(&["SET", &marker_key, &format!("{prefix} {counter}")])
        .await?;
    let (holder, waiter) = (build_exclusive_claim("x")?, build_exclusive_claim("x")?);
    ensure!(expect_held(backend.acquire(&holder).await?)? == counter + 1);
    expect_waiting(backend.acquire(&waiter).await?)?;
    backend.release(&holder, NO_LINGER).await?;
    ensure!(expect_held(backend.renew(&waiter).await?)? == counter + 2);
    Ok(())
}
