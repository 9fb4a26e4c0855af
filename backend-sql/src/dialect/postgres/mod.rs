//! The dialect for PostgreSQL, connected directly or through a pooler.

mod listen;
mod options;

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use leasehold_core::{
    Caution, Error, ErrorKind, Result, Settings,
    backend::{StoreUrl, WakeUps},
};
use secrecy::ExposeSecret;
use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection, PgConnection, Pool, Postgres, Row,
    error::DatabaseError, postgres::PgConnectOptions,
};

use self::{listen::Listener, options::build_connect_options};
use super::{
    Append, Dialect, Driver, Syntax, build_caution, collect_result_set, get_scalar,
    join_with_commas,
    network::{self, OptionsSource, Secrets},
};
use crate::{
    connection::{ConnectionPool, ConnectionRole, Connector, Request, ResultSet, Session},
    error::{ErrorClass, build_url_error},
    notify::Notification,
    table::Table,
};

const SYNTAX: Syntax = Syntax {
    quote: '"',
    binary_delimiters: ["decode('", "','hex')"],
    name_in_hex: "encode(name, 'hex')",
    now: "(date_part('epoch', clock_timestamp()) * 1e6)::bigint",
};

/// Serializes table creation, because concurrent `CREATE TABLE IF NOT EXISTS` statements can fail.
const DDL_LOCK: &str = "SELECT pg_advisory_xact_lock(7810756255721549676)";

struct Server {
    options: Arc<OptionsSource<Postgres>>,
    table: Table,
    response_timeout: Duration,
    /// True if connections do not go through a pooler, which `LISTEN` requires.
    is_direct: AtomicBool,
    /// True if only version 1 of the procedure exists, whose lock timeout is always 5 s.
    has_old_procedure: AtomicBool,
}

pub(crate) fn create_dialect(mut url: StoreUrl, table: &Table) -> Result<Arc<dyn Dialect>> {
    let Secrets { password, key_file } = Secrets::extract_from_url(&mut url)?;
    let mut options: PgConnectOptions =
        (url.for_driver("postgres").expose_secret().parse()).map_err(build_url_error)?;
    if let Some(password) = password {
        options = options.password(&password);
    }
    if let Some(key_file) = key_file {
        options = options.ssl_client_key(key_file);
    }
    let options = OptionsSource::Fixed(options);
    Ok(Server::new_shared(options, table, url.settings()))
}

#[async_trait]
impl Driver for Postgres {
    fn build_lock_ddl(table: &Table) -> String {
        let default = Table::default();
        include_str!("../../../sql/postgres.sql")
            .replace(&default.to_quoted('"'), &table.to_quoted('"'))
            .replace(
                &format!("PROCEDURE {}", build_procedure_name(&default, 2)),
                &format!("PROCEDURE {}", build_procedure_name(table, 2)),
            )
    }

    fn dialect_from_pool(
        pool: &Pool<Self>,
        table: &Table,
        settings: &Settings,
    ) -> Result<Arc<dyn Dialect>> {
        let options = OptionsSource::Pool(pool.clone());
        Ok(Server::new_shared(options, table, settings))
    }

    fn classify_error(error: &dyn DatabaseError) -> ErrorClass {
        let state = error.code().unwrap_or_default();
        // PgBouncer reports all its errors with SQLSTATE class 08 (connection exception).
        let has_text = |text: &str| error.message().contains(text);
        match state.get(..2) {
            Some("40") => ErrorClass::Contention,
            Some("55") if state == "55P03" => ErrorClass::LockTimeout,
            Some("08") if has_text("authentication failed") || has_text("no such ") => {
                ErrorClass::Config
            }
            // Features, data, constraints, login, database, schema, permissions, identifiers, limits.
            Some("0A" | "22" | "23" | "28" | "3D" | "3F" | "42" | "54") => ErrorClass::Config,
            _ => ErrorClass::Outage,
        }
    }

    fn build_fence_ddl(table: &Table) -> String {
        format!(
            "CREATE TABLE IF NOT EXISTS {} (resource bytea PRIMARY KEY, token bigint NOT NULL)",
            table.to_quoted('"')
        )
    }

    async fn execute_ddl(pool: &Pool<Self>, ddl: String) -> sqlx::Result<()> {
        let create = AssertSqlSafe(format!("{DDL_LOCK}; {ddl}"));
        sqlx::raw_sql(create).execute(pool).await.map(drop)
    }

    async fn upsert_token(
        connection: &mut Self::Connection,
        table: &Table,
        resource: &[u8],
        token: i64,
    ) -> sqlx::Result<i64> {
        let upsert = format!(
            "INSERT INTO {} AS seen (resource, token) VALUES ($1, $2)
             ON CONFLICT (resource) DO UPDATE SET token = greatest(seen.token, excluded.token)
             RETURNING token",
            table.to_quoted('"')
        );
        let upsert = sqlx::query_scalar(AssertSqlSafe(upsert))
            .bind(resource)
            .bind(token);
        // An unnamed statement inside a transaction is safe behind a pooler.
        upsert.persistent(false).fetch_one(connection).await
    }
}

impl Server {
    fn new_shared(
        options: OptionsSource<Postgres>,
        table: &Table,
        settings: &Settings,
    ) -> Arc<dyn Dialect> {
        Arc::new(Self {
            options: Arc::new(options),
            table: table.clone(),
            response_timeout: settings.response_timeout(),
            is_direct: AtomicBool::new(false),
            has_old_procedure: AtomicBool::new(false),
        })
    }

    /// Returns the server's lock timeout. It is below the response timeout, so that the client
    /// receives the server's error, and retains its other connections.
    fn get_lock_timeout_ms(&self) -> u128 {
        self.response_timeout.as_millis() * 9 / 10
    }
}

/// Makes the server abort a statement within 100 ms after its client closes the connection.
///
/// The setting lasts for the session, so it is applied only if the server received
/// `application_name` at startup, which rules out a pooler.
async fn enable_disconnect_check(
    connection: &mut PgConnection,
    application_name: &str,
) -> sqlx::Result<()> {
    let request = format!(
        "SELECT set_config('client_connection_check_interval', '100', false) FROM pg_settings
         WHERE name = 'application_name' AND source = 'client'
             AND convert_to(setting, 'UTF8') = {}
             AND current_setting('client_connection_check_interval', true) = '0'",
        SYNTAX.format_bytes(application_name)
    );
    match connection.execute_request(&request.into()).await {
        // A server on an operating system that cannot detect the disconnect rejects the value.
        Ok(_) | Err(sqlx::Error::Database(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

fn build_procedure_name(table: &Table, version: u8) -> String {
    table
        .with_suffix(&format!("_append_v{version}"))
        .to_quoted('"')
}

#[async_trait]
impl Connector for Server {
    fn describe_endpoint(&self) -> String {
        let options = self.options.get_options();
        let address = network::format_address(
            options.get_socket(),
            options.get_host(),
            options.get_port(),
            options.get_database(),
        );
        format!("PostgreSQL at {address}")
    }

    async fn connect(&self) -> sqlx::Result<Box<dyn Session>> {
        let options = build_connect_options(&self.options);
        let has_socket = options.get_socket().is_some() || options.get_host().starts_with('/');
        let mut connection = (options.connect().await)
            .map_err(|error| network::map_missing_tls_file(error, has_socket))?;
        let application_name = options.get_application_name().unwrap_or_default();
        enable_disconnect_check(&mut connection, application_name).await?;
        Ok(Box::new(connection))
    }

    fn classify_error(&self, error: &dyn DatabaseError) -> ErrorClass {
        Postgres::classify_error(error)
    }
}

#[async_trait]
impl Dialect for Server {
    fn syntax(&self) -> &'static Syntax {
        &SYNTAX
    }

    async fn install_schema(&self, pool: &ConnectionPool) -> Result<()> {
        let run = |sql: String| pool.execute_request(ConnectionRole::Setup, sql);
        // A pooler cannot forward a client's startup parameters, so it applies them with SET.
        let source = "SELECT source FROM pg_settings WHERE name = 'application_name'";
        let is_direct = get_scalar(&run(source.to_owned()).await?) == "client";
        self.is_direct.store(is_direct, Relaxed);

        let table = self.table.to_quoted('"');
        let fetch_persistence = |procedure_version| {
            let procedure = build_procedure_name(&self.table, procedure_version);
            run(format!(
                "SELECT relpersistence::text FROM pg_class
                 WHERE oid = to_regclass('{table}') AND has_function_privilege(to_regproc('{procedure}'), 'EXECUTE')"
            ))
        };
        let mut persistence = fetch_persistence(2).await?;
        if persistence.is_empty() {
            let ddl = Postgres::build_lock_ddl(&self.table);
            persistence = match run(self.wrap_statement(format!("{DDL_LOCK}; {ddl}"))).await {
                Ok(_) => fetch_persistence(2).await?,
                // A user who may not create the procedure can still use the previous version.
                Err(error) if error.kind() == ErrorKind::Config => {
                    let persistence = fetch_persistence(1).await?;
                    if persistence.is_empty() {
                        return Err(network::add_ddl_hint(&self.table, error));
                    }
                    self.has_old_procedure.store(true, Relaxed);
                    persistence
                }
                Err(error) => return Err(error),
            };
        }
        match get_scalar(&persistence) {
            "u" => Err(Error::config(format_args!(
                "{}: the table {} is unlogged, so a crash would lose live locks: \
                 run ALTER TABLE {table} SET LOGGED",
                pool.endpoint, self.table
            ))),
            _ => Ok(()),
        }
    }

    async fn fetch_cautions(&self, pool: &ConnectionPool) -> Result<Vec<Caution>> {
        let query = "SELECT 'fsync' WHERE current_setting('fsync') = 'off'
            UNION SELECT 'standby' FROM pg_stat_replication
            WHERE current_setting('synchronous_standby_names') = ''
                OR current_setting('synchronous_commit') = 'local'";
        let findings = pool
            .execute_request(ConnectionRole::General, query.to_owned())
            .await?;
        let describe_finding = |finding: &String| match finding.as_str() {
            "fsync" => build_caution(
                "fsync is off, so a power failure can lose a live lock",
                "set fsync = on",
            ),
            _ => build_caution(
                "commits do not wait for a standby, so a failover can lose a live lock",
                "set synchronous_standby_names and synchronous_commit = on",
            ),
        };
        Ok(findings.iter().flatten().map(describe_finding).collect())
    }

    fn build_append(&self, appends: &[Append], durable: bool) -> Request {
        let array = |item: fn(&Append) -> Option<String>| {
            format!(
                "'{{{}}}'",
                join_with_commas(appends.iter().filter_map(item))
            )
        };
        let (version, timeout_argument) = match self.has_old_procedure.load(Relaxed) {
            true => (1, String::new()),
            false => (2, format!("{},", self.get_lock_timeout_ms())),
        };
        format!(
            "CALL {}({},{},{},{},{},{durable},{timeout_argument}NULL)",
            build_procedure_name(&self.table, version),
            array(|append| Some(const_hex::encode(&append.key))),
            array(|append| Some(const_hex::encode(&append.record))),
            array(|append| Some(append.keep.to_string())),
            array(|append| append
                .snapshot
                .as_ref()
                .map(|_| const_hex::encode(&append.key))),
            array(|append| append.snapshot.as_ref().map(const_hex::encode)),
        )
        .into()
    }

    fn parse_append_response(&self, response: ResultSet) -> ResultSet {
        let columns = |row: &str| row.splitn(2, ' ').map(str::to_owned).collect();
        get_scalar(&response)
            .split_terminator('\t')
            .map(columns)
            .collect()
    }

    /// Statements in one request are one transaction, so these settings end with it.
    fn wrap_statement(&self, statement: String) -> String {
        format!(
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {};
             {statement}",
            self.get_lock_timeout_ms()
        )
    }

    fn build_delete(&self, condition: &str) -> String {
        let table = self.table.to_quoted('"');
        self.wrap_statement(format!(
            "SET LOCAL synchronous_commit = off;
             DELETE FROM {table} WHERE name = ANY (ARRAY(
                 SELECT name FROM {table} WHERE {condition} FOR UPDATE SKIP LOCKED
             ))"
        ))
    }

    fn build_notify(&self, notifications: &[Notification]) -> Option<String> {
        Some(self.wrap_statement(listen::build_notify(notifications)))
    }

    fn create_listener(
        &self,
        notifier: WakeUps,
    ) -> Option<Pin<Box<dyn Future<Output = ()> + Send>>> {
        let listener = Listener {
            options: self.options.clone(),
            response_timeout: self.response_timeout,
            notifier,
        };
        (self.is_direct.load(Relaxed)).then(|| Box::pin(listener.listen_forever()) as _)
    }
}

#[async_trait]
impl Session for PgConnection {
    async fn execute_request(&mut self, request: &Request) -> sqlx::Result<ResultSet> {
        let rows = sqlx::raw_sql(request.sql.clone()).fetch_all(self).await?;
        collect_result_set(&rows, |row, column| {
            let text: Option<String> = row.try_get_unchecked(column)?;
            Ok(text.unwrap_or_default())
        })
    }

    async fn close(self: Box<Self>) -> sqlx::Result<()> {
        Connection::close(*self).await
    }
}
