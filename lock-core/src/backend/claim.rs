//! Claims: requests for an entry in a lock's queue.

use std::{fmt, str::FromStr, time::Duration};

use super::label::Label;
use crate::{
    error::{Error, Result},
    name::Name,
};

/// A request for an entry in the queue of one lock name.
#[derive(Clone, Debug)]
pub struct Claim {
    /// The lock name, which selects the queue.
    pub name: Name,
    /// The id, which the client generates before the first request and never reuses.
    pub id: ClaimId,
    /// The requested permits and the permit limit.
    pub share: Share,
    /// The duration after which the queue entry expires unless it is renewed.
    pub lease: Duration,
    /// The process that created the claim.
    pub label: Label,
    /// False for a try-acquire, which needs a queue entry only if it is granted immediately.
    pub waits: bool,
}

impl Claim {
    /// Creates a claim with `waits` set, a random id and the current process's label.
    pub fn new(name: Name, share: Share, lease: Duration) -> Self {
        let label = Label::this_process();
        Self {
            name,
            id: ClaimId::random(),
            share,
            lease,
            label,
            waits: true,
        }
    }

    /// Creates a claim from only `name` and `id`, which suffice to release another client's claim.
    pub(crate) fn from_id(name: Name, id: ClaimId) -> Self {
        Self {
            id,
            ..Self::new(name, Share::EXCLUSIVE, Duration::ZERO)
        }
    }
}

/// The arguments of one [`release`](super::Backend::release) in a batch.
#[derive(Clone, Debug)]
pub struct Release {
    /// The claim to release.
    pub claim: Claim,
    /// The delay before the queue entry is removed. Zero removes it immediately.
    pub linger: Duration,
}

/// A claim's identifier: 128 random bits, formatted as 32 lower-case hex digits. The high 32 bits
/// are the same for all claims of one client.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClaimId(pub u128);

impl ClaimId {
    /// Generates a unique random id.
    pub fn random() -> Self {
        Self(rand::random())
    }

    /// Returns the [id of the client](super::WakeUps::client) to notify when this claim is granted.
    /// Client ids can collide.
    pub fn client(self) -> u32 {
        (self.0 >> 96) as u32
    }
}

impl fmt::Display for ClaimId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(const_hex::const_encode::<16, false>(&self.0.to_be_bytes()).as_str())
    }
}

impl fmt::Debug for ClaimId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for ClaimId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match u128::from_str_radix(text, 16) {
            Ok(id) if text.len() == 32 && !text.starts_with('+') => Ok(Self(id)),
            _ => Err(Error::invalid_input("a claim id must be 32 hex digits")),
        }
    }
}

/// The number of permits that a claim acquires, and its limit on the total across all holders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// The number of permits that the claim acquires.
    pub permits: u32,
    /// The maximum total of permits held while this claim is held, including its own `permits`.
    pub limit: u32,
}

impl Share {
    /// The `limit` of a claim that allows any number of concurrent holders.
    pub const UNLIMITED: u32 = u32::MAX;
    /// The share of a mutex or write lock: 1 permit with a limit of 1.
    pub const EXCLUSIVE: Self = Self {
        permits: 1,
        limit: 1,
    };
    /// The share of a read lock: 1 permit with no limit.
    pub const READ: Self = Self {
        permits: 1,
        limit: Self::UNLIMITED,
    };
}
