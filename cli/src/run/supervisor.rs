//! The wrapper's event loop while the command runs.
//!
//! It sends lease deadlines and signals to the watchdog, and propagates the command's stops and exit
//! status to the shell, so that job control behaves as it does for the unwrapped command.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use leasehold::{Hold, Locks};
use nix::{
    errno::Errno,
    sys::{
        signal::{
            Signal::{self, *},
            killpg,
        },
        termios::Termios,
    },
    unistd::{Pid, getpgrp},
};
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};

use super::{
    context::WrapperContext,
    exit::{ExitAction, ExitStatus},
    ipc::{Deadlines, WatchdogEvent, WatchdogRequest, read_monotonic_clock},
    signals::{self, SignalTarget, TERMINATION_SIGNALS},
};
use crate::{
    failure::{Failure, FailureKind},
    format::format_duration,
    output,
    terminal::Terminal,
};

/// The time that a resumed wrapper waits for each signal that was sent while it was stopped.
const PENDING_SIGNAL_TIMEOUT: Duration = Duration::from_millis(5);

pub(super) struct Supervisor<'a, 'context> {
    context: &'a mut WrapperContext<'context>,
    locks: &'a Locks,
    hold: &'a Hold,
    started_at: Instant,
    /// If true, the command is in the foreground whenever the job is. If false, it is moved there
    /// when it accesses the terminal.
    eager_foreground: bool,
    /// The terminal attributes from before the command started.
    saved_attributes: Option<Termios>,
    command_group: Option<Pid>,
    /// True if the command has exited and only its descendants are running.
    leader_exited: bool,
    /// True if the wrapper received a stop signal and is waiting for the command to stop first.
    stop_pending: bool,
    /// True if the wrapper itself received SIGINT.
    received_sigint: bool,
    /// The last time that the wrapper resumed from a stop long enough for the lease to expire.
    resumed_at: Option<Instant>,
}

impl<'a, 'context> Supervisor<'a, 'context> {
    pub(super) fn new(
        context: &'a mut WrapperContext<'context>,
        locks: &'a Locks,
        hold: &'a Hold,
    ) -> Self {
        // In a pipeline, a pager may need the terminal, so the command moves to the foreground only
        // after SIGTTIN or SIGTTOU stops it. Inside `$(...)` those signals are ignored, so the
        // command must start in the foreground.
        let is_interactive = io::stdin().is_terminal() && io::stdout().is_terminal();
        Self {
            eager_foreground: is_interactive || signals::is_ignored(SIGTTIN),
            saved_attributes: context
                .terminal
                .filter(|terminal| terminal.is_wrapper_in_foreground())
                .and_then(Terminal::get_attributes),
            context,
            locks,
            hold,
            started_at: Instant::now(),
            command_group: None,
            leader_exited: false,
            stop_pending: false,
            received_sigint: false,
            resumed_at: None,
        }
    }

    /// Starts the command, and returns after it has exited.
    pub(super) async fn run_command(mut self) -> Result<ExitAction, Failure> {
        let result = self.run_event_loop().await;
        if result.is_err() {
            // After any error, the command must exit before the lock is released.
            self.send_request(WatchdogRequest::Kill).await;
            while self.context.channel.receive().await.is_some() {}
        }
        result
    }

    async fn run_event_loop(&mut self) -> Result<ExitAction, Failure> {
        self.context.signals.add_job_control_signals()?;
        self.send_request(WatchdogRequest::Start {
            token: self.hold.token().to_string(),
            deadlines: self.compute_deadlines()?,
            foreground: self.eager_foreground,
        })
        .await;
        let mut extend_interval = interval(self.locks.ttl() / 32);
        extend_interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut is_lost = false;
        loop {
            let iteration_start = Instant::now();
            tokio::select! {
                biased;
                // Another holder may already be running, so SIGTERM is skipped.
                () = self.hold.lost(), if !is_lost => {
                    is_lost = true;
                    self.send_request(WatchdogRequest::Kill).await;
                }
                _ = extend_interval.tick(), if !is_lost => {
                    let deadlines = self.compute_deadlines()?;
                    self.send_request(WatchdogRequest::ExtendDeadlines(deadlines)).await;
                }
                event = self.context.channel.receive() => {
                    if let Some(exit_action) = self.handle_event(event).await? {
                        return Ok(exit_action);
                    }
                }
                signal = self.context.signals.receive() => {
                    if self.handle_signal(signal).await {
                        self.suspend_job(SIGTSTP, SignalTarget::Process).await?;
                    }
                }
            }
            if iteration_start.elapsed() > self.locks.ttl() / 3 {
                self.resumed_at = Some(Instant::now());
            }
        }
    }

    /// Schedules SIGTERM a quarter, and SIGKILL a tenth, of the maximum validity before the hold
    /// ends. A lease that is being renewed never reaches either deadline: more than half of its ttl
    /// remains, or a third on a slow ZooKeeper.
    fn compute_deadlines(&self) -> io::Result<Deadlines> {
        // The clock is read before `valid_for`, so that a stall in between makes the result earlier.
        let expires_at = read_monotonic_clock()? + self.hold.valid_for();
        let max_validity = self.get_max_validity();
        Ok(Deadlines {
            sigterm_at: expires_at.saturating_sub(max_validity / 4),
            sigkill_at: expires_at.saturating_sub(max_validity / 10),
        })
    }

    /// Returns the upper bound of `Hold::valid_for`: the smaller of the ttl and `--max-hold`.
    fn get_max_validity(&self) -> Duration {
        let ttl = self.locks.ttl();
        let max_hold = self.context.args.max_hold;
        max_hold.map_or(ttl, |max_hold| max_hold.min(ttl))
    }

    /// Handles `event`, which is `None` if the watchdog has died. Returns the exit action once the
    /// process tree has exited.
    async fn handle_event(
        &mut self,
        event: Option<WatchdogEvent>,
    ) -> Result<Option<ExitAction>, Failure> {
        match event {
            Some(WatchdogEvent::Started(pid)) => self.command_group = Some(Pid::from_raw(pid)),
            Some(WatchdogEvent::Stopped(signal_number)) => {
                let signal = Signal::try_from(signal_number)?;
                self.handle_command_stop(signal).await?;
            }
            Some(WatchdogEvent::LeaderExited) => {
                self.leader_exited = true;
                self.reclaim_foreground();
                if self.context.show_progress {
                    output::print_diagnostic(
                        "holding the lock until the command's background processes exit",
                    );
                }
            }
            Some(WatchdogEvent::Exited(status)) => {
                return Ok(Some(self.handle_command_exit(status)));
            }
            Some(WatchdogEvent::Aborted) => {
                self.restore_terminal();
                return Err(self.build_lost_failure());
            }
            Some(WatchdogEvent::SpawnFailed(errno)) => {
                if let Some(terminal) = self.context.terminal {
                    terminal.reclaim_foreground_from_empty_group();
                }
                return Err(self.build_spawn_failure(errno));
            }
            None => {
                if let Some(group) = self.command_group {
                    let _ = killpg(group, SIGKILL);
                }
                self.context.subreaper.kill_orphans().await;
                self.restore_terminal();
                let message = "the watchdog process (lock-keeper) died, so the command was killed";
                return Err(Failure::new(FailureKind::System, message));
            }
        }
        Ok(None)
    }

    /// Handles a `signal` sent to the wrapper. Returns true if the wrapper must stop immediately,
    /// because the command has exited and no `Stopped` event will arrive.
    async fn handle_signal(&mut self, signal: Signal) -> bool {
        match signal {
            // Another process in the pipeline accessed the terminal, and needs the foreground.
            SIGTTIN | SIGTTOU if self.reclaim_foreground() || self.context.is_in_foreground() => {
                let _ = killpg(getpgrp(), SIGCONT);
            }
            SIGTSTP | SIGTTIN | SIGTTOU => {
                self.stop_pending = true;
                self.forward_signal(SIGTSTP).await;
                return self.leader_exited;
            }
            // Shells start background processes with SIGINT and SIGQUIT ignored.
            SIGINT | SIGQUIT if self.leader_exited => self.forward_signal(SIGTERM).await,
            _ => self.forward_signal(signal).await,
        }
        self.received_sigint |= signal == SIGINT;
        if self.leader_exited && TERMINATION_SIGNALS.contains(&signal) {
            // No other process would continue a descendant that stopped on terminal access.
            self.forward_signal(SIGCONT).await;
        }
        false
    }

    async fn handle_command_stop(&mut self, signal: Signal) -> Result<(), Failure> {
        let needs_terminal = matches!(signal, SIGTTIN | SIGTTOU);
        if self.stop_pending {
            self.reclaim_foreground();
            self.suspend_job(SIGTSTP, SignalTarget::Process).await
        } else if needs_terminal && self.delegate_foreground() {
            self.forward_signal(SIGCONT).await;
            Ok(())
        } else if needs_terminal && self.context.terminal.is_some() {
            self.suspend_job(signal, SignalTarget::ProcessGroup).await
        } else if self.reclaim_foreground() {
            self.suspend_job(SIGTSTP, SignalTarget::ProcessGroup).await
        } else {
            // Another process stopped the command. The wrapper keeps running to renew the lease.
            Ok(())
        }
    }

    /// Stops `target` with `signal` until the shell continues the job, then continues the command.
    async fn suspend_job(&mut self, signal: Signal, target: SignalTarget) -> Result<(), Failure> {
        if !signals::stop_until_continued(signal, target)? && signal != SIGTSTP {
            output::print_diagnostic(
                "killing the command: it accessed the terminal from an orphaned background job",
            );
            self.forward_signal(SIGKILL).await;
        }
        self.stop_pending = false;
        // The SIGTERM from `kill %1` must reach the command before the command can stop again.
        while let Ok(signal) = timeout(PENDING_SIGNAL_TIMEOUT, self.context.signals.receive()).await
        {
            if TERMINATION_SIGNALS.contains(&signal) {
                self.handle_signal(signal).await;
            }
        }
        if self.eager_foreground && !self.leader_exited {
            self.delegate_foreground();
        }
        self.forward_signal(SIGCONT).await;
        Ok(())
    }

    /// Reclaims the terminal, and returns the action that propagates `status` to the caller.
    fn handle_command_exit(&self, status: ExitStatus) -> ExitAction {
        let was_in_foreground = match status {
            ExitStatus::Exited(_) => self.reclaim_foreground(),
            ExitStatus::Signaled(_) => self.restore_terminal(),
        };
        if status != ExitStatus::from_signal(SIGINT) {
            ExitAction::Exit(status)
        } else if was_in_foreground && !self.received_sigint {
            ExitAction::RaiseSigint(SignalTarget::ProcessGroup)
        } else {
            self.context.choose_exit_action(SIGINT)
        }
    }

    fn build_lost_failure(&self) -> Failure {
        let name = self.hold.name();
        let tolerance = self.get_max_validity() / 3;
        let cause = if let Some(max_hold) = self.context.args.max_hold
            && self.started_at.elapsed() + tolerance >= max_hold
        {
            let max_hold = format_duration(max_hold);
            format!("{name:?} reached its --max-hold of {max_hold}")
        } else if let Some(resumed_at) = self.resumed_at
            && resumed_at.elapsed() < tolerance
        {
            format!("this process was stopped for too long to renew {name:?}")
        } else {
            let store = &self.locks.guarantees().store;
            format!("the hold on {name:?} could not be renewed on {store}")
        };
        let outcome = self.command_group.map_or("not started", |_| "terminated");
        let message = format_args!("lock lost: {cause}, so the command was {outcome}");
        Failure::new(FailureKind::Lost, message)
    }

    fn build_spawn_failure(&self, errno: i32) -> Failure {
        let program = &self.context.args.command[0];
        let (kind, reason) = match Errno::from_raw(errno) {
            Errno::ENOENT => (FailureKind::NotFound, "command not found"),
            errno => (FailureKind::NotExecutable, errno.desc()),
        };
        Failure::new(kind, format_args!("cannot run {program:?}: {reason}"))
    }

    async fn send_request(&mut self, request: WatchdogRequest) {
        self.context.channel.send(request).await;
    }

    async fn forward_signal(&mut self, signal: Signal) {
        self.send_request(WatchdogRequest::ForwardSignal(signal as i32))
            .await;
    }

    /// Returns true if the foreground moved from the wrapper to the command.
    fn delegate_foreground(&self) -> bool {
        Option::zip(self.context.terminal, self.command_group)
            .is_some_and(|(terminal, group)| terminal.delegate_foreground(group))
    }

    /// Returns true if the foreground moved from the command to the wrapper.
    fn reclaim_foreground(&self) -> bool {
        Option::zip(self.context.terminal, self.command_group)
            .is_some_and(|(terminal, group)| terminal.reclaim_foreground(group))
    }

    /// Reclaims the foreground and restores the saved attributes, because a killed command may have
    /// left the terminal in raw mode. Returns true if the command was in the foreground.
    fn restore_terminal(&self) -> bool {
        let was_in_foreground = self.reclaim_foreground();
        if was_in_foreground
            && let Some(terminal) = self.context.terminal
            && let Some(attributes) = &self.saved_attributes
        {
            terminal.set_attributes(attributes);
        }
        was_in_foreground
    }
}
