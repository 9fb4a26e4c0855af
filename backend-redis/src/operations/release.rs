//! Releases claims with `release.lua`.

use leasehold_core::{Result, backend::Release};

use super::store::QueueStore;
use crate::{
    connection::ScriptCall,
    layout::{arguments::ArgumentWriter, response::parse_number},
    lua,
};

impl QueueStore {
    /// Returns true for each claim that existed.
    pub(crate) async fn release_claims(&self, releases: &[Release]) -> Vec<Result<bool>> {
        let call = ScriptCall::new(&lua::RELEASE);
        let write_arguments = |writer: &mut ArgumentWriter<Release>| {
            writer
                .write_ids(|release| release.claim.id)
                .write_millis(|release| release.linger);
        };
        let parse_flag = |value, _| Some(parse_number(&value)? == 1);
        (self.execute_batch(call, releases, write_arguments, parse_flag)).await
    }
}
