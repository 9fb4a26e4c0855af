//! The holders and waiters of a lock, for operators.

use std::time::Duration;

use crate::{
    backend::{Place, Share, line},
    name::Name,
    token::Token,
};

/// The holders and waiters of one name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inspection {
    /// The lock's name.
    pub name: Name,
    /// The holders, in queue order.
    pub holders: Vec<Claimant>,
    /// The waiters, in the order in which they will be granted.
    pub waiters: Vec<Claimant>,
}

impl Inspection {
    pub(crate) fn new(name: Name, entries: Vec<Place>, token_offset: u64) -> Self {
        let holder_count = line::count_holders(entries.iter().map(|entry| entry.share));
        let mut holders = Claimant::from_entries(entries, token_offset);
        let waiters = holders.split_off(holder_count);
        Self {
            name,
            holders,
            waiters,
        }
    }
}

/// One holder or waiter. Its label and host are unvalidated client input: escape them for display.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claimant {
    /// The request's [label](crate::Request::label), or an empty string.
    pub label: String,
    /// The host name. `None` for another library's lock.
    pub host: Option<String>,
    /// The process id. `None` for another library's lock.
    pub pid: Option<u32>,
    /// The token of the claim's first hold. Tasks that share the claim get the next 255.
    pub token: Option<Token>,
    /// The number of permits: 1, except on a semaphore.
    pub permits: u32,
    /// The maximum permits that may be held concurrently: 1 if exclusive, and `None` for a reader.
    pub limit: Option<u32>,
    /// The remaining lease or linger, if the store reports it.
    pub time_left: Option<Duration>,
    /// True if the claim was released with a linger, and only keeps the name locked.
    pub lingering: bool,
}

impl Claimant {
    pub(crate) fn from_entries(entries: Vec<Place>, token_offset: u64) -> Vec<Self> {
        let convert_entry = |entry: Place| Self {
            label: entry.label.text().to_owned(),
            host: entry.label.host().map(str::to_owned),
            pid: entry.label.pid(),
            token: (entry.ticket).and_then(|ticket| Token::new(ticket, 0, token_offset).ok()),
            permits: entry.share.permits,
            limit: Some(entry.share.limit).filter(|&limit| limit != Share::UNLIMITED),
            time_left: entry.time_left,
            lingering: entry.lingering,
        };
        entries.into_iter().map(convert_entry).collect()
    }
}
