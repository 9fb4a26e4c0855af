//! Loads a queue, with only the leases on which the result of the operation depends.

use std::collections::HashSet;

use leasehold_core::{
    Result,
    backend::{ClaimId, line::Entry},
};

use super::snapshot::{Lease, LeaseState, QueueItem, QueueSnapshot, Slot};
use crate::{
    connection::command::{self, Response},
    layout::{IndexEntry, MAX_TTL, QueueValue, decode_lease},
    operations::pipeline::Pipeline,
};

/// Selects the leases to load.
#[derive(Clone, Copy)]
pub(crate) enum LoadScope<'a> {
    /// The leases of the given claims.
    Leases(&'a HashSet<ClaimId>),
    /// The leases of the given claims, and the other leases that determine their statuses. The
    /// claims need not be enqueued yet.
    Statuses(&'a HashSet<ClaimId>),
    All,
}

struct Item {
    value: Vec<u8>,
    cas: u64,
    ttl: u32,
}

impl Item {
    fn from_response(response: Response) -> Option<Self> {
        // If the clock ticks during the read, the reported ttl may be zero or may wrap around.
        // Writing either value back would create an item that never expires.
        let ttl = u32::try_from(response.ttl?).ok();
        Some(Self {
            value: response.value?,
            cas: response.cas?,
            ttl: ttl.filter(|ttl| (1..=MAX_TTL).contains(ttl)).unwrap_or(1),
        })
    }
}

/// Loads the queue at `key` without modifying any item.
pub(crate) async fn load_queue<'a>(
    pipeline: &'a Pipeline<'a>,
    key: &'a str,
    scope: LoadScope<'_>,
) -> Result<QueueSnapshot<'a>> {
    let mut snapshot = QueueSnapshot::new(pipeline, key);
    let mut responses = pipeline.send_commands(vec![command::build_get(key)]).await;
    let Some(item) = responses.pop().and_then(Item::from_response) else {
        return Ok(snapshot);
    };
    let Item { cas, ttl, .. } = item;
    let value = QueueValue::decode(&item.value, &pipeline.endpoint.describe_key(key))?;
    match value {
        QueueValue::SingleLease(entry) => {
            snapshot.stored_item = QueueItem::SingleLease { cas };
            let index_entry = IndexEntry::new(entry.id, entry.share);
            snapshot.slots.push(Slot {
                index_entry,
                lease: None,
            });
            attach_lease(&mut snapshot, 0, entry, &item);
        }
        QueueValue::Index(index) => {
            let min_ttl = index.min_ttl;
            snapshot.stored_item = QueueItem::Index { cas, ttl, min_ttl };
            let build_slot = |index_entry| Slot {
                index_entry,
                lease: None,
            };
            snapshot.slots = index.entries.into_iter().map(build_slot).collect();
            load_scope(&mut snapshot, scope).await?;
        }
    }
    Ok(snapshot)
}

async fn load_scope(snapshot: &mut QueueSnapshot<'_>, scope: LoadScope<'_>) -> Result<()> {
    let (LoadScope::Leases(ids) | LoadScope::Statuses(ids)) = scope else {
        return load_leases(snapshot, |_, _| true).await;
    };
    // A claim that holds according to the index also holds according to the leases, because the
    // claims ahead of it can only be removed or increase their limits.
    let holder_count = snapshot.count_holders();
    let selected_holders =
        (snapshot.slots[..holder_count].iter()).filter(|slot| ids.contains(&slot.index_entry.id));
    if matches!(scope, LoadScope::Leases(_)) || selected_holders.count() == ids.len() {
        return load_leases(snapshot, |_, id| ids.contains(&id)).await;
    }
    // If the leases of the holders and the first waiter match the index, all later claims are
    // waiting. Otherwise every lease is loaded, which removes all expired claims in one step.
    load_leases(snapshot, |position, id| {
        position <= holder_count || ids.contains(&id)
    })
    .await?;
    if snapshot.is_index_stale {
        load_leases(snapshot, |_, _| true).await?;
    }
    Ok(())
}

/// Loads the leases for which `is_selected(position, id)` is true, and removes the slots whose
/// leases are missing.
async fn load_leases(
    snapshot: &mut QueueSnapshot<'_>,
    is_selected: impl Fn(usize, ClaimId) -> bool,
) -> Result<()> {
    let pipeline = snapshot.pipeline;
    let keyspace = &pipeline.incarnation.keyspace;
    let keys: Vec<_> = (snapshot.slots.iter().enumerate())
        .filter(|(position, slot)| {
            slot.lease.is_none() && is_selected(*position, slot.index_entry.id)
        })
        .map(|(position, slot)| (position, keyspace.build_lease_key(&slot.index_entry)))
        .collect();
    let commands = keys
        .iter()
        .map(|(_, key)| command::build_get(key))
        .collect();
    let responses = pipeline.send_commands(commands).await;
    let mut expired_ids = HashSet::new();
    for ((position, key), response) in keys.into_iter().zip(responses) {
        let IndexEntry { id, share, .. } = &mut snapshot.slots[position].index_entry;
        let Some(item) = Item::from_response(response) else {
            expired_ids.insert(*id);
            continue;
        };
        let mut entry = decode_lease(&item.value, &pipeline.endpoint.describe_key(&key))?;
        // A downgrade writes both the lease and the index, and only one write may have succeeded.
        snapshot.is_index_stale |= share.limit < entry.share.limit;
        share.limit = share.limit.max(entry.share.limit);
        entry.share = *share;
        attach_lease(snapshot, position, entry, &item);
    }
    if !expired_ids.is_empty() {
        (snapshot.slots).retain(|slot| !expired_ids.contains(&slot.index_entry.id));
        snapshot.is_index_stale = true;
    }
    Ok(())
}

/// Sets the lease of the slot at `position` to `entry`, which was decoded from `item`.
fn attach_lease(snapshot: &mut QueueSnapshot<'_>, position: usize, entry: Entry, item: &Item) {
    let (ttl, state) = (item.ttl, LeaseState::New);
    snapshot.slots[position].lease = Some(Lease { entry, ttl, state });
    snapshot.mark_saved(position, item.cas);
}
