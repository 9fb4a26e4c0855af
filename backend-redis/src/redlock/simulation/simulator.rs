//! Simulates one schedule: clients that run the real quorum logic, model nodes, and a network.

use std::{collections::BTreeMap, mem, time::Duration};

use leasehold_core::{
    Name,
    backend::{Claim, ClaimId, Share, Standing, line::count_holders},
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::{
    node::{ModelNode, NodeData},
    parameters::{GRACE_PERIOD, Mutation, TICKET_WINDOW},
};
use crate::redlock::{
    clock::CLIENT_ISSUER_ID,
    quorum::{Decision, QuorumState, Vote},
    status::NodeStatus,
};

const START_TIME: u64 = 10 * GRACE_PERIOD;
const END_TIME: u64 = START_TIME + 6 * GRACE_PERIOD;
const ONE_OF_TWO_PERMITS: Share = Share {
    permits: 1,
    limit: 2,
};

/// A scheduled action or message. Each client has one claim, whose id is the client's index.
#[derive(Clone)]
enum Event {
    StartClient,
    StartRound {
        client_index: usize,
    },
    Request {
        round_index: usize,
        node_index: usize,
    },
    Response {
        round_index: usize,
        node_index: usize,
        status: Option<NodeStatus>,
    },
    Timeout {
        round_index: usize,
    },
    Notification {
        client_index: usize,
        node_index: usize,
        status: NodeStatus,
    },
    StopClient {
        client_index: usize,
    },
    Release {
        client_index: usize,
        node_index: usize,
    },
    Snapshot {
        node_index: usize,
    },
    Restart {
        node_index: usize,
        data: NodeData,
    },
}

/// Makes one node unreachable for one client, from `start_time` on.
#[derive(Clone, Copy)]
struct Partition {
    node_index: usize,
    start_time: u64,
}

struct Client {
    claim: Claim,
    state: QuorumState,
    /// The end of the lease, counted from the last confirmed operation or from the first request.
    deadline: u64,
    partition: Option<Partition>,
    is_confirmed: bool,
    is_granted: bool,
    is_stopped: bool,
}

struct Round {
    client_index: usize,
    /// The start time of the acquire or renew operation that this round belongs to.
    operation_start: u64,
    ticket: u64,
    is_confirm_phase: bool,
    /// Each node's response: `None` while pending, and `Some(None)` after a failure.
    responses: Vec<Option<Option<NodeStatus>>>,
    is_decided: bool,
}

pub(super) struct Simulator {
    rng: StdRng,
    mutation: Option<Mutation>,
    now: u64,
    /// The pending events, keyed by time and sequence number.
    events: BTreeMap<(u64, usize), Event>,
    event_count: usize,
    nodes: Vec<ModelNode>,
    clients: Vec<Client>,
    rounds: Vec<Round>,
    /// The ticket and share of every grant so far.
    grants: Vec<(u64, Share)>,
    /// The shares from which a new client selects one.
    shares: &'static [Share],
    /// The probability that a message is lost. A message is delayed with half this probability.
    loss_probability: f64,
    /// The probability that a client has a [`Partition`].
    partition_probability: f64,
    /// The bound on the error of the nodes' clocks and the clients' proposals.
    max_skew: u64,
}

impl Simulator {
    pub(super) fn new(seed: u64, mutation: Option<Mutation>) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let workloads: [&[_]; 3] = [
            &[Share::EXCLUSIVE],
            &[ONE_OF_TWO_PERMITS],
            &[Share::EXCLUSIVE, ONE_OF_TWO_PERMITS, Share::READ],
        ];
        let skews = [1, 1, TICKET_WINDOW / 10, TICKET_WINDOW, 4 * TICKET_WINDOW];
        let max_skew = skews[rng.random_range(..5_usize)];
        // Clients that list the nodes in different orders give several nodes the same issuer id.
        let has_equal_issuer_ids =
            rng.random_ratio(1, 5) || mutation == Some(Mutation::AllowDuplicateTickets);
        let create_node = |node_index| ModelNode {
            mutation,
            issuer_id: if has_equal_issuer_ids { 0 } else { node_index },
            clock_offset: rng.random_range(..max_skew.min(TICKET_WINDOW)),
            ..ModelNode::default()
        };
        let node_count = if seed.is_multiple_of(5) { 5 } else { 3 };
        let nodes = (0..node_count).map(create_node).collect();
        let mut simulator = Self {
            mutation,
            now: START_TIME,
            events: BTreeMap::new(),
            event_count: 0,
            nodes,
            clients: Vec::new(),
            rounds: Vec::new(),
            grants: Vec::new(),
            shares: workloads[rng.random_range(..3_usize)],
            loss_probability: [0.02, 0.1, 0.25][rng.random_range(..3_usize)],
            partition_probability: [0.0, 0.5, 1.0][rng.random_range(..3_usize)],
            max_skew,
            rng,
        };
        simulator.schedule_initial_events();
        simulator
    }

    /// Returns the number of grants, or a description of the first violated guarantee.
    pub(super) fn run_schedule(mut self) -> Result<usize, String> {
        while let Some(((time, _), event)) = self.events.pop_first()
            && time < END_TIME
        {
            self.now = time;
            self.handle_event(event)?;
        }
        Ok(self.grants.len())
    }

    fn schedule_initial_events(&mut self) {
        for _ in 0..self.rng.random_range(2..6) {
            self.schedule_within(1000, Event::StartClient);
        }
        for _ in 0..self.rng.random_range(0..5) {
            let node_index = self.rng.random_range(..self.nodes.len());
            self.schedule_within(END_TIME - START_TIME, Event::Snapshot { node_index });
        }
        if self.rng.random_ratio(1, 4) {
            let delay = self.rng.random_range(..END_TIME - START_TIME);
            for node_index in 0..self.nodes.len() {
                self.schedule_after(delay, Event::Snapshot { node_index });
            }
        }
    }

    fn handle_event(&mut self, event: Event) -> Result<(), String> {
        match event {
            Event::StartClient => self.start_client(),
            Event::StartRound { client_index } => {
                if self.check_liveness(client_index) {
                    self.start_round(client_index, self.now);
                }
            }
            Event::Request {
                round_index,
                node_index,
            } => self.handle_request(round_index, node_index),
            Event::Response {
                round_index,
                node_index,
                status,
            } => {
                let client_index = self.rounds[round_index].client_index;
                let status = status.map(|status| self.mutate_status(client_index, status));
                if let Some(status) = &status {
                    (self.clients[client_index].state).record_status(node_index, status);
                }
                self.rounds[round_index].responses[node_index].get_or_insert(status);
                self.evaluate_round(round_index);
                return self.try_grant_claim(client_index);
            }
            Event::Timeout { round_index } => {
                for response in &mut self.rounds[round_index].responses {
                    response.get_or_insert(None);
                }
                self.evaluate_round(round_index);
                return self.try_grant_claim(self.rounds[round_index].client_index);
            }
            Event::Notification {
                client_index,
                node_index,
                status,
            } => {
                (self.clients[client_index].state).record_status(node_index, &status);
                return self.try_grant_claim(client_index);
            }
            Event::StopClient { client_index } => self.stop_client(client_index),
            Event::Release {
                client_index,
                node_index,
            } => {
                let node = &mut self.nodes[node_index];
                node.release_claim(ClaimId(client_index as u128));
                if let Some((ClaimId(id), status)) = node.get_first_claim(self.now) {
                    self.send_message(Event::Notification {
                        client_index: id as usize,
                        node_index,
                        status,
                    });
                }
            }
            Event::Snapshot { node_index } => {
                let data = if self.rng.random::<bool>() {
                    self.nodes[node_index].data.clone()
                } else {
                    NodeData::default()
                };
                self.schedule_within(GRACE_PERIOD, Event::Restart { node_index, data });
            }
            Event::Restart { node_index, data } => {
                self.nodes[node_index].restart_with_data(data, self.now);
            }
        }
        Ok(())
    }

    fn start_client(&mut self) {
        let client_index = self.clients.len();
        let share = *self.shares.choose(&mut self.rng).unwrap();
        let lease = Duration::from_micros(GRACE_PERIOD);
        let partition = Partition {
            node_index: self.rng.random_range(..self.nodes.len()),
            start_time: self.now + self.rng.random_range(..3000_u64),
        };
        self.clients.push(Client {
            partition: (self.rng.random_bool(self.partition_probability)).then_some(partition),
            claim: Claim {
                id: ClaimId(client_index as u128),
                ..Claim::new(Name::new("x").unwrap(), share, lease)
            },
            state: QuorumState::new(share, self.nodes.len()),
            deadline: self.now + GRACE_PERIOD,
            is_confirmed: false,
            is_granted: false,
            is_stopped: false,
        });
        self.start_round(client_index, self.now);
    }

    /// Stops the client if its deadline has passed. Returns true if the client is still running.
    fn check_liveness(&mut self, client_index: usize) -> bool {
        if self.now >= self.clients[client_index].deadline {
            self.stop_client(client_index);
        }
        !self.clients[client_index].is_stopped
    }

    /// Releases the client's claim on every node, and schedules a replacement client.
    fn stop_client(&mut self, client_index: usize) {
        if mem::replace(&mut self.clients[client_index].is_stopped, true) {
            return;
        }
        for node_index in 0..self.nodes.len() {
            self.send_message(Event::Release {
                client_index,
                node_index,
            });
        }
        let max_delay = [2000, 2000, GRACE_PERIOD][self.rng.random_range(..3_usize)];
        self.schedule_within(max_delay, Event::StartClient);
    }

    /// Starts a round. Like the engine, a client retries its acquire until one succeeds.
    fn start_round(&mut self, client_index: usize, operation_start: u64) {
        let client = &self.clients[client_index];
        let final_ticket =
            (client.state.ticket()).filter(|_| client.is_confirmed || operation_start < self.now);
        let unreachable_node = (client.partition)
            .filter(|partition| partition.start_time <= self.now)
            .map(|partition| partition.node_index);
        let mut estimated_time =
            self.now + self.rng.random_range(..2 * self.max_skew) - self.max_skew / 2;
        if self.rng.random_ratio(1, 50) {
            estimated_time += END_TIME;
        }
        let round_index = self.rounds.len();
        self.rounds.push(Round {
            client_index,
            operation_start,
            // The estimate is rounded down to a multiple of 4096, so proposals often collide.
            ticket: final_ticket.unwrap_or(estimated_time / 4096 * 4096 + CLIENT_ISSUER_ID),
            is_confirm_phase: final_ticket.is_some(),
            responses: vec![None; self.nodes.len()],
            is_decided: false,
        });
        for node_index in (0..self.nodes.len()).filter(|&index| Some(index) != unreachable_node) {
            self.send_message(Event::Request {
                round_index,
                node_index,
            });
        }
        self.schedule_after(GRACE_PERIOD / 8, Event::Timeout { round_index });
    }

    fn handle_request(&mut self, round_index: usize, node_index: usize) {
        let (round, node) = (&self.rounds[round_index], &mut self.nodes[node_index]);
        let claim = &self.clients[round.client_index].claim;
        let status = if round.is_confirm_phase {
            node.confirm_claim(claim, round.ticket, self.now)
        } else {
            node.propose_claim(claim, round.ticket, self.now)
        };
        self.send_message(Event::Response {
            round_index,
            node_index,
            status,
        });
    }

    /// Disables a client-side rule by removing from `status` the data that the rule depends on.
    fn mutate_status(&self, client_index: usize, mut status: NodeStatus) -> NodeStatus {
        if let NodeStatus::Admitted { ticket, .. } | NodeStatus::Blocked { ticket, .. } =
            &mut status
            && let Some(final_ticket) = self.clients[client_index].state.ticket()
        {
            match self.mutation {
                Some(Mutation::SkipSecondRound) => *ticket = final_ticket.max(*ticket),
                Some(Mutation::CountHigherTickets) => *ticket = final_ticket.min(*ticket),
                _ => {}
            }
        }
        if let NodeStatus::Admitted { predecessors, .. } = &mut status
            && self.mutation == Some(Mutation::SkipUnion)
        {
            predecessors.clear();
        }
        status
    }

    fn evaluate_round(&mut self, round_index: usize) {
        let Round {
            client_index,
            operation_start,
            is_decided,
            ..
        } = self.rounds[round_index];
        if is_decided || !self.check_liveness(client_index) {
            return;
        }
        let (round, client) = (
            &mut self.rounds[round_index],
            &mut self.clients[client_index],
        );
        let votes = round.responses.iter().map(|response| match response {
            None => Vote::Pending,
            Some(None) => Vote::Failed,
            Some(Some(status)) => Vote::Received(status),
        });
        let sent_ticket = round.is_confirm_phase.then_some(round.ticket);
        let decision = (client.state).evaluate_votes(&Vec::from_iter(votes), sent_ticket);
        round.is_decided = decision != Decision::Pending;
        let next_round = Event::StartRound { client_index };
        match decision {
            Decision::Pending => {}
            Decision::RaiseTicket => self.start_round(client_index, operation_start),
            Decision::NoQuorum => self.schedule_within(GRACE_PERIOD / 16, next_round),
            Decision::Final(Standing::Absent) => self.stop_client(client_index),
            Decision::Final(_) => {
                (client.is_confirmed, client.deadline) = (true, operation_start + GRACE_PERIOD);
                self.schedule_within(GRACE_PERIOD / 4, next_round);
            }
        }
    }

    /// Starts the client's hold if its claim now holds, and checks mutual exclusion and token order.
    fn try_grant_claim(&mut self, client_index: usize) -> Result<(), String> {
        let is_running = self.check_liveness(client_index);
        let client = &mut self.clients[client_index];
        if !is_running || client.is_granted || !client.is_confirmed || !client.state.is_held() {
            return Ok(());
        }
        client.is_granted = true;
        let (ticket, share) = (client.state.ticket().unwrap(), client.claim.share);
        let mut holders: Vec<_> = (self.clients.iter())
            .filter(|client| client.is_granted && !client.is_stopped && self.now < client.deadline)
            .map(|client| (client.state.ticket(), client.claim.share))
            .collect();
        holders.sort_by_key(|(ticket, _)| *ticket);
        if count_holders(holders.iter().map(|(_, share)| *share)) < holders.len() {
            return Err(format!("conflicting claims hold concurrently: {holders:?}"));
        }
        let violates_order = |&&(earlier_ticket, earlier_share): &&(u64, Share)| {
            [earlier_share, share].contains(&Share::EXCLUSIVE) && earlier_ticket >= ticket
        };
        if let Some(earlier_grant) = self.grants.iter().find(violates_order) {
            return Err(format!(
                "ticket {ticket} was granted after {earlier_grant:?}"
            ));
        }
        self.grants.push((ticket, share));
        let max_duration = [1000, 1000, 1000, 3 * GRACE_PERIOD][self.rng.random_range(..4_usize)];
        self.schedule_within(max_duration, Event::StopClient { client_index });
        Ok(())
    }

    /// Delivers `message` zero, one or two times. A delivery occasionally has a long delay.
    fn send_message(&mut self, message: Event) {
        let is_lost = self.rng.random_bool(self.loss_probability);
        let is_duplicated = self.rng.random_ratio(1, 20);
        for _ in 0..usize::from(!is_lost) + usize::from(is_duplicated) {
            let is_delayed = self.rng.random_bool(self.loss_probability / 2.0);
            let max_delay = if is_delayed { 2 * GRACE_PERIOD } else { 2000 };
            self.schedule_within(max_delay, message.clone());
        }
    }

    fn schedule_within(&mut self, max_delay: u64, event: Event) {
        let delay = self.rng.random_range(1..=max_delay);
        self.schedule_after(delay, event);
    }

    fn schedule_after(&mut self, delay: u64, event: Event) {
        self.event_count += 1;
        (self.events).insert((self.now + delay, self.event_count), event);
    }
}
