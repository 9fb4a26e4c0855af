//! A child process that can be killed and frozen along with its descendants.

use std::{
    fs,
    os::unix::process::CommandExt,
    process::{Child, ChildStdin, ChildStdout, Command, ExitStatus},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::watchdog::Watchdog;

/// The maximum time to wait for a signal to take effect.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(5);

/// A child process that is killed with its descendants on drop, or when the current process is
/// killed.
#[derive(Debug)]
pub struct Process {
    pid: Pid,
    child: Mutex<Child>,
    watchdog: Watchdog,
}

impl Process {
    /// Starts `command`.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        // The child starts in the watchdog's process group, so it is supervised from the start.
        // `$message` lists the pids of frozen descendants, which may have left the group and cannot
        // detect the exit of their parent.
        let watchdog = Watchdog::spawn("kill -KILL $message 0", "".as_ref())?;
        let child = (command.process_group(watchdog.group_id()).spawn())
            .with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Self {
            pid: Pid::from_child(&child),
            child: Mutex::new(child),
            watchdog,
        })
    }

    /// Returns the process id.
    pub fn id(&self) -> u32 {
        self.child.lock().id()
    }

    /// Takes the child's stdin and stdout, if both were piped.
    pub fn take_pipes(&self) -> Option<(ChildStdin, ChildStdout)> {
        let mut child = self.child.lock();
        child.stdin.take().zip(child.stdout.take())
    }

    /// Returns the exit status, or `None` if the child is still running.
    pub fn status(&self) -> Result<Option<ExitStatus>> {
        Ok(self.child.lock().try_wait()?)
    }

    /// Waits for the child to exit.
    pub async fn wait(&self) -> Result<ExitStatus> {
        loop {
            match self.status()? {
                Some(status) => return Ok(status),
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    }

    /// Suspends the child and its descendants with SIGSTOP.
    pub fn freeze(&self) -> Result<()> {
        self.suspend_process_tree().map(drop)
    }

    /// Resumes the child and its descendants with SIGCONT.
    pub fn thaw(&self) -> Result<()> {
        send_signal(&self.list_process_tree()?, Signal::CONT);
        self.watchdog.send_message("")
    }

    /// Kills the child and its descendants with SIGKILL, and waits for them to exit.
    pub fn kill(&self) -> Result<()> {
        let tree_pids = self.suspend_process_tree()?;
        send_signal(&tree_pids, Signal::KILL);
        self.child.lock().wait()?;
        wait_for_states(&tree_pids, "Z");
        self.watchdog.send_message("")
    }

    /// Sends `signal` to the child only, and waits up to `SIGNAL_TIMEOUT` for it to exit.
    pub(super) fn request_shutdown(&self, signal: Signal) -> Result<()> {
        self.thaw()?;
        if self.status()?.is_none() {
            kill_process(self.pid, signal)?;
            wait_for_states(&[self.pid], "Z");
        }
        Ok(())
    }

    /// Suspends the process tree and returns its pids. Repeats until no new process appears,
    /// because a process can fork before it is suspended.
    fn suspend_process_tree(&self) -> Result<Vec<Pid>> {
        let mut suspended_pids = Vec::new();
        loop {
            let tree_pids = self.list_process_tree()?;
            if tree_pids.iter().all(|pid| suspended_pids.contains(pid)) {
                return Ok(tree_pids);
            }
            let pid_strings: Vec<_> = tree_pids
                .iter()
                .map(|pid| pid.as_raw_pid().to_string())
                .collect();
            self.watchdog.send_message(&pid_strings.join(" "))?;
            send_signal(&tree_pids, Signal::STOP);
            wait_for_states(&tree_pids, "TZ");
            suspended_pids = tree_pids;
        }
    }

    /// Lists the pids of the child and its descendants, or none if the child has exited. A process
    /// group is not sufficient, because each PostgreSQL child process creates its own.
    fn list_process_tree(&self) -> Result<Vec<Pid>> {
        if self.status()?.is_some() {
            return Ok(Vec::new());
        }
        let parent_pids: Vec<_> = (fs::read_dir("/proc").into_iter().flatten().flatten())
            .filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
            .filter_map(|pid| Some((pid, read_state_and_parent(pid)?.1)))
            .collect();
        let mut tree_pids = vec![self.pid];
        let mut index = 0;
        while let Some(&ancestor_pid) = tree_pids.get(index) {
            let children = parent_pids
                .iter()
                .filter(|(_, parent)| *parent == ancestor_pid);
            tree_pids.extend(children.map(|(pid, _)| pid));
            index += 1;
        }
        Ok(tree_pids)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.kill();
        // Kills the orphans of a child that had already exited.
        if let Some(group_id) = Pid::from_raw(self.watchdog.group_id()) {
            let _ = kill_process_group(group_id, Signal::KILL);
        }
    }
}

fn send_signal(pids: &[Pid], signal: Signal) {
    for &pid in pids {
        // A descendant may have exited since it was listed.
        let _ = kill_process(pid, signal);
    }
}

/// Waits until each of `pids` has exited or is in one of `states`, given as `ps` state codes.
fn wait_for_states(pids: &[Pid], states: &str) {
    let deadline = Instant::now() + SIGNAL_TIMEOUT;
    for &pid in pids {
        while read_state_and_parent(pid).is_some_and(|(state, _)| !states.contains(state))
            && Instant::now() < deadline
        {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

fn read_state_and_parent(pid: Pid) -> Option<(char, Pid)> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?;
    // The command name precedes these fields in parentheses, and may contain any character.
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    let state = fields.next()?.chars().next()?;
    Some((state, Pid::from_raw(fields.next()?.parse().ok()?)?))
}
