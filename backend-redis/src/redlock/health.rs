//! Checks which nodes can grant locks.

use std::{sync::Arc, time::Duration};

use leasehold_core::{Caution, Error, ErrorKind, Result};
use tokio::time::Instant;

use super::{nodes::NodeSet, responses::Responses};

/// The maximum difference between the ends of the grace periods of nodes that started together.
/// Redis reports its uptime in whole seconds.
const MAX_GRACE_END_SKEW: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum HealthCheck {
    /// Also verifies each server's version and role. A node in its grace period counts as healthy.
    Connect,
    /// A node counts as healthy only after its grace period.
    Readiness,
}

impl NodeSet {
    /// Connects to the nodes. Fails if any node is misconfigured or no quorum is reachable.
    pub(super) async fn verify_nodes(self: &Arc<Self>) -> Result<()> {
        let mut errors = self.collect_node_errors(HealthCheck::Connect).await;
        if let Some(error) = (errors.iter()).find(|error| error.kind() == ErrorKind::Config) {
            return Err(error.clone());
        }
        errors.retain(|error| error.grace_left().is_none());
        if errors.len() > self.max_failures() {
            return Err(self.build_no_quorum_error(errors.iter()));
        }
        Ok(())
    }

    /// Returns an error if no quorum can grant a lock, or if a node's grace period is about to end.
    pub(super) async fn check_readiness(self: &Arc<Self>) -> Result<()> {
        let errors = self.collect_node_errors(HealthCheck::Readiness).await;
        if errors.len() > self.max_failures() {
            return Err(self.build_no_quorum_error(errors.iter()));
        }
        // A claim exists only on the nodes that accepted its first request, so a short wait for
        // the remaining nodes improves its fault tolerance.
        let is_grace_ending = |error: &Error| {
            (error.grace_left()).is_some_and(|remaining| remaining <= MAX_GRACE_END_SKEW)
        };
        errors.into_iter().find(is_grace_ending).map_or(Ok(()), Err)
    }

    /// Returns one caution for each node that cannot grant a lock.
    pub(super) async fn collect_cautions(self: &Arc<Self>) -> Vec<Caution> {
        let errors = self.collect_node_errors(HealthCheck::Readiness).await;
        let build_caution = |error: &Error| Caution {
            risk: format!("a Redlock server cannot vote ({})", error.message()),
            fix: "restore that server before another one fails".to_owned(),
        };
        errors.iter().map(build_caution).collect()
    }

    /// Returns the error of each node that cannot grant a lock now. A slow minority is omitted.
    async fn collect_node_errors(self: &Arc<Self>, check: HealthCheck) -> Vec<Error> {
        let send_request = |nodes: Arc<Self>, node_index: usize| async move {
            let node = &nodes[node_index];
            if check == HealthCheck::Connect {
                node.transport.verify_server().await?;
            }
            let sent_at = Instant::now();
            let status = node.check_marker().await?;
            nodes.validate_identity(node_index, status.identity, sent_at)?;
            Ok(status.grace_remaining)
        };
        let check_progress = |responses: &Responses<Duration>| {
            self.check_quorum(responses.iter().map(|response| {
                Some(match response.as_ref()? {
                    Ok(remaining) if check == HealthCheck::Connect || remaining.is_zero() => Ok(()),
                    _ => Err(()),
                })
            }))
        };
        let responses = (self.broadcast_until(send_request, check_progress, |_, _| {})).await;
        (responses.into_iter().enumerate())
            .filter_map(|(index, response)| match response? {
                Ok(Duration::ZERO) => None,
                Ok(remaining) => Some(Error::in_grace(self[index].store.endpoint(), remaining)),
                Err(error) => Some(error),
            })
            .collect()
    }
}
