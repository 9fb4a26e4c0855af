//! Cleanup that runs even if the current process is killed.

use std::{
    ffi::OsStr,
    io::Write,
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result};

/// A shell that reads a pipe from the current process, and runs a script when the kernel closes the
/// pipe. Dropping the watchdog cancels the script.
#[derive(Debug)]
pub(super) struct Watchdog(Child);

impl Watchdog {
    /// Starts the shell. `script` receives the last [message](Self::send_message) in `$message`,
    /// and `argument` in `$1`.
    pub(super) fn spawn(script: &str, argument: &OsStr) -> Result<Self> {
        // The kernel sends SIGHUP to an orphaned process group that has a suspended member.
        let script = format!("trap '' HUP; while read -r line; do message=$line; done; {script}");
        let shell = Command::new("sh")
            .args(["-c", &script, "leasehold-watchdog"])
            .arg(argument)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // A separate process group does not receive the SIGINT of a Ctrl-C that terminates the
            // tests.
            .process_group(0)
            .spawn();
        Ok(Self(shell.context("cannot start sh")?))
    }

    /// Returns the id of the shell's process group.
    pub(super) fn group_id(&self) -> i32 {
        self.0.id().cast_signed()
    }

    pub(super) fn send_message(&self, message: &str) -> Result<()> {
        let mut pipe = self
            .0
            .stdin
            .as_ref()
            .context("the watchdog's stdin is not piped")?;
        Ok(pipe.write_all(format!("{message}\n").as_bytes())?)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // These calls fail only if the shell has already exited.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
