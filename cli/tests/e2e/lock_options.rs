//! Tests of the `run` options for lock mode, timeout and `--once`.

use anyhow::{Result, ensure};
use leasehold_conformance::{Case, Context, cases};

use crate::shell::Shell;

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        busy_lock_exits_75_and_reports_the_holder,
        shared_holders_block_an_exclusive_waiter,
        limit_bounds_the_holder_count,
        once_records_only_success,
        once_runs_the_next_waiter_after_a_failure,
        huge_durations_do_not_overflow,
    ]
}

async fn busy_lock_exits_75_and_reports_the_holder(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let holder = shell.spawn_holder("--label import job", "first").await?;
    let holder_message = format!("held by pid {} ", holder.pid());
    for (options, expected_code, expected_stderr) in [
        ("-n", 75, &*holder_message),
        ("-xw 0", 75, "(\"import\")"),
        ("-w 2", 75, "timed out after 2s"),
        ("--wait 2000ms --once 1h", 75, "timed out after 2s"),
        ("-n -E 9", 9, "busy"),
    ] {
        let script = format!("leasehold run {options} job -- touch ran");
        shell
            .run_script(&script)
            .await?
            .expect_exit(expected_code, expected_stderr)?;
    }
    shell
        .expect_success("leasehold run job -n -E 0 -- touch ran")
        .await?;
    ensure!(!shell.has_file("ran"));
    Ok(())
}

async fn shared_holders_block_an_exclusive_waiter(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let readers = [
        shell.spawn_holder("-s job", "a").await?,
        shell.spawn_holder("-s job", "b").await?,
    ];
    let writer = shell.spawn_script("leasehold run -x job -- test -e unblock")?;
    shell.wait_for_waiters("job", 1).await?;
    shell.unblock_commands()?;
    for job in readers.iter().chain([&writer]) {
        job.wait_for_success().await?;
    }
    Ok(())
}

async fn limit_bounds_the_holder_count(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let _first_holder = shell.spawn_holder("--limit 2 job", "a").await?;
    let _second_holder = shell.spawn_holder("--limit 2 job", "b").await?;
    let output = shell
        .run_script("leasehold run -n --limit 2 job -- true")
        .await?;
    output.expect_exit(75, " and pid ")
}

async fn once_records_only_success(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let run_once = async |final_command: &str| {
        (shell.run_script(&format!(
            "leasehold run --once 1h job -- sh -c 'echo ran; {final_command}'"
        )))
        .await
    };
    for (final_command, expected_code, expected_stdout) in [
        ("exit 1", 1, "ran\n"),
        ("kill $$", 143, "ran\n"),
        ("exit 0", 0, "ran\n"),
        ("exit 1", 0, ""),
    ] {
        let output = run_once(final_command).await?;
        assert_eq!(
            (output.exit_code, &*output.stdout, &*output.stderr),
            (Some(expected_code), expected_stdout, "")
        );
    }
    shell.expect_success("leasehold break 'job#done'").await?;
    assert_eq!(run_once("").await?.stdout, "ran\n");
    Ok(())
}

async fn once_runs_the_next_waiter_after_a_failure(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let failing_job =
        shell.spawn_script("leasehold run --once 1h job -- sh -c 'block first; exit 1'")?;
    shell.wait_for_pid("first").await?;
    let waiting_jobs = shell
        .spawn_script("for i in 1 2 3; do leasehold run --once 1h job -- echo ran & done; wait")?;
    shell.wait_for_waiters("job", 3).await?;
    shell.unblock_commands()?;
    failing_job.wait_for_exit().await?.expect_exit(1, "")?;
    assert_eq!(waiting_jobs.wait_for_success().await?, "ran\n");
    Ok(())
}

async fn huge_durations_do_not_overflow(cx: Context) -> Result<()> {
    let script = "leasehold run -w 1e19 --max-hold 1e19 --once 1h job -- echo ran";
    assert_eq!(Shell::new(&cx)?.expect_success(script).await?, "ran\n");
    Ok(())
}
