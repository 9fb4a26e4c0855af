//! Leasehold locks on Redis and Valkey.
//!
//! Applications usually use this crate through `leasehold::connect` and the feature `redis`.
//! [`RedisBackend`] stores each lock on one primary, and [`RedlockBackend`] on a majority of
//! independent servers.
//!
//! An uncontended lock is one string key, set with `SET NX PX`. A second key stores the queue while
//! the name has more than one claim, and a release publishes the next grant over pub/sub. A server
//! that may have lost data grants no lock until its grace period ends.

// Each module imports only the modules below it in this order: `backend`, `redlock`, `fence`,
// `operations`, `notify`, `incarnation`, `connection`, `lua`, `layout`, `config`, `error`.
mod backend;
mod config;
mod connection;
mod error;
mod fence;
mod incarnation;
mod layout;
mod lua;
mod notify;
mod operations;
mod redlock;

/// The driver crate, which defines the `Client` parameter of [`RedisBackend::from_client`].
pub use redis as driver;

pub use self::{backend::RedisBackend, fence::Fence, redlock::RedlockBackend};
