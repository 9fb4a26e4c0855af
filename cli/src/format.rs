//! Human-readable formatting of durations, claimants and stored text.

use std::{fmt::Write as _, time::Duration};

use leasehold::Claimant;

/// Backslash-escapes the characters of `text` that could move the cursor, reorder a line or be
/// invisible. Quotes are not escaped.
pub(crate) fn escape_unprintable(text: &str) -> String {
    let escaped = text.escape_debug().to_string();
    escaped.replace("\\'", "'").replace("\\\"", "\"")
}

/// Formats `duration` with a precision that suits its magnitude: `250ms`, `9.4s`, `1h 5m`.
pub(crate) fn format_duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 if !duration.is_zero() => format!("{}ms", duration.as_millis()),
        0..60 => format!("{}s", (duration.as_secs_f64() * 10.0).round() / 10.0),
        seconds @ 60..172_800 => {
            humantime::format_duration(Duration::from_secs(seconds)).to_string()
        }
        seconds => format!("{} days", (seconds + 43_200) / 86_400),
    }
}

/// Formats `claimant` for a message, for example `pid 4021 on web-1 ("nightly import")`.
pub(crate) fn format_claimant(claimant: &Claimant) -> String {
    let mut text = match (claimant.pid, &claimant.host) {
        (Some(pid), Some(host)) => format!("pid {pid} on {}", escape_unprintable(host)),
        _ => "another library's client".to_owned(),
    };
    if !claimant.label.is_empty() {
        let _ = write!(text, " ({:?})", claimant.label);
    }
    if claimant.lingering
        && let Some(remaining) = claimant.time_left
    {
        let _ = write!(text, ", lingering for {}", format_duration(remaining));
    }
    text
}
