//! Everything between the public API and a backend. Each module imports only those below it.
//!
//! | Module | Responsibility |
//! |---|---|
//! | [`acquire`] | One request, from its start to a hold or an error. It can be dropped at any point. |
//! | [`client`] | The state of one client, and requests that concern no claim |
//! | [`local_queue`] | Hand-off of one claim between the tasks of a client |
//! | [`manager`] | The lifetime of a claim, from registration to release |
//! | [`heartbeat`] | Renewal of every registered claim |
//! | [`release`] | Removal of a claim from the store, with retries |
//! | [`batch`] | Batching of concurrent requests |
//! | [`transport`] | One round trip to the backend |
//! | [`registry`] | The claims of one client, by id and name |
//! | [`slot`], [`claim`] | The state machines of a local queue and of a claim, without I/O |
//! | [`schedule`], [`executor`], [`sync`] | Poll and retry delays, task spawning, and primitives |

mod acquire;
mod batch;
mod claim;
mod client;
mod executor;
mod heartbeat;
mod local_queue;
mod manager;
#[cfg(test)]
mod model_tests;
mod registry;
mod release;
mod schedule;
mod slot;
mod sync;
mod transport;

pub(crate) use self::{
    acquire::{AcquireParams, Acquired, acquire},
    claim::{Grant, LiveClaim},
    client::Engine,
    executor::run_with_timeout,
    local_queue::LocalQueue,
    release::ReleaseOutcome,
};
