//! An in-memory copy of one queue, and the modifications to it. This module does no I/O.

use std::time::Duration;

use leasehold_core::{
    Error, Result,
    backend::{
        Claim, ClaimId, Place, Standing,
        line::{Entry, count_holders},
    },
};

use crate::{
    error::build_unavailable_error,
    layout::{IndexEntry, QueueIndex, UNASSIGNED_TICKET, compute_padded_ttl},
    operations::pipeline::Pipeline,
};

/// A queue as it was loaded, without the claims whose leases were missing, and with the
/// modifications made since.
pub(crate) struct QueueSnapshot<'a> {
    pub(super) pipeline: &'a Pipeline<'a>,
    pub(super) key: &'a str,
    pub(super) stored_item: QueueItem,
    pub(super) slots: Vec<Slot>,
    /// The entries of the claims that were released since the load.
    pub(super) released_entries: Vec<IndexEntry>,
    /// True if the stored index has an entry whose lease is missing or has a higher limit.
    pub(super) is_index_stale: bool,
}

/// The item at the queue key when the snapshot was loaded.
#[derive(Clone, Copy)]
pub(super) enum QueueItem {
    Missing,
    SingleLease { cas: u64 },
    Index { cas: u64, ttl: u32, min_ttl: u32 },
}

/// One claim in a snapshot.
pub(super) struct Slot {
    pub(super) index_entry: IndexEntry,
    /// `None` if the lease was outside the scope of the load.
    pub(super) lease: Option<Lease>,
}

pub(super) struct Lease {
    pub(super) entry: Entry,
    /// The remaining ttl of the item in seconds, or the ttl to write if the lease is unsaved.
    pub(super) ttl: u32,
    pub(super) state: LeaseState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LeaseState {
    /// The lease's item does not exist yet.
    New,
    Saved {
        cas: u64,
    },
    Modified {
        cas: u64,
    },
}

impl Lease {
    fn set_expiry(&mut self, duration: Duration, ttl: u32) {
        (self.entry.ends, self.ttl) = (duration, ttl);
        if let LeaseState::Saved { cas } = self.state {
            self.state = LeaseState::Modified { cas };
        }
    }
}

impl<'a> QueueSnapshot<'a> {
    /// Creates a snapshot that assumes an empty queue. If `key` exists, saving it is a conflict.
    pub(crate) fn new(pipeline: &'a Pipeline<'a>, key: &'a str) -> Self {
        Self {
            pipeline,
            key,
            stored_item: QueueItem::Missing,
            slots: Vec::new(),
            released_entries: Vec::new(),
            is_index_stale: false,
        }
    }

    /// Implements `Backend::acquire` on the snapshot.
    pub(crate) fn acquire_claim(&mut self, claim: &Claim) -> Result<()> {
        if self.find_position(claim.id).is_some() {
            self.renew_claim(claim);
            return Ok(());
        }
        let shares = self.slots.iter().map(|slot| slot.index_entry.share);
        if !claim.waits && count_holders(shares.chain([claim.share])) <= self.slots.len() {
            return Ok(());
        }
        // The size is checked here because memcached may delete the index on an oversized write.
        if self.slots.len() >= QueueIndex::compute_capacity(self.pipeline.incarnation.max_item_size)
        {
            let cause = format_args!(
                "the queue of {:?} is full with {} claims: increase the item size limit with -I",
                claim.name,
                self.slots.len()
            );
            return Err(build_unavailable_error(self.pipeline.endpoint, cause));
        }
        let entry = Entry {
            id: claim.id,
            ticket: UNASSIGNED_TICKET,
            share: claim.share,
            label: claim.label.clone(),
            ends: claim.lease,
            lingering: false,
        };
        self.slots.push(Slot {
            index_entry: IndexEntry::new(claim.id, claim.share),
            lease: Some(Lease {
                entry,
                ttl: compute_padded_ttl(claim.lease),
                state: LeaseState::New,
            }),
        });
        Ok(())
    }

    /// Implements `Backend::renew` on the snapshot.
    pub(crate) fn renew_claim(&mut self, claim: &Claim) {
        if let Some(position) = self.find_position(claim.id)
            && let Slot {
                index_entry,
                lease: Some(lease),
            } = &mut self.slots[position]
            && !lease.entry.lingering
        {
            lease.set_expiry(claim.lease, lease.ttl.max(compute_padded_ttl(claim.lease)));
            if claim.share.limit > index_entry.share.limit {
                index_entry.share.limit = claim.share.limit;
                lease.entry.share = index_entry.share;
                self.is_index_stale = true;
            }
        }
    }

    /// Implements `Backend::release` on the snapshot.
    pub(crate) fn release_claim(&mut self, id: ClaimId, linger: Duration) -> bool {
        let Some(position) = self.find_position(id) else {
            return false;
        };
        if linger.is_zero() {
            let slot = self.slots.remove(position);
            self.released_entries.push(slot.index_entry);
            self.is_index_stale = true;
        } else if let Some(lease) = &mut self.slots[position].lease {
            lease.set_expiry(linger, compute_padded_ttl(linger));
            lease.entry.lingering = true;
        }
        true
    }

    /// Returns the status of each claim. All `claims` must be in the scope of the load, and the
    /// snapshot must have no unsaved modifications.
    pub(crate) fn compute_statuses(&self, claims: &[&Claim]) -> Result<Vec<Standing>> {
        let holder_count = self.count_holders();
        let next_expiry = (self.slots[..holder_count].iter())
            .filter_map(|slot| Some(Duration::from_secs(slot.lease.as_ref()?.ttl.into())))
            .min();
        let compute_status = |claim: &&Claim| {
            let Some(position) = self.find_position(claim.id) else {
                return Ok(Standing::Absent);
            };
            match self.slots[position]
                .lease
                .as_ref()
                .map(|lease| &lease.entry)
            {
                None
                | Some(Entry {
                    lingering: true, ..
                }) => Ok(Standing::Absent),
                Some(entry) if position < holder_count => self.grant_ticket(entry.ticket),
                Some(_) => Ok(Standing::Waiting {
                    behind: u32::try_from(position - holder_count + 1).unwrap_or(u32::MAX),
                    look_in: next_expiry,
                }),
            }
        };
        claims.iter().map(compute_status).collect()
    }

    /// Returns the queue entries of the claims whose leases were loaded.
    pub(crate) fn into_entries(self) -> Vec<Place> {
        let convert_lease = |Lease { entry, ttl, .. }| Place {
            id: entry.id,
            ticket: Some(entry.ticket),
            share: entry.share,
            label: entry.label,
            time_left: Some(entry.ends.min(Duration::from_secs(ttl.into()))),
            lingering: entry.lingering,
        };
        let leases = self.slots.into_iter().filter_map(|slot| slot.lease);
        leases.map(convert_lease).collect()
    }

    /// Returns true if another claim can be enqueued before the snapshot is saved.
    ///
    /// A new queue must start with one claim. With several, the tickets would be assigned before
    /// the `add`, which cannot detect that a queue with higher tickets was created and deleted in
    /// between.
    pub(super) fn can_enqueue(&self) -> bool {
        !matches!(self.stored_item, QueueItem::Missing) || self.slots.is_empty()
    }

    /// Records that the lease at `position` is stored with the CAS id `cas`, and derives its ticket
    /// from `cas` if the ticket is unassigned.
    pub(super) fn mark_saved(&mut self, position: usize, cas: u64) {
        if let Some(lease) = &mut self.slots[position].lease {
            if lease.entry.ticket == UNASSIGNED_TICKET {
                lease.entry.ticket = self.pipeline.incarnation.compute_ticket(cas);
            }
            lease.state = LeaseState::Saved { cas };
        }
    }

    pub(super) fn count_holders(&self) -> usize {
        count_holders(self.slots.iter().map(|slot| slot.index_entry.share))
    }

    fn grant_ticket(&self, ticket: u64) -> Result<Standing> {
        if self.pipeline.incarnation.is_ticket_ahead_of_clock(ticket) {
            return Err(Error::config(format_args!(
                "{} has averaged more than 1,000,000 writes per second, so fencing tokens could \
                 decrease after a restart: use a dedicated server for locks",
                self.pipeline.endpoint
            )));
        }
        Ok(Standing::Held { ticket })
    }

    fn find_position(&self, id: ClaimId) -> Option<usize> {
        self.slots.iter().position(|slot| slot.index_entry.id == id)
    }
}
