//! Replicated topologies: Sentinel, Cluster, failover behind a single address, and TLS.

mod cluster;
mod failover;
mod permissions;
mod quorum;
mod sentinel;
mod single_address;
mod support;
mod tls;
mod urls;

use leasehold_conformance::{Subject, servers::RedisFailover};
use leasehold_redis::RedisBackend;

pub(crate) fn list_subjects() -> Vec<Subject> {
    let build_subject =
        |topology| Subject::served(topology, RedisBackend::connect).expect_skips(&[]);
    let build_failover_subject = |topology| {
        build_subject(topology)
            .with(failover::list_cases())
            .with(quorum::list_cases())
            .with(permissions::list_cases())
    };
    vec![
        build_failover_subject(RedisFailover::SENTINEL)
            .with(sentinel::list_cases())
            .with(single_address::list_cases())
            .with(urls::list_sentinel_cases()),
        build_failover_subject(RedisFailover::CLUSTER)
            .with(cluster::list_cases())
            .with(urls::list_cluster_cases()),
        build_subject(RedisFailover::SENTINEL.over_tls())
            .only(tls::list_cases())
            .with(tls::list_single_server_cases()),
        build_subject(RedisFailover::CLUSTER.over_tls()).only(tls::list_cases()),
    ]
}
