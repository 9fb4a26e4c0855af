//! Markdown output and number formatting.

use std::{env, fs, thread, time::Duration};

/// Prints the command line, CPU, operating system and load average.
pub(crate) fn print_environment() {
    let arguments = Vec::from_iter(env::args().skip(1)).join(" ");
    let core_count = thread::available_parallelism().map_or(1, usize::from);
    let cpu_info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpu_info.lines().find(|line| line.starts_with("model name"));
    let model = model.and_then(|line| line.split_once(": "));
    let load_averages = fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let load = load_averages.split_whitespace().next().unwrap_or("unknown");
    println!(
        "`{}`, on {core_count} cores of {}, {}. Load average at the start: {load}.",
        format!("leasehold-bench {arguments}").trim_end(),
        model.map_or(env::consts::ARCH, |(_, model)| model),
        env::consts::OS,
    );
}

pub(crate) fn print_header(title: &str, columns: &[&str]) {
    println!("\n### {title}\n");
    print_row(columns);
    println!("|{}", "---|".repeat(columns.len()));
}

pub(crate) fn print_row(cells: &[impl AsRef<str>]) {
    let escaped_cells =
        (cells.iter()).map(|cell| cell.as_ref().replace('|', "\\|").replace('\n', " "));
    println!("| {} |", Vec::from_iter(escaped_cells).join(" | "));
}

/// Formats `value` with three significant digits and thousands separators.
pub(crate) fn format_number(value: f64) -> String {
    if !value.is_normal() {
        return value.to_string();
    }
    let magnitude = value.abs().log10().floor() as i32;
    let rounding_unit = 10_f64.powi(magnitude - 2);
    let decimal_count = usize::try_from(2 - magnitude).unwrap_or(0);
    let mut text = format!(
        "{:.decimal_count$}",
        (value / rounding_unit).round() * rounding_unit
    );
    if decimal_count == 0 {
        let min_index = usize::from(value < 0.0) + 1;
        for index in (min_index..text.len() - 2).rev().step_by(3) {
            text.insert(index, ',');
        }
    }
    text
}

pub(crate) fn format_ratio(ratio: f64) -> String {
    format!("{}x", format_number(ratio))
}

pub(crate) fn format_duration(duration: Option<Duration>) -> String {
    match duration.map(|duration| duration.as_secs_f64()) {
        None => String::new(),
        Some(seconds @ ..1e-3) => format!("{} µs", format_number(seconds * 1e6)),
        Some(seconds @ ..1.0) => format!("{} ms", format_number(seconds * 1e3)),
        Some(seconds) => format!("{} s", format_number(seconds)),
    }
}

pub(crate) fn format_pass(is_met: bool) -> String {
    if is_met { "yes" } else { "**no**" }.to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_rounded_to_three_significant_digits() {
        let values = [0.0, 0.8, 12.34, 999.6, -123.0, -12_345.0, 1_234_567.0];
        let expected = [
            "0",
            "0.800",
            "12.3",
            "1,000",
            "-123",
            "-12,300",
            "1,230,000",
        ];
        assert_eq!(values.map(format_number), expected);
    }
}
