//! The `status`, `list` and `break` subcommands.

use std::iter;

use futures_util::TryStreamExt;
use leasehold::{Claimant, Inspection, Name, backend::StoreUrl};
use serde::Serialize;

use crate::{
    args::OutputFormat,
    failure::Failure,
    format::{format_claimant, format_duration},
    output,
    store::Store,
};

const TABLE_HEADER: [&str; 8] = [
    "NAME", "STATE", "MODE", "HOST", "PID", "TOKEN", "LEFT", "LABEL",
];

pub(crate) async fn print_status(
    url: StoreUrl,
    name: &Name,
    format: OutputFormat,
) -> Result<(), Failure> {
    let lock = Store::with_connection(url, async |store| store.locks.inspect(name).await).await?;
    if format.json {
        output::print_json(&LockJson::from(&lock))
    } else if lock.holders.is_empty() && lock.waiters.is_empty() {
        output::write_stdout(format!("{name:?} is free\n").as_bytes())
    } else {
        print_claim_table(&[lock])
    }
}

pub(crate) async fn list_locks(
    url: StoreUrl,
    prefix: &str,
    format: OutputFormat,
) -> Result<(), Failure> {
    let fetch_locks = async |store: &Store| store.locks.list(prefix).try_collect().await;
    let mut locks: Vec<Inspection> = Store::with_connection(url, fetch_locks).await?;
    locks.sort_unstable_by(|left, right| left.name.cmp(&right.name));
    if format.json {
        output::print_json(&Vec::from_iter(locks.iter().map(LockJson::from)))
    } else {
        print_claim_table(&locks)
    }
}

pub(crate) async fn break_lock(
    url: StoreUrl,
    name: &Name,
    format: OutputFormat,
) -> Result<(), Failure> {
    let removed_holders =
        Store::with_connection(url, async |store| store.locks.force_release(name).await).await?;
    if format.json {
        return output::print_json(&Vec::from_iter(removed_holders.iter().map(ClaimJson::from)));
    }
    let text = if removed_holders.is_empty() {
        format!("{name:?} has no holders\n")
    } else {
        removed_holders
            .iter()
            .map(|holder| format!("released {name:?}, held by {}\n", format_claimant(holder)))
            .collect()
    };
    output::write_stdout(text.as_bytes())
}

fn print_claim_table(locks: &[Inspection]) -> Result<(), Failure> {
    let rows = locks.iter().flat_map(|lock| {
        let holders = lock.holders.iter().map(|holder| ("holding", holder));
        let waiters = lock.waiters.iter().map(|waiter| ("waiting", waiter));
        holders
            .chain(waiters)
            .map(|(state, claimant)| build_row(&lock.name, state, claimant))
    });
    output::print_table(iter::once(TABLE_HEADER.map(str::to_owned)).chain(rows))
}

fn build_row(name: &Name, state: &str, claimant: &Claimant) -> [String; TABLE_HEADER.len()] {
    let state = if claimant.lingering {
        "lingering"
    } else {
        state
    };
    let mode = match claimant.limit {
        Some(limit @ 2..) => format!("{} of {limit}", claimant.permits),
        _ => get_mode_name(claimant).to_owned(),
    };
    let fields = [
        Some(name.to_string()),
        Some(state.to_owned()),
        Some(mode),
        claimant.host.clone(),
        claimant.pid.map(|pid| pid.to_string()),
        claimant.token.map(|token| token.to_string()),
        claimant.time_left.map(format_duration),
        Some(claimant.label.clone()).filter(|label| !label.is_empty()),
    ];
    fields.map(|field| field.unwrap_or_else(|| "-".to_owned()))
}

fn get_mode_name(claimant: &Claimant) -> &'static str {
    match claimant.limit {
        None => "shared",
        Some(1) => "exclusive",
        Some(_) => "semaphore",
    }
}

/// The JSON representation of an [`Inspection`].
#[derive(Serialize)]
struct LockJson<'a> {
    name: &'a str,
    holders: Vec<ClaimJson<'a>>,
    waiters: Vec<ClaimJson<'a>>,
}

impl<'a> From<&'a Inspection> for LockJson<'a> {
    fn from(lock: &'a Inspection) -> Self {
        Self {
            name: &lock.name,
            holders: lock.holders.iter().map(ClaimJson::from).collect(),
            waiters: lock.waiters.iter().map(ClaimJson::from).collect(),
        }
    }
}

/// The JSON representation of a [`Claimant`].
#[derive(Serialize)]
struct ClaimJson<'a> {
    label: &'a str,
    host: Option<&'a str>,
    pid: Option<u32>,
    /// The token is a string because many JSON parsers round numbers above 2^53.
    token: Option<String>,
    mode: &'static str,
    permits: u32,
    limit: Option<u32>,
    time_left_ms: Option<u128>,
    lingering: bool,
}

impl<'a> From<&'a Claimant> for ClaimJson<'a> {
    fn from(claimant: &'a Claimant) -> Self {
        Self {
            label: &claimant.label,
            host: claimant.host.as_deref(),
            pid: claimant.pid,
            token: claimant.token.map(|token| token.to_string()),
            mode: get_mode_name(claimant),
            permits: claimant.permits,
            limit: claimant.limit,
            time_left_ms: claimant.time_left.map(|remaining| remaining.as_millis()),
            lingering: claimant.lingering,
        }
    }
}
