//! The read-modify-write cycle on the queue of one name.

mod load;
mod save;
mod snapshot;
mod update;

pub(super) use self::{
    load::{LoadScope, load_queue},
    save::{SaveOutcome, delete_queue, save_queue},
    snapshot::QueueSnapshot,
    update::update_leases,
};
