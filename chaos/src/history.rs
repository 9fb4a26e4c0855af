//! The recorded events of a trial. This is the checker's only input, and it uses no engine type.
//!
//! The `rename` attributes define the field names in `report.json`, which are a stable format.

use std::{collections::BTreeMap, fmt};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize, Serializer};

pub(crate) const SEMAPHORE_LIMIT: u32 = 3;

/// Microseconds since the start of the trial, on the system's monotonic clock.
pub(crate) type Micros = u64;

/// A monotonic clock with the same origin in all processes of a trial.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Clock {
    origin: Micros,
}

impl Clock {
    pub(crate) fn new() -> Self {
        let origin = Self { origin: 0 }.now();
        Self { origin }
    }

    /// Reads the clock without calling libc, so that libfaketime cannot alter the result.
    pub(crate) fn now(self) -> Micros {
        let now = clock_gettime(ClockId::Monotonic);
        now.tv_sec.unsigned_abs() * 1_000_000 + now.tv_nsec.unsigned_abs() / 1000 - self.origin
    }
}

/// The locks that workers contend for. Each lock protects its own counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Lock {
    Mutex,
    ReadWrite,
    Semaphore,
}

impl Lock {
    pub(crate) const ALL: [Self; 3] = [Self::Mutex, Self::ReadWrite, Self::Semaphore];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Mutex => "mutex",
            Self::ReadWrite => "read-write",
            Self::Semaphore => "semaphore",
        }
    }
}

impl fmt::Display for Lock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The access mode of a hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum LockMode {
    Exclusive,
    Read,
    Permits(u32),
}

impl LockMode {
    /// Returns true if the mode excludes all other holds. Only such a hold may write the counter,
    /// and only its token is valid for fencing.
    pub(crate) fn is_exclusive(self) -> bool {
        matches!(self, Self::Exclusive | Self::Permits(SEMAPHORE_LIMIT))
    }
}

/// One hold, from its request to its end.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Hold {
    pub(crate) worker: usize,
    pub(crate) lock: Lock,
    #[serde(rename = "share")]
    pub(crate) mode: LockMode,
    /// `None` for the textbook lock, which has no fencing tokens.
    #[serde(serialize_with = "serialize_token")]
    pub(crate) token: Option<u64>,
    #[serde(rename = "asked")]
    pub(crate) requested_at: Micros,
    /// The clock value read after the grant.
    #[serde(rename = "from")]
    pub(crate) granted_at: Micros,
    /// The clock value read before the last `is_held()` that returned true, or `None` if none did.
    /// A loss is irreversible, so the lock was held from `granted_at` to this time even if the
    /// process stalled in between.
    #[serde(rename = "until")]
    pub(crate) confirmed_at: Option<Micros>,
    /// True if the runner pinned the hold, so that it was active during a fault injection.
    #[serde(rename = "kept")]
    pub(crate) is_pinned: bool,
    /// `None` while the hold is active.
    pub(crate) end: Option<HoldEnd>,
}

/// Serializes `token` as a string, because tokens exceed 2^53 and JSON parsers round such numbers.
fn serialize_token<S: Serializer>(token: &Option<u64>, serializer: S) -> Result<S::Ok, S::Error> {
    token.map(|token| token.to_string()).serialize(serializer)
}

/// The reason that a hold ended, with the time if it was not released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum HoldEnd {
    Released,
    Lost(Micros),
    Killed(Micros),
}

/// The write of a read-modify-write increment, applied to both copies of a lock's counter.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct CounterUpdate {
    #[serde(rename = "at")]
    pub(crate) timestamp: Micros,
    pub(crate) worker: usize,
    pub(crate) lock: Lock,
    /// The value written to the copy that accepts every write.
    pub(crate) unfenced: u64,
    /// The value written to the copy that checks tokens. `None` if the token was rejected or
    /// absent.
    pub(crate) fenced: Option<u64>,
}

/// One injection of the trial's fault.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Injection {
    #[serde(rename = "began")]
    pub(crate) started_at: Micros,
    /// The time at which the fault was cleared. Killed servers restart after this time.
    #[serde(rename = "lifted")]
    pub(crate) cleared_at: Micros,
    /// The time at which the servers were responding again and the pinned holds were unpinned.
    #[serde(rename = "over")]
    pub(crate) ended_at: Micros,
    /// The time at which every worker and lock had a new grant, or the wait for that timed out.
    #[serde(rename = "settled")]
    pub(crate) recovered_at: Micros,
    /// The observations that confirm that the fault took effect.
    pub(crate) evidence: String,
}

/// An error whose kind is neither an outage nor contention, which no injected fault should cause.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct UnexpectedError {
    #[serde(rename = "at")]
    pub(crate) timestamp: Micros,
    pub(crate) worker: usize,
    pub(crate) lock: Lock,
    pub(crate) message: String,
}

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct History {
    #[serde(rename = "workers")]
    pub(crate) worker_count: usize,
    pub(crate) ttl: Micros,
    /// The time at which the workload tasks started.
    #[serde(rename = "began")]
    pub(crate) started_at: Micros,
    /// The time at which the workload tasks were sent `Stop`.
    #[serde(rename = "ended")]
    pub(crate) ended_at: Micros,
    /// True if the trial failed before `Stop`, so a missing grant does not imply a store defect.
    #[serde(rename = "cut_short")]
    pub(crate) is_aborted: bool,
    /// Describes the grant that an injection timed out waiting for.
    #[serde(rename = "never_granted")]
    pub(crate) missing_grant: Option<String>,
    pub(crate) holds: Vec<Hold>,
    /// The counter writes, in the order in which they were applied.
    pub(crate) updates: Vec<CounterUpdate>,
    #[serde(rename = "strikes")]
    pub(crate) injections: Vec<Injection>,
    /// The number of `Unavailable` errors, by message.
    #[serde(rename = "outages")]
    pub(crate) outage_counts: BTreeMap<String, usize>,
    #[serde(rename = "wrong_errors")]
    pub(crate) unexpected_errors: Vec<UnexpectedError>,
    /// The locks that a new client could not acquire after all workload tasks had stopped.
    #[serde(rename = "orphaned")]
    pub(crate) orphaned_locks: Vec<Lock>,
}

impl History {
    /// Returns the run time of the workload.
    pub(crate) fn duration(&self) -> Micros {
        self.ended_at.saturating_sub(self.started_at)
    }
}
