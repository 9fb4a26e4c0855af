//! Runs shell scripts in a temporary directory, with `leasehold` on `PATH`.

use std::{
    env,
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context as _, Result, ensure};
use leasehold_conformance::{Context, supervise::Process, wait_until};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

/// `block PID_FILE` writes its PID to `PID_FILE`. It exits when the file `unblock` is created or
/// `PID_FILE` is deleted.
const BLOCK_SCRIPT: &str = r#"#!/bin/sh
echo $$ > "$1"
while [ -e "$1" ] && [ ! -e unblock ]; do sleep 0.1; done
"#;

pub(crate) struct Shell {
    directory: TempDir,
    url: String,
}

/// A script that runs in the background.
pub(crate) struct Job {
    process: Process,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

#[derive(Debug)]
pub(crate) struct Output {
    /// The code is `None` if a signal terminated the script.
    pub(crate) exit_code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Shell {
    /// Creates a shell whose store URL has a ttl long enough that no lease expires during the test.
    pub(crate) fn new(cx: &Context) -> Result<Self> {
        Self::from_url(cx.clone().with_long_ttl().url()?)
    }

    pub(crate) fn from_url(url: String) -> Result<Self> {
        let directory = TempDir::new()?;
        let shell = Self { directory, url };
        shell.write_file("block.txt", BLOCK_SCRIPT)?;
        // `cp` creates the executable. If this process wrote it, a concurrent fork could inherit the
        // open descriptor, and `exec` would fail with ETXTBSY.
        let source = shell.directory().join("block.txt");
        let executable = shell.directory().join("block");
        let copy_status = Command::new("cp").arg(source).arg(&executable).status()?;
        ensure!(copy_status.success(), "cp failed with {copy_status}");
        fs::set_permissions(executable, PermissionsExt::from_mode(0o755))?;
        Ok(shell)
    }

    pub(crate) fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub(crate) fn build_environment(&self) -> Result<[(&str, String); 2]> {
        let binary_directory = Path::new(env!("CARGO_BIN_EXE_leasehold"))
            .parent()
            .context("CARGO_BIN_EXE_leasehold has no parent directory")?;
        let search_path = format!(
            "{}:{}:{}",
            binary_directory.display(),
            self.directory().display(),
            env::var("PATH")?
        );
        Ok([("PATH", search_path), ("LEASEHOLD_URL", self.url.clone())])
    }

    /// Spawns `script`. If the script runs a command with `exec`, the job's PID is the command's.
    pub(crate) fn spawn_script(&self, script: &str) -> Result<Job> {
        let (stdout, stderr) = (NamedTempFile::new()?, NamedTempFile::new()?);
        // A test binary started with `&` ignores some signals, and the script must not inherit that.
        let mut command = Command::new("env");
        command
            .args(["--default-signal", "sh", "-c", script])
            .envs(self.build_environment()?)
            .current_dir(self.directory())
            .stdin(Stdio::null())
            .stdout(File::create(&stdout)?)
            .stderr(File::create(&stderr)?);
        Ok(Job {
            process: Process::spawn(&mut command)?,
            stdout,
            stderr,
        })
    }

    pub(crate) async fn run_script(&self, script: &str) -> Result<Output> {
        self.spawn_script(script)?.wait_for_exit().await
    }

    /// Runs `script` and returns its stdout. Fails unless it exits 0 with an empty stderr.
    pub(crate) async fn expect_success(&self, script: &str) -> Result<String> {
        self.spawn_script(script)?.wait_for_success().await
    }

    /// Runs `script`, which must succeed, and parses its stdout as JSON.
    pub(crate) async fn capture_json(&self, script: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.expect_success(script).await?)?)
    }

    /// Spawns `leasehold run {arguments} -- block {pid_file}`, and waits until it holds the lock.
    pub(crate) async fn spawn_holder(&self, arguments: &str, pid_file: &str) -> Result<Job> {
        let script = format!("exec leasehold run {arguments} -- block {pid_file}");
        let job = self.spawn_script(&script)?;
        self.wait_for_pid(pid_file).await?;
        Ok(job)
    }

    /// Waits until the lock `name` has `expected_count` waiters.
    pub(crate) async fn wait_for_waiters(&self, name: &str, expected_count: usize) -> Result<()> {
        let script = format!("leasehold status {name} --json");
        wait_until("the expected waiter count", || async {
            let status = self.capture_json(&script).await?;
            ensure!(
                status["waiters"].as_array().map(Vec::len) == Some(expected_count),
                "expected {expected_count} waiters, but the status is {status}"
            );
            Ok(())
        })
        .await
    }

    pub(crate) async fn is_lock_free(&self, name: &str) -> Result<bool> {
        let script = format!("leasehold run -n {name} -- true");
        let output = self.run_script(&script).await?;
        ensure!(
            matches!(output.exit_code, Some(0 | 75)),
            "expected exit code 0 or 75, got {output:?}"
        );
        Ok(output.exit_code == Some(0))
    }

    pub(crate) fn write_file(&self, file_name: &str, contents: &str) -> Result<()> {
        Ok(fs::write(self.directory().join(file_name), contents)?)
    }

    /// Makes every `block` command exit.
    pub(crate) fn unblock_commands(&self) -> Result<()> {
        self.write_file("unblock", "")
    }

    pub(crate) fn has_file(&self, file_name: &str) -> bool {
        self.directory().join(file_name).exists()
    }

    /// Waits until `file_name` exists and ends with a newline, and returns its trimmed contents.
    pub(crate) async fn wait_for_file(&self, file_name: &str) -> Result<String> {
        wait_until(file_name, || async {
            let contents = fs::read_to_string(self.directory().join(file_name))?;
            ensure!(
                contents.ends_with('\n'),
                "{file_name} has no trailing newline: {contents:?}"
            );
            Ok(contents.trim_end().to_owned())
        })
        .await
    }

    pub(crate) async fn wait_for_pid(&self, pid_file: &str) -> Result<Pid> {
        Ok(Pid::from_raw(self.wait_for_file(pid_file).await?.parse()?))
    }
}

impl Job {
    pub(crate) fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id().cast_signed())
    }

    pub(crate) fn send_signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(self.pid(), signal)?)
    }

    pub(crate) async fn wait_for_stderr(&self, expected_text: &str) -> Result<()> {
        wait_until(expected_text, || async {
            let stderr = fs::read_to_string(&self.stderr)?;
            ensure!(stderr.contains(expected_text), "stderr is {stderr:?}");
            Ok(())
        })
        .await
    }

    pub(crate) async fn wait_for_exit(&self) -> Result<Output> {
        Ok(Output {
            exit_code: self.process.wait().await?.code(),
            stdout: fs::read_to_string(&self.stdout)?,
            stderr: fs::read_to_string(&self.stderr)?,
        })
    }

    /// Waits for the job and returns its stdout. Fails unless it exits 0 with an empty stderr.
    pub(crate) async fn wait_for_success(&self) -> Result<String> {
        let output = self.wait_for_exit().await?;
        ensure!(
            output.exit_code == Some(0) && output.stderr.is_empty(),
            "expected exit code 0 and an empty stderr, got {output:?}"
        );
        Ok(output.stdout)
    }
}

impl Output {
    /// Fails unless the exit code is `expected_code` and stderr contains `expected_stderr`.
    pub(crate) fn expect_exit(&self, expected_code: i32, expected_stderr: &str) -> Result<()> {
        ensure!(
            self.exit_code == Some(expected_code) && self.stderr.contains(expected_stderr),
            "expected exit code {expected_code} and {expected_stderr:?} in stderr, got {self:?}"
        );
        Ok(())
    }
}
