//! The runner's entry point: runs trials concurrently, handles signals and writes the reports.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use leasehold_conformance::supervise::raise_open_file_limit;
use tokio::{
    runtime,
    signal::unix::{SignalKind, signal},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    matrix::{Matrix, TrialSpec},
    options::Options,
    report::{Report, TrialReport, render_html, render_text, render_trial_text},
    subject::Subject,
    trial::{TrialRecord, run_trial},
    worker::{protocol::WORKER_CONFIG_VARIABLE, run_worker},
};

const USAGE_EXIT_CODE: u8 = 2;

/// The entry point of a binary that compares backends under injected faults.
#[derive(Default)]
#[must_use = "no trial starts until `run` is called"]
pub struct Chaos {
    subjects: Vec<Subject>,
}

impl Chaos {
    /// Creates a comparison with no subjects.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends `subject`. Reports list subjects in insertion order.
    pub fn subject(mut self, subject: Subject) -> Self {
        self.subjects.push(subject);
        self
    }

    /// Parses the process arguments, runs the selected trials and returns the exit code.
    ///
    /// Each worker re-executes this binary with no arguments. `main` must therefore call `run` with
    /// the same subjects every time, outside any async runtime, and print nothing to standard
    /// output.
    pub fn run(self) -> ExitCode {
        if let Ok(config_json) = env::var(WORKER_CONFIG_VARIABLE) {
            run_worker(&self.subjects, &config_json);
        }
        let subjects = Vec::from_iter(self.subjects.into_iter().map(Arc::new));
        compare_subjects(&subjects).unwrap_or_else(|error| {
            eprintln!("error: {error:#}");
            USAGE_EXIT_CODE.into()
        })
    }
}

#[tokio::main(flavor = "current_thread")]
async fn compare_subjects(subjects: &[Arc<Subject>]) -> Result<ExitCode> {
    let options = Options::from_process_args(subjects);
    let matrix = Matrix::from_options(&options, subjects)?;
    check_directory_writable(&options.output_directory)?;
    raise_open_file_limit()?;
    for reason in &matrix.skip_reasons {
        eprintln!("skipping {reason}");
    }

    let (started_at, shutdown) = (Instant::now(), CancellationToken::new());
    let signal_task = spawn_signal_handler(shutdown.clone())?;
    let trials = run_trials(&matrix, &options, &shutdown).await?;
    if shutdown.is_cancelled() {
        let _ = writeln!(
            io::stderr(),
            "interrupted; all servers were stopped, and no report was written"
        );
        return Ok(signal_task.await?);
    }
    ensure!(
        !trials.is_empty(),
        "no trials to run: no selected fault applies to a selected backend"
    );

    let report = Report::new(&matrix, &options, trials, started_at.elapsed());
    // A closed pipe, as after `| head`, must not affect the report files or the exit code.
    let _ = writeln!(io::stdout(), "{}", render_text(&report));
    let directory = &options.output_directory;
    let json_path = write_file(
        directory,
        "report.json",
        &serde_json::to_string_pretty(&report)?,
    )?;
    let html_path = write_file(directory, "report.html", &render_html(&report)?)?;
    let _ = writeln!(
        io::stderr(),
        "wrote {} and {}",
        html_path.display(),
        json_path.display()
    );
    Ok(report.outcome.exit_code())
}

async fn run_trials(
    matrix: &Matrix,
    options: &Options,
    shutdown: &CancellationToken,
) -> Result<Vec<TrialReport>> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} trials, {elapsed}")?;
    let progress = ProgressBar::new(matrix.trials.len() as u64).with_style(style);
    progress.tick();
    // Killing or freezing a process blocks the calling thread. Each trial therefore has one thread
    // for its control flow, and one runtime worker thread for its fault proxies and counters.
    let spawn_trial = |spec: &TrialSpec| {
        let (spec, timing, shutdown) = (spec.clone(), options.timing, shutdown.clone());
        tokio::task::spawn_blocking(move || {
            let runtime = runtime::Builder::new_multi_thread()
                .worker_threads(1)
                .enable_all()
                .build();
            let record = match runtime {
                Ok(runtime) => runtime
                    .block_on(shutdown.run_until_cancelled(run_trial(&spec, timing)))
                    .flatten(),
                Err(error) => Some(TrialRecord::from_setup_error(&error.into())),
            };
            anyhow::Ok(record.map(|record| TrialReport::new(&spec, timing, record)))
        })
    };
    let trials = stream::iter(&matrix.trials)
        .take_until(shutdown.cancelled())
        .map(spawn_trial)
        .buffer_unordered(options.job_count())
        .map(|join_result| join_result?)
        .inspect_ok(|trial| {
            progress.inc(1);
            if let Some(trial) = trial
                && !shutdown.is_cancelled()
            {
                let (completed_count, total_count) = (progress.position(), matrix.trials.len());
                let line = format!(
                    "[{completed_count}/{total_count}] {}",
                    render_trial_text(trial)
                );
                let _ = progress.suspend(|| writeln!(io::stderr(), "{line}"));
            }
        })
        .try_collect::<Vec<_>>()
        .await;
    progress.finish_and_clear();
    Ok(trials?.into_iter().flatten().collect())
}

/// Spawns a task that cancels `shutdown` on SIGINT or SIGTERM and returns 128 + the signal number.
fn spawn_signal_handler(shutdown: CancellationToken) -> Result<AbortOnDropHandle<ExitCode>> {
    let mut sigint = signal(SignalKind::interrupt())?;
    let mut sigterm = signal(SignalKind::terminate())?;
    Ok(AbortOnDropHandle::new(tokio::spawn(async move {
        let _cancel_on_drop = shutdown.drop_guard();
        tokio::select! {
            _ = sigint.recv() => 130.into(),
            _ = sigterm.recv() => 143.into(),
        }
    })))
}

/// Checks that `directory` is writable without creating it, so that an invalid `--out` fails before
/// the trials run.
fn check_directory_writable(directory: &Path) -> Result<()> {
    let temporary_file = std::path::absolute(directory).and_then(|directory| {
        let existing_ancestor = directory.ancestors().find(|ancestor| ancestor.exists());
        tempfile::tempfile_in(existing_ancestor.unwrap_or(&directory))
    });
    temporary_file
        .map(drop)
        .with_context(|| format!("cannot write reports to {}", directory.display()))
}

fn write_file(directory: &Path, file_name: &str, contents: &str) -> Result<PathBuf> {
    let path = directory.join(file_name);
    fs::create_dir_all(directory)
        .and_then(|()| fs::write(&path, contents))
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}
