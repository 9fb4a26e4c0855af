//! The checked result of one trial.

use std::{collections::BTreeMap, fmt};

use serde::Serialize;

use super::environment::format_command;
use crate::{
    check::{Violation, ViolationKind, check_history},
    fault::Fault,
    format::format_micros,
    history::{History, Injection, Micros},
    matrix::TrialSpec,
    metrics::Metrics,
    options::Timing,
    trial::TrialRecord,
};

/// The variants are ordered by increasing severity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) enum TrialOutcome {
    #[serde(rename = "kept")]
    Passed,
    /// The textbook lock had two concurrent holders, which is the purpose of that control.
    #[serde(rename = "caught")]
    ExpectedFailure,
    #[serde(rename = "inconclusive")]
    Inconclusive,
    #[serde(rename = "broken")]
    Failed,
}

impl TrialOutcome {
    pub(super) fn requires_diagnostics(self) -> bool {
        matches!(self, Self::Inconclusive | Self::Failed)
    }

    pub(super) fn css_class(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::ExpectedFailure => "expected-failure",
            Self::Inconclusive => "inconclusive",
            Self::Failed => "failed",
        }
    }
}

#[derive(Serialize)]
pub(crate) struct TrialReport {
    pub(super) backend: String,
    pub(super) fault: Fault,
    pub(super) seed: u64,
    pub(super) is_control: bool,
    pub(super) outcome: TrialOutcome,
    /// The command line that reruns this trial.
    pub(super) command: String,
    #[serde(rename = "breakdown")]
    pub(super) error: Option<String>,
    #[serde(flatten)]
    pub(super) metrics: Metrics,
    #[serde(rename = "strikes")]
    pub(super) injections: Vec<Injection>,
    pub(super) violations: Vec<Violation>,
    #[serde(rename = "outages")]
    pub(super) outage_counts: BTreeMap<String, usize>,
    /// Present only if the trial failed or was inconclusive.
    #[serde(rename = "diagnosis")]
    pub(super) diagnostics: Option<Diagnostics>,
    #[serde(skip)]
    pub(super) history: History,
}

#[derive(Serialize)]
pub(super) struct Diagnostics {
    log: String,
    history: History,
}

impl TrialReport {
    pub(crate) fn new(spec: &TrialSpec, timing: Timing, record: TrialRecord) -> Self {
        let TrialRecord {
            history,
            error,
            log,
        } = record;
        let (backend, is_control) = (spec.subject.name.clone(), spec.subject.is_textbook);
        let violations = check_history(&history);
        let outcome = (violations.iter())
            .filter(|violation| violation.kind.violates_guarantee())
            .map(|violation| match violation.kind {
                ViolationKind::Overlap if is_control => TrialOutcome::ExpectedFailure,
                _ if is_control => TrialOutcome::Inconclusive,
                _ => TrialOutcome::Failed,
            })
            .chain(error.as_ref().map(|_| TrialOutcome::Inconclusive))
            .max()
            .unwrap_or(TrialOutcome::Passed);
        let seed = spec.seed.to_string();
        let selection_arguments = [
            "--backend",
            &backend,
            "--fault",
            spec.fault.name(),
            "--seed",
            &seed,
        ];
        let arguments = selection_arguments.map(str::to_owned).into_iter();
        Self {
            command: format_command(arguments.chain(timing.to_arguments())),
            backend,
            fault: spec.fault,
            seed: spec.seed,
            is_control,
            outcome,
            error,
            metrics: Metrics::from_trials([(spec.fault, &history, &violations[..])]),
            injections: history.injections.clone(),
            violations,
            outage_counts: history.outage_counts.clone(),
            diagnostics: outcome.requires_diagnostics().then(|| Diagnostics {
                log,
                history: history.clone(),
            }),
            history,
        }
    }

    pub(super) fn guarantee_violations(&self) -> impl Iterator<Item = &Violation> {
        self.violations
            .iter()
            .filter(|violation| violation.kind.violates_guarantee())
    }

    /// Returns up to `limit` violations, starting with those that violate a guarantee.
    pub(super) fn select_violations(&self, limit: usize) -> impl Iterator<Item = &Violation> {
        let other_violations = self
            .violations
            .iter()
            .filter(|violation| !violation.kind.violates_guarantee());
        self.guarantee_violations()
            .chain(other_violations)
            .take(limit)
    }

    /// Formats `timestamp` in seconds since the workload started, as on the timeline's axis.
    pub(super) fn format_timestamp(&self, timestamp: Micros) -> String {
        let offset = timestamp.saturating_sub(self.history.started_at);
        format!("{:.2} s", offset as f64 / 1e6)
    }

    /// Formats the trial's entry in the matrix: its recovery time or its first violation.
    pub(super) fn format_result(&self) -> String {
        match (self.outcome, self.guarantee_violations().next()) {
            (TrialOutcome::Passed, _) => self
                .metrics
                .recovery_us
                .map_or("ok".to_owned(), format_micros),
            (TrialOutcome::Inconclusive, _) | (_, None) => "ERROR".to_owned(),
            (_, Some(violation)) => violation.kind.label().to_uppercase(),
        }
    }

    #[cfg(test)]
    pub(super) fn from_metrics(is_control: bool, fault: Fault, metrics: Metrics) -> Self {
        Self {
            backend: String::new(),
            fault,
            seed: 0,
            is_control,
            outcome: TrialOutcome::Passed,
            command: String::new(),
            error: None,
            metrics,
            injections: Vec::new(),
            violations: Vec::new(),
            outage_counts: BTreeMap::new(),
            diagnostics: None,
            history: History::default(),
        }
    }
}

/// Formats the one-line summary that the progress output prints.
impl fmt::Display for TrialReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}, seed {}: ", self.backend, self.fault, self.seed)?;
        match self.outcome {
            TrialOutcome::Passed => write!(f, "ok, {} grants", self.metrics.grants),
            TrialOutcome::ExpectedFailure => write!(
                f,
                "{} overlaps, as expected of the control",
                self.metrics.overlaps
            ),
            TrialOutcome::Inconclusive | TrialOutcome::Failed => f.write_str(&self.format_result()),
        }
    }
}
