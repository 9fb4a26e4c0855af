//! Validates a history. The checker uses no engine code, so an engine defect cannot mask a
//! violation.

#[cfg(test)]
mod tests;

use serde::Serialize;

use crate::history::{CounterUpdate, History, Hold, Lock, LockMode, Micros, SEMAPHORE_LIMIT};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum ViolationKind {
    /// Conflicting guards were held at the same instant.
    Overlap,
    /// An exclusive hold's token is not greater than all earlier tokens and less than all later
    /// ones.
    TokenOrder,
    /// The fenced counter accepted a write that overwrote another update.
    FencedLoss,
    /// The unfenced counter lost an update. No lock can prevent this, so it violates no guarantee.
    UnfencedLoss,
    /// A lock remained held after all workload tasks had stopped.
    Orphan,
    /// A lock or a worker had no grant in the trial, or none after the last injection.
    NoProgress,
    /// A request failed with an error that is neither an outage nor contention.
    #[serde(rename = "wrong-error")]
    UnexpectedError,
}

impl ViolationKind {
    pub(crate) fn violates_guarantee(self) -> bool {
        self != Self::UnfencedLoss
    }

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Overlap => "overlap",
            Self::TokenOrder => "token order",
            Self::FencedLoss => "fenced loss",
            Self::UnfencedLoss => "unfenced loss",
            Self::Orphan => "orphan",
            Self::NoProgress => "no progress",
            Self::UnexpectedError => "wrong error",
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Violation {
    pub(crate) kind: ViolationKind,
    #[serde(rename = "at")]
    pub(crate) timestamp: Micros,
    pub(crate) lock: Option<Lock>,
    pub(crate) worker: Option<usize>,
    pub(crate) detail: String,
}

impl Violation {
    fn from_hold(hold: &Hold, kind: ViolationKind, detail: String) -> Self {
        Self {
            kind,
            timestamp: hold.granted_at,
            lock: Some(hold.lock),
            worker: Some(hold.worker),
            detail,
        }
    }
}

/// Returns every violation in `history`, sorted by timestamp.
pub(crate) fn check_history(history: &History) -> Vec<Violation> {
    let mut violations = Vec::new();
    for lock in Lock::ALL {
        let is_confirmed = |hold: &&Hold| hold.lock == lock && hold.confirmed_at.is_some();
        let mut holds = Vec::from_iter(history.holds.iter().filter(is_confirmed));
        holds.sort_by_key(|hold| (hold.granted_at, hold.confirmed_at));
        violations.extend(find_overlaps(&holds));
        violations.extend(find_misordered_tokens(&holds));

        let updates = Vec::from_iter(history.updates.iter().filter(|update| update.lock == lock));
        violations.extend(find_stale_writes(
            ViolationKind::FencedLoss,
            &updates,
            |update| update.fenced,
        ));
        violations.extend(find_stale_writes(
            ViolationKind::UnfencedLoss,
            &updates,
            |update| Some(update.unfenced),
        ));
    }
    violations.extend(find_stalls(history));
    violations.extend(history.orphaned_locks.iter().map(|&lock| Violation {
        kind: ViolationKind::Orphan,
        timestamp: history.ended_at,
        lock: Some(lock),
        worker: None,
        detail: "a new client could not acquire the lock after all tasks had stopped".to_owned(),
    }));
    violations.extend(history.unexpected_errors.iter().map(|error| Violation {
        kind: ViolationKind::UnexpectedError,
        timestamp: error.timestamp,
        lock: Some(error.lock),
        worker: Some(error.worker),
        detail: error.message.clone(),
    }));
    violations.sort_by_key(|violation| violation.timestamp);
    violations
}

/// Returns the number of accepted writes that are missing from the counters' final values.
/// `get_value` selects the fenced or the unfenced copy.
pub(crate) fn count_lost_updates(
    history: &History,
    get_value: impl Fn(&CounterUpdate) -> Option<u64>,
) -> u64 {
    let count_for_lock = |lock| {
        let updates = history.updates.iter().filter(|update| update.lock == lock);
        let last_write = (1_u64..).zip(updates.filter_map(&get_value)).last();
        last_write.map_or(0, |(write_count, value)| write_count.saturating_sub(value))
    };
    Lock::ALL.into_iter().map(count_for_lock).sum()
}

/// Returns a violation for each hold that was granted while conflicting holds were active.
/// `holds` must be sorted by grant time.
fn find_overlaps(holds: &[&Hold]) -> Vec<Violation> {
    let mut violations = Vec::new();
    let mut active_holds: Vec<&Hold> = Vec::new();
    for &hold in holds {
        active_holds.retain(|other| other.confirmed_at > Some(hold.granted_at));
        active_holds.push(hold);
        if !are_compatible(&active_holds) {
            let earlier_holds = active_holds[..active_holds.len() - 1].iter().copied();
            let earlier_holders = Vec::from_iter(earlier_holds.map(describe_hold)).join(" and ");
            let detail = format!(
                "{} held concurrently with {earlier_holders}",
                describe_hold(hold)
            );
            violations.push(Violation::from_hold(hold, ViolationKind::Overlap, detail));
        }
    }
    violations
}

fn are_compatible(holds: &[&Hold]) -> bool {
    let get_permits = |hold: &&Hold| match hold.mode {
        LockMode::Permits(permits) => Some(permits),
        LockMode::Exclusive | LockMode::Read => None,
    };
    let total_permits: Option<u32> = holds.iter().map(get_permits).sum();
    holds.len() == 1
        || holds.iter().all(|hold| hold.mode == LockMode::Read)
        || total_permits.is_some_and(|permits| permits <= SEMAPHORE_LIMIT)
}

fn find_misordered_tokens(holds: &[&Hold]) -> Vec<Violation> {
    let mut violations = Vec::new();
    let (mut max_token, mut max_exclusive_token) = (None, None);
    for &hold in holds {
        let Some(token) = hold.token else { continue };
        let is_exclusive = hold.mode.is_exclusive();
        // Shared holds may start in any order relative to each other.
        let lower_bound = if is_exclusive {
            max_token
        } else {
            max_exclusive_token
        };
        if let Some(lower_bound) = lower_bound
            && token <= lower_bound
        {
            let detail = format!(
                "{} received token {token} after {lower_bound}",
                describe_hold(hold)
            );
            violations.push(Violation::from_hold(
                hold,
                ViolationKind::TokenOrder,
                detail,
            ));
        }
        max_token = max_token.max(Some(token));
        max_exclusive_token = max_exclusive_token.max(is_exclusive.then_some(token));
    }
    violations
}

/// Returns a violation of `kind` for each write whose value is not the previous value plus one.
fn find_stale_writes(
    kind: ViolationKind,
    updates: &[&CounterUpdate],
    get_value: impl Fn(&CounterUpdate) -> Option<u64>,
) -> Vec<Violation> {
    let mut violations = Vec::new();
    let mut previous_value = 0;
    for &update in updates {
        let Some(value) = get_value(update) else {
            continue;
        };
        if value != previous_value + 1 {
            violations.push(Violation {
                kind,
                timestamp: update.timestamp,
                lock: Some(update.lock),
                worker: Some(update.worker),
                detail: format!(
                    "worker {} overwrote {previous_value} with {value}",
                    update.worker
                ),
            });
        }
        previous_value = value;
    }
    violations
}

/// Checks liveness: every lock and worker must have a grant after the last injection. A store that
/// never grants would pass all the safety checks.
fn find_stalls(history: &History) -> Vec<Violation> {
    let build_violation = |lock, worker, detail| Violation {
        kind: ViolationKind::NoProgress,
        timestamp: history.ended_at,
        lock,
        worker,
        detail,
    };
    if history.is_aborted {
        let missing_grant = history.missing_grant.clone();
        return Vec::from_iter(missing_grant.map(|detail| build_violation(None, None, detail)));
    }
    let last_injection_end = history
        .injections
        .last()
        .map(|injection| injection.ended_at);
    let period = last_injection_end.map_or("in the trial", |_| "after the fault");
    let is_recent =
        |hold: &&Hold| hold.confirmed_at.is_some() && Some(hold.granted_at) > last_injection_end;
    let recent_holds = Vec::from_iter(history.holds.iter().filter(is_recent));
    let stalled_locks = (Lock::ALL.into_iter())
        .filter(|&lock| !recent_holds.iter().any(|hold| hold.lock == lock))
        .map(|lock| {
            let detail = format!("the {lock} lock had no grant {period}");
            build_violation(Some(lock), None, detail)
        });
    let stalled_workers = (0..history.worker_count)
        .filter(|&worker| !recent_holds.iter().any(|hold| hold.worker == worker))
        .map(|worker| {
            let detail = format!("worker {worker} had no grant {period}");
            build_violation(None, Some(worker), detail)
        });
    stalled_locks.chain(stalled_workers).collect()
}

fn describe_hold(hold: &Hold) -> String {
    let mode = match hold.mode {
        LockMode::Exclusive => "exclusive".to_owned(),
        LockMode::Read => "read".to_owned(),
        LockMode::Permits(permits) => format!("{permits} of {SEMAPHORE_LIMIT} permits"),
    };
    format!("worker {} ({mode})", hold.worker)
}
