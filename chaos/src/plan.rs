//! Derives the sequence of fault injections from a seed.

use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::{fault::Fault, history::Lock};

pub(crate) const WORKER_COUNT: usize = 3;
/// Every trial includes at least one short and one long injection.
pub(crate) const MIN_INJECTIONS: usize = 2;

/// A generator whose output is stable across releases of `rand`.
pub(crate) type SeededRng = Xoshiro256PlusPlus;

/// The parameters of one fault injection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct InjectionPlan {
    /// The fault-free interval before the injection.
    pub(crate) start_delay: Duration,
    /// The index of the worker that holds `pinned_locks` during the injection.
    pub(crate) target_worker: usize,
    /// The locks that the target worker holds. The other locks have requests in flight.
    pub(crate) pinned_locks: Vec<Lock>,
    pub(crate) min_duration: Duration,
    /// The seed for fault-specific parameters.
    pub(crate) seed: u64,
}

/// Returns an infinite sequence that alternates short and long injections.
///
/// After a short injection the existing guards are still valid, so a store that lost their claims
/// must not grant. After a long injection every lease has expired.
pub(crate) fn plan_injections(
    fault: Fault,
    seed: u64,
    ttl: Duration,
) -> impl Iterator<Item = InjectionPlan> {
    let mut rng = SeededRng::seed_from_u64(seed);
    [true, false].into_iter().cycle().map(move |is_short| {
        let non_mutex_lock = Lock::ALL[rng.random_range(1..Lock::ALL.len())];
        let ttl_factor_range = if is_short && !fault.must_exceed_ttl() {
            0.02..0.15
        } else {
            1.1..1.3
        };
        InjectionPlan {
            start_delay: ttl.mul_f64(rng.random_range(0.15..0.3)),
            target_worker: rng.random_range(0..WORKER_COUNT),
            pinned_locks: match fault {
                Fault::BadNetwork => vec![non_mutex_lock],
                _ => vec![Lock::Mutex, non_mutex_lock],
            },
            min_duration: ttl.mul_f64(rng.random_range(ttl_factor_range)),
            seed: rng.random(),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TTL: Duration = Duration::from_secs(2);

    fn collect_plans(fault: Fault, seed: u64) -> Vec<InjectionPlan> {
        plan_injections(fault, seed, TTL)
            .take(MIN_INJECTIONS)
            .collect()
    }

    #[test]
    fn seed_determines_the_injection_plans() {
        assert_eq!(
            collect_plans(Fault::Partition, 7),
            collect_plans(Fault::Partition, 7)
        );
        assert_ne!(
            collect_plans(Fault::Partition, 7),
            collect_plans(Fault::Partition, 8)
        );
    }

    #[test]
    fn short_injection_precedes_long_unless_the_fault_must_exceed_the_ttl() {
        for seed in 0..100 {
            let exceeds_ttl = |fault| {
                Vec::from_iter(
                    collect_plans(fault, seed)
                        .iter()
                        .map(|plan| plan.min_duration > TTL),
                )
            };
            assert_eq!(exceeds_ttl(Fault::BadNetwork), [false, true]);
            assert_eq!(exceeds_ttl(Fault::HolderFrozen), [true, true]);
        }
    }
}
