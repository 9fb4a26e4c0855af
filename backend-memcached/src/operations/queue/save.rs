//! Writes the modifications of a snapshot to the server.
//!
//! # Ticket monotonicity
//!
//! The server assigns the next CAS id to every write, and a claim's ticket is derived from the id
//! with which its lease was first stored. That id is at most the id of the latest write to the queue
//! key, because a claim is enqueued in one of two ways:
//!
//! - By an `add` of the queue key. The ticket is derived from the id of that write.
//! - By reading the queue key at id `r`, adding a lease, and swapping the queue key if its id is
//!   still `r`. The lease's id is between `r` and the id of the swap, and no other claim was
//!   enqueued in that interval.

use leasehold_core::backend::Timestamp;

use super::snapshot::{Lease, LeaseState, QueueItem, QueueSnapshot, Slot};
use crate::{
    connection::command::{self, Command, get_written_cas},
    layout::{MAX_TTL, QueueIndex, compute_padded_ttl, encode_lease},
    operations::pipeline::Pipeline,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SaveOutcome {
    Complete,
    /// The modifications took effect, but the index still has stale entries.
    StaleIndex,
    /// Another client wrote first. Some modifications may have taken effect, and all are idempotent.
    Conflict,
}

pub(crate) async fn save_queue(snapshot: &mut QueueSnapshot<'_>) -> SaveOutcome {
    match (snapshot.stored_item, snapshot.slots.len()) {
        (QueueItem::Missing, 0) => SaveOutcome::Complete,
        (QueueItem::SingleLease { cas }, 0) => {
            match delete_queue(snapshot.pipeline, snapshot.key, cas).await {
                true => SaveOutcome::Complete,
                false => SaveOutcome::Conflict,
            }
        }
        (QueueItem::Missing, _) | (QueueItem::SingleLease { .. }, 1) => {
            save_single_lease(snapshot).await
        }
        (QueueItem::SingleLease { cas }, _) => create_index(snapshot, cas).await,
        (QueueItem::Index { cas, ttl, min_ttl }, _) => {
            save_index(snapshot, cas, ttl, min_ttl).await
        }
    }
}

/// Deletes the item at `key` if its CAS id equals `cas`. Returns true if the item was deleted.
pub(crate) async fn delete_queue(pipeline: &Pipeline<'_>, key: &str, cas: u64) -> bool {
    let delete = command::build_conditional_delete(key, cas);
    pipeline.send_write(delete).await.is_some()
}

async fn save_single_lease(snapshot: &mut QueueSnapshot<'_>) -> SaveOutcome {
    let pipeline = snapshot.pipeline;
    if let Slot {
        index_entry,
        lease: Some(lease),
    } = &snapshot.slots[0]
        && let Some(write) = build_lease_write(lease, snapshot.key)
    {
        let Some(cas) = pipeline.send_write(write).await else {
            return SaveOutcome::Conflict;
        };
        if !lease.entry.lingering {
            let mut cache = pipeline.incarnation.claim_cache.lock();
            cache.record_single_lease(index_entry.id, cas, lease.entry.ends, Timestamp::now());
        }
        snapshot.mark_saved(0, cas);
    }
    SaveOutcome::Complete
}

/// Copies the single lease to a separate item, and replaces it with an index if the CAS id of the
/// queue key still equals `cas`.
async fn create_index(snapshot: &mut QueueSnapshot<'_>, cas: u64) -> SaveOutcome {
    let pipeline = snapshot.pipeline;
    let Slot {
        index_entry,
        lease: Some(lease),
    } = &mut snapshot.slots[0]
    else {
        return SaveOutcome::Conflict;
    };
    let copy_key = pipeline.incarnation.keyspace.build_lease_key(index_entry);
    lease.state = LeaseState::New;
    let add_copy = command::build_add(&copy_key, encode_lease(lease.entry.clone()), lease.ttl);
    // The copy needs a separate round trip. If it failed and the swap succeeded, the holder's lease
    // would appear to have expired.
    let Some(copy_cas) = pipeline.send_write(add_copy).await else {
        return SaveOutcome::Conflict;
    };
    let (ttl, min_ttl) = compute_index_ttls(snapshot, 0);
    snapshot.mark_saved(0, copy_cas);
    let outcome = save_index(snapshot, cas, ttl, min_ttl).await;
    if outcome == SaveOutcome::Conflict {
        pipeline.send_write(command::build_delete(&copy_key)).await;
    }
    outcome
}

/// Writes the unsaved leases and, if necessary, the index. `cas`, `ttl` and `min_ttl` are the
/// values of the stored index.
async fn save_index(
    snapshot: &mut QueueSnapshot<'_>,
    cas: u64,
    ttl: u32,
    min_ttl: u32,
) -> SaveOutcome {
    let pipeline = snapshot.pipeline;
    let keyspace = &pipeline.incarnation.keyspace;
    let mut commands = Vec::new();
    let mut written_positions = Vec::new();
    let mut rollback_commands = Vec::new();
    for (position, Slot { index_entry, lease }) in snapshot.slots.iter().enumerate() {
        let Some(lease) = lease else { continue };
        let lease_key = keyspace.build_lease_key(index_entry);
        if let Some(write) = build_lease_write(lease, &lease_key) {
            commands.push(write);
            written_positions.push(position);
        }
        if lease.state == LeaseState::New {
            rollback_commands.push(command::build_delete(&lease_key));
        }
    }
    // Deleting a lease releases its claim, even if the index write fails.
    for entry in &snapshot.released_entries {
        commands.push(command::build_delete(&keyspace.build_lease_key(entry)));
    }

    let (required_ttl, min_ttl) = compute_index_ttls(snapshot, min_ttl);
    let must_swap = !rollback_commands.is_empty() || ttl < required_ttl;
    let should_swap = must_swap || snapshot.is_index_stale;
    if snapshot.slots.is_empty() {
        commands.push(command::build_conditional_delete(snapshot.key, cas));
    } else if should_swap {
        let entries = snapshot.slots.iter().map(|slot| slot.index_entry).collect();
        let value = QueueIndex { min_ttl, entries }.encode();
        let new_ttl = ttl.max(required_ttl).max(min_ttl);
        commands.push(command::build_swap(snapshot.key, value, new_ttl, cas));
    }

    let responses = pipeline.send_commands(commands).await;
    let is_index_current = !should_swap || responses.last().and_then(get_written_cas).is_some();
    if must_swap && !is_index_current {
        pipeline.send_commands(rollback_commands).await;
        return SaveOutcome::Conflict;
    }
    for (position, response) in written_positions.into_iter().zip(&responses) {
        match get_written_cas(response) {
            Some(cas) => snapshot.mark_saved(position, cas),
            None => return SaveOutcome::Conflict,
        }
    }
    match is_index_current {
        true => SaveOutcome::Complete,
        false => SaveOutcome::StaleIndex,
    }
}

/// Builds the command that stores `lease` at `key`, or returns `None` if the lease is saved.
fn build_lease_write(lease: &Lease, key: &str) -> Option<Command> {
    let encode_value = || encode_lease(lease.entry.clone());
    match lease.state {
        LeaseState::New => Some(command::build_add(key, encode_value(), lease.ttl)),
        LeaseState::Modified { cas } => {
            Some(command::build_swap(key, encode_value(), lease.ttl, cas))
        }
        LeaseState::Saved { .. } => None,
    }
}

/// Returns the ttl that the index requires to outlive the unsaved leases, and the new value of
/// [`QueueIndex::min_ttl`].
fn compute_index_ttls(snapshot: &QueueSnapshot<'_>, mut min_ttl: u32) -> (u32, u32) {
    let mut required_ttl = 0;
    let leases = snapshot.slots.iter().filter_map(|slot| slot.lease.as_ref());
    for lease in leases.filter(|lease| !matches!(lease.state, LeaseState::Saved { .. })) {
        required_ttl = required_ttl.max(lease.ttl);
        if !lease.entry.lingering {
            min_ttl = min_ttl.max(2 * compute_padded_ttl(lease.entry.ends));
        }
    }
    (required_ttl, min_ttl.min(MAX_TTL))
}
