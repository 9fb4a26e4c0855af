//! End-to-end tests that run the `leasehold` binary from shells and terminals against real servers.

mod errors;
mod lock_loss;
mod lock_options;
mod process;
mod procfs;
mod shell;
mod stores;
mod subcommands;
mod terminal;
mod tls;

use std::process::ExitCode;

use leasehold::{
    memcached::MemcachedBackend,
    redis::{RedisBackend, RedlockBackend},
    sql::SqlBackend,
    zookeeper::ZooKeeperBackend,
};
use leasehold_conformance::{
    Subject, Suite,
    servers::{Memcached, MySql, Postgres, Redis, RedisFailover, Sqlite, ZooKeeper},
};

fn main() -> ExitCode {
    let other_subjects = [
        Subject::served(RedisFailover::CLUSTER, RedisBackend::connect),
        Subject::served(RedisFailover::SENTINEL, RedisBackend::connect),
        Subject::served(Memcached, MemcachedBackend::connect),
        Subject::served(Redis::REDLOCK, RedlockBackend::connect),
        Subject::served(ZooKeeper::single(), ZooKeeperBackend::connect),
    ];
    let sql_subjects = [
        Subject::served(MySql, SqlBackend::connect),
        Subject::served(Postgres, SqlBackend::connect),
    ];
    let tls_subjects = [
        Subject::served(RedisFailover::SENTINEL.over_tls(), RedisBackend::connect),
        Subject::served(ZooKeeper::single().tls(), ZooKeeperBackend::connect),
    ];
    // Store-independent behaviour is tested on SQLite, which requires no server.
    let sqlite_cases = [
        stores::list_cases(),
        process::list_cases(),
        terminal::list_cases(),
    ];
    let redis_cases = [
        stores::list_cases(),
        lock_loss::list_cases(),
        errors::list_cases(),
        lock_options::list_cases(),
        subcommands::list_cases(),
    ];
    Suite::new()
        .subject(Subject::served(Redis::SINGLE, RedisBackend::connect).only(redis_cases.concat()))
        .subject(Subject::served(Sqlite, SqlBackend::connect).only(sqlite_cases.concat()))
        .subjects(other_subjects.map(|subject| subject.only(stores::list_cases())))
        .subjects(
            sql_subjects
                .map(|subject| subject.only([stores::list_cases(), tls::list_cases()].concat())),
        )
        .subjects(tls_subjects.map(|subject| subject.only(tls::list_cases())))
        .run()
}
