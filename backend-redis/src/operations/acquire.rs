//! Enqueues claims with `acquire.lua`.

use leasehold_core::{
    Result,
    backend::{Answer, Claim},
};

use super::store::QueueStore;
use crate::{
    connection::ScriptCall,
    layout::{arguments::ArgumentWriter, response::parse_status},
    lua,
};

impl QueueStore {
    pub(crate) async fn acquire_claims(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        let call = ScriptCall {
            checks_eviction: self.executor.is_eviction_check_due(),
            ..ScriptCall::new(&lua::ACQUIRE)
        };
        let write_arguments = |writer: &mut ArgumentWriter<Claim>| {
            writer
                .write_claims(|claim| claim)
                .write_millis(|claim| claim.lease)
                .write_numbers(|claim| u8::from(claim.waits));
        };
        (self.execute_batch(call, claims, write_arguments, parse_status)).await
    }
}
