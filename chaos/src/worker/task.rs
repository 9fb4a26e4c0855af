//! The workload loop: acquire a lock, read its counter, sleep, check the guard, write the
//! incremented value, release.

use std::{ops::Range, sync::Arc, time::Duration};

use leasehold::{Error, ErrorKind};
use parking_lot::Mutex;
use rand::RngExt;
use tokio::{sync::mpsc::UnboundedReceiver, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{
    client::{Client, Guard},
    protocol::{CounterValues, Event, Message, PinRequest},
};
use crate::{
    history::{Clock, HoldEnd, Lock, LockMode, SEMAPHORE_LIMIT},
    plan::SeededRng,
};

/// The interval between `is_held()` calls on a pinned hold.
const GUARD_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The state shared by all tasks of a worker.
pub(super) struct SharedState {
    pub(super) client: Client,
    pub(super) clock: Clock,
    /// The locks that remain to be pinned, and the token that `Unpin` cancels.
    pub(super) active_pin: Mutex<Option<(PinRequest, CancellationToken)>>,
    pub(super) shutdown: CancellationToken,
}

pub(super) struct WorkloadTask {
    pub(super) index: usize,
    pub(super) lock: Lock,
    pub(super) state: Arc<SharedState>,
    pub(super) rng: SeededRng,
    pub(super) counter_receiver: UnboundedReceiver<CounterValues>,
}

impl WorkloadTask {
    pub(super) async fn run_until_shutdown(mut self) {
        let state = self.state.clone();
        loop {
            let (delay, mode) = (self.sample_millis(20..160), self.sample_mode());
            // One request in ten has a short timeout, to test that it leaves no orphaned claim.
            let timeout = self
                .rng
                .random_ratio(1, 10)
                .then(|| self.sample_millis(1..30));
            let request = async {
                sleep(delay).await;
                let requested_at = state.clock.now();
                let result = state.client.acquire_lock(self.lock, mode, timeout).await;
                (requested_at, result)
            };
            match state.shutdown.run_until_cancelled(request).await {
                None => return,
                Some((_, Err(error))) => self.report_error(&error),
                Some((requested_at, Ok(guard))) => {
                    self.send_event(Event::Granted {
                        lock: self.lock,
                        mode,
                        token: guard.token(),
                        requested_at,
                        granted_at: state.clock.now(),
                    });
                    let is_held = self.run_critical_section(&guard, mode).await;
                    self.release_guard(guard, is_held).await;
                }
            }
        }
    }

    /// Returns true if `guard` is still held at the end of the critical section.
    async fn run_critical_section(&mut self, guard: &Guard, mode: LockMode) -> bool {
        if !self.confirm_hold(guard) {
            return false;
        }
        // This precedes every await, so a hold is pinned only if it was reported after `Pin`
        // arrived.
        let pin = self.take_pin_request();
        let values = self.access_counter(Event::ReadCounter).await;
        let skip_guard_check = match pin {
            Some((skip_guard_check, unpin_signal)) => {
                self.send_event(Event::Pinned);
                while !unpin_signal.is_cancelled() && (self.confirm_hold(guard) || skip_guard_check)
                {
                    sleep(GUARD_POLL_INTERVAL).await;
                }
                skip_guard_check
            }
            None => {
                sleep(self.sample_millis(2..20)).await;
                false
            }
        };
        if mode.is_exclusive() && (skip_guard_check || self.confirm_hold(guard)) {
            let new_values = CounterValues {
                unfenced: values.unfenced + 1,
                fenced: values.fenced.map(|value| value + 1),
            };
            self.access_counter(Event::WriteCounter(new_values)).await;
        }
        self.confirm_hold(guard)
    }

    async fn release_guard(&mut self, guard: Guard, is_held: bool) {
        self.send_event(Event::Ended(match is_held {
            true => HoldEnd::Released,
            false => HoldEnd::Lost(self.state.clock.now()),
        }));
        if let Err(error) = guard.release(self.rng.random_ratio(1, 4)).await
            && error.kind() != ErrorKind::Lost
        {
            self.report_error(&error);
        }
    }

    /// Returns `guard.is_held()`, and sends `Confirmed` if it is true. The clock is read first, so
    /// a stall between the two calls can only shorten the recorded hold.
    fn confirm_hold(&self, guard: &Guard) -> bool {
        let now = self.state.clock.now();
        let is_held = guard.is_held();
        if is_held {
            self.send_event(Event::Confirmed(now));
        }
        is_held
    }

    /// Removes this task's lock from the active `PinRequest`. Returns `skip_guard_check` and the
    /// unpin signal, or `None` if the lock is not listed.
    fn take_pin_request(&self) -> Option<(bool, CancellationToken)> {
        let mut active_pin = self.state.active_pin.lock();
        let (request, unpin_signal) = active_pin.as_mut()?;
        let index = request.locks.iter().position(|&lock| lock == self.lock)?;
        request.locks.remove(index);
        Some((request.skip_guard_check, unpin_signal.clone()))
    }

    fn report_error(&self, error: &Error) {
        match error.kind() {
            ErrorKind::TimedOut => {}
            ErrorKind::Unavailable => self.send_event(Event::Outage(error.to_string())),
            kind => self.send_event(Event::UnexpectedError(
                self.lock,
                format!("{kind:?}: {error}"),
            )),
        }
    }

    /// Sends a `ReadCounter` or `WriteCounter` event, and waits for its result.
    async fn access_counter(&mut self, event: Event) -> CounterValues {
        self.send_event(event);
        match self.counter_receiver.recv().await {
            Some(values) => values,
            // The channel closes only when the worker is exiting.
            None => std::future::pending().await,
        }
    }

    fn send_event(&self, event: Event) {
        let task_index = self.index;
        Message::Event { task_index, event }.write_to_stdout();
    }

    fn sample_mode(&mut self) -> LockMode {
        match self.lock {
            Lock::ReadWrite if self.rng.random_ratio(2, 3) => LockMode::Read,
            Lock::Mutex | Lock::ReadWrite => LockMode::Exclusive,
            Lock::Semaphore => LockMode::Permits(self.rng.random_range(1..=SEMAPHORE_LIMIT)),
        }
    }

    fn sample_millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.rng.random_range(range))
    }
}
