//! The status of one claim on one node, and its parser.

use std::time::Duration;

use leasehold_core::backend::{ClaimId, Share};
use redis::{FromRedisValue, Value};

use crate::layout::response::{parse_number, parse_ticket};

/// The status of a claim in one node's queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum NodeStatus {
    Absent,
    /// The claim satisfies the admission rule in this node's queue.
    Admitted {
        ticket: u64,
        predecessors: Vec<Predecessor>,
    },
    /// The claim does not satisfy the admission rule in this node's queue.
    Blocked {
        ticket: u64,
        /// The claim's 1-based position among the waiters.
        position: u32,
        poll_delay: Duration,
        /// The ticket of a claim that holds on this node.
        holder_ticket: u64,
    },
}

impl NodeStatus {
    /// Parses the result of `get_node_status` in `redlock.lua`.
    pub(super) fn from_value(value: Value) -> Option<Self> {
        Some(match (&value, value.as_sequence()) {
            (Value::Int(0), _) => Self::Absent,
            (_, Some([ticket, Value::Array(rows)])) => Self::Admitted {
                ticket: parse_ticket(ticket)?,
                predecessors: (rows.iter().map(Predecessor::from_row)).collect::<Option<_>>()?,
            },
            (_, Some([ticket, position, poll_delay_ms, holder_ticket])) => Self::Blocked {
                ticket: parse_ticket(ticket)?,
                position: parse_number(position)?.try_into().ok()?,
                poll_delay: Duration::from_millis(parse_number(poll_delay_ms)?),
                holder_ticket: parse_number(holder_ticket)?,
            },
            (ticket, _) => Self::Admitted {
                ticket: parse_ticket(ticket)?,
                predecessors: Vec::new(),
            },
        })
    }

    pub(super) fn ticket(&self) -> Option<u64> {
        match self {
            Self::Absent => None,
            Self::Admitted { ticket, .. } | Self::Blocked { ticket, .. } => Some(*ticket),
        }
    }
}

/// A claim that precedes another in a queue. If `id` is `None`, it is the sum of several claims.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Predecessor {
    pub(super) id: Option<ClaimId>,
    pub(super) share: Share,
}

impl Predecessor {
    fn from_row(row: &Value) -> Option<Self> {
        let (id, permits, limit) = <(String, u32, u32)>::from_redis_value_ref(row).ok()?;
        Some(Self {
            id: id.parse().ok(),
            share: Share { permits, limit },
        })
    }
}
