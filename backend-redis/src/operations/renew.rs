//! Renews claims with `renew.lua`, on the heartbeat connection.

use leasehold_core::{
    Result,
    backend::{Answer, Claim},
};

use super::store::QueueStore;
use crate::{
    connection::{ConnectionRole, ScriptCall},
    layout::{arguments::ArgumentWriter, response::parse_status},
    lua,
};

impl QueueStore {
    pub(crate) async fn renew_claims(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        let call = ScriptCall {
            role: ConnectionRole::Heartbeat,
            ..ScriptCall::new(&lua::RENEW)
        };
        let write_arguments = |writer: &mut ArgumentWriter<Claim>| {
            writer
                .write_claims(|claim| claim)
                .write_millis(|claim| claim.lease);
        };
        (self.execute_batch(call, claims, write_arguments, parse_status)).await
    }
}
