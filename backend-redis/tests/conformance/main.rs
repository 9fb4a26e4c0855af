//! Runs the conformance suite and the Redis-specific cases against real servers.

mod caller_connection;
mod connection;
mod fence;
mod grace_period;
mod interop;
mod layout;
mod model;
mod redlock;
mod resources;
mod support;
mod topologies;

use std::process::ExitCode;

use leasehold_conformance::{
    Subject, Suite,
    servers::{Existing, Redis},
};
use leasehold_redis::{RedisBackend, RedlockBackend};

fn main() -> ExitCode {
    let external_redis = Existing::from_env(&["redis", "valkey"]);
    let external_redlock = Existing::from_env(&["redlock"]);
    let single_server_cases = [
        caller_connection::list_cases(),
        connection::list_cases(),
        fence::list_cases(),
        grace_period::list_cases(),
        layout::list_cases(),
        model::list_cases(),
        resources::list_cases(),
    ];
    interop::register_tests(Suite::new())
        .subject(
            Subject::served(Redis::SINGLE, RedisBackend::connect)
                .expect_skips(&[])
                .with(single_server_cases.into_iter().flatten()),
        )
        .subject(
            Subject::served(Redis::REDLOCK, RedlockBackend::connect)
                .expect_skips(&[])
                .with(redlock::list_cases()),
        )
        .subjects(topologies::list_subjects())
        .subjects(external_redis.map(|topology| Subject::served(topology, RedisBackend::connect)))
        .subjects(
            external_redlock.map(|topology| Subject::served(topology, RedlockBackend::connect)),
        )
        .run()
}
