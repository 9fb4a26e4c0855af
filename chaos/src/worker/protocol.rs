//! The messages between the runner and a worker, encoded as one line of JSON each.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::history::{Clock, HoldEnd, Lock, LockMode, Micros};

/// The environment variable that selects worker mode. Its value is a [`WorkerConfig`] in JSON.
pub(crate) const WORKER_CONFIG_VARIABLE: &str = "LEASEHOLD_CHAOS_WORKER";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct WorkerConfig {
    pub(crate) subject_name: String,
    pub(crate) url: String,
    pub(crate) seed: u64,
    pub(crate) clock: Clock,
}

/// A message from the runner to a worker.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Starts the workload tasks.
    Start,
    /// Retains the next hold on each of the listed locks until `Unpin`.
    Pin(PinRequest),
    Unpin,
    /// Delivers the result of a task's `ReadCounter` or `WriteCounter` event.
    CounterResult {
        task_index: usize,
        values: CounterValues,
    },
    ReadClocks,
    /// Stops the workload tasks. The client stays open, so it would still renew an orphaned claim.
    Stop,
    /// Acquires each lock once with this timeout, and returns the locks that timed out.
    FindOrphans(Duration),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PinRequest {
    pub(crate) locks: Vec<Lock>,
    /// If true, the task writes after `Unpin` without checking its guard. This simulates a process
    /// that stalls between its last check and its write.
    pub(crate) skip_guard_check: bool,
}

/// The values of both copies of a counter.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct CounterValues {
    pub(crate) unfenced: u64,
    /// `None` if the fenced copy rejected the token.
    pub(crate) fenced: Option<u64>,
}

/// A message from a worker to the runner.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Event { task_index: usize, event: Event },
    Response(Response),
}

impl Message {
    /// Writes the message to standard output synchronously, so that a later SIGKILL cannot drop it.
    pub(super) fn write_to_stdout(&self) {
        let line = serde_json::to_string(self).expect("`Message` has no non-string map keys");
        println!("{line}");
    }
}

/// The response to a [`Request`], or the result of worker start-up.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Response {
    Connected,
    Clocks(ClockReading),
    Stopped,
    Orphans(Vec<Lock>),
    Failed(String),
}

/// The skew of a worker's clocks relative to the trial's [`Clock`], since the worker connected.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ClockReading {
    pub(crate) timestamp: Micros,
    pub(crate) wall_skew_hours: f64,
    pub(crate) monotonic_skew_hours: f64,
}

/// An event of a workload task. All variants except `Granted` and the errors refer to the task's
/// latest hold.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Event {
    Granted {
        lock: Lock,
        mode: LockMode,
        token: Option<u64>,
        requested_at: Micros,
        granted_at: Micros,
    },
    /// `is_held()` returned true after this time.
    Confirmed(Micros),
    ReadCounter,
    /// The task has read the counter and is waiting for `Unpin`.
    Pinned,
    WriteCounter(CounterValues),
    Ended(HoldEnd),
    Outage(String),
    UnexpectedError(Lock, String),
}
