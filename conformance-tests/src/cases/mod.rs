//! The standard cases that every backend runs, with one module per topic.

mod blocking;
mod checker;
mod contract;
mod direct;
mod election;
mod errors;
mod exclusion;
mod growth;
mod lock_all;
mod loss;
mod lost_work;
mod model;
mod names;
mod once;
mod operating;
mod orphans;
mod outages;
mod owner;
mod processes;
mod renewal;
mod runtimes;
mod shared;
mod spans;
mod support;
mod timeouts;
mod waiting;
mod work;
mod wrappers;

use crate::case::Case;

/// Lists the cases of all topics. The slowest topics are first, so that the others run
/// concurrently.
pub(crate) fn list_all_cases() -> Vec<Case> {
    [
        outages::list_cases(),
        renewal::list_cases(),
        growth::list_cases(),
        processes::list_cases(),
        loss::list_cases(),
        timeouts::list_cases(),
        wrappers::list_cases(),
        runtimes::list_cases(),
        lost_work::list_cases(),
        waiting::list_cases(),
        once::list_cases(),
        election::list_cases(),
        errors::list_cases(),
        blocking::list_cases(),
        contract::list_cases(),
        shared::list_cases(),
        spans::list_cases(),
        exclusion::list_cases(),
        operating::list_cases(),
        orphans::list_cases(),
        owner::list_cases(),
        lock_all::list_cases(),
        names::list_cases(),
        model::list_cases(),
    ]
    .concat()
}
