//! Sends one round's request to one node, with `propose.lua` or `confirm.lua`.

use leasehold_core::{Name, Result, backend::Claim};

use super::status::NodeStatus;
use crate::{
    connection::{ConnectionRole, ScriptCall, ScriptExecutor},
    incarnation::ServerIdentity,
    layout::arguments::{ArgumentWriter, BatchItem},
    lua,
};

/// The operation that a round performs on each node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Enqueues each claim at its ticket if possible, and otherwise at a higher ticket.
    Propose,
    /// Renews each claim that exists, and raises it to its ticket.
    Confirm(ConnectionRole),
}

/// A claim with its proposed or final ticket.
#[derive(Clone, Debug)]
pub(super) struct ClaimRequest {
    pub(super) claim: Claim,
    pub(super) ticket: u64,
    /// True if the claim is known to hold, so the response can omit its predecessors.
    pub(super) is_held: bool,
}

impl BatchItem for ClaimRequest {
    fn name(&self) -> &Name {
        &self.claim.name
    }
}

/// The parameters with which one node issues tickets.
#[derive(Clone, Copy, Debug)]
pub(super) struct TicketParams {
    /// The low bits of the tickets that the node issues.
    pub(super) issuer_id: u64,
    /// The maximum difference between a ticket and the node's clock.
    pub(super) window_micros: u64,
}

/// One node's status for each claim of a round.
pub(super) type NodeStatuses = Vec<Result<NodeStatus>>;

/// Executes `phase` on one node. `requests` must be non-empty, and must fit in one script call.
pub(super) async fn execute_phase(
    executor: &ScriptExecutor,
    phase: Phase,
    requests: &[ClaimRequest],
    params: TicketParams,
) -> Result<(NodeStatuses, ServerIdentity)> {
    let call = match phase {
        Phase::Propose => ScriptCall {
            checks_eviction: executor.is_eviction_check_due(),
            uses_ticket_keys: true,
            ..ScriptCall::new(&lua::PROPOSE)
        },
        Phase::Confirm(role) => ScriptCall {
            role,
            uses_ticket_keys: true,
            ..ScriptCall::new(&lua::CONFIRM)
        },
    };
    let write_arguments = |writer: &mut ArgumentWriter<ClaimRequest>| {
        writer
            .write_claims(|request| &request.claim)
            .write_millis(|request| request.claim.lease)
            .write_numbers(|request| request.ticket)
            .write_numbers(|request| u8::from(request.is_held));
        (writer.command.arg(params.window_micros)).arg(params.issuer_id);
    };
    let (bucket, requests) = (&executor.buckets()[0], Vec::from_iter(requests));
    let output = executor.execute_script(call, bucket, &requests, &write_arguments);
    let mut values = output.await?.values;
    let identity = ServerIdentity::take_from_response(&mut values)
        .filter(|_| values.len() == requests.len())
        .ok_or_else(|| executor.build_parse_error(&bucket.marker_key))?;
    let statuses = executor.parse_values(bucket, &requests, values, NodeStatus::from_value);
    Ok((statuses, identity))
}
