//! Builds the history from worker events, and stores the counters that the locks protect.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};

use crate::{
    history::{CounterUpdate, History, Hold, HoldEnd, Injection, Lock, Micros, UnexpectedError},
    worker::protocol::{CounterValues, Event},
};

#[derive(Debug, Default)]
pub(super) struct Recorder {
    pub(super) history: History,
    /// Describes the first invalid message from a worker. A value aborts the trial.
    pub(super) protocol_error: Option<String>,
    counters: BTreeMap<Lock, Counter>,
    /// Maps (worker index, task index) to the index of that task's latest hold.
    latest_hold_indices: HashMap<(usize, usize), usize>,
    /// The index of the first hold granted after the last recorded injection.
    first_recent_index: usize,
}

/// The protected resource: two copies of one counter. The fenced copy rejects any token below
/// `max_token`.
#[derive(Debug, Default)]
struct Counter {
    unfenced: u64,
    fenced: u64,
    max_token: u64,
}

impl Counter {
    /// Raises `max_token` to the token of `hold`, and returns true if that token is the maximum.
    ///
    /// Reads call this too. Otherwise a stale holder could write between the next holder's read and
    /// write.
    fn check_token(&mut self, hold: &Hold) -> bool {
        let token = hold.token.filter(|_| hold.mode.is_exclusive());
        self.max_token = self.max_token.max(token.unwrap_or_default());
        token == Some(self.max_token)
    }
}

impl Recorder {
    /// Records `event`. Returns the counter values if it is a counter read or write.
    pub(super) fn record_event(
        &mut self,
        timestamp: Micros,
        worker: usize,
        task_index: usize,
        event: Event,
    ) -> Result<Option<CounterValues>> {
        let history = &mut self.history;
        let hold_index = self.latest_hold_indices.get(&(worker, task_index));
        let hold = hold_index.and_then(|&index| history.holds.get_mut(index));
        let hold = hold.context("a hold event preceded the task's first Granted event");
        match event {
            Event::Granted {
                lock,
                mode,
                token,
                requested_at,
                granted_at,
            } => {
                self.latest_hold_indices
                    .insert((worker, task_index), history.holds.len());
                history.holds.push(Hold {
                    worker,
                    lock,
                    mode,
                    token,
                    requested_at,
                    granted_at,
                    confirmed_at: None,
                    is_pinned: false,
                    end: None,
                });
            }
            Event::Confirmed(confirmed_at) => hold?.confirmed_at = Some(confirmed_at),
            Event::Pinned => hold?.is_pinned = true,
            Event::Ended(end) => hold?.end = Some(end),
            Event::ReadCounter => {
                let hold = hold?;
                let counter = self.counters.entry(hold.lock).or_default();
                return Ok(Some(CounterValues {
                    unfenced: counter.unfenced,
                    fenced: counter.check_token(hold).then_some(counter.fenced),
                }));
            }
            Event::WriteCounter(CounterValues { unfenced, fenced }) => {
                let hold = hold?;
                let (lock, counter) = (hold.lock, self.counters.entry(hold.lock).or_default());
                let fenced = fenced.filter(|_| counter.check_token(hold));
                counter.unfenced = unfenced;
                counter.fenced = fenced.unwrap_or(counter.fenced);
                history.updates.push(CounterUpdate {
                    timestamp,
                    worker,
                    lock,
                    unfenced,
                    fenced,
                });
                return Ok(Some(CounterValues { unfenced, fenced }));
            }
            Event::Outage(message) => *history.outage_counts.entry(message).or_default() += 1,
            Event::UnexpectedError(lock, message) => {
                history.unexpected_errors.push(UnexpectedError {
                    timestamp,
                    worker,
                    lock,
                    message,
                });
            }
        }
        Ok(None)
    }

    pub(super) fn record_injection(&mut self, injection: Injection) {
        self.history.injections.push(injection);
        self.first_recent_index = self.history.holds.len();
    }

    /// Marks the active holds of `worker` as killed at `timestamp`.
    pub(super) fn record_kill(&mut self, timestamp: Micros, worker: usize) {
        for (_, index) in self
            .latest_hold_indices
            .extract_if(|(owner, _), _| *owner == worker)
        {
            self.history.holds[index]
                .end
                .get_or_insert(HoldEnd::Killed(timestamp));
        }
    }

    /// Returns the holds granted since the last recorded injection.
    pub(super) fn recent_holds(&self) -> &[Hold] {
        &self.history.holds[self.first_recent_index..]
    }
}
