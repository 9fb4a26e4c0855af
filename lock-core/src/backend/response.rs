//! The responses of a backend.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    claim::{ClaimId, Share},
    label::Label,
};
use crate::name::Name;

/// Every ticket is below this, which leaves eight more bits for a token in a signed 64-bit column.
pub const TICKET_LIMIT: u64 = 1 << 55;

/// The status of a claim in its queue.
///
/// A claim that holds keeps holding, with the same ticket, until it is released or expires. The
/// engine treats any other status for it as the loss of the hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// The claim holds the lock.
    Held {
        /// Greater than every earlier ticket of the name, and below [`TICKET_LIMIT`].
        ticket: u64,
    },
    /// The claim is queued behind conflicting claims.
    Waiting {
        /// The approximate number of claims that must be removed before this one holds; at least
        /// 1. It sets the poll interval.
        behind: u32,
        /// The time until the first lease ahead expires, at which the engine polls again.
        look_in: Option<Duration>,
    },
    /// The claim is not in the queue.
    Absent,
}

/// The response to a request for one claim. Create it with `status.into()`.
///
/// It carries everything on which safety depends, so a wrapper that forwards only the required
/// methods of [`Backend`](super::Backend) is safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The status of the claim.
    pub standing: Standing,
    /// The start of the lease, if it is earlier than the request.
    pub counts_from: Option<Instant>,
    /// The longest lease that is safe on this store, if that can be less than
    /// [`Claim::lease`](super::Claim::lease): a session timeout or a grace period.
    pub max_lease: Option<Duration>,
    /// The backend's [`Settings::token_offset`](crate::Settings::token_offset).
    pub token_offset: u64,
}

impl From<Standing> for Answer {
    fn from(status: Standing) -> Self {
        Self {
            standing: status,
            counts_from: None,
            max_lease: None,
            token_offset: 0,
        }
    }
}

/// A queue entry: one unexpired claim, as [`inspect`](super::Backend::inspect) returns it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// The claim's id.
    pub id: ClaimId,
    /// The claim's ticket. `None` for another library's lock.
    pub ticket: Option<u64>,
    /// The claim's permits and limit.
    pub share: Share,
    /// The process that created the claim, and its label text.
    pub label: Label,
    /// The remaining lease or linger, if the store reports it.
    pub time_left: Option<Duration>,
    /// True if the claim was released with a linger.
    pub lingering: bool,
}

/// One page of a [`list`](super::Backend::list).
#[derive(Clone, Debug, Default)]
pub struct Page {
    /// Each name with its unexpired claims in queue order. The engine skips empty queues.
    pub lines: Vec<(Name, Vec<Place>)>,
    /// The cursor of the next page, or `None` on the last page.
    pub next: Option<String>,
}
