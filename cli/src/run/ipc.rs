//! The messages and the channel between the wrapper and the watchdog.

use std::{io, marker::PhantomData, os::unix::net, time::Duration};

use nix::time::ClockId;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    net::UnixStream,
};

use super::exit::ExitStatus;

/// A message from the wrapper to the watchdog.
#[derive(Serialize, Deserialize)]
pub(super) enum WatchdogRequest {
    Start {
        token: String,
        deadlines: Deadlines,
        /// True if the command starts as the terminal's foreground process group.
        foreground: bool,
    },
    ExtendDeadlines(Deadlines),
    ForwardSignal(i32),
    Kill,
}

/// A message from the watchdog to the wrapper. No message follows `Exited`, `Aborted` or
/// `SpawnFailed`.
#[derive(Serialize, Deserialize)]
pub(super) enum WatchdogEvent {
    /// The command is running, and leads the process group with this ID.
    Started(i32),
    /// The command was stopped by the signal with this number.
    Stopped(i32),
    /// The command has exited, but some of its descendants are still running.
    LeaderExited,
    /// The command and its descendants, except daemons, exited while the lock was held.
    Exited(ExitStatus),
    /// The process tree was terminated, or never started, because the hold was ending.
    Aborted,
    /// Spawning the command failed with this `errno`.
    SpawnFailed(i32),
}

/// The values of [`read_monotonic_clock`] at which the command receives SIGTERM and SIGKILL. They
/// are absolute, so that a delayed message cannot extend them.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Deadlines {
    pub(super) sigterm_at: Duration,
    pub(super) sigkill_at: Duration,
}

/// Reads `CLOCK_MONOTONIC`. Unlike an `Instant`, the value can be sent to another process.
pub(super) fn read_monotonic_clock() -> io::Result<Duration> {
    Ok(ClockId::CLOCK_MONOTONIC.now()?.into())
}

/// One end of a Unix socket pair that carries newline-delimited JSON.
pub(super) struct Channel<Outgoing, Incoming> {
    lines: Lines<BufReader<UnixStream>>,
    message_types: PhantomData<fn(Outgoing) -> Incoming>,
}

impl<Outgoing: Serialize, Incoming: DeserializeOwned> Channel<Outgoing, Incoming> {
    pub(super) fn new(socket: net::UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            lines: BufReader::new(UnixStream::from_std(socket)?).lines(),
            message_types: PhantomData,
        })
    }

    /// Sends `message` and ignores errors. A write fails only if the peer has exited, which
    /// [`receive`](Self::receive) reports.
    pub(super) async fn send(&mut self, message: Outgoing) {
        if let Ok(line) = serde_json::to_string(&message) {
            let socket = self.lines.get_mut();
            let _ = socket.write_all((line + "\n").as_bytes()).await;
        }
    }

    /// Returns the next message, or `None` if the peer has exited. This method is cancel safe.
    pub(super) async fn receive(&mut self) -> Option<Incoming> {
        serde_json::from_str(&self.lines.next_line().await.ok()??).ok()
    }
}
