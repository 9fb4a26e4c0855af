//! The lock operations on one primary or one cluster, implemented once for every transport.

mod acquire;
mod guarantees;
mod inspect;
mod release;
mod renew;
mod store;

pub(crate) use self::{
    guarantees::{apply_settings, build_cautions, build_guarantees},
    inspect::build_page,
    store::{MAX_BATCH_SIZE, QueueStore},
};
