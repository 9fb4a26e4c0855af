//! The backend's operations.
//!
//! A write operation loads a queue, modifies it in memory, saves it, and retries after a CAS
//! conflict. A holder can lose at most one such conflict: to the claim that creates the queue
//! index, or to a write that extends the index.

mod acquire;
mod executor;
mod inspect;
mod pipeline;
mod queue;
mod release;
mod renew;

pub(crate) use self::{
    acquire::acquire_claims,
    executor::Executor,
    inspect::{check_readiness, fetch_cautions, inspect_queue, poll_claims},
    release::release_claims,
    renew::renew_claims,
};
