//! Tests of job control, which send keystrokes to an interactive bash on a pseudo-terminal.

use anyhow::{Context as _, Result, ensure};
use leasehold_conformance::{Case, Context, WAIT_TIMEOUT, cases};
use pty_process::{Command, Pty, Size};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::Child,
    time::timeout,
};

use crate::{procfs::wait_for_process_state, shell::Shell};

const PROMPT: &str = "ready> ";
const CTRL_C: &str = "\x03";
const CTRL_Z: &str = "\x1a";

/// This script prints `reading`, then reads one line from the terminal and echoes it.
const READ_INPUT_SCRIPT: &str =
    r#"echo $$ > reader_pid; echo reading > /dev/tty; read line < /dev/tty; echo "got $line""#;

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        command_reads_terminal_in_pipelines_and_subshells,
        calling_script_regains_the_foreground,
        pager_reads_terminal_while_command_runs,
        ctrl_c_terminates_command_and_calling_script,
        ctrl_z_and_fg_keep_the_lock,
        ctrl_z_is_ignored_without_a_shell,
        background_job_stops_on_terminal_read,
        stopped_job_can_be_killed,
        waiter_prints_the_holder,
        terminal_attributes_are_restored_after_sigkill,
    ]
}

struct PtySession {
    pty: Pty,
    _session_leader: Child,
    transcript: String,
    /// The byte offset in `transcript` after the last match.
    search_offset: usize,
}

impl PtySession {
    fn spawn_command(shell: &Shell, command: &[&str]) -> Result<Self> {
        shell.write_file("read_input", READ_INPUT_SCRIPT)?;
        let (pty, pts) = pty_process::open()?;
        pty.resize(Size::new(50, 300))?;
        let session_leader = Command::new("env")
            .arg("--default-signal")
            .args(command)
            .envs(shell.build_environment()?)
            .envs([
                ("PS1", PROMPT),
                ("TERM", "dumb"),
                ("HISTFILE", ""),
                ("LC_ALL", "C"),
            ])
            .current_dir(shell.directory())
            .kill_on_drop(true)
            .spawn(pts)?;
        Ok(Self {
            pty,
            _session_leader: session_leader,
            transcript: String::new(),
            search_offset: 0,
        })
    }

    async fn spawn_bash(shell: &Shell) -> Result<Self> {
        let mut session = Self::spawn_command(shell, &["bash", "--norc", "--noediting", "-bi"])?;
        session.expect_output(PROMPT).await?;
        Ok(session)
    }

    async fn send_keys(&mut self, keys: &str) -> Result<()> {
        Ok(self.pty.write_all(keys.as_bytes()).await?)
    }

    /// Sends `line` and a newline, and waits for `expected_output`.
    async fn send_line(&mut self, line: &str, expected_output: &str) -> Result<()> {
        self.send_keys(&format!("{line}\n")).await?;
        self.expect_output(expected_output).await
    }

    async fn expect_output(&mut self, expected: &str) -> Result<()> {
        loop {
            if let Some(index) = self.transcript[self.search_offset..].find(expected) {
                self.search_offset += index + expected.len();
                return Ok(());
            }
            let mut buffer = [0; 4096];
            let read_result = timeout(WAIT_TIMEOUT, self.pty.read(&mut buffer)).await;
            let byte_count = read_result
                .ok()
                .and_then(Result::ok)
                .filter(|&byte_count| byte_count > 0)
                .with_context(|| {
                    format!(
                        "expected {expected:?} at the end of the transcript:\n{}",
                        self.transcript
                    )
                })?;
            self.transcript += &String::from_utf8_lossy(&buffer[..byte_count]);
        }
    }

    /// Waits for the prompt, and checks that the last command exited with `expected_code`.
    async fn expect_exit_code(&mut self, expected_code: u8) -> Result<()> {
        self.expect_output(PROMPT).await?;
        self.send_line("echo status $?.", &format!("status {expected_code}."))
            .await?;
        self.expect_output(PROMPT).await
    }
}

async fn command_reads_terminal_in_pipelines_and_subshells(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let mut session = PtySession::spawn_bash(&shell).await?;
    for line in [
        "leasehold run job -- sh read_input",
        "leasehold run job -- sh read_input | cat",
        "true | leasehold run job -- sh read_input",
        "echo $(leasehold run job -- sh read_input)",
        "leasehold run job -- leasehold run inner -- sh read_input",
        "leasehold run job -- leasehold run inner -- sh read_input | cat",
    ] {
        session.send_line(line, "reading").await?;
        session.send_line("yes", "got yes").await?;
        session.expect_exit_code(0).await?;
    }
    Ok(())
}

async fn calling_script_regains_the_foreground(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let mut session = PtySession::spawn_bash(&shell).await?;
    for command in ["true", "missing"] {
        session
            .send_line(
                &format!("sh -c 'leasehold run job -- {command}; . ./read_input'"),
                "reading",
            )
            .await?;
        session.send_line("yes", "got yes").await?;
        session.expect_exit_code(0).await?;
    }
    Ok(())
}

async fn pager_reads_terminal_while_command_runs(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let mut session = PtySession::spawn_bash(&shell).await?;
    let line = "leasehold run job -- sh -c 'sh read_input; block child' | (read first; . ./read_input; touch unblock)";
    session.send_line(line, "reading").await?;
    session.send_line("command", "reading").await?;
    session.send_line("pager", "got pager").await?;
    session.expect_exit_code(0).await
}

async fn ctrl_c_terminates_command_and_calling_script(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let mut session = PtySession::spawn_bash(&shell).await?;
    for line in [
        "leasehold run job -- sh read_input; touch after",
        "bash -c 'leasehold run job -- sh read_input; touch after'",
        "bash -c 'leasehold run job -- sh -c \"echo read\\ing; exec sleep 60\" < /dev/null; touch after'",
    ] {
        session.send_line(line, "reading").await?;
        session.send_keys(CTRL_C).await?;
        session.expect_exit_code(130).await?;
        ensure!(
            !shell.has_file("after"),
            "the script continued after Ctrl-C: {line}"
        );
        ensure!(shell.is_lock_free("job").await?);
    }
    Ok(())
}

async fn ctrl_z_and_fg_keep_the_lock(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let mut session = PtySession::spawn_bash(&shell).await?;
    for line in [
        "leasehold run job -- sh read_input",
        "leasehold run job -- sh read_input | cat",
        "sh -c 'leasehold run job -- sh read_input; true'",
    ] {
        session.send_line(line, "reading").await?;
        session.send_keys(CTRL_Z).await?;
        session.expect_output("Stopped").await?;
        wait_for_process_state(shell.wait_for_pid("reader_pid").await?, Some('T')).await?;
        ensure!(!shell.is_lock_free("job").await?);
        session.send_line("fg", "leasehold run").await?;
        session.send_line("yes", "got yes").await?;
        session.expect_exit_code(0).await?;
    }
    Ok(())
}

async fn ctrl_z_is_ignored_without_a_shell(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let mut session = PtySession::spawn_command(
        &shell,
        &["leasehold", "run", "job", "--", "sh", "read_input"],
    )?;
    session.expect_output("reading").await?;
    session.send_keys(CTRL_Z).await?;
    session.expect_output("^Z").await?;
    session.send_line("yes", "got yes").await
}

async fn background_job_stops_on_terminal_read(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let mut session = PtySession::spawn_bash(&shell).await?;
    session
        .send_line("leasehold run job -- sh read_input &", "Stopped")
        .await?;
    session
        .send_line("echo still $((1 + 1))", "still 2")
        .await?;
    session.expect_output(PROMPT).await?;
    session.send_line("fg", "leasehold run").await?;
    session.send_line("yes", "got yes").await?;
    session.expect_exit_code(0).await
}

async fn stopped_job_can_be_killed(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let mut session = PtySession::spawn_bash(&shell).await?;
    session
        .send_line("leasehold run job -- sh read_input &", "Stopped")
        .await?;
    session.send_line("kill %1", "Exit 143").await?;
    ensure!(shell.is_lock_free("job").await?);
    Ok(())
}

async fn waiter_prints_the_holder(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let holder = shell.spawn_holder("--label import job", "first").await?;
    let mut session = PtySession::spawn_bash(&shell).await?;
    let expected_message = format!("waiting for \"job\": held by pid {} ", holder.pid());
    session
        .send_line("leasehold run job -- true; touch after", &expected_message)
        .await?;
    session.send_keys(CTRL_C).await?;
    session.expect_exit_code(130).await?;
    ensure!(!shell.has_file("after"));
    ensure!(
        !shell
            .expect_success("leasehold status job")
            .await?
            .contains("waiting")
    );
    Ok(())
}

async fn terminal_attributes_are_restored_after_sigkill(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let mut session = PtySession::spawn_bash(&shell).await?;
    let line = "saved=$(stty -g); leasehold run job -- sh -c 'stty -echo; kill -9 $$'; \
        [ $saved = $(stty -g) ]";
    session.send_keys(&format!("{line}\n")).await?;
    session.expect_exit_code(0).await
}
