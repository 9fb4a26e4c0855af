//! The HTML report: one page without scripts or external resources. The template escapes all text.

use askama::Template;

use super::{
    columns::{METRIC_HEADINGS, format_metrics},
    summary::Report,
    timeline::Timeline,
    trial::TrialOutcome,
};
use crate::format::format_micros;

/// The maximum number of violations listed per trial. The timeline marks all of them.
const MAX_LISTED_VIOLATIONS: usize = 6;

#[derive(Template)]
#[template(path = "report.html", whitespace = "minimize")]
struct ReportPage<'a> {
    report: &'a Report,
}

pub(crate) fn render_html(report: &Report) -> askama::Result<String> {
    ReportPage { report }.render()
}
