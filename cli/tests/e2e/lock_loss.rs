//! Tests that a command whose lock is lost is terminated before the next holder starts.

use std::time::Duration;

use anyhow::{Result, ensure};
use leasehold_conformance::{Case, Context, cases};
use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};

use crate::{
    procfs::read_process_state,
    shell::{Job, Shell},
};

/// SIGKILL is sent a tenth of this ttl before expiry. That margin exceeds stalls under CPU load.
const SHORT_TTL: Duration = Duration::from_secs(8);

/// This script records SIGTERM and keeps running. Its descendants, in three process groups, ignore
/// SIGTERM.
const IGNORE_SIGTERM_SCRIPT: &str = "trap '' TERM
    block grandchild & (setsid block daemon &); bash -c 'set -m; block detached &'
    trap 'echo > received_sigterm' TERM
    echo $$ > child; while [ -e child ]; do sleep 0.1; done 2> /dev/null";
const PID_FILES: [&str; 4] = ["child", "grandchild", "daemon", "detached"];

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        partitioned_holder_kills_command_before_lease_expires,
        watchdog_kills_command_while_wrapper_is_stopped,
        max_hold_kills_command_before_next_grant,
        force_release_kills_command,
        clean_exit_after_sigterm_still_exits_76,
        hold_survives_ttl_and_connection_reset,
    ]
}

fn with_short_ttl(cx: Context) -> Context {
    cx.with_long_ttl().with_ttl(SHORT_TTL)
}

async fn spawn_sigterm_ignoring_holder(shell: &Shell, options: &str) -> Result<Job> {
    shell.write_file("ignore_sigterm", IGNORE_SIGTERM_SCRIPT)?;
    let holder = shell.spawn_script(&format!(
        "exec leasehold run {options} job -- sh ignore_sigterm"
    ))?;
    for pid_file in PID_FILES {
        shell.wait_for_pid(pid_file).await?;
    }
    Ok(holder)
}

/// Acquires the lock as the next holder, and immediately checks that the process tree has exited.
/// It uses a library client, because a second command would start too slowly to detect a late
/// SIGKILL.
async fn expect_tree_dead_at_next_grant(cx: Context, shell: &Shell) -> Result<()> {
    let mut processes = Vec::new();
    for pid_file in PID_FILES {
        processes.push((pid_file, shell.wait_for_pid(pid_file).await?));
    }
    let next_client = cx.with_long_ttl().client().await?;
    let _guard = next_client.lock("job").await?;
    for (pid_file, pid) in processes {
        ensure!(
            read_process_state(pid).is_none(),
            "the {pid_file} process ({pid}) is running after the next grant"
        );
    }
    ensure!(
        shell.has_file("received_sigterm"),
        "the command received no SIGTERM before SIGKILL"
    );
    Ok(())
}

async fn partitioned_holder_kills_command_before_lease_expires(cx: Context) -> Result<()> {
    let cx = with_short_ttl(cx);
    let proxies = cx.open_proxies().await?;
    let shell = Shell::from_url(cx.url_at(&proxies.endpoints())?)?;
    let holder = spawn_sigterm_ignoring_holder(&shell, "").await?;
    proxies.blackhole();
    expect_tree_dead_at_next_grant(cx, &shell).await?;
    holder
        .wait_for_exit()
        .await?
        .expect_exit(76, "could not be renewed")
}

async fn watchdog_kills_command_while_wrapper_is_stopped(cx: Context) -> Result<()> {
    let cx = with_short_ttl(cx);
    let shell = Shell::from_url(cx.url()?)?;
    let holder = spawn_sigterm_ignoring_holder(&shell, "").await?;
    holder.send_signal(SIGSTOP)?;
    expect_tree_dead_at_next_grant(cx, &shell).await?;
    holder.send_signal(SIGCONT)?;
    holder
        .wait_for_exit()
        .await?
        .expect_exit(76, "was stopped for too long")
}

async fn max_hold_kills_command_before_next_grant(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let holder = spawn_sigterm_ignoring_holder(&shell, "--max-hold 8s").await?;
    expect_tree_dead_at_next_grant(cx, &shell).await?;
    holder
        .wait_for_exit()
        .await?
        .expect_exit(76, "--max-hold of 8s")
}

async fn force_release_kills_command(cx: Context) -> Result<()> {
    let shell = Shell::from_url(with_short_ttl(cx).url()?)?;
    let holder = shell.spawn_holder("--once 1h job", "child").await?;
    let break_output = shell.expect_success("leasehold break job").await?;
    ensure!(
        break_output.contains(&format!("pid {} ", holder.pid())),
        "the output lacks the holder's PID: {break_output}"
    );
    holder.wait_for_exit().await?.expect_exit(76, "lock lost")?;
    assert_eq!(read_process_state(shell.wait_for_pid("child").await?), None);
    assert_eq!(
        shell
            .expect_success("leasehold run --once 1h job -- echo again")
            .await?,
        "again\n"
    );
    Ok(())
}

async fn clean_exit_after_sigterm_still_exits_76(cx: Context) -> Result<()> {
    let cx = with_short_ttl(cx);
    let proxies = cx.open_proxies().await?;
    let shell = Shell::from_url(cx.url_at(&proxies.endpoints())?)?;
    let job = shell.spawn_script(
        "exec leasehold run job -- sh -c 'trap \"echo cleanup; exit 0\" TERM; block child'",
    )?;
    shell.wait_for_pid("child").await?;
    proxies.reject_connections();
    let output = job.wait_for_exit().await?;
    assert_eq!(output.stdout, "cleanup\n");
    output.expect_exit(76, "lock lost")
}

async fn hold_survives_ttl_and_connection_reset(cx: Context) -> Result<()> {
    let cx = with_short_ttl(cx);
    let proxies = cx.open_proxies().await?;
    let shell = Shell::from_url(cx.url_at(&proxies.endpoints())?)?;
    let holder = shell.spawn_holder("job", "child").await?;
    proxies.reset();
    shell
        .run_script("leasehold run -w 10 job -- true")
        .await?
        .expect_exit(75, "timed out")?;
    shell.unblock_commands()?;
    holder.wait_for_success().await.map(drop)
}
