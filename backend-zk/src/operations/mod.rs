//! The implementations of the `Backend` methods, and the client state that they share.

mod acquire;
mod guarantees;
mod inspect;
mod lifecycle;
mod maintenance;
mod registry;
mod release;
mod renew;
mod state;

pub(crate) use self::{
    acquire::acquire_claims,
    guarantees::{build_guarantees, collect_cautions},
    inspect::{inspect_queue, list_queues},
    lifecycle::{check_writable, close_client, start_client},
    release::release_claims,
    renew::renew_claims,
    state::ClientState,
};
