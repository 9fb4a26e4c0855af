//! The time constants and mutations of the simulation. All simulated times are in microseconds.

/// The grace period, which is also the ttl.
pub(super) const GRACE_PERIOD: u64 = 100_000;
pub(super) const TICKET_WINDOW: u64 = GRACE_PERIOD / 2;

/// Disables one rule of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mutation {
    /// A claim holds if each queue of a quorum admits it, even if their union does not.
    SkipUnion,
    /// A node that stores the claim at a lower ticket counts without being raised.
    SkipSecondRound,
    /// A node that stores the claim at a higher ticket counts.
    CountHigherTickets,
    /// Raising a claim's ticket does not raise the node's counter.
    SkipCounterUpdate,
    /// A renewal lowers a higher stored ticket to the final ticket.
    LowerTickets,
    /// A renewal creates the claim on a node that does not store it.
    CopyClaims,
    /// Nodes issue tickets without an issuer id, and raise claims to tickets that were issued before.
    AllowDuplicateTickets,
    /// A node accepts tickets below the ticket window.
    SkipLowerBound,
    /// A node accepts tickets above the ticket window.
    SkipUpperBound,
    /// A counter expires while lower tickets are still within the ticket window.
    ExpireCounterEarly,
    /// A restarted node accepts requests immediately.
    SkipGracePeriod,
}
