//! Tests of the command's arguments, signals, exit status and descendant processes.

use anyhow::{Result, ensure};
use leasehold_conformance::{Case, Context, cases};
use nix::sys::signal::{Signal::*, kill};

use crate::{
    procfs::{read_process_state, wait_for_process_state},
    shell::Shell,
};

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        arguments_and_stdin_are_passed_unchanged,
        exit_code_follows_shell_conventions,
        broken_pipe_prints_no_error,
        signals_are_forwarded_and_lock_is_held_during_cleanup,
        inherited_ignored_signals_remain_ignored,
        signal_mask_and_descriptors_do_not_leak_to_command,
        interrupted_waiter_releases_its_claim,
        lock_is_held_until_grandchildren_exit,
        daemon_keeps_running_after_release,
        killing_wrapper_kills_process_tree,
        killing_watchdog_kills_process_tree,
        stopped_command_keeps_its_lock,
    ]
}

async fn arguments_and_stdin_are_passed_unchanged(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let metacharacter_script =
        r#"leasehold run job -- printf '[%s]' 'a b' '' '$HOME' '*' -n --help --"#;
    assert_eq!(
        shell.expect_success(metacharacter_script).await?,
        "[a b][][$HOME][*][-n][--help][--]"
    );
    assert_eq!(
        shell
            .expect_success("leasehold run job printf %s -v")
            .await?,
        "-v"
    );
    let dash_name_script = "leasehold run -- -job printenv LEASEHOLD_NAME";
    assert_eq!(shell.expect_success(dash_name_script).await?, "-job\n");
    let non_utf8_script = r#"leasehold run job -- printf %s "$(printf '\377\376')" | od -An -tx1"#;
    assert_eq!(shell.expect_success(non_utf8_script).await?.trim(), "ff fe");
    assert_eq!(
        shell
            .expect_success("echo in | leasehold run job -- cat")
            .await?,
        "in\n"
    );
    let unicode_name_script = "leasehold run 'é $(x)/*' -- printenv LEASEHOLD_NAME";
    assert_eq!(
        shell.expect_success(unicode_name_script).await?,
        "é $(x)/*\n"
    );
    Ok(())
}

async fn exit_code_follows_shell_conventions(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    shell.write_file("not_executable", "")?;
    for (command, expected_code, expected_stderr) in [
        ("sh -c 'exit 7'", 7, ""),
        ("sh -c 'kill -KILL $$'", 137, ""),
        ("sh -c 'kill -40 $$'", 168, ""),
        ("no-such-program", 127, "command not found"),
        ("./not_executable", 126, "Permission denied"),
        ("/", 126, "cannot run"),
    ] {
        let script = format!("exec leasehold run -n job -- {command}");
        shell
            .run_script(&script)
            .await?
            .expect_exit(expected_code, expected_stderr)?;
    }
    ensure!(shell.is_lock_free("job").await?);
    Ok(())
}

async fn broken_pipe_prints_no_error(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let script = "(leasehold run job -- yes; echo $? > status) | head -n 1";
    assert_eq!(shell.expect_success(script).await?, "y\n");
    assert_eq!(shell.wait_for_file("status").await?, "141");
    ensure!(shell.is_lock_free("job").await?);
    // `yes` exits once the reader has exited, so each later command writes to a closed pipe.
    let script = "(yes; leasehold list; a=$?; leasehold completions bash; b=$?
        leasehold run job -- missing 2>&1; echo $a $b $? > status) | true";
    shell.expect_success(script).await?;
    assert_eq!(shell.wait_for_file("status").await?, "0 0 127");
    Ok(())
}

async fn signals_are_forwarded_and_lock_is_held_during_cleanup(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let traps = r#"for s in HUP INT QUIT USR1 USR2; do trap "echo > $s" SIG$s; done
        trap 'block cleanup; exit 3' TERM
        echo $$ > ready; mkfifo never; while :; do read -t 0.1 <> never; done"#;
    shell.write_file("traps", traps)?;
    let job = shell.spawn_script("exec leasehold run job -- bash traps")?;
    shell.wait_for_pid("ready").await?;
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2] {
        job.send_signal(signal)?;
        shell.wait_for_file(&signal.as_str()[3..]).await?;
    }
    job.send_signal(SIGTERM)?;
    shell.wait_for_pid("cleanup").await?;
    ensure!(!shell.is_lock_free("job").await?);
    shell.unblock_commands()?;
    job.wait_for_exit().await?.expect_exit(3, "")?;
    ensure!(shell.is_lock_free("job").await?);
    Ok(())
}

async fn inherited_ignored_signals_remain_ignored(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let holder = shell.spawn_holder("job", "first").await?;
    let job =
        shell.spawn_script("exec nohup leasehold run job -- sh -c 'kill -HUP $$; echo alive'")?;
    shell.wait_for_waiters("job", 1).await?;
    job.send_signal(SIGHUP)?;
    shell.unblock_commands()?;
    holder.wait_for_success().await?;
    assert_eq!(job.wait_for_success().await?, "alive\n");
    let ignored_sigchld_script = "env --ignore-signal=CHLD leasehold run job -- sh -c 'exit 5'";
    shell
        .run_script(ignored_sigchld_script)
        .await?
        .expect_exit(5, "")
}

async fn signal_mask_and_descriptors_do_not_leak_to_command(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    for probe in ["grep SigBlk /proc/self/status", "ls /proc/self/fd 7< block"] {
        let wrapped_output = shell
            .expect_success(&format!("leasehold run job -- {probe}"))
            .await?;
        assert_eq!(wrapped_output, shell.expect_success(probe).await?);
    }
    Ok(())
}

async fn interrupted_waiter_releases_its_claim(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let _holder = shell.spawn_holder("job", "first").await?;
    for signal in [SIGTERM, SIGHUP] {
        let waiter = shell.spawn_script("exec leasehold run job -- touch ran")?;
        shell.wait_for_waiters("job", 1).await?;
        waiter.send_signal(signal)?;
        waiter
            .wait_for_exit()
            .await?
            .expect_exit(128 + signal as i32, "")?;
        let status = shell.capture_json("leasehold status job --json").await?;
        assert_eq!(status["waiters"], serde_json::json!([]));
    }
    ensure!(!shell.has_file("ran"));
    Ok(())
}

async fn lock_is_held_until_grandchildren_exit(cx: Context) -> Result<()> {
    // `timeout` creates its own process group.
    for grandchild in ["block background", "timeout 100 block background"] {
        let shell = Shell::new(&cx)?;
        let job = shell.spawn_script(&format!(
            "exec leasehold run -v job -- sh -c '{grandchild} & exit 4'"
        ))?;
        shell.wait_for_pid("background").await?;
        job.wait_for_stderr("background processes").await?;
        ensure!(!shell.is_lock_free("job").await?);
        shell.unblock_commands()?;
        job.wait_for_exit().await?.expect_exit(4, "")?;
        ensure!(shell.is_lock_free("job").await?);
    }
    Ok(())
}

async fn daemon_keeps_running_after_release(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    shell
        .expect_success("leasehold run job -- sh -c 'setsid block daemon &'")
        .await?;
    ensure!(shell.is_lock_free("job").await?);
    ensure!(read_process_state(shell.wait_for_pid("daemon").await?).is_some());
    Ok(())
}

async fn killing_wrapper_kills_process_tree(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let tree_script = "trap '' TERM; block grandchild & (setsid block daemon &); block child";
    shell.write_file("tree_script", tree_script)?;
    let job = shell.spawn_script("exec leasehold run job -- sh tree_script")?;
    let mut pids = Vec::new();
    for pid_file in ["child", "grandchild", "daemon"] {
        pids.push(shell.wait_for_pid(pid_file).await?);
    }
    job.send_signal(SIGKILL)?;
    for pid in pids {
        wait_for_process_state(pid, None).await?;
    }
    ensure!(
        !shell.is_lock_free("job").await?,
        "the process tree exited only after the lease expired"
    );
    Ok(())
}

async fn killing_watchdog_kills_process_tree(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let tree_script = "echo $PPID > watchdog
        block grandchild & timeout 100 block detached & (setsid block daemon &); block child";
    shell.write_file("tree_script", tree_script)?;
    let job = shell.spawn_script("block unrelated & exec leasehold run job -- sh tree_script")?;
    let unrelated = shell.wait_for_pid("unrelated").await?;
    let mut pids = Vec::new();
    for pid_file in ["child", "grandchild", "detached", "daemon"] {
        pids.push(shell.wait_for_pid(pid_file).await?);
    }
    kill(shell.wait_for_pid("watchdog").await?, SIGKILL)?;
    job.wait_for_exit().await?.expect_exit(71, "lock-keeper")?;
    for pid in pids {
        ensure!(
            read_process_state(pid).is_none(),
            "process {pid} is running after the lock was released"
        );
    }
    ensure!(
        read_process_state(unrelated).is_some(),
        "process {unrelated} was killed, but is not a descendant of the command"
    );
    Ok(())
}

async fn stopped_command_keeps_its_lock(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let job =
        shell.spawn_script("exec leasehold run job -- sh -c 'echo $$ > child; kill -STOP $$'")?;
    let child = shell.wait_for_pid("child").await?;
    wait_for_process_state(child, Some('T')).await?;
    ensure!(!shell.is_lock_free("job").await?);
    kill(child, SIGCONT)?;
    job.wait_for_success().await.map(drop)
}
