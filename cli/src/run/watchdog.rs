//! The watchdog process: spawns the command, and terminates its process tree before the lease
//! expires.
//!
//! The watchdog has no connection to the store. The wrapper extends the deadlines while renewals
//! succeed, so a store failure and a stopped wrapper are handled identically.

use std::{
    io,
    os::unix::{net::UnixStream, process::CommandExt},
    process::Command,
};

use nix::{
    errno::Errno,
    sys::{
        prctl,
        signal::{SigSet, SigmaskHow, Signal},
        wait::waitpid,
    },
    unistd::{ForkResult, Pid, fork, getpid, setpgid},
};
use tokio::{signal::unix, time::sleep};

use super::{
    ipc::{Channel, Deadlines, WatchdogEvent, WatchdogRequest, read_monotonic_clock},
    process_tree::{POLL_INTERVAL, ProcessTree},
};
use crate::{args::RunArgs, failure::Failure, terminal::Terminal};

/// The process in which [`fork_watchdog`] returned.
pub(super) enum ForkRole {
    Wrapper { watchdog_pid: Pid },
    Watchdog,
}

/// Forks the watchdog, and returns each process's role and its end of a socket pair.
///
/// Must be called before any thread, connection or signal handler is created, so that the command
/// inherits only the state that the wrapper started with.
pub(super) fn fork_watchdog() -> io::Result<(ForkRole, UnixStream)> {
    let (wrapper_socket, watchdog_socket) = UnixStream::pair()?;
    #[expect(unsafe_code, reason = "fork has no safe interface")]
    // SAFETY: the process is single-threaded, so the child inherits no locked mutex.
    Ok(match unsafe { fork() }? {
        ForkResult::Parent { child } => (
            ForkRole::Wrapper {
                watchdog_pid: child,
            },
            wrapper_socket,
        ),
        ForkResult::Child => (ForkRole::Watchdog, watchdog_socket),
    })
}

/// Blocks until the watchdog exits, which it does once its socket is closed and the command has
/// exited.
pub(super) fn reap_watchdog(pid: Pid) {
    while waitpid(pid, None) == Err(Errno::EINTR) {}
}

/// Waits for the `Start` request on `socket`, then spawns and monitors the command.
pub(super) async fn run_watchdog(
    args: &RunArgs,
    terminal: Option<&Terminal>,
    socket: UnixStream,
) -> Result<(), Failure> {
    // Signals sent to the wrapper or its process group must not affect the watchdog.
    let mut blocked_signals = SigSet::all();
    blocked_signals.remove(Signal::SIGCHLD);
    let inherited_mask = blocked_signals.thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    setpgid(getpid(), getpid())?;
    // With a different process name, the watchdog survives `killall -9 leasehold` and can clean up.
    prctl::set_name(c"lock-keeper")?;
    prctl::set_child_subreaper(true)?;
    let sigchld_stream = unix::signal(unix::SignalKind::child())?;
    let mut channel = Channel::new(socket)?;

    let Some(WatchdogRequest::Start {
        token,
        deadlines,
        foreground,
    }) = channel.receive().await
    else {
        return Ok(());
    };
    if read_monotonic_clock()? >= deadlines.sigterm_at {
        channel.send(WatchdogEvent::Aborted).await;
        return Ok(());
    }
    let command_terminal = terminal.filter(|_| foreground);
    let leader = match spawn_command(args, &token, command_terminal, inherited_mask) {
        Ok(leader) => leader,
        Err(error) => {
            let errno = error.raw_os_error().unwrap_or(Errno::EINVAL as i32);
            channel.send(WatchdogEvent::SpawnFailed(errno)).await;
            return Ok(());
        }
    };
    channel.send(WatchdogEvent::Started(leader.as_raw())).await;
    let mut watchdog = Watchdog {
        process_tree: ProcessTree::new(leader),
        sigchld_stream,
        channel,
        deadlines,
        phase: Phase::Running,
        wrapper_exited: false,
    };
    let final_event = watchdog.monitor_process_tree().await?;
    watchdog.channel.send(final_event).await;
    if watchdog.wrapper_exited
        && let Some(terminal) = terminal
    {
        terminal.reclaim_foreground(leader);
    }
    Ok(())
}

/// Spawns the command in a new process group, which becomes the foreground group of `terminal`.
fn spawn_command(
    args: &RunArgs,
    token: &str,
    terminal: Option<&Terminal>,
    signal_mask: SigSet,
) -> io::Result<Pid> {
    let mut command = Command::new(&args.command[0]);
    command
        .args(&args.command[1..])
        .env("LEASEHOLD_NAME", args.name.as_str())
        .env("LEASEHOLD_TOKEN", token)
        .process_group(0);
    let terminal = terminal.map(Terminal::try_clone).transpose()?;
    let prepare_child = move || {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if let Some(terminal) = &terminal {
            terminal.delegate_foreground(getpid());
        }
        Ok(signal_mask.thread_set_mask()?)
    };
    #[expect(
        unsafe_code,
        reason = "the command must be in the foreground before its first terminal read"
    )]
    // SAFETY: `prepare_child` only makes system calls.
    let child = unsafe { command.pre_exec(prepare_child) }.spawn()?;
    Ok(Pid::from_raw(child.id().cast_signed()))
}

/// The phase only advances: after SIGTERM, the command is terminated even if the store recovers.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    Terminating,
    Killing,
}

struct Watchdog {
    process_tree: ProcessTree,
    sigchld_stream: unix::Signal,
    channel: Channel<WatchdogEvent, WatchdogRequest>,
    deadlines: Deadlines,
    phase: Phase,
    wrapper_exited: bool,
}

impl Watchdog {
    /// Handles requests and enforces the deadlines until the tree exits. Returns the final event.
    async fn monitor_process_tree(&mut self) -> io::Result<WatchdogEvent> {
        let mut leader_exit_reported = false;
        loop {
            if self.phase == Phase::Killing {
                // Each iteration sends SIGKILL, to reach processes forked during the previous one.
                self.process_tree.broadcast_signal(Signal::SIGKILL);
            }
            if let Some(stop_signal) = self.process_tree.reap_children() {
                self.channel.send(WatchdogEvent::Stopped(stop_signal)).await;
            }
            match (self.process_tree.leader_status(), self.phase) {
                (None, _) => {}
                (Some(status), Phase::Running) if self.process_tree.has_only_daemons() => {
                    return Ok(WatchdogEvent::Exited(status));
                }
                (Some(_), Phase::Running) if !leader_exit_reported => {
                    leader_exit_reported = true;
                    self.channel.send(WatchdogEvent::LeaderExited).await;
                }
                (Some(_), Phase::Running) => {}
                (Some(_), _) if self.process_tree.is_empty() => return Ok(WatchdogEvent::Aborted),
                (Some(_), _) => {}
            }
            let now = read_monotonic_clock()?;
            let mut sleep_duration = match self.phase {
                Phase::Running => self.deadlines.sigterm_at.saturating_sub(now),
                Phase::Terminating => self.deadlines.sigkill_at.saturating_sub(now),
                Phase::Killing => POLL_INTERVAL,
            };
            if self.process_tree.leader_status().is_some() {
                sleep_duration = sleep_duration.min(POLL_INTERVAL);
            }
            tokio::select! {
                biased;
                request = self.channel.receive(), if !self.wrapper_exited => {
                    self.handle_request(request);
                }
                _ = self.sigchld_stream.recv() => {}
                () = sleep(sleep_duration) => {}
            }
            self.enforce_deadlines()?;
        }
    }

    /// Applies `request`, which is `None` if the wrapper has exited.
    fn handle_request(&mut self, request: Option<WatchdogRequest>) {
        match request {
            Some(WatchdogRequest::ExtendDeadlines(deadlines)) if self.phase == Phase::Running => {
                self.deadlines = deadlines;
            }
            Some(WatchdogRequest::ExtendDeadlines(_) | WatchdogRequest::Start { .. }) => {}
            Some(WatchdogRequest::ForwardSignal(signal_number)) => {
                if let Ok(signal) = Signal::try_from(signal_number) {
                    self.process_tree.forward_signal(signal);
                }
            }
            Some(WatchdogRequest::Kill) => self.phase = Phase::Killing,
            None => (self.phase, self.wrapper_exited) = (Phase::Killing, true),
        }
    }

    fn enforce_deadlines(&mut self) -> io::Result<()> {
        let now = read_monotonic_clock()?;
        if now >= self.deadlines.sigkill_at {
            self.phase = Phase::Killing;
        } else if now >= self.deadlines.sigterm_at && self.phase == Phase::Running {
            self.phase = Phase::Terminating;
            self.process_tree.broadcast_signal(Signal::SIGTERM);
            // A stopped process cannot run its SIGTERM handler until it is continued.
            self.process_tree.broadcast_signal(Signal::SIGCONT);
        }
        Ok(())
    }
}
