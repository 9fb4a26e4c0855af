//! Reads process states from `/proc`.

use std::fs;

use anyhow::{Result, ensure};
use leasehold_conformance::wait_until;
use nix::unistd::Pid;

/// Returns the state code of `pid` as `ps` prints it, or `None` if the process has exited.
pub(crate) fn read_process_state(pid: Pid) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let state = stat.rsplit_once(") ")?.1.chars().next();
    state.filter(|&state| state != 'Z')
}

pub(crate) async fn wait_for_process_state(pid: Pid, expected: Option<char>) -> Result<()> {
    let description = format!("process {pid} to have state {expected:?}");
    wait_until(&description, || async {
        let actual = read_process_state(pid);
        ensure!(actual == expected, "the actual state is {actual:?}");
        Ok(())
    })
    .await
}
