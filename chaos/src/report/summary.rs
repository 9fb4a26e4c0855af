//! The results of all trials, aggregated by backend and by fault.

use std::{env, time::Duration};

use serde::Serialize;

use super::{
    environment::{describe_machine, format_command},
    outcome::{ControlResult, RunOutcome, evaluate_controls},
    trial::{TrialOutcome, TrialReport},
};
use crate::{
    fault::{FAULTS, Fault},
    matrix::Matrix,
    metrics::Metrics,
    options::Options,
};

/// The root object of `report.json`.
#[derive(Serialize)]
pub(crate) struct Report {
    #[serde(rename = "verdict")]
    pub(crate) outcome: RunOutcome,
    pub(super) command: String,
    machine: String,
    ttl_ms: u128,
    seeds: Vec<u64>,
    #[serde(rename = "jobs")]
    job_count: usize,
    elapsed_seconds: u64,
    #[serde(rename = "left_out")]
    pub(super) skip_reasons: Vec<String>,
    pub(super) controls: Vec<ControlResult>,
    pub(super) backends: Vec<BackendSummary>,
    /// Sorted by backend, then fault, then seed.
    #[serde(rename = "cells")]
    pub(super) trials: Vec<TrialReport>,
}

/// The aggregate metrics of one backend's trials.
#[derive(Serialize)]
pub(super) struct BackendSummary {
    pub(super) name: String,
    pub(super) is_control: bool,
    #[serde(flatten)]
    pub(super) metrics: Metrics,
}

/// The trials of one backend under one fault, one per seed. It is never empty.
pub(super) struct TrialGroup<'a> {
    pub(super) index: usize,
    pub(super) trials: &'a [TrialReport],
}

impl Report {
    pub(crate) fn new(
        matrix: &Matrix,
        options: &Options,
        mut trials: Vec<TrialReport>,
        elapsed: Duration,
    ) -> Self {
        trials.sort_by_cached_key(|trial| {
            let backend_index = matrix
                .subjects
                .iter()
                .position(|subject| subject.name == trial.backend);
            let fault_index = FAULTS
                .iter()
                .position(|descriptor| descriptor.fault == trial.fault);
            (backend_index, fault_index, trial.seed)
        });
        let backends = trials
            .chunk_by(|left, right| left.backend == right.backend)
            .map(BackendSummary::from_trials)
            .collect();
        let controls = evaluate_controls(&trials);
        let arguments = env::args_os().skip(1);
        Self {
            outcome: RunOutcome::from_results(&trials, &controls),
            command: format_command(
                arguments.map(|argument| argument.to_string_lossy().into_owned()),
            ),
            machine: describe_machine(),
            ttl_ms: options.timing.ttl.as_millis(),
            seeds: matrix.seeds.clone(),
            job_count: options.job_count(),
            elapsed_seconds: elapsed.as_secs(),
            skip_reasons: matrix.skip_reasons.clone(),
            controls,
            backends,
            trials,
        }
    }

    /// Returns the faults that have at least one trial, in report order.
    pub(super) fn list_faults(&self) -> Vec<Fault> {
        let has_trial = |fault: &Fault| self.trials.iter().any(|trial| trial.fault == *fault);
        let all_faults = FAULTS.iter().map(|descriptor| descriptor.fault);
        all_faults.filter(has_trial).collect()
    }

    pub(super) fn group_trials(&self) -> impl Iterator<Item = TrialGroup<'_>> {
        self.trials
            .chunk_by(|left, right| left.backend == right.backend && left.fault == right.fault)
            .enumerate()
            .map(|(index, trials)| TrialGroup { index, trials })
    }

    pub(super) fn find_group(&self, backend: &str, fault: &Fault) -> Option<TrialGroup<'_>> {
        self.group_trials()
            .find(|group| group.trials[0].backend == backend && group.trials[0].fault == *fault)
    }

    pub(super) fn describe_outcome(&self) -> String {
        let count_trials = |outcome| {
            self.trials
                .iter()
                .filter(|trial| trial.outcome == outcome)
                .count()
        };
        let non_control_count = self.trials.iter().filter(|trial| !trial.is_control).count();
        match (self.outcome, count_trials(TrialOutcome::Inconclusive)) {
            (RunOutcome::Passed, _) if non_control_count == 0 => {
                "Only the control was run.".to_owned()
            }
            (RunOutcome::Passed, _) => format!(
                "No guarantee was violated: {non_control_count} of {non_control_count} trials passed."
            ),
            (RunOutcome::Failed, _) => format!(
                "A guarantee was violated in {} of {non_control_count} trials.",
                count_trials(TrialOutcome::Failed)
            ),
            (RunOutcome::Inconclusive, 0) => {
                "Inconclusive: the faults did not make every control fail.".to_owned()
            }
            (RunOutcome::Inconclusive, error_count) => format!(
                "Inconclusive: {error_count} of {} trials ended with an error.",
                self.trials.len()
            ),
        }
    }

    pub(super) fn describe_conditions(&self) -> String {
        format!(
            "The ttl and grace period were {} ms. Trials ran {} at a time for {} s, on {}.",
            self.ttl_ms, self.job_count, self.elapsed_seconds, self.machine
        )
    }
}

impl BackendSummary {
    fn from_trials(trials: &[TrialReport]) -> Self {
        let results = trials
            .iter()
            .map(|trial| (trial.fault, &trial.history, &trial.violations[..]));
        Self {
            name: trials[0].backend.clone(),
            is_control: trials[0].is_control,
            metrics: Metrics::from_trials(results),
        }
    }
}

impl TrialGroup<'_> {
    /// Returns the trial with the most severe outcome, breaking ties by the longest recovery time.
    pub(super) fn find_worst_trial(&self) -> &TrialReport {
        (self.trials.iter())
            .max_by_key(|trial| (trial.outcome, trial.metrics.recovery_us))
            .unwrap_or(&self.trials[0])
    }

    pub(super) fn count_lost_unfenced_updates(&self) -> u64 {
        let trials = self.trials.iter();
        trials
            .map(|trial| trial.metrics.unfenced_updates_lost)
            .sum()
    }
}
