//! Tests the quorum logic under seeded schedules of message delay, loss and duplication, node
//! restart and clock offset.
//!
//! With every rule enabled, no schedule violates mutual exclusion or token order. With any one rule
//! disabled, some schedule does. That shows that the rule is necessary, and that the schedules can
//! detect its absence.

mod node;
mod parameters;
mod simulator;

use self::{parameters::Mutation, simulator::Simulator};

const SEED_COUNT: u64 = 1500;

#[test]
fn no_schedule_violates_mutual_exclusion_or_token_order() {
    let mut grant_count = 0;
    for seed in 0..SEED_COUNT {
        grant_count += Simulator::new(seed, None)
            .run_schedule()
            .unwrap_or_else(|violation| panic!("seed {seed}: {violation}"));
    }
    assert!(
        grant_count > 10_000,
        "expected more than 10000 grants, got {grant_count}"
    );
}

macro_rules! define_mutation_tests {
    ($($test_name:ident: $mutation:ident,)*) => {$(
        #[test]
        fn $test_name() {
            let mutation = Mutation::$mutation;
            let has_violation = |seed| Simulator::new(seed, Some(mutation)).run_schedule().is_err();
            assert!((0..SEED_COUNT).any(has_violation), "no schedule detects {mutation:?}");
        }
    )*};
}

define_mutation_tests! {
    admission_rule_must_apply_to_the_union_of_queues: SkipUnion,
    different_tickets_require_a_second_round: SkipSecondRound,
    node_with_a_higher_ticket_must_not_count: CountHigherTickets,
    raising_a_ticket_must_raise_the_counter: SkipCounterUpdate,
    renewal_must_not_lower_a_ticket: LowerTickets,
    claim_must_not_be_copied_to_another_node: CopyClaims,
    tickets_must_be_unique: AllowDuplicateTickets,
    tickets_require_a_lower_bound: SkipLowerBound,
    tickets_require_an_upper_bound: SkipUpperBound,
    counter_must_not_expire_within_the_ticket_window: ExpireCounterEarly,
    restart_requires_a_grace_period: SkipGracePeriod,
}
