use leasehold_core::backend::ClaimId;

use super::{
    Vote::{Failed, Pending, Received},
    *,
};

const ONE_OF_TWO_PERMITS: Share = Share {
    permits: 1,
    limit: 2,
};
const HELD: Decision = Decision::Final(Standing::Held { ticket: 7 });
const ABSENT: Decision = Decision::Final(Standing::Absent);

fn build_admitted_status(ticket: u64, predecessor_ids: &[u128]) -> NodeStatus {
    let predecessors = predecessor_ids.iter().map(|&id| Predecessor {
        id: Some(ClaimId(id)),
        share: ONE_OF_TWO_PERMITS,
    });
    NodeStatus::Admitted {
        ticket,
        predecessors: predecessors.collect(),
    }
}

fn build_blocked_status(ticket: u64, holder_ticket: u64) -> NodeStatus {
    NodeStatus::Blocked {
        ticket,
        position: 1,
        poll_delay: Duration::from_secs(9),
        holder_ticket,
    }
}

fn build_waiting_decision(poll_delay: Duration) -> Decision {
    Decision::Final(Standing::Waiting {
        behind: 1,
        look_in: Some(poll_delay),
    })
}

fn create_state() -> QuorumState {
    QuorumState::new(ONE_OF_TWO_PERMITS, 3)
}

fn create_held_state() -> QuorumState {
    let (mut state, admitted) = (create_state(), build_admitted_status(7, &[]));
    let votes = [Received(&admitted), Received(&admitted), Pending];
    assert_eq!(state.evaluate_votes(&votes, None), HELD);
    state
}

#[test]
fn ticket_is_the_maximum_of_the_first_quorum_and_never_changes() {
    let mut state = create_state();
    let [low, high, higher] = [5, 7, 9].map(|ticket| build_admitted_status(ticket, &[]));
    let votes = [Received(&low), Pending, Pending];
    assert_eq!(state.evaluate_votes(&votes, None), Decision::Pending);
    let votes = [Received(&low), Received(&high), Pending];
    assert_eq!(state.evaluate_votes(&votes, None), Decision::RaiseTicket);
    let votes = [Received(&high), Received(&high), Received(&higher)];
    assert_eq!(state.evaluate_votes(&votes, Some(7)), HELD);
}

#[test]
fn rejected_raise_is_not_retried() {
    let mut state = create_state();
    let [low, high] = [5, 7].map(|ticket| build_admitted_status(ticket, &[]));
    let votes = [Received(&low), Received(&high), Received(&low)];
    assert_eq!(state.evaluate_votes(&votes, None), Decision::RaiseTicket);
    assert_eq!(state.evaluate_votes(&votes, Some(7)), ABSENT);
}

#[test]
fn claim_admitted_by_each_node_waits_if_the_union_exceeds_the_limit() {
    let mut state = create_state();
    let [first_status, second_status] = [1, 2].map(|id| build_admitted_status(7, &[id]));
    let votes = [Received(&first_status), Received(&second_status), Pending];
    let expected = build_waiting_decision(UNRESOLVED_POLL_INTERVAL);
    assert_eq!(state.evaluate_votes(&votes, None), expected);
    state.record_status(2, &second_status);
    assert!(state.is_held(), "nodes 1 and 2 must form a quorum");
}

#[test]
fn held_claim_never_reverts_to_waiting() {
    let (admitted, blocked) = (build_admitted_status(7, &[]), build_blocked_status(7, 3));
    let votes = [Failed, Received(&admitted), Received(&blocked)];
    assert_eq!(create_held_state().evaluate_votes(&votes, Some(7)), HELD);
    let expected = build_waiting_decision(Duration::from_secs(9));
    assert_eq!(create_state().evaluate_votes(&votes, None), expected);
}

#[test]
fn failed_node_gives_no_quorum_for_a_holder_and_absent_for_a_waiter() {
    let (blocked, absent) = (build_blocked_status(7, 3), Received(&NodeStatus::Absent));
    let mut waiter = create_state();
    waiter.evaluate_votes(&[Received(&blocked), Received(&blocked), Failed], None);
    let votes = [Pending, Received(&blocked), absent];
    assert_eq!(waiter.evaluate_votes(&votes, Some(7)), Decision::Pending);
    let votes = [Failed, Received(&blocked), absent];
    assert_eq!(waiter.evaluate_votes(&votes, Some(7)), ABSENT);
    let decision = create_held_state().evaluate_votes(&votes, Some(7));
    assert_eq!(decision, Decision::NoQuorum);
    let votes = [Pending, absent, absent];
    assert_eq!(create_held_state().evaluate_votes(&votes, Some(7)), ABSENT);
}

#[test]
fn failed_majority_gives_no_quorum_without_waiting_for_pending_votes() {
    let decision = create_state().evaluate_votes(&[Failed, Pending, Failed], None);
    assert_eq!(decision, Decision::NoQuorum);
}

#[test]
fn race_ends_when_a_quorum_reports_the_same_holder() {
    let state = create_state();
    let statuses = [3, 4].map(|holder_ticket| build_blocked_status(7, holder_ticket));
    let [first_vote, second_vote] = statuses.each_ref().map(Received);
    assert!(state.is_racing(&[first_vote, second_vote, Pending]));
    assert!(!state.is_racing(&[first_vote, second_vote, first_vote]));
}
