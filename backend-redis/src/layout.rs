//! The key names of a namespace, and the codecs for script arguments and responses. No I/O.
//!
//! ```text
//! NAMESPACE:TAGNAME          the lock
//! NAMESPACE/line:TAGNAME     the lock's queue, while one is needed
//! NAMESPACE/tickets:NAME     the lock's recent tickets, on Redlock
//! NAMESPACE/markerTAG        the server's incarnation and the ticket counter
//! NAMESPACE/wake:CLIENT      the pub/sub channel of one client
//! ```
//!
//! `TAG` is empty, except on a cluster. A namespace contains no `:`, `/` or brace, so keys cannot
//! collide, and a lock name cannot change the hash slot that the tag selects.

pub(crate) mod arguments;
pub(crate) mod response;

use std::fmt;

use leasehold_core::{Name, Namespace};
use sha2::{Digest, Sha256};

/// The hash tags used on a cluster, each with its slot. The slots are the midpoints of 16 equal
/// slot ranges.
///
/// More tags would use more shards, but would split each batch into more script calls. The tags
/// are part of the stored layout.
#[rustfmt::skip]
const HASH_TAGS: [(&str, u16); 16] = [
    ("{18}", 511), ("{1095}", 1539), ("{333}", 2563), ("{223}", 3586),
    ("{553}", 4613), ("{443}", 5636), ("{95}", 6651), ("{663}", 7686),
    ("{265}", 8704), ("{375}", 9729), ("{908}", 10746), ("{155}", 11779),
    ("{625}", 12804), ("{735}", 13829), ("{405}", 14854), ("{515}", 15879),
];

/// Identifies a client's notification channel. Each stored claim includes its client's id.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ClientId(u64);

impl ClientId {
    pub(crate) fn new_random() -> Self {
        Self(rand::random())
    }

    pub(crate) fn build_channel_name(self, namespace: &Namespace) -> String {
        format!("{namespace}/wake:{self}")
    }
}

impl fmt::Display for ClientId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// The lock names that share a marker and a hash slot, and can therefore share a script call.
pub(crate) struct Bucket {
    pub(crate) slot: u16,
    pub(crate) marker_key: String,
    pub(crate) lock_prefix: String,
    pub(crate) queue_prefix: String,
    pub(crate) tickets_prefix: String,
}

impl Bucket {
    /// Builds the buckets of `namespace`: one per hash tag on a cluster, and otherwise one.
    pub(crate) fn build_all(namespace: &Namespace, is_cluster: bool) -> Vec<Self> {
        let build_bucket = |&(tag, slot): &(&str, u16)| Self {
            slot,
            marker_key: format!("{namespace}/marker{tag}"),
            lock_prefix: format!("{namespace}:{tag}"),
            queue_prefix: format!("{namespace}/line:{tag}"),
            tickets_prefix: format!("{namespace}/tickets:{tag}"),
        };
        let tags = if is_cluster {
            &HASH_TAGS[..]
        } else {
            &[("", 0)]
        };
        tags.iter().map(build_bucket).collect()
    }

    /// Returns the index of the bucket that stores `name` on a cluster.
    pub(crate) fn compute_index(name: &Name) -> usize {
        usize::from(Sha256::digest(name.as_bytes())[0]) % HASH_TAGS.len()
    }

    /// Builds a `SCAN` pattern for the lock keys whose names start with `prefix`.
    pub(crate) fn build_scan_pattern(&self, prefix: &str) -> String {
        let mut pattern = self.lock_prefix.clone();
        for character in prefix.chars() {
            if "*?[]\\".contains(character) {
                pattern.push('\\');
            }
            pattern.push(character);
        }
        pattern + "*"
    }

    /// Returns the lock name in `key`, or `None` if `key` is not a valid lock key.
    pub(crate) fn parse_lock_key(&self, key: &[u8]) -> Option<Name> {
        let name = str::from_utf8(key).ok()?.strip_prefix(&self.lock_prefix)?;
        Name::new(name).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two versions that map a name to different buckets would not exclude each other.
    #[test]
    fn bucket_index_of_a_name_is_stable() {
        for (name, expected_index) in [("orders/42", 4), ("{a}b", 7), ("a{}b", 15), ("}", 1)] {
            let actual_index = Bucket::compute_index(&Name::new(name).unwrap());
            assert_eq!(actual_index, expected_index);
        }
    }
}
