//! The grant rule, and the queue of one lock name as an in-memory value.
//!
//! ```text
//! a claim is granted  <=>  sum(permits) <= min(limit), over itself and the live claims ahead of it
//! ```
//!
//! FIFO order, writer preference and mixed limits all follow from this rule. This module performs
//! no I/O and reads no clock: `now` is always the store's time, relative to any fixed epoch.

mod codec;
#[cfg(test)]
mod tests;

use std::time::Duration;

use super::{
    claim::{Claim, ClaimId, Share},
    label::Label,
    response::{Place, Standing},
};

/// Returns the number of granted claims, given the `shares` of the live claims in queue order.
///
/// The granted claims are always a prefix of the queue, because the permit sum never decreases and
/// the minimum limit never increases.
pub fn count_holders(shares: impl IntoIterator<Item = Share>) -> usize {
    let (mut permit_sum, mut min_limit) = (0, u64::MAX);
    let is_granted = |share: &Share| {
        permit_sum += u64::from(share.permits);
        min_limit = min_limit.min(share.limit.into());
        permit_sum <= min_limit
    };
    shares.into_iter().take_while(is_granted).count()
}

/// Truncates `entries`, a complete queue, to its granted entries.
pub fn retain_holders(mut entries: Vec<Place>) -> Vec<Place> {
    entries.truncate(count_holders(entries.iter().map(|entry| entry.share)));
    entries
}

/// A queue entry: the stored form of a claim.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The claim's id.
    pub id: ClaimId,
    /// The ticket assigned when the claim was enqueued.
    pub ticket: u64,
    /// The requested permits and the permit limit.
    pub share: Share,
    /// The process that created the claim.
    pub label: Label,
    /// The expiry time of the lease or linger, on the store's clock.
    pub ends: Duration,
    /// True if the claim was released with a non-zero linger.
    pub lingering: bool,
}

/// The queue of one lock name, for a backend that updates it by read-modify-write.
///
/// Call [`expire`](Self::expire) first: the other methods assume that no entry has expired.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Line {
    /// The queue entries, in ticket order.
    pub entries: Vec<Entry>,
}

impl Line {
    /// Removes the entries that expire at or before `now`.
    pub fn expire(&mut self, now: Duration) {
        self.entries.retain(|entry| now < entry.ends);
    }

    /// Applies [`Backend::acquire`](super::Backend::acquire). Calls `allocate_ticket` only if
    /// `claim` is enqueued.
    pub fn acquire(
        &mut self,
        claim: &Claim,
        now: Duration,
        allocate_ticket: impl FnOnce() -> u64,
    ) -> Standing {
        if self.find_index(claim.id).is_some() {
            return self.renew(claim, now);
        }
        if !claim.waits
            && count_holders(self.iter_shares().chain([claim.share])) <= self.entries.len()
        {
            return Standing::Absent;
        }
        self.entries.push(Entry {
            id: claim.id,
            ticket: allocate_ticket(),
            share: claim.share,
            label: claim.label.clone(),
            ends: now + claim.lease,
            lingering: false,
        });
        self.standing(claim.id, now)
    }

    /// Applies [`Backend::renew`](super::Backend::renew).
    pub fn renew(&mut self, claim: &Claim, now: Duration) -> Standing {
        let is_renewable = |entry: &&mut Entry| entry.id == claim.id && !entry.lingering;
        if let Some(entry) = self.entries.iter_mut().find(is_renewable) {
            entry.ends = entry.ends.max(now + claim.lease);
            entry.share.limit = entry.share.limit.max(claim.share.limit);
        }
        self.standing(claim.id, now)
    }

    /// Applies [`Backend::release`](super::Backend::release).
    pub fn release(&mut self, id: ClaimId, linger: Duration, now: Duration) -> bool {
        let Some(index) = self.find_index(id) else {
            return false;
        };
        if linger.is_zero() {
            self.entries.remove(index);
        } else {
            self.entries[index].ends = now + linger;
            self.entries[index].lingering = true;
        }
        true
    }

    /// Returns the status of the claim `id`. A lingering claim is `Absent`, because its client has
    /// already released it.
    pub fn standing(&self, id: ClaimId, now: Duration) -> Standing {
        let Some(index) = self
            .find_index(id)
            .filter(|&index| !self.entries[index].lingering)
        else {
            return Standing::Absent;
        };
        let Some(waiters_ahead) = index.checked_sub(count_holders(self.iter_shares())) else {
            return Standing::Held {
                ticket: self.entries[index].ticket,
            };
        };
        let earliest_expiry = self.entries[..index].iter().map(|entry| entry.ends).min();
        Standing::Waiting {
            behind: u32::try_from(waiters_ahead + 1).unwrap_or(u32::MAX),
            look_in: earliest_expiry.map(|expiry| expiry.saturating_sub(now)),
        }
    }

    /// Returns the granted entries. After an update, the backend notifies the clients of the
    /// entries that are new in this slice.
    pub fn holding(&self) -> &[Entry] {
        &self.entries[..count_holders(self.iter_shares())]
    }

    /// Returns the latest expiry time of any entry, or `None` if the queue is empty.
    pub fn ends(&self) -> Option<Duration> {
        self.entries.iter().map(|entry| entry.ends).max()
    }

    /// Builds the response to [`Backend::inspect`](super::Backend::inspect).
    pub fn places(&self, now: Duration) -> Vec<Place> {
        let describe_entry = |entry: &Entry| Place {
            id: entry.id,
            ticket: Some(entry.ticket),
            share: entry.share,
            label: entry.label.clone(),
            time_left: Some(entry.ends.saturating_sub(now)),
            lingering: entry.lingering,
        };
        self.entries.iter().map(describe_entry).collect()
    }

    fn find_index(&self, id: ClaimId) -> Option<usize> {
        self.entries.iter().position(|entry| entry.id == id)
    }

    fn iter_shares(&self) -> impl Iterator<Item = Share> {
        self.entries.iter().map(|entry| entry.share)
    }
}
