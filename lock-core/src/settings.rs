//! The settings that are common to all backends.

use std::{fmt, str::FromStr, time::Duration};

use crate::{
    error::{Error, Result},
    lease,
};

/// The URL options that Leasehold parses itself and does not pass to the driver.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The prefix that isolates one application's locks from another's.
    pub namespace: Namespace,
    /// The lease duration, after which a crashed holder's claim expires. The default is 10 s.
    pub ttl: Duration,
    /// The grace period, during which acquire is rejected after possible data loss. The default is
    /// 10 s. All clients of a namespace must use the same value.
    pub grace: Duration,
    /// If true, a store that may evict live locks is accepted, and safety relies on fencing tokens.
    pub evictable: bool,
    /// The offset added to every token, so that tokens keep increasing after a migration from
    /// another store.
    pub token_offset: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            namespace: Namespace::default(),
            ttl: Duration::from_secs(10),
            grace: Duration::from_secs(10),
            evictable: false,
            token_offset: 0,
        }
    }
}

impl Settings {
    /// Returns the response timeout, after which a backend should close the connection. It is short
    /// enough for a renewal on a new connection to complete before the hold's deadline.
    pub fn response_timeout(&self) -> Duration {
        (self.ttl / 3).clamp(Duration::from_millis(250), Duration::from_secs(5))
    }
}

/// Checks that `ttl` is in range and does not exceed a non-zero `grace`. `grace` is `None` for a
/// store that has no grace period.
pub(crate) fn check_ttl(ttl: Duration, grace: Option<Duration>) -> Result<()> {
    if !(lease::MIN_TTL..=lease::MAX_TTL).contains(&ttl) {
        return Err(Error::config(format_args!(
            "ttl must be from 100ms to 24h, not {ttl:?}"
        )));
    }
    grace.map(check_grace).transpose()?;
    match grace {
        Some(grace) if !grace.is_zero() && ttl > grace => Err(Error::config(format_args!(
            "ttl={ttl:?} is longer than grace={grace:?}, so a hold could outlive the grace period \
             after a restart: lower the ttl, or set grace={ttl:?} on every client of the namespace"
        ))),
        _ => Ok(()),
    }
}

pub(crate) fn check_grace(grace: Duration) -> Result<()> {
    if grace > lease::MAX_TTL {
        return Err(Error::config(format_args!(
            "grace must be at most 24h, not {grace:?}"
        )));
    }
    Ok(())
}

/// Parses a duration such as `500ms`, `1.5s`, `2 Minutes` or `1h30m`. A number without a unit is in
/// seconds.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let text = text.trim();
    let parsed = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).map_err(|error| error.to_string()),
        // `text` is lowercased because humantime parses `5M` as months, and users mean minutes.
        Err(_) => {
            humantime::parse_duration(&text.to_lowercase()).map_err(|error| error.to_string())
        }
    };
    parsed.map_err(|reason| {
        Error::invalid_input(format_args!(
            "{text:?} is not a duration such as 500ms, 30s or 5m ({reason})"
        ))
    })
}

/// A key prefix of 1 to 64 ASCII letters, digits, `_`, `-` and `.`, starting with a letter or
/// digit. It needs no escaping in any key or path. The default is `leasehold`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Namespace(String);

impl Namespace {
    /// Returns the namespace as a string slice.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Default for Namespace {
    fn default() -> Self {
        Self("leasehold".to_owned())
    }
}

impl FromStr for Namespace {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let has_valid_characters = text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
        if has_valid_characters && text.len() <= 64 && text.starts_with(char::is_alphanumeric) {
            return Ok(Self(text.to_owned()));
        }
        Err(Error::config(format_args!(
            "a namespace is part of keys and paths, so it must be 1 to 64 ASCII letters, digits, \
             '_', '-' and '.', starting with a letter or digit, not {text:?}"
        )))
    }
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
