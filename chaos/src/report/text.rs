//! The terminal report, which is also valid Markdown.

use comfy_table::{CellAlignment, Table, presets::ASCII_MARKDOWN};

use super::{
    columns::{METRIC_HEADINGS, format_metrics},
    summary::Report,
    trial::TrialReport,
};

/// The maximum number of violations listed per trial.
const MAX_LISTED_VIOLATIONS: usize = 3;
const MATRIX_CAPTION: &str = "A duration is the recovery time of a trial that violated no guarantee. \
                              A dash means that the fault does not apply.";

pub(crate) fn render_text(report: &Report) -> String {
    let backend_names = report.backends.iter().map(|backend| backend.name.as_str());
    let matrix_rows = report.list_faults().into_iter().map(|fault| {
        let results = backend_names
            .clone()
            .map(|name| match report.find_group(name, &fault) {
                Some(group) => group.find_worst_trial().format_result(),
                None => "-".to_owned(),
            });
        (fault.to_string(), results.collect())
    });
    let metric_rows = (report.backends.iter()).map(|backend| {
        (
            backend.name.clone(),
            format_metrics(&backend.metrics).into(),
        )
    });
    let mut sections = vec![
        MATRIX_CAPTION.to_owned(),
        render_table("fault", backend_names.clone(), matrix_rows),
        render_table("backend", METRIC_HEADINGS, metric_rows),
    ];
    let control_notes =
        (report.controls.iter()).map(|control| format!("Control: {}", control.description));
    let skip_notes = (report.skip_reasons.iter()).map(|reason| format!("Skipped {reason}"));
    let notes = control_notes
        .chain(skip_notes)
        .chain([report.describe_conditions()]);
    sections.push(Vec::from_iter(notes.map(|note| format!("- {note}"))).join("\n"));

    let failed_trials = report
        .trials
        .iter()
        .filter(|trial| trial.outcome.requires_diagnostics());
    sections.extend(failed_trials.map(render_trial_text));
    sections.push(report.describe_outcome());
    sections.join("\n\n")
}

/// Renders a one-line summary of `trial`, followed by details if it failed or was inconclusive.
pub(crate) fn render_trial_text(trial: &TrialReport) -> String {
    let mut lines = vec![trial.to_string()];
    if trial.outcome.requires_diagnostics() {
        for violation in trial.guarantee_violations().take(MAX_LISTED_VIOLATIONS) {
            let (label, detail) = (violation.kind.label(), &violation.detail);
            let time = trial.format_timestamp(violation.timestamp);
            lines.push(format!("{label} at {time}: {detail}"));
        }
        // The remaining lines of the error are a server log.
        let first_error_line = trial.error.as_ref().and_then(|error| error.lines().next());
        lines.extend(first_error_line.map(str::to_owned));
        lines.push(format!("reproduce with: {}", trial.command));
    }
    Vec::from_iter(lines.iter().map(|line| sanitize_text(line))).join("\n  ")
}

fn render_table<'a>(
    first_heading: &'a str,
    value_headings: impl IntoIterator<Item = &'a str>,
    rows: impl Iterator<Item = (String, Vec<String>)>,
) -> String {
    let mut table = Table::new();
    table.load_style(ASCII_MARKDOWN);
    table.set_header(
        [first_heading]
            .into_iter()
            .chain(value_headings)
            .map(sanitize_text),
    );
    table.add_rows(rows.map(|(name, values)| [vec![sanitize_text(&name)], values].concat()));
    for column in table.column_iter_mut().skip(1) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.to_string()
}

/// Replaces control characters, so that server output cannot inject terminal escape sequences.
fn sanitize_text(text: &str) -> String {
    text.replace(char::is_control, " ")
}
