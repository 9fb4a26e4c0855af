//! The properties and limits that a backend declares.

use std::{fmt, time::Duration};

use crate::{
    error::{Error, Result},
    lease,
};

/// The properties and limits of a store. The default describes a durable store with exact expiry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Guarantees {
    /// The kind of store and its address, with no password: `Redis at localhost:6379`.
    pub store: String,
    /// How long a claim may remain in its queue after its lease or linger has expired.
    pub expiry_slack: Duration,
    /// The ttl, if the store determines it and not the client.
    pub negotiated_ttl: Option<Duration>,
    /// The grace period, if the store can lose data. Zero means that the protection is disabled.
    pub grace: Option<Duration>,
    /// The maximum duration of a linger.
    pub max_linger: Duration,
    /// True if the store can list its locks.
    pub can_list: bool,
}

impl Default for Guarantees {
    fn default() -> Self {
        Self {
            store: "the store".to_owned(),
            expiry_slack: Duration::ZERO,
            negotiated_ttl: None,
            grace: None,
            max_linger: lease::MAX_DURATION,
            can_list: false,
        }
    }
}

impl Guarantees {
    /// Returns true if a restart, flush or failover can delete claims, including lingering ones.
    pub fn can_forget(&self) -> bool {
        self.grace.is_some()
    }

    /// Validates the `linger` that the request option `option_name` specifies.
    pub(crate) fn check_linger(&self, option_name: &str, linger: Duration) -> Result<()> {
        let max_linger = self.max_linger.min(lease::MAX_DURATION);
        if linger.is_zero() || linger > max_linger {
            return Err(Error::invalid_input(format_args!(
                "the duration of {option_name} is {linger:?}: on {} it must be more than zero and \
                 at most {} days",
                self.store,
                max_linger.as_secs() / (24 * 60 * 60),
            )));
        }
        Ok(())
    }

    pub(super) fn build_unsupported_error(&self, operation: &str) -> Error {
        Error::unsupported(format_args!("{} does not support {operation}", self.store))
    }
}

/// A setting that weakens a guarantee.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caution {
    /// The setting, and the guarantee that it weakens.
    pub risk: String,
    /// The change that removes the risk.
    pub fix: String,
}

impl fmt::Display for Caution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.risk, self.fix)
    }
}
