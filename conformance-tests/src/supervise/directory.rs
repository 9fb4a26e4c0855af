//! Temporary directories, and commands that run in them.

use std::{
    fs::{self, File},
    os::unix::{self, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::{process::Process, program::Program, watchdog::Watchdog};

/// The user and group id of `nobody`.
const NOBODY_ID: u32 = 65_534;

/// A temporary directory that is removed on drop, or when the current process is killed.
#[derive(Debug)]
pub struct Folder {
    temp_dir: TempDir,
    owner_id: Option<u32>,
    _watchdog: Watchdog,
}

impl Folder {
    /// Creates a directory whose commands run as the current user.
    pub fn new() -> Result<Self> {
        let temp_dir = TempDir::with_prefix("leasehold-")?;
        // The delay lets other watchdogs kill the processes that still write to the directory.
        let watchdog = Watchdog::spawn(r#"sleep 1; rm -rf -- "$1""#, temp_dir.path().as_os_str())?;
        Ok(Self {
            temp_dir,
            owner_id: None,
            _watchdog: watchdog,
        })
    }

    /// Creates a directory for a server that cannot run as root. If the current user is root,
    /// `nobody` owns the directory and runs its commands.
    pub fn unprivileged() -> Result<Self> {
        let mut directory = Self::new()?;
        directory.owner_id = rustix::process::geteuid().is_root().then_some(NOBODY_ID);
        unix::fs::chown(directory.path(), directory.owner_id, directory.owner_id)?;
        Ok(directory)
    }

    /// Returns the directory's path.
    pub fn path(&self) -> &Path {
        self.temp_dir.path()
    }

    /// Writes `contents` to the file `name`, owned by the directory's owner, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.path().join(name);
        fs::write(&path, contents)?;
        unix::fs::chown(&path, self.owner_id, self.owner_id)?;
        Ok(path)
    }

    /// Builds a command that runs `program` in this directory as its owner, and appends its output
    /// to the [log](Self::log).
    pub fn command(&self, program: &Program) -> Result<Command> {
        let log = (File::options().create(true).append(true)).open(self.log_path())?;
        let mut command = Command::new(program.find()?);
        command.current_dir(self.path()).stdin(Stdio::null());
        command.stdout(log.try_clone()?).stderr(log);
        if let Some(owner_id) = self.owner_id {
            command.uid(owner_id).gid(owner_id);
        }
        Ok(command)
    }

    /// Runs a [command](Self::command) such as `initdb` to completion. If its exit status is not 0,
    /// returns an error that contains the log.
    pub async fn run(&self, program: &Program, args: &[&str]) -> Result<()> {
        let process = Process::spawn(self.command(program)?.args(args))?;
        let status = process.wait().await?;
        ensure!(status.success(), "{program}: {status}\n{}", self.log());
        Ok(())
    }

    /// Returns the stdout and stderr of all commands that ran in this directory.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    fn log_path(&self) -> PathBuf {
        self.path().join("output.log")
    }
}
