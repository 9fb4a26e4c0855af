//! Direct database access, claim builders and assertions for the SQL-specific cases.

use std::{error::Error as _, iter, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use leasehold_conformance::{Context, servers::SqlServer, wait_until};
use leasehold_core::{
    Backend, Error, ErrorKind, Locks, Name,
    backend::{Answer, Claim, Share, Standing, StoreUrl},
};
use leasehold_sql::{Database, SqlBackend};
use secrecy::ExposeSecret;
use sqlx::{
    AssertSqlSafe, MySql, Pool, Postgres, Row, Sqlite, pool::PoolOptions,
    postgres::PgConnectOptions, sqlite::SqliteConnectOptions,
};

/// A lease that is longer than any case.
pub(crate) const LONG_LEASE: Duration = Duration::from_mins(10);

/// Like `cases!`, for functions that are generic over the database.
macro_rules! generic_cases {
    ($database:ty; $($case:ident $(: $need:expr)?),* $(,)?) => {{
        $(let $case = $case::<$database>;)*
        leasehold_conformance::cases![$($case $(: $need)?),*]
    }};
}
pub(crate) use generic_cases;

/// Access to a database through sqlx, as an application has it.
pub(crate) trait TestDatabase: Database {
    const SCHEME: &str;

    fn parse_options(url: &str) -> Result<<Self::Connection as sqlx::Connection>::Options> {
        Ok(url.parse()?)
    }

    /// Executes `sql`, and returns the first column of the first row as text.
    async fn query_scalar(connection: &mut Self::Connection, sql: &str) -> Result<String>;

    /// Formats `text` as a binary literal.
    fn format_bytes(text: &str) -> String {
        format!("X'{}'", const_hex::encode(text))
    }
}

macro_rules! impl_query_scalar {
    () => {
        async fn query_scalar(connection: &mut Self::Connection, sql: &str) -> Result<String> {
            let rows = (sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(connection)).await?;
            let value = rows.first().map(|row| row.try_get_unchecked(0));
            Ok(value.transpose()?.unwrap_or_default())
        }
    };
}

impl TestDatabase for Sqlite {
    const SCHEME: &str = "sqlite";

    fn parse_options(url: &str) -> Result<SqliteConnectOptions> {
        let options: SqliteConnectOptions = url.parse()?;
        Ok(options.create_if_missing(true).busy_timeout(LONG_LEASE))
    }

    impl_query_scalar!();
}

impl TestDatabase for MySql {
    const SCHEME: &str = "mysql";

    impl_query_scalar!();
}

impl TestDatabase for Postgres {
    const SCHEME: &str = "postgres";

    fn parse_options(url: &str) -> Result<PgConnectOptions> {
        Ok(url.parse::<PgConnectOptions>()?.extra_float_digits(None))
    }

    impl_query_scalar!();

    fn format_bytes(text: &str) -> String {
        format!("'\\x{}'", const_hex::encode(text))
    }
}

/// Returns `postgres` if `DB` is PostgreSQL, and otherwise `mysql`.
pub(crate) fn select_by_dialect<DB: TestDatabase, T>(postgres: T, mysql: T) -> T {
    if DB::SCHEME == "postgres" {
        postgres
    } else {
        mysql
    }
}

/// Opens an sqlx pool on the case's database.
pub(crate) async fn open_pool<DB: TestDatabase>(
    context: &Context,
    max_connections: u32,
) -> Result<Pool<DB>> {
    let url = context.url()?.parse::<StoreUrl>()?.for_driver(DB::SCHEME);
    let connect_options = DB::parse_options(url.expose_secret())?;
    let pool_options = PoolOptions::new().max_connections(max_connections);
    Ok(pool_options.connect_with(connect_options).await?)
}

/// Executes `sql` on a new connection, and returns the first column of the first row as text.
pub(crate) async fn execute_sql<DB: TestDatabase>(context: &Context, sql: &str) -> Result<String> {
    let pool = open_pool::<DB>(context, 1).await?;
    let value = DB::query_scalar(&mut *pool.acquire().await?, sql).await;
    pool.close().await;
    value
}

/// Builds the `WHERE` clause that selects the row of the lock `name`.
pub(crate) fn build_row_filter<DB: TestDatabase>(context: &Context, name: &str) -> String {
    let key = DB::format_bytes(&format!("{}:{name}", context.settings().namespace));
    format!("WHERE name = {key}")
}

pub(crate) async fn read_log<DB: TestDatabase>(context: &Context, name: &str) -> Result<String> {
    let filter = build_row_filter::<DB>(context, name);
    execute_sql::<DB>(
        context,
        &format!("SELECT log FROM leasehold_locks {filter}"),
    )
    .await
}

pub(crate) async fn write_log<DB: TestDatabase>(
    context: &Context,
    name: &str,
    log: &str,
) -> Result<()> {
    let (filter, log) = (
        build_row_filter::<DB>(context, name),
        log.replace('\'', "''"),
    );
    let update = format!("UPDATE leasehold_locks SET log = '{log}' {filter}");
    execute_sql::<DB>(context, &update).await.map(drop)
}

/// Builds a table or user name that is unique to the case.
pub(crate) fn build_identifier(context: &Context) -> String {
    context.settings().namespace.as_str().replace('-', "_")
}

/// Builds an exclusive claim with [`LONG_LEASE`].
pub(crate) fn build_claim(name: &str) -> Claim {
    build_claim_with_lease(name, LONG_LEASE)
}

pub(crate) fn build_claim_with_lease(name: &str, lease: Duration) -> Claim {
    let name = Name::new(name).expect("the lock name must be valid");
    Claim::new(name, Share::EXCLUSIVE, lease)
}

/// Returns the ticket if the status in `response` is `Held`, and otherwise an error.
pub(crate) fn expect_held(response: Answer) -> Result<u64> {
    match response.standing {
        Standing::Held { ticket } => Ok(ticket),
        actual => bail!("expected Held, got {actual:?}"),
    }
}

/// Acquires and releases the uncontended lock `name`, and returns the ticket.
pub(crate) async fn acquire_and_release(
    backend: &dyn Backend,
    name: &str,
    lease: Duration,
) -> Result<u64> {
    let claim = build_claim_with_lease(name, lease);
    let ticket = expect_held(backend.acquire(&claim).await?)?;
    backend.release(&claim, Duration::ZERO).await?;
    Ok(ticket)
}

/// Connects a backend to the case's database, with the lock table `table`.
pub(crate) async fn connect_to_table(context: &Context, table: &str) -> Result<Arc<dyn Backend>> {
    context
        .backend_at(&format!("{}&table={table}", context.url()?))
        .await
}

/// Creates a client on `backend` with the case's settings.
pub(crate) async fn create_client(context: &Context, backend: SqlBackend) -> Result<Locks> {
    Ok(Locks::builder(backend)
        .settings(context.settings())
        .connect()
        .await?)
}

/// Checks that connecting to `url` returns a `Config` error that contains all `substrings`.
pub(crate) async fn expect_config_error(url: &str, substrings: &[&str]) -> Result<Error> {
    let result = async { SqlBackend::connect(url.parse()?).await }.await;
    expect_error(result, ErrorKind::Config, substrings)
}

/// Checks that `result` is an error of `kind` that contains all `substrings`, and returns it.
pub(crate) fn expect_error<T>(
    result: Result<T, Error>,
    kind: ErrorKind,
    substrings: &[&str],
) -> Result<Error> {
    let error = (result.err()).with_context(|| format!("expected {kind:?}, got Ok"))?;
    let contains_all = substrings.iter().all(|text| error.message().contains(text));
    ensure!(
        error.kind() == kind && contains_all,
        "expected {kind:?} containing {substrings:?}, got: {error}"
    );
    Ok(error)
}

/// Checks that the chain of sources of `error` contains an sqlx error.
pub(crate) fn expect_driver_error(error: &Error) -> Result<()> {
    let mut sources = iter::successors(error.source(), |&source| source.source());
    ensure!(
        sources.any(|source| source.is::<sqlx::Error>()),
        "expected an sqlx error as a source of {error:?}"
    );
    Ok(())
}

pub(crate) async fn configure_postgres(
    context: &Context,
    setting: &str,
    value: &str,
) -> Result<()> {
    let server = get_server(context)?;
    server
        .execute_sql(&format!("ALTER SYSTEM SET {setting} = '{value}'"))
        .await?;
    server.execute_sql("SELECT pg_reload_conf()").await?;
    wait_until("the setting to apply", || async {
        ensure!(server.execute_sql(&format!("SHOW {setting}")).await? == value);
        Ok(())
    })
    .await
}

pub(crate) fn get_server(context: &Context) -> Result<&SqlServer> {
    context.store_as()
}

/// Fails if the case's dedicated server has logged an error or a deadlock.
pub(crate) fn check_server_log(context: &Context) -> Result<()> {
    let log = context.store()?.log();
    let is_error = |line: &&str| line.contains("ERROR") || line.to_lowercase().contains("deadlock");
    let error_lines: Vec<_> = log.lines().filter(is_error).collect();
    ensure!(error_lines.is_empty(), "the server logged {error_lines:#?}");
    Ok(())
}
