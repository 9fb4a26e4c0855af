//! The keys, values and ttls of stored items. This module does no I/O.
//!
//! A lease is stored as a [`Line`] with one entry. While a name has a single claim, the name's queue
//! key contains that claim's lease. When a second claim is enqueued, the queue key is changed to a
//! [`QueueIndex`], and each lease becomes a separate item.

use std::{
    fmt::{Display, Write},
    time::Duration,
};

use leasehold_core::{
    Name, Namespace, Result,
    backend::{
        ClaimId, Share,
        errors::{build_foreign_data_error, build_layout_version_error},
        line::{Entry, Line},
    },
};
use sha2::{Digest, Sha256};

/// The maximum lag of the server's clock, in seconds: up to one from rounding down, and up to one
/// since the server's timer last fired.
const MAX_CLOCK_LAG: u32 = 2;
/// The maximum ttl, in seconds. memcached interprets a larger value as a Unix timestamp.
pub(crate) const MAX_TTL: u32 = 30 * 24 * 60 * 60;
/// The maximum linger. Its padded ttl is below [`MAX_TTL`].
pub(crate) const MAX_LINGER: Duration = Duration::from_hours(29 * 24);
/// The maximum time by which an item outlives its lease: one second from rounding up,
/// [`MAX_CLOCK_LAG`], and one clock tick while the lease is copied to a separate item.
pub(crate) const EXPIRY_SLACK: Duration = Duration::from_secs(MAX_CLOCK_LAG as u64 + 2);

/// The ticket field of a lease's first write. The actual ticket is derived from the CAS id of that
/// write, which the server assigns afterwards. The next write of the lease stores the actual ticket.
pub(crate) const UNASSIGNED_TICKET: u64 = 0;

const MARKER_PREFIX: &str = "leasehold-marker/";
const QUEUE_INDEX_PREFIX: &str = "leasehold-roll/";
const LAYOUT_VERSION: &str = "1";
/// The maximum length of an encoded [`IndexEntry`], in bytes.
const MAX_INDEX_ENTRY_LEN: usize = 72;
/// The bytes reserved for the header of a queue index, its key and memcached's item header.
const ITEM_OVERHEAD: usize = 512;

/// Returns the ttl, in seconds, of an item that must exist for at least `duration`, which is at
/// most [`MAX_LINGER`].
pub(crate) fn compute_padded_ttl(duration: Duration) -> u32 {
    let seconds = duration.as_nanos().div_ceil(1_000_000_000);
    u32::try_from(seconds + u128::from(MAX_CLOCK_LAG)).map_or(MAX_TTL, |ttl| ttl.min(MAX_TTL))
}

pub(crate) fn build_marker_key(namespace: &Namespace) -> String {
    [namespace.as_str(), ":marker"].concat()
}

/// Builds the keys of one namespace in one incarnation.
///
/// Every key contains the incarnation id. CAS ids repeat after a restart, so without that id a
/// delayed request for an earlier incarnation could modify an item of the current one.
#[derive(Debug)]
pub(crate) struct Keyspace {
    prefix: String,
}

impl Keyspace {
    pub(crate) fn new(namespace: &Namespace, incarnation_id: u64) -> Self {
        let prefix = format!("{namespace}:{incarnation_id:016x}:");
        Self { prefix }
    }

    /// Hashes `name`, because a name can have 1024 bytes and a key only 250.
    pub(crate) fn build_queue_key(&self, name: &Name) -> String {
        let hash = const_hex::encode(Sha256::digest(name.as_bytes()));
        [self.prefix.as_str(), &hash].concat()
    }

    pub(crate) fn build_lease_key(&self, entry: &IndexEntry) -> String {
        format!("{}{}.{:x}", self.prefix, entry.id, entry.nonce)
    }

    pub(crate) fn build_clock_key(&self) -> String {
        [&self.prefix, "clock"].concat()
    }
}

/// The item that identifies an incarnation. A missing marker indicates possible data loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Marker {
    /// The length of the grace period has not been computed yet.
    Pending,
    Initialized {
        /// A random id.
        incarnation_id: u64,
        /// The Unix time, in seconds, at which the grace period ends.
        grace_end: u32,
    },
}

impl Marker {
    pub(crate) fn encode(self) -> String {
        match self {
            Self::Pending => format!("{MARKER_PREFIX}{LAYOUT_VERSION} unsettled"),
            Self::Initialized {
                incarnation_id,
                grace_end,
            } => format!("{MARKER_PREFIX}{LAYOUT_VERSION} {incarnation_id:016x} {grace_end}"),
        }
    }

    pub(crate) fn decode(value: &[u8], location: &dyn Display) -> Result<Self> {
        let Some(value) = value.strip_prefix(MARKER_PREFIX.as_bytes()) else {
            return Err(build_foreign_data_error(location));
        };
        let parse_fields = |fields: &str| {
            let (incarnation_id, grace_end) = fields.split_once(' ')?;
            Some(Self::Initialized {
                incarnation_id: u64::from_str_radix(incarnation_id, 16).ok()?,
                grace_end: grace_end.parse().ok()?,
            })
        };
        match strip_version(value, location)? {
            "unsettled" => Ok(Self::Pending),
            fields => parse_fields(fields).ok_or_else(|| build_foreign_data_error(location)),
        }
    }
}

/// The value of a queue key.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum QueueValue {
    SingleLease(Entry),
    Index(QueueIndex),
}

impl QueueValue {
    pub(crate) fn decode(value: &[u8], location: &dyn Display) -> Result<Self> {
        match value.strip_prefix(QUEUE_INDEX_PREFIX.as_bytes()) {
            Some(body) => QueueIndex::decode(body, location).map(Self::Index),
            None => decode_lease(value, location).map(Self::SingleLease),
        }
    }
}

/// The order of the claims in a queue. A renewal does not change it, so renewals do not conflict.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct QueueIndex {
    /// The minimum ttl that every write sets: twice the ttl of the longest lease. So if a renewal
    /// loses a CAS conflict on the index, the winning write has already extended the index.
    pub(crate) min_ttl: u32,
    pub(crate) entries: Vec<IndexEntry>,
}

impl QueueIndex {
    /// Returns the number of entries that fit in an item of `max_item_size` bytes.
    pub(crate) fn compute_capacity(max_item_size: usize) -> usize {
        max_item_size.saturating_sub(ITEM_OVERHEAD) / MAX_INDEX_ENTRY_LEN
    }

    /// Encodes the header `leasehold-roll/1 MIN_TTL`, then `ID NONCE PERMITS LIMIT` for each entry.
    pub(crate) fn encode(&self) -> String {
        let mut text = format!("{QUEUE_INDEX_PREFIX}{LAYOUT_VERSION} {}", self.min_ttl);
        for IndexEntry { id, nonce, share } in &self.entries {
            // Writing to a `String` cannot fail.
            let _ = write!(text, "\n{id} {nonce:x} {} {}", share.permits, share.limit);
        }
        text
    }

    fn decode(body: &[u8], location: &dyn Display) -> Result<Self> {
        let mut rows = strip_version(body, location)?.split('\n');
        let min_ttl = rows.next().and_then(|row| row.parse().ok());
        match min_ttl.zip(rows.map(IndexEntry::decode).collect()) {
            Some((min_ttl, entries)) => Ok(Self { min_ttl, entries }),
            None => Err(build_foreign_data_error(location)),
        }
    }
}

/// One claim in a [`QueueIndex`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IndexEntry {
    pub(crate) id: ClaimId,
    /// Part of the lease key, regenerated for each attempt to write the entry. A lease key is
    /// therefore created once, before any index refers to it, and a missing lease never reappears.
    pub(crate) nonce: u64,
    /// The share at the time the entry was written. The lease may have a higher limit.
    pub(crate) share: Share,
}

impl IndexEntry {
    /// Creates an entry with a random nonce.
    pub(crate) fn new(id: ClaimId, share: Share) -> Self {
        let nonce = rand::random();
        Self { id, nonce, share }
    }

    fn decode(row: &str) -> Option<Self> {
        let mut fields = row.splitn(4, ' ');
        Some(Self {
            id: fields.next()?.parse().ok()?,
            nonce: u64::from_str_radix(fields.next()?, 16).ok()?,
            share: Share {
                permits: fields.next()?.parse().ok()?,
                limit: fields.next()?.parse().ok()?,
            },
        })
    }
}

/// Encodes a lease. `entry.ends` is the duration of the lease or linger, not a timestamp: the item's
/// ttl determines the expiry.
pub(crate) fn encode_lease(entry: Entry) -> String {
    let entries = vec![entry];
    Line { entries }.encode()
}

pub(crate) fn decode_lease(value: &[u8], location: &dyn Display) -> Result<Entry> {
    let entries = Line::decode(value, location)?.entries;
    let [entry] = (entries.try_into()).map_err(|_| build_foreign_data_error(location))?;
    Ok(entry)
}

/// Validates the layout version at the start of `value`, and returns the text after it.
fn strip_version<'a>(value: &'a [u8], location: &dyn Display) -> Result<&'a str> {
    let text = str::from_utf8(value).ok();
    match text.and_then(|text| text.split_once(' ')) {
        Some((LAYOUT_VERSION, body)) => Ok(body),
        Some((version, _)) => Err(build_layout_version_error(location, version)),
        None => Err(build_foreign_data_error(location)),
    }
}

#[cfg(test)]
mod tests {
    use leasehold_core::ErrorKind;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn build_index(min_ttl: u32, fields: &[(u128, u64, u32, u32)]) -> QueueIndex {
        let build_entry = |&(id, nonce, permits, limit)| IndexEntry {
            id: ClaimId(id),
            nonce,
            share: Share { permits, limit },
        };
        let entries = fields.iter().map(build_entry).collect();
        QueueIndex { min_ttl, entries }
    }

    #[test]
    fn padded_ttl_covers_duration_and_clock_lag_up_to_max_ttl() {
        assert_eq!(compute_padded_ttl(Duration::from_nanos(1)), 3);
        assert_eq!(compute_padded_ttl(Duration::from_secs(10)), 12);
        assert_eq!(compute_padded_ttl(Duration::from_millis(10_001)), 13);
        assert!(u64::from(compute_padded_ttl(MAX_LINGER)) > MAX_LINGER.as_secs());
        assert_eq!(compute_padded_ttl(Duration::MAX), MAX_TTL);
    }

    #[test]
    fn queue_key_ends_with_sha256_of_name_and_fits_key_limit() {
        let longest_namespace = "n".repeat(64).parse().unwrap();
        let key = Keyspace::new(&longest_namespace, 7).build_queue_key(&Name::new("abc").unwrap());
        assert!(key.ends_with(":ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"));
        assert!(key.len() <= 250);
    }

    #[test]
    fn marker_version_1_is_decoded_and_version_2_is_rejected() {
        let value = b"leasehold-marker/1 00000000000000ff 1800000000";
        let expected = Marker::Initialized {
            incarnation_id: 255,
            grace_end: 1_800_000_000,
        };
        assert_eq!(Marker::decode(value, &"key").unwrap(), expected);
        let error = Marker::decode(b"leasehold-marker/2 unsettled", &"key").unwrap_err();
        assert!(error.message().contains("upgrade"), "{error}");
    }

    #[test]
    fn index_version_1_is_decoded_and_version_2_is_rejected() {
        let value = b"leasehold-roll/1 24\n000000000000000000000000000000ab ff 2 5";
        let expected = QueueValue::Index(build_index(24, &[(0xab, 0xff, 2, 5)]));
        assert_eq!(QueueValue::decode(value, &"key").unwrap(), expected);
        let error = QueueValue::decode(b"leasehold-roll/2 24", &"key").unwrap_err();
        assert!(error.message().contains("upgrade"), "{error}");
    }

    #[test]
    fn longest_index_entry_has_max_index_entry_len() {
        let measure_len = |fields: &[_]| build_index(0, fields).encode().len();
        let longest = (u128::MAX, u64::MAX, u32::MAX, u32::MAX);
        assert_eq!(
            measure_len(&[longest]) - measure_len(&[]),
            MAX_INDEX_ENTRY_LEN
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn marker_round_trips_and_trailing_bytes_are_rejected(
            incarnation_id: u64,
            grace_end: u32,
            suffix: Vec<u8>,
        ) {
            let marker = Marker::Initialized { incarnation_id, grace_end };
            let value = marker.encode().into_bytes();
            prop_assert_eq!(Marker::decode(&value, &"key").unwrap(), marker);
            prop_assert!(Marker::decode(&[&value[..], b" ", &suffix].concat(), &"key").is_err());
        }

        #[test]
        fn index_round_trips(min_ttl: u32, fields: Vec<(u128, u64, u32, u32)>) {
            let index = build_index(min_ttl, &fields);
            let decoded = QueueValue::decode(index.encode().as_bytes(), &"key").unwrap();
            prop_assert_eq!(decoded, QueueValue::Index(index));
        }

        #[test]
        fn corrupt_index_does_not_panic(offset: prop::sample::Index, replacement: Vec<u8>) {
            let mut value = build_index(24, &[(1, 2, 3, 4), (5, 6, 7, 8)]).encode().into_bytes();
            let offset = offset.index(value.len());
            value.splice(offset..=offset, replacement);
            if let Err(error) = QueueValue::decode(&value, &"key") {
                prop_assert_eq!(error.kind(), ErrorKind::Config);
            }
        }
    }
}
