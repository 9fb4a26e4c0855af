//! The names of claim nodes. A name encodes the claim's permits and limit, so one listing of a
//! queue's children determines its holders.
//!
//! ```text
//! lh1-ID-PERMITS-LIMIT-lock-SEQUENCE                  as enqueued; ephemeral
//! lh1-ID-PERMITS-LIMIT-TICKET-lock-SEQUENCE           after a downgrade; ephemeral
//! lh1-ID-PERMITS-LIMIT-TICKET-EXPIRY-lock-SEQUENCE    lingering until EXPIRY (server milliseconds)
//! ANYTHING-lock-SEQUENCE                              Curator's mutex
//! ```
//!
//! Curator sorts children by the text after the last `lock-`, so it orders all four forms correctly.

use std::time::Duration;

use leasehold_core::backend::{ClaimId, Share, TICKET_LIMIT};
use sha2::{Digest, Sha256};

use super::LAYOUT_VERSION;

const VERSION_PREFIX: &str = "lh";
const SEQUENCE_PREFIX: &str = "lock-";

/// The maximum length in bytes of the name of an ephemeral claim node that Leasehold creates.
pub(crate) const MAX_EPHEMERAL_NAME_LEN: usize = 93;

/// The parsed name of a child of a queue node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ClaimNode {
    pub(crate) name: String,
    pub(crate) id: ClaimId,
    pub(crate) share: Share,
    pub(crate) sequence_number: i32,
    pub(crate) kind: NodeKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NodeKind {
    /// The node that `acquire` created. Its ticket is its creation zxid.
    Original,
    Downgraded {
        ticket: u64,
    },
    Lingering {
        ticket: u64,
        expires_at: Duration,
    },
    Curator,
}

/// The reason that a node name cannot be parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ParseError<'a> {
    ForeignNode,
    UnsupportedVersion(&'a str),
}

impl ClaimNode {
    /// Builds the name for a sequential create. The server appends the sequence number.
    pub(crate) fn build_name_prefix(id: ClaimId, share: Share) -> String {
        format_name_prefix(id, share, "")
    }

    /// Builds the name of a node that replaces this one and keeps its sequence number.
    pub(crate) fn build_replacement_name(
        &self,
        share: Share,
        ticket: u64,
        linger_expiry: Option<Duration>,
    ) -> String {
        let extra_fields = match linger_expiry {
            Some(expiry) => format!("{ticket}-{}-", expiry.as_nanos().div_ceil(1_000_000)),
            None => format!("{ticket}-"),
        };
        let prefix = format_name_prefix(self.id, share, &extra_fields);
        format!("{prefix}{:010}", self.sequence_number)
    }

    pub(crate) fn parse_name(name: &str) -> Result<Self, ParseError<'_>> {
        let (first_field, _) = name.split_once('-').ok_or(ParseError::ForeignNode)?;
        let version = first_field.strip_prefix(VERSION_PREFIX);
        match version.filter(|version| version.parse::<u32>().is_ok()) {
            Some(LAYOUT_VERSION) => Self::parse_leasehold_name(name).ok_or(ParseError::ForeignNode),
            Some(version) => Err(ParseError::UnsupportedVersion(version)),
            None => Self::parse_curator_name(name).ok_or(ParseError::ForeignNode),
        }
    }

    fn parse_leasehold_name(name: &str) -> Option<Self> {
        let (fields, sequence_number) = name.rsplit_once(SEQUENCE_PREFIX)?;
        let mut fields = fields.split_terminator('-').skip(1);
        let id = fields.next()?.parse().ok()?;
        let share = Share {
            permits: fields.next()?.parse().ok()?,
            limit: fields.next()?.parse().ok()?,
        };
        let extra_fields: Option<Vec<u64>> = fields.map(|field| field.parse().ok()).collect();
        let kind = match extra_fields?[..] {
            [] => NodeKind::Original,
            [ticket @ ..TICKET_LIMIT] => NodeKind::Downgraded { ticket },
            [ticket @ ..TICKET_LIMIT, expiry_millis] => NodeKind::Lingering {
                ticket,
                expires_at: Duration::from_millis(expiry_millis),
            },
            _ => return None,
        };
        Some(Self {
            name: name.to_owned(),
            id,
            share,
            sequence_number: sequence_number.parse().ok()?,
            kind,
        })
    }

    fn parse_curator_name(name: &str) -> Option<Self> {
        let (_, sequence_number) = name.rsplit_once(SEQUENCE_PREFIX)?;
        // The id is derived from `name` so that `force_release` can address the node by claim id.
        let id = u128::from_be_bytes(*Sha256::digest(name).first_chunk()?);
        Some(Self {
            name: name.to_owned(),
            id: ClaimId(id),
            share: Share::EXCLUSIVE,
            sequence_number: sequence_number.parse().ok()?,
            kind: NodeKind::Curator,
        })
    }

    /// Returns the ticket in the node's name, or `creation_zxid` if the name contains none.
    pub(crate) fn resolve_ticket(&self, creation_zxid: u64) -> u64 {
        match self.kind {
            NodeKind::Downgraded { ticket } | NodeKind::Lingering { ticket, .. } => ticket,
            NodeKind::Original | NodeKind::Curator => creation_zxid,
        }
    }

    /// Returns the server time at which the linger expires, or `None` if the node is not lingering.
    pub(crate) fn linger_expiry(&self) -> Option<Duration> {
        match self.kind {
            NodeKind::Lingering { expires_at, .. } => Some(expires_at),
            _ => None,
        }
    }

    pub(crate) fn is_lingering(&self) -> bool {
        self.linger_expiry().is_some()
    }
}

fn format_name_prefix(id: ClaimId, Share { permits, limit }: Share, extra_fields: &str) -> String {
    format!(
        "{VERSION_PREFIX}{LAYOUT_VERSION}-{id}-{permits}-{limit}-{extra_fields}{SEQUENCE_PREFIX}"
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::layout::tests::build_seeded_config;

    #[test]
    fn version_1_name_is_parsed() {
        let name = "lh1-000000000000000000000000000000ff-2-10-77-1500-lock-0000000003";
        let node = ClaimNode::parse_name(name).unwrap();
        assert_eq!((node.id, node.sequence_number), (ClaimId(255), 3));
        assert_eq!((node.share.permits, node.share.limit), (2, 10));
        assert_eq!(node.resolve_ticket(900), 77);
        assert_eq!(node.linger_expiry(), Some(Duration::from_millis(1500)));
    }

    #[test]
    fn newer_version_is_not_parsed_as_a_curator_node() {
        let result = ClaimNode::parse_name("lh2-whatever-lock-0000000001");
        assert_eq!(result, Err(ParseError::UnsupportedVersion("2")));
        assert_eq!(
            ClaimNode::parse_name("config"),
            Err(ParseError::ForeignNode)
        );
    }

    #[test]
    fn longest_ephemeral_name_has_the_declared_length() {
        let share = Share {
            permits: u32::MAX,
            limit: u32::MAX,
        };
        let prefix = ClaimNode::build_name_prefix(ClaimId(0), share);
        let original = ClaimNode::parse_name(&format!("{prefix}{}", i32::MIN)).unwrap();
        let longest_name = original.build_replacement_name(share, TICKET_LIMIT - 1, None);
        assert_eq!(longest_name.len(), MAX_EPHEMERAL_NAME_LEN);
    }

    proptest! {
        #![proptest_config(build_seeded_config())]

        #[test]
        fn replacement_keeps_the_sequence_number_and_ticket(
            (id, permits, limit, sequence_number) in any::<(u128, u32, u32, i32)>(),
            ticket in 0..TICKET_LIMIT,
            expiry in proptest::option::of(any::<u64>().prop_map(Duration::from_millis)),
        ) {
            let prefix = ClaimNode::build_name_prefix(ClaimId(id), Share::EXCLUSIVE);
            let original = ClaimNode::parse_name(&format!("{prefix}{sequence_number:010}")).unwrap();
            let share = Share { permits, limit };
            let replacement_name = original.build_replacement_name(share, ticket, expiry);
            let node = ClaimNode::parse_name(&replacement_name).unwrap();
            prop_assert_eq!(
                (node.id.0, node.share, node.sequence_number),
                (id, share, sequence_number)
            );
            prop_assert_eq!((node.resolve_ticket(0), node.linger_expiry()), (ticket, expiry));
        }

        #[test]
        fn parse_name_never_panics(name in "(lh[0-9]-|[0-9a-f]{32}-|[0-9]{1,21}-?|lock-|-|.){0,9}") {
            if let Ok(node) = ClaimNode::parse_name(&name) {
                prop_assert!(node.resolve_ticket(0) < TICKET_LIMIT);
            }
        }
    }
}
