//! The conformance suite for Leasehold backends, with temporary servers and a fault proxy.
//!
//! A backend's test target sets `harness = false`, and has a `main` like this:
//!
//! ```no_run
//! use leasehold_conformance::{Subject, Suite};
//! use leasehold_core::Memory;
//!
//! fn main() -> std::process::ExitCode {
//!     Suite::new().subject(Subject::in_process("memory", Memory::new)).run()
//! }
//! ```
//!
//! A backend with a server uses [`Subject::served`] and a [`Topology`], built with the helpers in
//! [`supervise`]. Each [`Case`] receives a [`Context`], which creates clients and [fault
//! proxies](proxy).

mod api;
mod case;
mod cases;
mod client;
mod context;
mod counter;
pub mod proxy;
mod recording;
mod runner;
pub mod servers;
mod skip;
mod store;
mod subject;
pub mod supervise;
mod wait;
mod worker;

pub use self::{
    case::{Case, Need},
    client::Client,
    context::{Context, TTL},
    runner::Suite,
    store::{Fault, Store, Topology, client_url},
    subject::Subject,
    wait::{WAIT_TIMEOUT, wait_until},
};

#[cfg(doctest)]
#[doc = include_str!("../../docs/writing-a-backend.md")]
struct WritingABackend;
