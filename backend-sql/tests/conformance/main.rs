//! Runs the conformance suite and the SQL-specific cases on each database.

mod connections;
mod fence;
mod notifications;
mod pool;
mod rows;
mod server;
mod sqlite;
mod support;
mod table;
mod timeouts;

use std::{
    env,
    process::{ExitCode, Termination},
};

use leasehold_conformance::{
    Subject, Suite, Topology,
    servers::{Existing, MySql, PgBouncer, Postgres, Sqlite},
};
use leasehold_sql::SqlBackend;

use self::support::TestDatabase;

fn main() -> ExitCode {
    if let Ok(url) = env::var(table::CHILD_URL_VARIABLE) {
        return table::run_child_process(&url).report();
    }
    let external_servers = Existing::from_env(&["postgres", "mysql", "mariadb", "sqlite"]);
    Suite::new()
        .subject(build_subject::<sqlx::Sqlite>(Sqlite).with(sqlite::list_cases()))
        .subject(
            build_subject::<sqlx::Postgres>(Postgres)
                .with(server::list_cases::<sqlx::Postgres>())
                .with(server::list_postgres_cases())
                .with(connections::list_server_cases())
                .with(timeouts::list_cases::<sqlx::Postgres>())
                .with(timeouts::list_direct_cases())
                .with(notifications::list_direct_cases()),
        )
        .subject(
            build_subject::<sqlx::Postgres>(PgBouncer)
                .with(connections::list_server_cases())
                .with(timeouts::list_cases::<sqlx::Postgres>())
                .with(timeouts::list_pooler_cases())
                .with(notifications::list_pooler_cases()),
        )
        .subject(
            build_subject::<sqlx::MySql>(MySql)
                .with(server::list_cases::<sqlx::MySql>())
                .with(connections::list_server_cases())
                .with(timeouts::list_cases::<sqlx::MySql>()),
        )
        .subjects(external_servers.map(|server| Subject::served(server, SqlBackend::connect)))
        .run()
}

fn build_subject<DB: TestDatabase>(topology: impl Topology) -> Subject {
    Subject::served(topology, SqlBackend::connect)
        .expect_skips(&[])
        .with(connections::list_cases::<DB>())
        .with(table::list_cases::<DB>())
        .with(rows::list_cases::<DB>())
        .with(pool::list_cases::<DB>())
        .with(fence::list_cases::<DB>())
}
