//! Checks mutual exclusion and token order on one lock name, at each grant.

use std::sync::Arc;

use anyhow::Result;
use leasehold_core::{Hold, Token};
use parking_lot::Mutex;

use super::support::check;

/// Records the holds of one lock name. The checks do not depend on timing, so a scheduling stall
/// cannot cause a false failure.
#[derive(Clone, Default)]
pub(super) struct ExclusionChecker(Arc<Mutex<CheckerState>>);

#[derive(Default)]
struct CheckerState {
    /// The holds that may still be valid, with their weights.
    active_holds: Vec<(Hold, u32)>,
    max_token: Option<Token>,
    max_exclusive_token: Option<Token>,
    hold_count: usize,
}

impl ExclusionChecker {
    /// The weight of an exclusive hold, which is also the maximum total weight of concurrent holds.
    pub(super) const EXCLUSIVE_WEIGHT: u32 = 60;
    /// The weight of a read hold.
    pub(super) const READER_WEIGHT: u32 = 1;

    pub(super) fn record_exclusive(&self, hold: &Hold) -> Result<()> {
        self.record_hold(hold, Self::EXCLUSIVE_WEIGHT)
    }

    /// Records a newly granted `hold`. Fails if the total weight exceeds the maximum, or if its
    /// token is not greater than that of every earlier conflicting hold.
    pub(super) fn record_hold(&self, hold: &Hold, weight: u32) -> Result<()> {
        let mut state = self.0.lock();
        state
            .active_holds
            .retain(|(earlier_hold, _)| earlier_hold.is_held());
        // `hold` is checked last: if it is valid now, it overlapped each hold that was retained
        // above.
        if !hold.is_held() {
            return Ok(());
        }
        let token = hold.token();
        let active_tokens: Vec<_> = state
            .active_holds
            .iter()
            .map(|(active_hold, _)| active_hold.token())
            .collect();
        let active_weight: u32 = state.active_holds.iter().map(|(_, weight)| weight).sum();
        check!(
            active_weight + weight <= Self::EXCLUSIVE_WEIGHT,
            "two holders: {token} was granted concurrently with {active_tokens:?}"
        );

        let is_exclusive = weight == Self::EXCLUSIVE_WEIGHT;
        let previous_token = if is_exclusive {
            state.max_token
        } else {
            state.max_exclusive_token
        };
        check!(
            Some(token) > previous_token,
            "token {token} is not greater than {previous_token:?}"
        );
        state.max_token = state.max_token.max(Some(token));
        if is_exclusive {
            state.max_exclusive_token = Some(token);
        }
        state.active_holds.push((hold.clone(), weight));
        state.hold_count += 1;
        Ok(())
    }

    /// Returns the number of holds that have been recorded.
    pub(super) fn hold_count(&self) -> usize {
        self.0.lock().hold_count
    }
}
