//! The trait that a store implements, and the helpers that backends share.
//!
//! Each name has a FIFO queue of [`Claim`]s. An enqueued claim gets a ticket that is greater than
//! every earlier ticket of that name, and [one rule](line::count_holders) decides which claims
//! hold. A backend only stores queues. Guards, deadlines, retries and the lock primitives are
//! implemented once, on top of it.

mod batch;
mod claim;
pub mod errors;
pub mod grace;
mod guarantees;
mod interface;
mod label;
pub mod line;
mod notifier;
mod pointers;
mod response;
pub mod runtime;
mod url;

pub use async_trait::async_trait;

pub(crate) use self::notifier::{Notification, NotificationSink};
pub use self::{
    batch::{group_by_key, only, restore_order},
    claim::{Claim, ClaimId, Release, Share},
    guarantees::{Caution, Guarantees},
    interface::Backend,
    label::Label,
    notifier::{WakeUps, Waking},
    response::{Answer, Page, Place, Standing, TICKET_LIMIT},
    runtime::Scheduling,
    url::StoreUrl,
};
pub use crate::{clock::Timestamp, delegate_to_batch_methods};
