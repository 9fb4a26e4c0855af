//! Command-line parsing and validation.

use std::{
    num::NonZeroUsize, ops::RangeInclusive, path::PathBuf, sync::Arc, thread, time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use clap::{CommandFactory, FromArgMatches, Parser};
use humantime::format_duration;

use crate::{
    fault::{FAULTS, Fault},
    subject::Subject,
};

const DEFAULT_DURATION: &str = "5s";
const DEFAULT_TTL: &str = "2s";
const DEFAULT_GRANT_TIMEOUT: &str = "1m";
const MAX_SEEDS: usize = 1000;
const MAX_JOBS: usize = 256;

/// Runs lock backends under injected faults, checks the recorded histories, and compares the
/// results.
///
/// Faults affect only the workers and the temporary loopback servers that this command starts.
/// Without options it runs every fault on every installed backend, which takes about three minutes.
/// A trial is one combination of backend, fault and seed.
#[derive(Debug, Parser)]
#[command(version, allow_negative_numbers = true)]
pub(crate) struct Options {
    /// Comma-separated backends to run [default: all that are installed]
    #[arg(short, long = "backend", visible_alias = "backends", value_name = "NAMES", num_args = 1..)]
    backend_names: Vec<String>,

    /// Comma-separated faults to inject [default: all]
    #[arg(short, long = "fault", visible_alias = "faults", value_name = "NAMES", num_args = 1..)]
    fault_names: Vec<String>,

    /// Seeds for the faults and the workload: 7, or 1,2,3, or 1-3
    #[arg(short, long = "seed", visible_alias = "seeds", value_name = "SEEDS", num_args = 1.., default_value = "1")]
    seed_ranges: Vec<String>,

    #[command(flatten)]
    pub(crate) timing: Timing,

    /// Number of concurrent trials [default: four per core, up to 16]
    #[arg(short, long = "jobs", value_name = "N", value_parser = parse_job_count)]
    job_count: Option<usize>,

    /// Output directory for report.html and report.json
    #[arg(
        short,
        long = "out",
        value_name = "DIR",
        default_value = "chaos-report"
    )]
    pub(crate) output_directory: PathBuf,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Timing {
    /// Duration of each trial, from 1s to 1h. A trial always runs at least two injections
    #[arg(short, long, value_name = "TIME", default_value = DEFAULT_DURATION, value_parser = build_duration_parser(1..=3600))]
    pub(crate) duration: Duration,

    /// The clients' ttl and grace period, from 1s to 30s
    #[arg(long, value_name = "TIME", default_value = DEFAULT_TTL, value_parser = build_duration_parser(1..=30))]
    pub(crate) ttl: Duration,

    /// Timeout for a grant before a lock is reported as stalled, from twice the ttl to 1h
    #[arg(long = "patience", value_name = "TIME", default_value = DEFAULT_GRANT_TIMEOUT, value_parser = build_duration_parser(1..=3600))]
    pub(crate) grant_timeout: Duration,
}

impl Options {
    /// Parses the process arguments. Exits on invalid arguments, `--help` or `--version`.
    pub(crate) fn from_process_args(subjects: &[Arc<Subject>]) -> Self {
        let backend_list =
            Vec::from_iter(subjects.iter().map(|subject| subject.name.as_str())).join(", ");
        let fault_lines = FAULTS.map(|fault| format!("  {:15}{}\n", fault.name, fault.summary));
        let help_footer = format!(
            "Backends:\n  {backend_list}\n\nFaults:\n{}\nExit status:\n  0 no guarantee was violated, \
             1 a guarantee was violated, 2 usage error, 3 inconclusive",
            fault_lines.concat()
        );
        let matches = Self::command().after_help(help_footer).get_matches();
        Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
    }

    /// Returns the subjects that `--backend` names, or `None` if it selects all.
    pub(crate) fn select_subjects(
        &self,
        subjects: &[Arc<Subject>],
    ) -> Result<Option<Vec<Arc<Subject>>>> {
        let list_names =
            |subject: &Arc<Subject>| [vec![subject.name.clone()], subject.aliases.clone()].concat();
        let valid_names = Vec::from_iter(subjects.iter().map(list_names));
        let indices = resolve_names("backend", &self.backend_names, &valid_names)?;
        Ok(indices.map(|indices| {
            indices
                .into_iter()
                .map(|index| subjects[index].clone())
                .collect()
        }))
    }

    /// Returns the faults that `--fault` names, or `None` if it selects all.
    pub(crate) fn select_faults(&self) -> Result<Option<Vec<Fault>>> {
        let valid_names = FAULTS.map(|fault| [&[fault.name], fault.aliases].concat());
        let indices = resolve_names("fault", &self.fault_names, &valid_names)?;
        Ok(indices.map(|indices| {
            indices
                .into_iter()
                .map(|index| FAULTS[index].fault)
                .collect()
        }))
    }

    pub(crate) fn parse_seeds(&self) -> Result<Vec<u64>> {
        let mut seeds = Vec::new();
        for item in split_values("seed", &self.seed_ranges)? {
            let range = parse_seed_range(item).with_context(|| {
                format!("--seed {item:?} is not a non-negative integer such as 7, or a range such as 1-3")
            })?;
            seeds.extend(range.take(MAX_SEEDS + 1));
        }
        seeds.sort_unstable();
        seeds.dedup();
        ensure!(
            seeds.len() <= MAX_SEEDS,
            "--seed accepts at most {MAX_SEEDS} seeds"
        );
        Ok(seeds)
    }

    /// Returns the number of concurrent trials. Trials are mostly idle, so the default exceeds the
    /// core count.
    pub(crate) fn job_count(&self) -> usize {
        let core_count = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        self.job_count.unwrap_or((core_count * 4).min(16))
    }
}

impl Timing {
    /// Rejects a `grant_timeout` below twice the ttl. A correct store can make a lock unavailable
    /// for one ttl, one grace period and its own expiry margin.
    pub(crate) fn validate_grant_timeout(self) -> Result<()> {
        let min_timeout = self.ttl * 2;
        ensure!(
            self.grant_timeout >= min_timeout,
            "--patience must be at least {}, which is twice the ttl",
            format_duration(min_timeout)
        );
        Ok(())
    }

    /// Returns the command-line arguments that reproduce this timing, omitting default values.
    pub(crate) fn to_arguments(self) -> Vec<String> {
        let options = [
            ("--duration", self.duration, DEFAULT_DURATION),
            ("--ttl", self.ttl, DEFAULT_TTL),
            ("--patience", self.grant_timeout, DEFAULT_GRANT_TIMEOUT),
        ];
        (options.into_iter())
            .map(|(option, value, default)| (option, format_duration(value).to_string(), default))
            .filter(|(_, value, default)| value != default)
            .flat_map(|(option, value, _)| [option.to_owned(), value.replace(' ', "")])
            .collect()
    }
}

/// Returns the sorted indices in `valid_names` of the names in `values`, or `None` to select all.
/// Each element of `valid_names` is a canonical name followed by its aliases.
fn resolve_names(
    option: &str,
    values: &[String],
    valid_names: &[Vec<impl AsRef<str>>],
) -> Result<Option<Vec<usize>>> {
    let (mut indices, mut selects_all) = (Vec::new(), values.is_empty());
    for item in split_values(option, values)? {
        let normalized_item = normalize_name(item);
        let contains_item = |names: &Vec<_>| {
            names
                .iter()
                .any(|name| normalize_name(AsRef::as_ref(name)) == normalized_item)
        };
        match valid_names.iter().position(contains_item) {
            Some(index) => indices.push(index),
            None if normalized_item == "all" => selects_all = true,
            None => {
                let names =
                    Vec::from_iter(valid_names.iter().map(|names| names[0].as_ref())).join(", ");
                bail!("unknown {option} {item:?}; the {option}s are {names}");
            }
        }
    }
    indices.sort_unstable();
    indices.dedup();
    Ok((!selects_all).then_some(indices))
}

/// Converts `name` to lower case and removes word separators.
fn normalize_name(name: &str) -> String {
    name.to_lowercase().replace(['-', '_', '+', ' '], "")
}

fn split_values<'a>(option: &str, values: &'a [String]) -> Result<Vec<&'a str>> {
    let items = values
        .iter()
        .flat_map(|value| value.split(','))
        .map(str::trim);
    let items = Vec::from_iter(items.filter(|item| !item.is_empty()));
    ensure!(
        values.is_empty() || !items.is_empty(),
        "--{option} is empty"
    );
    Ok(items)
}

/// Parses `7`, `1-3`, `1..3` or `1..=3`. The upper bound is inclusive in every form.
fn parse_seed_range(text: &str) -> Option<RangeInclusive<u64>> {
    let bounds = ["..=", "..", "-"]
        .iter()
        .find_map(|separator| text.split_once(separator));
    let (first, last) = bounds.unwrap_or((text, text));
    let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
    (!range.is_empty()).then_some(range)
}

fn build_duration_parser(
    seconds: RangeInclusive<u64>,
) -> impl Fn(&str) -> Result<Duration> + Clone {
    let [min, max] = [*seconds.start(), *seconds.end()].map(Duration::from_secs);
    move |text| {
        let duration = leasehold::parse_duration(text)?;
        ensure!(
            (min..=max).contains(&duration),
            "the duration must be from {} to {}",
            format_duration(min),
            format_duration(max)
        );
        Ok(duration)
    }
}

fn parse_job_count(text: &str) -> Result<usize> {
    let job_count = text.trim().parse().ok();
    (job_count.filter(|count| (1..=MAX_JOBS).contains(count)))
        .with_context(|| format!("the job count must be an integer from 1 to {MAX_JOBS}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_options(arguments: &[&str]) -> Options {
        Options::parse_from([&["leasehold-chaos"], arguments].concat())
    }

    #[test]
    fn name_matching_ignores_case_and_separators_and_accepts_aliases() {
        let options = parse_options(&[
            "--fault",
            "Lost Replies, HOLDER_KILLED,",
            "resets",
            "-f",
            " flush",
        ]);
        let faults = options.select_faults().unwrap().unwrap();
        let names = Vec::from_iter(faults.into_iter().map(Fault::name));
        assert_eq!(names, ["holder-killed", "bad-network", "flush"]);
        assert_eq!(
            parse_options(&["--fault", "All"]).select_faults().unwrap(),
            None
        );
    }

    #[test]
    fn seeds_parse_from_integers_lists_and_ranges() {
        let seeds = parse_options(&["--seeds", "9, 1-3,", "2..4", "7..=7"]).parse_seeds();
        assert_eq!(seeds.unwrap(), [1, 2, 3, 4, 7, 9]);
        for invalid_seed in ["", "x", "-1", "3-1", "1.5", "1-", "0-18446744073709551615"] {
            let error = parse_options(&["--seed", invalid_seed])
                .parse_seeds()
                .unwrap_err();
            assert!(
                error.to_string().starts_with("--seed"),
                "{invalid_seed}: {error}"
            );
        }
    }

    #[test]
    fn timing_converts_to_its_non_default_arguments() {
        assert!(parse_options(&[]).timing.to_arguments().is_empty());
        let timing = parse_options(&["--duration", "90", "--ttl", "1.5 Seconds"]).timing;
        assert_eq!(
            timing.to_arguments(),
            ["--duration", "1m30s", "--ttl", "1s500ms"]
        );
    }
}
