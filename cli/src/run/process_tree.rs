//! Tracks and signals the command and its descendants.
//!
//! Most descendants stay in the command's process group. A *detached* process is in another group,
//! as under `timeout` or a shell with job control. A *daemon* is also in another session. The
//! watchdog is a subreaper, so all of them remain its descendants when their parents exit.

use std::{fs, time::Duration};

use nix::{
    errno::Errno,
    sys::{
        prctl,
        signal::{Signal, kill, killpg},
        wait::{WaitPidFlag, waitpid},
    },
    unistd::{Pid, getpgid, getpid, getsid},
};
use rustix::process::{WaitOptions, wait};
use tokio::time::sleep;

use super::exit::ExitStatus;

/// The poll interval for changes that raise no signal, such as a descendant calling `setsid`.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The descendants of the watchdog.
pub(super) struct ProcessTree {
    /// The command's PID, which is also the ID of its process group.
    leader: Pid,
    leader_status: Option<ExitStatus>,
    /// Becomes false permanently once the group is empty, because its ID can then be reused.
    group_exists: bool,
}

impl ProcessTree {
    pub(super) fn new(leader: Pid) -> Self {
        Self {
            leader,
            leader_status: None,
            group_exists: true,
        }
    }

    /// Returns `None` until the leader has exited and been reaped.
    pub(super) fn leader_status(&self) -> Option<ExitStatus> {
        self.leader_status
    }

    /// Reaps the children that have exited. If the leader was stopped, returns the signal number.
    pub(super) fn reap_children(&mut self) -> Option<i32> {
        let mut stop_signal = None;
        // This uses rustix because nix's `waitpid` discards the status of a child that a real-time
        // signal terminated.
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            if pid.as_raw_pid() == self.leader.as_raw() && self.leader_status.is_none() {
                stop_signal = status.stopping_signal();
                self.leader_status = match (status.exit_status(), status.terminating_signal()) {
                    (Some(exit_code), _) => Some(ExitStatus::Exited(exit_code as u8)),
                    (_, Some(signal_number)) => Some(ExitStatus::Signaled(signal_number as u8)),
                    (None, None) => None,
                };
            }
        }
        if self.leader_status.is_some() && self.group_exists {
            self.group_exists = killpg(self.leader, None) != Err(Errno::ESRCH);
        }
        stop_signal
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.group_exists && list_children(getpid()).is_empty()
    }

    pub(super) fn has_only_daemons(&self) -> bool {
        !self.group_exists && list_children(getpid()).into_iter().all(is_daemon)
    }

    /// Sends `signal` to the process group or, once that is empty, to the detached processes that
    /// are not daemons. The group is expected to forward the signal to the processes it detached,
    /// and many programs skip their cleanup when they receive a signal twice.
    pub(super) fn forward_signal(&self, signal: Signal) {
        if self.group_exists {
            let _ = killpg(self.leader, signal);
        } else {
            for pid in self.list_detached().filter(|&pid| !is_daemon(pid)) {
                let _ = kill(pid, signal);
            }
        }
    }

    /// Sends `signal` to every process in the tree, including daemons.
    pub(super) fn broadcast_signal(&self, signal: Signal) {
        // The tree is traversed first, because an exiting process causes reparenting.
        let detached_pids = self.list_detached();
        if self.group_exists {
            let _ = killpg(self.leader, signal);
        }
        for pid in detached_pids {
            let _ = kill(pid, signal);
        }
    }

    fn list_detached(&self) -> impl Iterator<Item = Pid> {
        let mut descendants = list_children(getpid());
        let mut index = 0;
        while let Some(&parent) = descendants.get(index) {
            descendants.extend(list_children(parent));
            index += 1;
        }
        let command_group = self.group_exists.then_some(self.leader);
        descendants
            .into_iter()
            .filter(move |&pid| getpgid(Some(pid)).is_ok_and(|group| Some(group) != command_group))
    }
}

fn is_daemon(pid: Pid) -> bool {
    getsid(Some(pid)) != getsid(None)
}

fn list_children(parent: Pid) -> Vec<Pid> {
    let pid_list: String = fs::read_dir(format!("/proc/{parent}/task"))
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok())
        .collect();
    pid_list
        .split_whitespace()
        .filter_map(|pid| pid.parse().ok().map(Pid::from_raw))
        .collect()
}

/// The wrapper's role as a subreaper: if the watchdog dies, the tree is reparented to the wrapper.
pub(super) struct Subreaper {
    /// The children that predate the wrapper's `exec`, such as the `tee` in `> >(tee log)`.
    preexisting_children: Vec<Pid>,
}

impl Subreaper {
    /// Makes this process a subreaper. Must be called before the watchdog is forked.
    pub(super) fn enable() -> nix::Result<Self> {
        prctl::set_child_subreaper(true)?;
        Ok(Self {
            preexisting_children: list_children(getpid()),
        })
    }

    /// Kills and reaps the reparented processes, one tree level at a time, until none remains.
    pub(super) async fn kill_orphans(&self) {
        loop {
            let mut orphans = list_children(getpid());
            orphans.retain(|pid| !self.preexisting_children.contains(pid));
            if orphans.is_empty() {
                return;
            }
            for orphan in orphans {
                let _ = kill(orphan, Signal::SIGKILL);
                let _ = waitpid(orphan, Some(WaitPidFlag::WNOHANG));
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
