//! The metric columns that the text and HTML reports share.

use crate::{format::format_micros, metrics::Metrics};

/// The headings of the values that [`format_metrics`] returns, in the same order.
pub(super) const METRIC_HEADINGS: [&str; 10] = [
    "grants",
    "per second",
    "p99 wait",
    "holds lost",
    "overlaps",
    "bad tokens",
    "orphans",
    "fenced lost",
    "fence rejected",
    "unfenced lost",
];

pub(super) fn format_metrics(metrics: &Metrics) -> [String; METRIC_HEADINGS.len()] {
    let format_token_metric = |value: &dyn ToString| match metrics.has_tokens {
        true => value.to_string(),
        false => "-".to_owned(),
    };
    [
        metrics.grants.to_string(),
        format!("{:.0}", metrics.grants_per_second),
        metrics.p99_wait_us.map_or("-".to_owned(), format_micros),
        metrics.holds_lost.to_string(),
        metrics.overlaps.to_string(),
        format_token_metric(&metrics.tokens_out_of_order),
        metrics.orphans.to_string(),
        format_token_metric(&metrics.fenced_updates_lost),
        format_token_metric(&metrics.stale_writes_rejected),
        metrics.unfenced_updates_lost.to_string(),
    ]
}
