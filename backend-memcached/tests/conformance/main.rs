//! Runs the conformance suite and the memcached-specific cases.

mod clock;
mod concurrency;
mod connections;
mod data_loss;
mod limits;
mod proxy;
mod support;
mod validation;

use std::process::ExitCode;

use leasehold_conformance::{
    Subject, Suite,
    servers::{Existing, Memcached},
};
use leasehold_memcached::MemcachedBackend;

/// The cases that need `list`, which memcached cannot support.
const EXPECTED_SKIPS: &[&str] = &[
    "names::list_preserves_names_and_matches_prefixes_literally",
    "operating::list_paginates_over_all_matching_locks",
];

fn main() -> ExitCode {
    let external_servers = Existing::from_env(&["memcache"]);
    let backend_cases = [
        data_loss::list_cases(),
        concurrency::list_cases(),
        validation::list_cases(),
        clock::list_cases(),
        connections::list_cases(),
        limits::list_cases(),
    ];
    Suite::new()
        .subject(
            Subject::served(Memcached, MemcachedBackend::connect)
                .expect_skips(EXPECTED_SKIPS)
                .with(backend_cases.concat()),
        )
        .subjects(external_servers.map(|server| {
            Subject::served(server, MemcachedBackend::connect).expect_skips(EXPECTED_SKIPS)
        }))
        .run()
}
