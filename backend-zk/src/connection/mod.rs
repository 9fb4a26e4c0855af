//! Sessions, and the requests that the operations and the queue watchers share.

pub(crate) mod bulk;
mod ensemble;
mod liveness;
mod pool;
pub(crate) mod queue_reader;
mod session;

pub(crate) use self::{
    pool::SessionPool,
    session::{CommitInfo, RECONNECT_TIMEOUT, Reservation, Session, TransactionOutcome},
};
