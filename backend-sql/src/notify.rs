//! Computes the notifications that a write causes.

use std::fmt;

use foldhash::HashSet;
use leasehold_core::backend::{
    ClaimId, WakeUps,
    line::{self, Line},
};

/// A notification for one waiter, encoded as `ID TICKET` or `ID`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Notification {
    pub(crate) id: ClaimId,
    /// The ticket if the claim is granted. `None` makes the waiter poll.
    ticket: Option<u64>,
}

/// Returns a grant for each holder in `queue` that is not in `excluded_ids`.
///
/// If `after_linger` is true, also makes the next waiters poll, because the linger may end before
/// the lease expiry for which they have scheduled a poll.
pub(crate) fn collect_notifications(
    queue: &Line,
    excluded_ids: &HashSet<ClaimId>,
    after_linger: bool,
) -> Vec<Notification> {
    let iter_leased = || queue.entries.iter().filter(|entry| !entry.lingering);
    let holder_count = queue
        .holding()
        .iter()
        .filter(|entry| !entry.lingering)
        .count();
    let recipient_count = match after_linger {
        true => line::count_holders(iter_leased().map(|entry| entry.share)),
        false => holder_count,
    };
    (iter_leased().take(recipient_count).enumerate())
        .filter(|(_, entry)| !excluded_ids.contains(&entry.id))
        .map(|(index, entry)| Notification {
            id: entry.id,
            ticket: (index < holder_count).then_some(entry.ticket),
        })
        .collect()
}

impl Notification {
    /// Parses the output of `Display`.
    #[cfg(feature = "postgres")]
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut fields = text.splitn(2, ' ');
        Some(Self {
            id: fields.next()?.parse().ok()?,
            ticket: fields.next().map(str::parse).transpose().ok()?,
        })
    }

    pub(crate) fn deliver_to(self, notifier: &WakeUps) {
        match self.ticket {
            Some(ticket) => notifier.granted(self.id, ticket),
            None => notifier.look(self.id),
        }
    }
}

impl fmt::Display for Notification {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ticket {
            Some(ticket) => write!(formatter, "{} {ticket}", self.id),
            None => self.id.fmt(formatter),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use leasehold_core::{
        Name,
        backend::{Claim, Share},
    };

    use super::*;

    #[test]
    fn linger_makes_next_waiters_poll_and_its_expiry_grants_them() {
        let (now, lease) = (Duration::ZERO, Duration::from_secs(10));
        let mut queue = Line::default();
        let shares = [Share::EXCLUSIVE, Share::READ, Share::READ, Share::EXCLUSIVE];
        for (id, share) in (0..).zip(shares) {
            let mut claim = Claim::new(Name::new("job").unwrap(), share, lease);
            claim.id = ClaimId(id.into());
            queue.acquire(&claim, now, || id);
        }
        let build_notification = |id, ticket| Notification {
            id: ClaimId(id),
            ticket,
        };

        queue.release(ClaimId(0), lease / 2, now);
        assert_eq!(
            collect_notifications(&queue, &HashSet::default(), false),
            []
        );
        assert_eq!(
            collect_notifications(&queue, &HashSet::default(), true),
            [build_notification(1, None), build_notification(2, None)]
        );

        queue.expire(lease / 2);
        assert_eq!(
            collect_notifications(&queue, &HashSet::from_iter([ClaimId(1)]), false),
            [build_notification(2, Some(2))]
        );
    }
}
