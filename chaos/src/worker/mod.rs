//! The worker: a lock client in a separate process, so that it can be killed, suspended or given a
//! skewed clock. The runner re-executes its own binary to start one.

mod client;
pub(crate) mod protocol;
mod task;
mod textbook;

use std::{
    fs, io, mem, panic, process,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use leasehold::ErrorKind;
use leasehold_conformance::wait_until;
use parking_lot::Mutex;
use rand::SeedableRng;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    sync::mpsc,
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

use self::{
    client::Client,
    protocol::{ClockReading, Message, Request, Response, WorkerConfig},
    task::{SharedState, WorkloadTask},
};
use crate::{
    history::{Clock, Lock, LockMode},
    plan::SeededRng,
    subject::Subject,
};

/// The lock of each workload task. The two mutex tasks exercise local hand-off, which bypasses the
/// store.
const TASK_LOCKS: [Lock; 4] = [Lock::Mutex, Lock::Mutex, Lock::ReadWrite, Lock::Semaphore];

/// The worker's entry point. The process exits when its standard input is closed.
#[tokio::main(flavor = "current_thread")]
pub(crate) async fn run_worker(subjects: &[Subject], config_json: &str) -> ! {
    // A panic in a client task must fail the trial. Otherwise it is indistinguishable from a slow
    // store.
    panic::set_hook(Box::new(|panic_info| {
        eprintln!("{panic_info}");
        process::exit(101);
    }));
    let subscriber = tracing_subscriber::fmt().with_writer(io::stderr);
    subscriber.without_time().init();
    // libfaketime has already opened these files, and would leak them if the worker were killed.
    for file_prefix in ["faketime_shm", "sem.faketime_sem"] {
        let _ = fs::remove_file(format!("/dev/shm/{file_prefix}_{}", process::id()));
    }
    if let Err(error) = serve_requests(subjects, config_json).await {
        send_response(Response::Failed(format!("{error:#}")));
        process::exit(1);
    }
    process::exit(0)
}

async fn serve_requests(subjects: &[Subject], config_json: &str) -> Result<()> {
    let WorkerConfig {
        subject_name,
        url,
        seed,
        clock,
    } = serde_json::from_str(config_json)?;
    let subject = subjects.iter().find(|subject| subject.name == subject_name);
    let subject =
        subject.with_context(|| format!("the worker has no backend named {subject_name}"))?;
    // Only `Unavailable` is retried.
    let try_connect = || async {
        match Client::connect(subject, &url).await {
            Err(error) if error.kind() == ErrorKind::Unavailable => Err(error.into()),
            result => Ok(result),
        }
    };
    let state = Arc::new(SharedState {
        client: wait_until("a connection", try_connect).await??,
        clock,
        active_pin: Mutex::default(),
        shutdown: CancellationToken::new(),
    });
    let read_clocks = build_clock_reader(clock);
    send_response(Response::Connected);

    let mut rng = SeededRng::seed_from_u64(seed);
    let (mut tasks, mut counter_senders) = (JoinSet::new(), Vec::new());
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        match serde_json::from_str(&line)? {
            Request::Start => {
                for (index, lock) in TASK_LOCKS.into_iter().enumerate() {
                    let (counter_sender, counter_receiver) = mpsc::unbounded_channel();
                    counter_senders.push(counter_sender);
                    let task = WorkloadTask {
                        index,
                        lock,
                        state: state.clone(),
                        rng: SeededRng::from_rng(&mut rng),
                        counter_receiver,
                    };
                    tasks.spawn(task.run_until_shutdown());
                }
            }
            Request::Pin(pin_request) => {
                *state.active_pin.lock() = Some((pin_request, state.shutdown.child_token()));
            }
            Request::Unpin => {
                if let Some((_, unpin_signal)) = state.active_pin.lock().take() {
                    unpin_signal.cancel();
                }
            }
            Request::CounterResult { task_index, values } => {
                counter_senders[task_index].send(values)?
            }
            Request::ReadClocks => send_response(Response::Clocks(read_clocks())),
            Request::Stop => {
                state.shutdown.cancel();
                // This loop must continue, because a task with a hold still awaits `CounterResult`.
                let tasks = mem::take(&mut tasks);
                tokio::spawn(async move {
                    tasks.join_all().await;
                    send_response(Response::Stopped);
                });
            }
            Request::FindOrphans(timeout) => {
                send_response(Response::Orphans(
                    find_orphans(&state.client, timeout).await?,
                ));
            }
        }
    }
    Ok(())
}

/// Returns the locks that `client` cannot acquire exclusively within `timeout`.
async fn find_orphans(client: &Client, timeout: Duration) -> Result<Vec<Lock>> {
    let check_lock = |lock| async move {
        match client
            .acquire_lock(lock, LockMode::Exclusive, Some(timeout))
            .await
        {
            Ok(_) => Ok(None),
            Err(error) if error.kind() == ErrorKind::TimedOut => Ok(Some(lock)),
            Err(error) => Err(error),
        }
    };
    let orphans = try_join_all(Lock::ALL.map(check_lock)).await?;
    Ok(orphans.into_iter().flatten().collect())
}

/// Returns a function that compares `SystemTime` and `Instant`, which libfaketime can intercept,
/// with `clock`, which it cannot.
fn build_clock_reader(clock: Clock) -> impl Fn() -> ClockReading {
    let (started_at, wall_start, monotonic_start) =
        (clock.now(), SystemTime::now(), Instant::now());
    move || {
        let timestamp = clock.now();
        let to_skew_hours =
            |seconds: f64| (seconds - (timestamp - started_at) as f64 / 1e6) / 3600.0;
        ClockReading {
            timestamp,
            wall_skew_hours: to_skew_hours(match wall_start.elapsed() {
                Ok(elapsed) => elapsed.as_secs_f64(),
                Err(error) => -error.duration().as_secs_f64(),
            }),
            monotonic_skew_hours: to_skew_hours(monotonic_start.elapsed().as_secs_f64()),
        }
    }
}

fn send_response(response: Response) {
    Message::Response(response).write_to_stdout();
}
