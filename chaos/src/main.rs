//! Compares Leasehold's backends under injected faults.

use std::process::ExitCode;

use leasehold::connect_backend;
use leasehold_chaos::{Chaos, Subject};
use leasehold_conformance::{
    Topology,
    servers::{Memcached, MySql, Postgres, Redis, RedisFailover, Sqlite, ZooKeeper},
};

fn main() -> ExitCode {
    Chaos::new()
        .subject(build_subject(Sqlite, "sqlite").alias("sqlite3"))
        .subject(
            build_subject(Postgres, "postgres")
                .alias("postgresql")
                .alias("pg"),
        )
        .subject(build_subject(MySql, "mysql").alias("mariadb"))
        .subject(build_subject(Memcached, "memcached").alias("memcache"))
        .subject(build_subject(ZooKeeper::ensemble(), "zookeeper").alias("zk"))
        .subject(build_subject(Redis::SINGLE, "redis").alias("valkey"))
        .subject(build_subject(RedisFailover::SENTINEL, "sentinel").alias("redis-sentinel"))
        .subject(build_subject(RedisFailover::CLUSTER, "cluster").alias("redis-cluster"))
        .subject(build_subject(Redis::REDLOCK, "redlock"))
        .subject(Subject::textbook())
        .run()
}

fn build_subject(topology: impl Topology, name: &str) -> Subject {
    Subject::dynamic(topology, connect_backend).named(name)
}
