//! Parses and validates a `memcached://` URL.

use std::{fmt, time::Duration};

use leasehold_core::{Caution, Error, Result, Settings, backend::StoreUrl};

const DEFAULT_PORT: u16 = 11211;

/// The address of the server, and the timeout for its responses.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    /// The address as `host:port`.
    pub(crate) address: String,
    pub(crate) response_timeout: Duration,
}

impl Endpoint {
    /// Formats the location of `key` for an error message.
    pub(crate) fn describe_key(&self, key: &str) -> impl fmt::Display {
        fmt::from_fn(move |formatter| write!(formatter, "the key {key} of {self}"))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "memcached at {}", self.address)
    }
}

/// The validated contents of a URL.
pub(crate) struct Config {
    pub(crate) endpoint: Endpoint,
    pub(crate) settings: Settings,
}

impl Config {
    pub(crate) fn from_url(url: &StoreUrl) -> Result<Self> {
        let reject_url = |rule: &str| Err(Error::config(format_args!("a memcached URL {rule}")));
        if !matches!(url.scheme(), "memcached" | "memcache") {
            return reject_url("must start with memcached://");
        }
        let [(host, port)] = &url.hosts(DEFAULT_PORT)?[..] else {
            return reject_url(
                "must name exactly one server: clients that mapped a lock name to different \
                 servers would both hold the lock",
            );
        };
        if url.user().is_some() || url.password().is_some() {
            return reject_url(
                "must have no user or password: this backend does not support authentication",
            );
        }
        if !matches!(url.path().as_str(), "" | "/") {
            return reject_url("must have no path: use ?namespace= to separate applications");
        }
        url.deny_other_options()?;
        Ok(Self {
            endpoint: Endpoint {
                address: format!("{host}:{port}"),
                response_timeout: url.settings().response_timeout(),
            },
            settings: url.settings().clone(),
        })
    }

    /// Returns a `Config` error if there is an `eviction_risk` and the URL lacks `evictable=true`.
    pub(crate) fn check_eviction_risk(&self, eviction_risk: Option<&Caution>) -> Result<()> {
        match eviction_risk {
            Some(caution) if !self.settings.evictable => Err(Error::config(format_args!(
                "{} {caution}; or set evictable=true to rely on fencing tokens alone",
                self.endpoint
            ))),
            _ => Ok(()),
        }
    }
}
