//! The command-line options that all subcommands share.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use crate::stores::StoreKind;

#[derive(Args)]
pub(crate) struct CommonOptions {
    /// Comma-separated stores to run [default: all]
    #[arg(long = "store", short, value_delimiter = ',', ignore_case = true)]
    pub(crate) stores: Vec<StoreKind>,
    /// Number of measurements per result
    #[arg(long = "rounds", value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) round_count: u16,
    /// Duration of each measurement
    #[arg(long = "round", value_name = "TIME", default_value = "400ms", value_parser = parse_duration)]
    pub(crate) round_duration: Duration,
}

pub(crate) fn parse_duration(text: &str) -> Result<Duration> {
    let duration = leasehold::parse_duration(text)?;
    let valid_range = Duration::from_millis(10)..=Duration::from_hours(1);
    ensure!(
        valid_range.contains(&duration),
        "the duration must be from 10ms to 1h"
    );
    Ok(duration)
}

/// Returns the distinct variants in `filter` in declaration order, or all variants if it is empty.
pub(crate) fn select_variants<T: ValueEnum + PartialEq>(filter: &[T]) -> Vec<T> {
    (T::value_variants().iter())
        .filter(|variant| filter.is_empty() || filter.contains(variant))
        .cloned()
        .collect()
}

/// Returns the command-line name of `variant`.
pub(crate) fn get_cli_name(variant: &impl ValueEnum) -> String {
    let value = variant.to_possible_value();
    value
        .map(|value| value.get_name().to_owned())
        .unwrap_or_default()
}
