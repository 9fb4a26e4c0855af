//! A server process with its working directory and port.

use std::{ffi::OsString, net::SocketAddr};

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::net::TcpStream;

use super::{directory::Folder, port::Port, process::Process, program::Program};
use crate::wait::wait_until;

/// A temporary server that can be killed, frozen and restarted on the same port.
#[derive(Debug)]
pub struct Server {
    // Declared first, so that the process is killed before the directory and the port are released.
    process: Mutex<Option<Process>>,
    program: Program,
    args: Vec<OsString>,
    shutdown_signal: Option<Signal>,
    directory: Folder,
    port: Port,
}

impl Server {
    /// Creates a server without starting it. `args` must keep `program` in the foreground,
    /// listening on `port`.
    pub fn new(
        program: Program,
        args: impl IntoIterator<Item = impl Into<OsString>>,
        directory: Folder,
        port: Port,
    ) -> Self {
        Self {
            process: Mutex::new(None),
            program,
            args: args.into_iter().map(Into::into).collect(),
            shutdown_signal: None,
            directory,
            port,
        }
    }

    /// Sets a `signal` to send on drop, before SIGKILL. Use it for a server that would otherwise
    /// leak resources outside its directory, such as PostgreSQL's shared memory.
    #[must_use]
    pub fn with_shutdown_signal(mut self, signal: Signal) -> Self {
        self.shutdown_signal = Some(signal);
        self
    }

    /// Starts the server if it is not running, and waits until its port accepts connections.
    pub async fn start(&self) -> Result<()> {
        self.spawn()?;
        let try_connect = || async { Ok(TcpStream::connect(self.address()).await.map(drop)?) };
        self.wait_until("the server's port to accept connections", try_connect)
            .await
    }

    /// Starts the server if it is not running, and returns immediately.
    pub fn spawn(&self) -> Result<()> {
        if !self.is_running() {
            let process = Process::spawn(self.directory.command(&self.program)?.args(&self.args))?;
            *self.process.lock() = Some(process);
        }
        Ok(())
    }

    /// Retries `attempt` until it succeeds. If the server exits or the wait times out, returns an
    /// error that contains `description` and the server's log.
    pub async fn wait_until<T, F>(
        &self,
        description: &str,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let attempt_while_running =
            || {
                let attempt = attempt();
                async {
                    match attempt.await {
                        Err(error) if self.is_running() => Err(error),
                        result => Ok(result
                            .with_context(|| format!("exited while waiting for {description}"))),
                    }
                }
            };
        (wait_until(description, attempt_while_running)
            .await
            .flatten())
        .map_err(|error| anyhow!("{}: {error:#}\n{}", self.program, self.log()))
    }

    /// Returns true if the server has started and has not exited, even if it is frozen.
    pub fn is_running(&self) -> bool {
        let process = self.process.lock();
        (process.as_ref()).is_some_and(|process| matches!(process.status(), Ok(None)))
    }

    /// Kills the server with SIGKILL if it is running, and keeps its files.
    pub fn kill(&self) -> Result<()> {
        let process = self.process.lock().take();
        process.map_or(Ok(()), |process| process.kill())
    }

    /// Suspends the server with SIGSTOP.
    pub fn freeze(&self) -> Result<()> {
        ensure!(self.is_running(), "{} is not running", self.program);
        self.process.lock().as_ref().map_or(Ok(()), Process::freeze)
    }

    /// Resumes the server if it is frozen.
    pub fn thaw(&self) -> Result<()> {
        self.process.lock().as_ref().map_or(Ok(()), Process::thaw)
    }

    /// Returns the address that the server listens on.
    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Returns the server's working directory.
    pub fn folder(&self) -> &Folder {
        &self.directory
    }

    /// Returns the server's stdout and stderr, across all restarts.
    pub fn log(&self) -> String {
        self.directory.log()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let (Some(process), Some(signal)) = (self.process.get_mut(), self.shutdown_signal) {
            // If the shutdown fails, dropping the process still kills it.
            let _ = process.request_shutdown(signal);
        }
    }
}
