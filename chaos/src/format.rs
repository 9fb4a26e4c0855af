//! Duration formatting for fault evidence and reports.

use std::time::Duration;

/// Formats `duration` in whole milliseconds below one second, and in tenths of a second otherwise.
pub(crate) fn format_duration(duration: Duration) -> String {
    match duration.as_millis() {
        millis @ ..1000 => format!("{millis} ms"),
        _ => format!("{:.1} s", duration.as_secs_f64()),
    }
}

pub(crate) fn format_micros(micros: u64) -> String {
    format_duration(Duration::from_micros(micros))
}
