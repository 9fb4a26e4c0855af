//! The injectable faults, with their command-line names and descriptions.

use std::fmt;

use leasehold_conformance::Fault as ServerFault;
use serde::{Serialize, Serializer};

/// A fault that a trial injects into its workers, network or servers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    None,
    HolderKilled,
    HolderFrozen,
    Partition,
    BadNetwork,
    ClockSkew,
    Server(ServerFault),
}

/// The command-line names and the help text of a fault.
pub(crate) struct FaultDescriptor {
    pub(crate) fault: Fault,
    pub(crate) name: &'static str,
    pub(crate) aliases: &'static [&'static str],
    pub(crate) summary: &'static str,
}

/// All faults, in report order.
pub(crate) const FAULTS: [FaultDescriptor; 14] = [
    FaultDescriptor {
        fault: Fault::None,
        name: "none",
        aliases: &[],
        summary: "No fault is injected.",
    },
    FaultDescriptor {
        fault: Fault::HolderKilled,
        name: "holder-killed",
        aliases: &[],
        summary: "A holder's process is killed.",
    },
    FaultDescriptor {
        fault: Fault::HolderFrozen,
        name: "holder-frozen",
        aliases: &[],
        summary: "A holder is suspended past its ttl, between its last guard check and its write.",
    },
    FaultDescriptor {
        fault: Fault::Partition,
        name: "partition",
        aliases: &[],
        summary: "A holder's network traffic is dropped for longer than its ttl.",
    },
    FaultDescriptor {
        fault: Fault::BadNetwork,
        name: "bad-network",
        aliases: &["latency", "lost-replies", "resets"],
        summary: "Every client gets added latency, dropped replies and connection resets.",
    },
    FaultDescriptor {
        fault: Fault::ClockSkew,
        name: "clock-skew",
        aliases: &["skew"],
        summary: "The clients' wall clocks are offset by hours, then restored.",
    },
    FaultDescriptor {
        fault: Fault::Server(ServerFault::Freeze),
        name: "server-frozen",
        aliases: &["freeze"],
        summary: "Every server is suspended with its connections open.",
    },
    FaultDescriptor {
        fault: Fault::Server(ServerFault::Crash),
        name: "crash",
        aliases: &["restart"],
        summary: "Every server is killed, and restarts with its data.",
    },
    FaultDescriptor {
        fault: Fault::Server(ServerFault::Wipe),
        name: "wipe",
        aliases: &[],
        summary: "Every server is killed, and restarts empty.",
    },
    FaultDescriptor {
        fault: Fault::Server(ServerFault::Rollback),
        name: "rollback",
        aliases: &[],
        summary: "Every server restarts from an old snapshot.",
    },
    FaultDescriptor {
        fault: Fault::Server(ServerFault::Flush),
        name: "flush",
        aliases: &[],
        summary: "All data is deleted from the running servers.",
    },
    FaultDescriptor {
        fault: Fault::Server(ServerFault::Failover),
        name: "failover",
        aliases: &[],
        summary: "The primary or leader is killed, and another server is promoted.",
    },
    FaultDescriptor {
        fault: Fault::Server(ServerFault::MinorityDown),
        name: "minority-down",
        aliases: &[],
        summary: "The largest number of servers that preserves the quorum is killed.",
    },
    FaultDescriptor {
        fault: Fault::Server(ServerFault::MajorityDown),
        name: "majority-down",
        aliases: &[],
        summary: "Enough servers are killed that no quorum remains.",
    },
];

impl Fault {
    /// Returns true if the fault deletes the stored locks.
    pub(crate) fn causes_data_loss(self) -> bool {
        use ServerFault::{Flush, Rollback, Wipe};
        matches!(self, Self::Server(Wipe | Rollback | Flush))
    }

    /// Returns true if the store may be unavailable until the fault is cleared.
    pub(crate) fn is_outage(self) -> bool {
        use ServerFault::{Failover, MinorityDown};
        matches!(self, Self::Server(fault) if !matches!(fault, Failover | MinorityDown))
    }

    /// Returns true if the fault has an effect only when its duration exceeds the ttl.
    pub(crate) fn must_exceed_ttl(self) -> bool {
        matches!(self, Self::HolderFrozen | Self::Partition | Self::ClockSkew)
    }

    /// Returns true if the fault applies only to a networked store. The clients of a file-based
    /// store use no network and share one system clock.
    pub(crate) fn requires_network(self) -> bool {
        matches!(self, Self::Partition | Self::BadNetwork | Self::ClockSkew)
    }

    pub(crate) fn name(self) -> &'static str {
        self.find_descriptor().name
    }

    pub(crate) fn summary(self) -> &'static str {
        self.find_descriptor().summary
    }

    fn find_descriptor(self) -> &'static FaultDescriptor {
        let descriptor = FAULTS.iter().find(|descriptor| descriptor.fault == self);
        descriptor.expect("every `Fault` value originates from `FAULTS`")
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Serialize for Fault {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
