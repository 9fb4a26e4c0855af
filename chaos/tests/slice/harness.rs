//! Executes a runner process and reads its output and report files.

use std::{
    env,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Command;

/// A runner command with a private directory as its working directory and `TMPDIR`.
pub(crate) struct RunnerCommand {
    pub(crate) command: Command,
    directory: TempDir,
}

pub(crate) struct RunnerOutput {
    exit_code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    directory: TempDir,
}

impl RunnerCommand {
    /// Builds a command for the `leasehold-chaos` binary. `arguments` is split at whitespace.
    pub(crate) fn new(arguments: &str) -> Result<Self> {
        let program = env::var_os("CARGO_BIN_EXE_leasehold-chaos")
            .context("CARGO_BIN_EXE_leasehold-chaos is not set; run these tests with cargo")?;
        Self::from_program(program, arguments)
    }

    pub(crate) fn from_program(program: impl AsRef<Path>, arguments: &str) -> Result<Self> {
        let directory = TempDir::new()?;
        // Servers that cannot run as root run as another user, who needs access to the directory.
        fs::set_permissions(directory.path(), Permissions::from_mode(0o755))?;
        let mut command = Command::new(program.as_ref());
        command.args(arguments.split_whitespace());
        command
            .current_dir(&directory)
            .env("TMPDIR", directory.path());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command.kill_on_drop(true);
        Ok(Self { command, directory })
    }

    pub(crate) fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub(crate) async fn collect_output(mut self) -> Result<RunnerOutput> {
        let output = self.command.output().await?;
        Ok(RunnerOutput {
            exit_code: output.status.code(),
            stdout: String::from_utf8(output.stdout)?,
            stderr: String::from_utf8(output.stderr)?,
            directory: self.directory,
        })
    }
}

impl RunnerOutput {
    pub(crate) fn expect_exit_code(self, expected: i32) -> Result<Self> {
        let Self {
            exit_code,
            stdout,
            stderr,
            ..
        } = &self;
        ensure!(
            *exit_code == Some(expected),
            "expected exit code {expected}, got {exit_code:?}\n{stdout}\n{stderr}"
        );
        Ok(self)
    }

    pub(crate) fn read_report(&self, file_name: &str) -> Result<String> {
        let path = self.directory.path().join("chaos-report").join(file_name);
        Ok(fs::read_to_string(path)?)
    }

    pub(crate) fn read_trials(&self) -> Result<Vec<Value>> {
        let report: Value = serde_json::from_str(&self.read_report("report.json")?)?;
        let trials = report["cells"].as_array().cloned();
        trials.context("report.json has no \"cells\" array")
    }

    pub(crate) fn list_remaining_files(&self) -> Result<Vec<PathBuf>> {
        list_directory(self.directory.path())
    }
}

pub(crate) fn list_directory(directory: &Path) -> Result<Vec<PathBuf>> {
    fs::read_dir(directory)?
        .map(|entry| Ok(entry?.path()))
        .collect()
}

pub(crate) fn list_violation_kinds(trial: &Value) -> Vec<&str> {
    let violations = trial["violations"].as_array().into_iter().flatten();
    violations
        .filter_map(|violation| violation["kind"].as_str())
        .collect()
}
