//! Runs the tasks of several names in lockstep, so that they share each round trip.

use std::{mem, task::Poll, time::Duration};

use futures_util::{future::BoxFuture, pending, poll};
use leasehold_core::{Error, Result, backend::Timestamp};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{
    config::Endpoint,
    connection::{
        ConnectionPool, ConnectionRole, StatsTable,
        command::{self, Command, Response},
    },
    error::build_unavailable_error,
    incarnation::{ClockSample, Incarnation},
    layout::MAX_TTL,
};

/// The delay before the next round trip after a clock stall is detected.
const STALL_RETRY_DELAY: Duration = Duration::from_millis(25);
/// A batch fails with `Unavailable` if more round trips than this detect a clock stall.
const MAX_STALL_COUNT: u32 = 100;

/// The work on one name. It must await only [`Pipeline::send_commands`].
pub(crate) type Task<'a, T> = BoxFuture<'a, Result<T>>;

/// The reason that [`Pipeline::run_tasks`] did not complete its tasks.
pub(super) enum PipelineError {
    /// The stored marker is missing or differs from the expected one.
    IncarnationChanged,
    Failed(Error),
}

/// Collects the commands of all tasks into one request per round trip.
///
/// Each request ends with a read of the marker. The tasks receive their responses only if the
/// marker is unchanged.
pub(crate) struct Pipeline<'a> {
    pub(super) endpoint: &'a Endpoint,
    pub(super) incarnation: &'a Incarnation,
    /// True if the tasks write leases, which requires the server's clock to be running.
    checks_clock: bool,
    state: Mutex<PipelineState>,
}

#[derive(Default)]
struct PipelineState {
    queued_commands: Vec<Command>,
    responses: Vec<Option<Response>>,
    /// The delay before the next round trip.
    delay: Duration,
    stall_count: u32,
    /// True if the next request must end with `stats`.
    is_stats_requested: bool,
    /// The response to `stats`, if the last request ended with that command.
    stats: Option<StatsTable>,
}

impl<'a> Pipeline<'a> {
    pub(super) fn new(
        endpoint: &'a Endpoint,
        incarnation: &'a Incarnation,
        checks_clock: bool,
    ) -> Self {
        Self {
            endpoint,
            incarnation,
            checks_clock,
            state: Mutex::default(),
        }
    }

    /// Sends `commands` in order in the next round trip, and returns one response for each.
    pub(super) async fn send_commands(&self, commands: Vec<Command>) -> Vec<Response> {
        if commands.is_empty() {
            return Vec::new();
        }
        let range = {
            let queued_commands = &mut self.state.lock().queued_commands;
            let start = queued_commands.len();
            queued_commands.extend(commands);
            start..queued_commands.len()
        };
        // `run_tasks` polls each task exactly once between two round trips.
        pending!();
        let responses = &mut self.state.lock().responses[range];
        responses.iter_mut().filter_map(Option::take).collect()
    }

    /// Sends one write `command`, and returns the new CAS id if the write succeeded.
    pub(super) async fn send_write(&self, command: Command) -> Option<u64> {
        let responses = self.send_commands(vec![command]).await;
        responses.first().and_then(command::get_written_cas)
    }

    /// Appends `stats` to the next request, for the eviction check of an expected grant.
    pub(super) fn request_stats(&self) {
        self.state.lock().is_stats_requested = true;
    }

    /// Returns the response to `stats`, if it was read after every response that a task received.
    pub(super) fn take_stats(&self) -> Option<StatsTable> {
        self.state.lock().stats.take()
    }

    /// Delays the next round trip by a random duration whose bound grows with `conflict_count`.
    pub(super) fn schedule_backoff(&self, conflict_count: u32) {
        // The timer resolution of 1 ms exceeds a round trip, so the first two retries are immediate.
        if conflict_count > 2 {
            let delay_ms = rand::random_range(0..u64::from(conflict_count.min(16)));
            self.state.lock().delay = Duration::from_millis(delay_ms);
        }
    }

    /// Returns the number of round trips that detected a clock stall. A lease that was written
    /// while this count increased may expire early, and must be rewritten.
    pub(super) fn stall_count(&self) -> u32 {
        self.state.lock().stall_count
    }

    /// Runs `tasks` to completion, and passes each task's index and result to `store_result`.
    pub(super) async fn run_tasks<T>(
        &self,
        pool: &ConnectionPool,
        role: ConnectionRole,
        mut tasks: Vec<(usize, Task<'_, T>)>,
        mut store_result: impl FnMut(usize, Result<T>),
    ) -> Result<(), PipelineError> {
        loop {
            for (index, mut task) in mem::take(&mut tasks) {
                match poll!(&mut task) {
                    Poll::Ready(result) => store_result(index, result),
                    Poll::Pending => tasks.push((index, task)),
                }
            }
            if tasks.is_empty() {
                return Ok(());
            }
            self.flush_commands(pool, role).await?;
        }
    }

    async fn flush_commands(
        &self,
        pool: &ConnectionPool,
        role: ConnectionRole,
    ) -> Result<(), PipelineError> {
        let incarnation = self.incarnation;
        let delay = mem::take(&mut self.state.lock().delay);
        if !delay.is_zero() {
            sleep(delay).await;
        }
        // The clock is read first, because a correct sample also covers the writes that follow it.
        // The marker is read last, to detect a flush that let a write acquire a held lock.
        let build_clock_read =
            || command::build_get_or_create(&incarnation.keyspace.build_clock_key(), MAX_TTL);
        let mut commands = Vec::from_iter(self.checks_clock.then(build_clock_read));
        let stats_commands: &[_] = {
            let mut state = self.state.lock();
            commands.append(&mut state.queued_commands);
            state.stats = None;
            match mem::take(&mut state.is_stats_requested) {
                true => &["stats"],
                false => &[],
            }
        };
        commands.push(command::build_get_value(&incarnation.marker_key));

        let sent_at = Timestamp::now();
        let (responses, mut tables) = (pool.send_batch(role, &commands, stats_commands).await)
            .map_err(PipelineError::Failed)?;
        let mut responses = responses.into_iter();
        let marker_value = responses.next_back().and_then(|response| response.value);
        if marker_value.as_ref() != Some(&incarnation.marker_value) {
            return Err(PipelineError::IncarnationChanged);
        }
        let clock_response = self.checks_clock.then(|| responses.next()).flatten();
        let mut state = self.state.lock();
        state.responses = responses.map(Some).collect();
        state.stats = tables.pop();
        if let Some(sample) = clock_response.as_ref().and_then(parse_clock_sample)
            && !(incarnation.clock_monitor.lock()).check_sample(sample, sent_at, Timestamp::now())
        {
            state.stall_count += 1;
            state.delay = STALL_RETRY_DELAY;
        }
        if state.stall_count > MAX_STALL_COUNT {
            let cause = "the server's clock has stopped, so a lease could expire early";
            return Err(PipelineError::Failed(build_unavailable_error(
                self.endpoint,
                cause,
            )));
        }
        Ok(())
    }
}

fn parse_clock_sample(response: &Response) -> Option<ClockSample> {
    let remaining_ttl = match response.won {
        // The response to the command that creates the item contains no ttl.
        true => MAX_TTL,
        false => response.ttl?.try_into().ok()?,
    };
    let cas = response.cas?;
    Some(ClockSample { cas, remaining_ttl })
}
