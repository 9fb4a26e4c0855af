//! Invalid options, missing server programs and termination by signal.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use leasehold_conformance::{Suite, Topology, servers::Redis, wait_until};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{RunnerCommand, RunnerOutput, list_directory};

pub(crate) fn register_tests(suite: Suite) -> Suite {
    let redis_programs = &Redis::SINGLE.programs();
    suite
        .test(
            "command_line::invalid_options_are_rejected_with_a_reason",
            &[],
            check_invalid_options,
        )
        .test(
            "command_line::missing_server_is_an_error_only_if_named",
            &[],
            check_missing_servers,
        )
        .test(
            "command_line::sigint_removes_all_processes_and_files",
            redis_programs,
            || check_cleanup_after_signal(Signal::INT),
        )
        .test(
            "command_line::sigkill_removes_all_processes_and_files",
            redis_programs,
            || check_cleanup_after_signal(Signal::KILL),
        )
}

async fn check_invalid_options() -> Result<()> {
    for (arguments, expected_message) in [
        ("--backend etcd", "the backends are sqlite, postgres"),
        ("--backend ,", "--backend is empty"),
        ("--fault fire", "the faults are none, holder-killed"),
        ("--seed -1", "not a non-negative integer"),
        ("--duration soon", "not a duration"),
        ("--duration 0", "from 1s to 1h"),
        ("--ttl 5ms", "from 1s to 30s"),
        ("--patience 1s", "twice the ttl"),
        ("--jobs 0", "from 1 to 256"),
        (
            "--out /dev/null/report",
            "cannot write reports to /dev/null/report",
        ),
        (
            "--backend sqlite --fault failover,partition",
            "no selected fault applies",
        ),
    ] {
        let output = RunnerCommand::new(arguments)?
            .collect_output()
            .await?
            .expect_exit_code(2)?;
        ensure!(
            output.stderr.contains(expected_message),
            "{arguments}: {}",
            output.stderr
        );
        ensure!(output.list_remaining_files()?.is_empty(), "{arguments}");
    }
    Ok(())
}

async fn check_missing_servers() -> Result<()> {
    let RunnerOutput { stderr, .. } = run_without_servers("--backend Redis")
        .await?
        .expect_exit_code(2)?;
    ensure!(stderr.contains("install redis-server"), "{stderr}");
    // Only Redis and memcached support `flush`, so no trial remains.
    let RunnerOutput { stderr, .. } = run_without_servers("--fault flush")
        .await?
        .expect_exit_code(2)?;
    ensure!(stderr.contains("skipping memcached"), "{stderr}");
    Ok(())
}

/// Runs the binary with a `PATH` that contains only `sh`.
async fn run_without_servers(arguments: &str) -> Result<RunnerOutput> {
    let mut runner = RunnerCommand::new(arguments)?;
    let search_path = runner.directory().to_owned();
    symlink("/bin/sh", search_path.join("sh"))?;
    runner
        .command
        .env("PATH", search_path)
        .env_remove("LEASEHOLD_SERVER_PATH");
    runner.collect_output().await
}

async fn check_cleanup_after_signal(signal: Signal) -> Result<()> {
    let mut runner = RunnerCommand::new("--backend redis --fault holder-frozen --duration 1h")?;
    let mut child = runner.command.spawn()?;
    let directory = runner.directory();
    wait_until("a worker to be suspended", || async {
        let is_suspended = |proc_path: &PathBuf| {
            fs::read_to_string(proc_path.join("stat")).is_ok_and(|stat| stat.contains(") T "))
        };
        ensure!(list_processes_in(directory)?.iter().any(is_suspended));
        Ok(())
    })
    .await?;

    let pid = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
    kill_process(pid.context("the runner exited before the signal")?, signal)?;
    let status = child.wait().await?;
    let check_cleanup = || async {
        let remaining_paths = [list_processes_in(directory)?, list_directory(directory)?].concat();
        ensure!(remaining_paths.is_empty(), "{remaining_paths:?}");
        Ok(())
    };
    if signal == Signal::KILL {
        return wait_until("the watchdogs to clean up", check_cleanup).await;
    }
    ensure!(status.code() == Some(130), "{status}");
    check_cleanup().await
}

/// Returns the `/proc` entries of the processes whose working directory is within `directory`.
fn list_processes_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut proc_paths = list_directory("/proc".as_ref())?;
    proc_paths
        .retain(|path| fs::read_link(path.join("cwd")).is_ok_and(|cwd| cwd.starts_with(directory)));
    Ok(proc_paths)
}
