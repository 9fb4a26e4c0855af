//! Tests of exit codes, error messages and password redaction for invalid input and store failures.

use std::time::Duration;

use anyhow::{Result, ensure};
use leasehold_conformance::{Case, Context, Fault, Need, WAIT_TIMEOUT, cases};
use tokio::time::sleep;

use crate::shell::Shell;

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        missing_or_invalid_store_url_exits_78,
        usage_error_exits_2,
        output_never_contains_the_password,
        unreachable_store_exits_69,
        wait_timeout_applies_to_connecting,
        outage_after_once_grant_exits_69,
        wait_timeout_applies_to_grace_period: Need::Fault(Fault::Flush),
        grace_period_is_reported_and_awaited: Need::Fault(Fault::Flush),
    ]
}

async fn missing_or_invalid_store_url_exits_78(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    for (command_prefix, expected_stderr) in [
        ("env -u LEASEHOLD_URL leasehold", "sqlite:locks.db"),
        ("LEASEHOLD_URL= leasehold", "sqlite:locks.db"),
        ("leasehold --url memory://", "private to one process"),
        ("leasehold --url locks.db", "starts with a scheme"),
        (
            "leasehold --url 'sqlite:locks.db?tttl=5'",
            "did you mean ttl",
        ),
    ] {
        shell
            .run_script(&format!("{command_prefix} run job -- touch ran"))
            .await?
            .expect_exit(78, expected_stderr)?;
    }
    ensure!(!shell.has_file("ran"));
    shell
        .expect_success("leasehold run --url sqlite:locks.db job -- test -e locks.db")
        .await?;
    Ok(())
}

async fn usage_error_exits_2(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    for (arguments, expected_stderr) in [
        ("job", "<COMMAND>"),
        ("-n $UNSET -- env true", "<NAME> is missing"),
        ("'' -- true", "1 to 1024 bytes"),
        ("$(printf '\\377') -- true", "UTF-8"),
        ("-w soon job -- true", "is not a duration"),
        ("-n -w 3 job -- true", "cannot be used with"),
        ("-s --limit 2 job -- true", "cannot be used with"),
        ("-s --once 1h job -- true", "cannot be used with"),
        ("--limit 0 job -- true", "--limit"),
        ("-E 256 job -- true", "256"),
        ("--max-hold 0 job -- true", "zero"),
        ("--once 0 job -- true", "zero"),
    ] {
        shell
            .run_script(&format!("leasehold run {arguments}"))
            .await?
            .expect_exit(2, expected_stderr)?;
    }
    Ok(())
}

async fn output_never_contains_the_password(cx: Context) -> Result<()> {
    let shell = Shell::from_url(cx.url()?.replace("://", "://nobody:hunter2@"))?;
    for (arguments, expected_code) in [
        ("--help", 0),
        ("run --help", 0),
        ("completions zsh", 0),
        ("-v run job -- true", 78),
        ("check", 78),
        ("$LEASEHOLD_URL", 2),
        ("check $LEASEHOLD_URL", 2),
        ("check --json=$LEASEHOLD_URL", 2),
        ("run -w $LEASEHOLD_URL job -- true", 2),
        ("run $LEASEHOLD_URL -- true", 2),
        ("status $LEASEHOLD_URL", 2),
        ("status postgres:/me:hunter2@host/db", 2),
        ("status postgres://me:hunter2/3@host/db", 2),
        ("status 'postgres://host/db?password=hunter2'", 2),
        ("status postgres://me:hunter2$(printf %01100d 0)@host/db", 2),
        ("status https://example.com:8443/@alice", 78),
        ("check 'jdbc:postgresql://host/db?password=hunter2'", 2),
        ("check postgres:me:hunter2@host/db", 2),
    ] {
        let output = shell.run_script(&format!("leasehold {arguments}")).await?;
        output.expect_exit(expected_code, "")?;
        ensure!(
            !format!("{output:?}").contains("hunter2"),
            "the output contains the password: {output:?}"
        );
    }
    Ok(())
}

async fn unreachable_store_exits_69(cx: Context) -> Result<()> {
    let proxies = cx.open_proxies().await?;
    proxies.reject_connections();
    let shell = Shell::from_url(cx.url_at(&proxies.endpoints())?)?;
    for arguments in [
        "run -n -E 0 job -- true",
        "status job",
        "list",
        "break job",
        "check",
    ] {
        let output = shell.run_script(&format!("leasehold {arguments}")).await?;
        output.expect_exit(69, &proxies.endpoints()[0].to_string())?;
    }
    Ok(())
}

async fn wait_timeout_applies_to_connecting(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let proxies = cx.open_proxies().await?;
    proxies.blackhole();
    let shell = Shell::from_url(cx.url_at(&proxies.endpoints())?)?;
    let output = shell
        .run_script("leasehold run -w 200ms job -- true")
        .await?;
    output.expect_exit(69, "within 200ms")
}

async fn outage_after_once_grant_exits_69(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let proxies = cx.open_proxies().await?;
    let (shell, proxied_shell) = (
        Shell::new(&cx)?,
        Shell::from_url(cx.url_at(&proxies.endpoints())?)?,
    );
    let holder = cx.client().await?;
    let guard = holder.lock("job").await?;
    let waiter = proxied_shell.spawn_script("leasehold run -w 8 --once 1h job -- touch ran")?;
    shell.wait_for_waiters("job", 1).await?;
    // The read of the completion record has its own timeout, which starts at the grant. This delay
    // makes that timeout expire well after `-w`.
    sleep(Duration::from_secs(1)).await;
    // The store pushes the grant notification, so delaying requests does not delay the grant.
    proxies.delay_requests(WAIT_TIMEOUT);
    guard.release().await?;
    waiter
        .wait_for_exit()
        .await?
        .expect_exit(69, "store unavailable")?;
    ensure!(!proxied_shell.has_file("ran"));
    Ok(())
}

async fn trigger_grace_period(cx: &Context, grace_period: Duration) -> Result<Shell> {
    let cx = cx.clone().with_ttl(grace_period);
    cx.store()?.inject(Fault::Flush).await?;
    Shell::from_url(cx.url()?)
}

async fn wait_timeout_applies_to_grace_period(cx: Context) -> Result<()> {
    let shell = trigger_grace_period(&cx, Duration::from_secs(3600)).await?;
    for option in ["-n", "-w 2", "-w 2 --once 1h"] {
        let script = format!("leasehold run {option} job -- true");
        shell
            .run_script(&script)
            .await?
            .expect_exit(69, "is in its grace period")?;
    }
    Ok(())
}

async fn grace_period_is_reported_and_awaited(cx: Context) -> Result<()> {
    let shell = trigger_grace_period(&cx, Duration::from_secs(6)).await?;
    let verbose_job = shell.spawn_script("leasehold run -v -s job -- true")?;
    let check_job = shell.spawn_script("leasehold check")?;
    shell.expect_success("leasehold run -s job -- true").await?;
    verbose_job
        .wait_for_exit()
        .await?
        .expect_exit(0, "is in its grace period")?;
    check_job
        .wait_for_exit()
        .await?
        .expect_exit(0, "is in its grace period")
}
