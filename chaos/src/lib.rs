//! Runs lock backends under injected faults, checks the recorded histories, and compares the
//! results.
//!
//! A *trial* is one combination of backend, fault and seed. It starts temporary servers and worker
//! processes, injects the fault, and records every hold in a history. A checker that shares no code
//! with the engine then validates the history.
//!
//! The `leasehold-chaos` binary compares Leasehold's own backends. A custom backend gets the same
//! command line and reports from its own binary:
//!
//! ```no_run
//! use leasehold_chaos::{Chaos, Subject};
//! # use leasehold::redis::RedisBackend as MyBackend;
//! # const MY_SERVERS: leasehold_conformance::servers::Redis = leasehold_conformance::servers::Redis::SINGLE;
//!
//! fn main() -> std::process::ExitCode {
//!     Chaos::new()
//!         .subject(Subject::new(MY_SERVERS, MyBackend::connect))
//!         .subject(Subject::textbook())
//!         .run()
//! }
//! ```

mod check;
mod fault;
mod format;
mod history;
mod matrix;
mod metrics;
mod options;
mod plan;
mod report;
mod runner;
mod subject;
mod trial;
mod worker;

pub use self::{runner::Chaos, subject::Subject};

#[cfg(doctest)]
#[doc = include_str!("../../docs/chaos.md")]
struct Manual;
