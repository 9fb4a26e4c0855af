//! The overall outcome of a run, and the controls that verify that its faults were effective.

use std::process::ExitCode;

use serde::Serialize;

use super::trial::{TrialOutcome, TrialReport};
use crate::fault::Fault;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) enum RunOutcome {
    #[serde(rename = "kept")]
    Passed,
    #[serde(rename = "broken")]
    Failed,
    /// A trial ended with an error, or a control did not fail.
    #[serde(rename = "inconclusive")]
    Inconclusive,
}

/// The result of a control: an unsafe mechanism that fails whenever the faults are effective.
#[derive(Serialize)]
pub(super) struct ControlResult {
    #[serde(rename = "failed_as_it_must")]
    pub(super) failed_as_expected: bool,
    #[serde(rename = "finding")]
    pub(super) description: String,
}

impl RunOutcome {
    pub(super) fn from_results(trials: &[TrialReport], controls: &[ControlResult]) -> Self {
        let has_outcome = |outcome| trials.iter().any(|trial| trial.outcome == outcome);
        if has_outcome(TrialOutcome::Failed) {
            Self::Failed
        } else if has_outcome(TrialOutcome::Inconclusive)
            || controls.iter().any(|control| !control.failed_as_expected)
        {
            Self::Inconclusive
        } else {
            Self::Passed
        }
    }

    pub(crate) fn exit_code(self) -> ExitCode {
        match self {
            Self::Passed => ExitCode::SUCCESS,
            Self::Failed => 1.into(),
            Self::Inconclusive => 3.into(),
        }
    }

    pub(super) fn css_class(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Failed => "failed",
            Self::Inconclusive => "inconclusive",
        }
    }
}

/// Returns a result for each control that ran under a fault that is expected to make it fail.
pub(super) fn evaluate_controls(trials: &[TrialReport]) -> Vec<ControlResult> {
    let mut controls = Vec::new();
    let data_loss_trials = Vec::from_iter(
        trials
            .iter()
            .filter(|trial| trial.is_control && trial.fault.causes_data_loss()),
    );
    if !data_loss_trials.is_empty() {
        let failure_count = data_loss_trials
            .iter()
            .filter(|trial| trial.metrics.overlaps > 0)
            .count();
        controls.push(ControlResult {
            failed_as_expected: failure_count > 0,
            description: format!(
                "The textbook lock had two holders in {failure_count} of {} trials in which Redis lost its data.",
                data_loss_trials.len()
            ),
        });
    }
    let frozen_holder_trials = Vec::from_iter(
        trials
            .iter()
            .filter(|trial| trial.fault == Fault::HolderFrozen),
    );
    if !frozen_holder_trials.is_empty() {
        let failure_count = frozen_holder_trials
            .iter()
            .filter(|trial| trial.metrics.unfenced_updates_lost > 0)
            .count();
        controls.push(ControlResult {
            failed_as_expected: failure_count == frozen_holder_trials.len(),
            description: format!(
                "The unfenced counter lost updates in {failure_count} of {} trials with a frozen holder.",
                frozen_holder_trials.len()
            ),
        });
    }
    controls
}

#[cfg(test)]
mod tests {
    use leasehold_conformance::Fault::Flush;

    use super::{
        RunOutcome::{Inconclusive, Passed},
        *,
    };
    use crate::metrics::Metrics;

    fn evaluate_run(trials: &[TrialReport]) -> RunOutcome {
        RunOutcome::from_results(trials, &evaluate_controls(trials))
    }

    #[test]
    fn run_is_inconclusive_if_no_flush_causes_a_textbook_overlap() {
        let build_trial = |overlaps| {
            let metrics = Metrics {
                overlaps,
                ..Metrics::default()
            };
            TrialReport::from_metrics(true, Fault::Server(Flush), metrics)
        };
        assert_eq!(evaluate_run(&[build_trial(0)]), Inconclusive);
        assert_eq!(evaluate_run(&[build_trial(0), build_trial(1)]), Passed);
    }

    #[test]
    fn run_is_inconclusive_unless_every_frozen_holder_trial_loses_an_unfenced_update() {
        let build_trial = |unfenced_updates_lost| {
            let metrics = Metrics {
                unfenced_updates_lost,
                ..Metrics::default()
            };
            TrialReport::from_metrics(false, Fault::HolderFrozen, metrics)
        };
        assert_eq!(
            evaluate_run(&[build_trial(1), build_trial(0)]),
            Inconclusive
        );
        assert_eq!(evaluate_run(&[build_trial(1), build_trial(9)]), Passed);
    }
}
