//! The dialect for MySQL and MariaDB.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use leasehold_core::{Caution, Error, Result, Settings, backend::StoreUrl};
use secrecy::ExposeSecret;
use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection, MySql, MySqlConnection, Pool, Row,
    error::DatabaseError,
    mysql::{MySqlConnectOptions, MySqlDatabaseError},
};

use super::{
    Append, Dialect, Driver, Syntax, build_caution, collect_result_set, get_scalar,
    join_with_commas,
    network::{self, OptionsSource, Secrets},
};
use crate::{
    connection::{ConnectionPool, ConnectionRole, Connector, Request, ResultSet, Session},
    error::{ErrorClass, build_url_error},
    log::{AT, HEADER, MARK_LEN},
    table::Table,
};

const SYNTAX: Syntax = Syntax {
    quote: '`',
    binary_delimiters: ["X'", "'"],
    name_in_hex: "HEX(name)",
    // NOW() is constant during a statement, and UNIX_TIMESTAMP() may overflow in 2038.
    now: "TIMESTAMPDIFF(MICROSECOND,DATE'1970-01-01',SYSDATE(6))",
};

/// Builds the session settings of the backend's connections, which override the server's defaults.
///
/// In strict mode, a log that exceeds the packet size is an error instead of an empty string. The
/// timeouts, which are in whole seconds, abort a request that its client has cancelled or stopped
/// reading. Read committed takes no gap locks, so transactions that lock rows in key order cannot
/// deadlock.
fn build_session_settings(response_timeout: Duration) -> String {
    let lock_timeout = response_timeout.as_secs().max(1);
    format!(
        "SET time_zone = '+00:00', sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION',
             autocommit = 1, completion_type = 0, sql_select_limit = 1000000,
             eq_range_index_dive_limit = 1, net_write_timeout = 5,
             innodb_lock_wait_timeout = {lock_timeout}, lock_wait_timeout = {lock_timeout};
         SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED"
    )
}

struct Server {
    options: OptionsSource<MySql>,
    table: Table,
    response_timeout: Duration,
    /// True if the server supports `INSERT ... RETURNING` (MariaDB 10.5 or later).
    has_returning: AtomicBool,
}

impl Server {
    fn new_shared(
        options: OptionsSource<MySql>,
        table: &Table,
        settings: &Settings,
    ) -> Arc<dyn Dialect> {
        Arc::new(Self {
            options,
            table: table.clone(),
            response_timeout: settings.response_timeout(),
            has_returning: AtomicBool::new(false),
        })
    }
}

pub(crate) fn create_dialect(mut url: StoreUrl, table: &Table) -> Result<Arc<dyn Dialect>> {
    let Secrets { password, key_file } = Secrets::extract_from_url(&mut url)?;
    let mut options: MySqlConnectOptions =
        (url.for_driver("mysql").expose_secret().parse()).map_err(build_url_error)?;
    if let Some(password) = password {
        options = options.password(&password);
    }
    if let Some(key_file) = key_file {
        options = options.ssl_client_key(key_file);
    }
    if options.get_database().is_none() && table.split_schema().0.is_none() {
        return Err(Error::config(
            "the URL has no database name: expected the form mysql://user@localhost/shop",
        ));
    }
    let options = OptionsSource::Fixed(options);
    Ok(Server::new_shared(options, table, url.settings()))
}

#[async_trait]
impl Driver for MySql {
    fn build_lock_ddl(table: &Table) -> String {
        let default = Table::default().to_quoted('`');
        include_str!("../../sql/mysql.sql").replace(&default, &table.to_quoted('`'))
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
        let number = (error.try_downcast_ref()).map(MySqlDatabaseError::number);
        let state = error.code().unwrap_or_default();
        match (number, state.get(..2)) {
            // A deadlock, which rolls the transaction back.
            (Some(1213), _) => ErrorClass::Contention,
            // A lock wait timed out, or an append assigned NULL because its deadline had passed.
            (Some(1205 | 1048), _) => ErrorClass::LockTimeout,
            // The user's connection limit is reached.
            (Some(1203 | 1226), _) => ErrorClass::Outage,
            // The host is not allowed, a packet is too large, a column has no default, the binary log
            // takes only statements, the password has expired, TLS is required.
            (Some(1130 | 1153 | 1301 | 1364 | 1665 | 1820 | 1862 | 3159), _) => ErrorClass::Config,
            // Data, constraints, login, database, permissions and identifiers.
            (_, Some("22" | "23" | "28" | "3D" | "42")) => ErrorClass::Config,
            _ => ErrorClass::Outage,
        }
    }

    fn build_fence_ddl(table: &Table) -> String {
        format!(
            "CREATE TABLE IF NOT EXISTS {} (resource VARBINARY(1024) PRIMARY KEY, token BIGINT NOT NULL) \
             ENGINE = InnoDB ROW_FORMAT = DYNAMIC",
            table.to_quoted('`')
        )
    }

    async fn execute_ddl(pool: &Pool<Self>, ddl: String) -> sqlx::Result<()> {
        sqlx::raw_sql(AssertSqlSafe(ddl))
            .execute(pool)
            .await
            .map(drop)
    }

    async fn upsert_token(
        connection: &mut Self::Connection,
        table: &Table,
        resource: &[u8],
        token: i64,
    ) -> sqlx::Result<i64> {
        let table = table.to_quoted('`');
        let upsert = format!(
            "INSERT INTO {table} (resource, token) VALUES (?, ?)
             ON DUPLICATE KEY UPDATE token = GREATEST(token, ?)"
        );
        let upsert = sqlx::query(AssertSqlSafe(upsert))
            .bind(resource)
            .bind(token)
            .bind(token);
        upsert.execute(&mut *connection).await?;
        // A non-locking read could return a stale token from the transaction's snapshot.
        let read = format!("SELECT token FROM {table} WHERE resource = ? FOR UPDATE");
        let read = sqlx::query_scalar(AssertSqlSafe(read)).bind(resource);
        read.fetch_one(connection).await
    }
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
        format!("MySQL at {address}")
    }

    async fn connect(&self) -> sqlx::Result<Box<dyn Session>> {
        let options = self.options.get_options();
        let mut connection = (options.connect().await).map_err(|error| {
            network::map_missing_tls_file(error, options.get_socket().is_some())
        })?;
        connection
            .execute_request(&build_session_settings(self.response_timeout).into())
            .await?;
        Ok(Box::new(connection))
    }

    fn classify_error(&self, error: &dyn DatabaseError) -> ErrorClass {
        MySql::classify_error(error)
    }
}

#[async_trait]
impl Dialect for Server {
    fn syntax(&self) -> &'static Syntax {
        &SYNTAX
    }

    async fn install_schema(&self, pool: &ConnectionPool) -> Result<()> {
        // Only MariaDB 10.5 or later executes the contents of this comment.
        let query = "SELECT 0 /*M!100500 + 1 */".to_owned();
        let has_returning =
            get_scalar(&pool.execute_request(ConnectionRole::Setup, query).await?) == "1";
        self.has_returning.store(has_returning, Relaxed);

        let (schema, name) = self.table.split_schema();
        let schema = schema.map_or("DATABASE()".to_owned(), |schema| format!("'{schema}'"));
        let find = format!(
            "SELECT COALESCE(engine, table_type) FROM information_schema.tables
             WHERE table_schema = {schema} AND table_name = '{name}'"
        );
        match get_scalar(&pool.execute_request(ConnectionRole::Setup, find).await?) {
            "InnoDB" => Ok(()),
            "" => (pool
                .execute_request(ConnectionRole::Setup, MySql::build_lock_ddl(&self.table))
                .await)
                .map(drop)
                .map_err(|error| network::add_ddl_hint(&self.table, error)),
            engine => Err(Error::config(format_args!(
                "{}: the table {} uses {engine}, and Leasehold requires InnoDB for transactions",
                pool.endpoint, self.table
            ))),
        }
    }

    async fn fetch_cautions(&self, pool: &ConnectionPool) -> Result<Vec<Caution>> {
        let query = "SELECT 'flush' FROM DUAL WHERE @@innodb_flush_log_at_trx_commit IN (0, 2)
            UNION SELECT 'binlog' FROM DUAL WHERE @@log_bin AND @@sync_binlog <> 1";
        let findings = pool
            .execute_request(ConnectionRole::General, query.to_owned())
            .await?;
        let describe_finding = |finding: &String| match finding.as_str() {
            "flush" => build_caution(
                "commits are not flushed to disk, so a crash can lose a live lock",
                "set innodb_flush_log_at_trx_commit = 1",
            ),
            _ => build_caution(
                "the binary log is not flushed at each commit, so a crash can lose a live lock",
                "set sync_binlog = 1",
            ),
        };
        Ok(findings.iter().flatten().map(describe_finding).collect())
    }

    /// InnoDB cannot skip the disk flush for one commit, so every append is durable.
    ///
    /// `VALUES(column)` is the only syntax for the inserted row that MySQL and MariaDB share.
    fn build_append(&self, appends: &[Append], _durable: bool) -> Request {
        let (table, now) = (self.table.to_quoted('`'), SYNTAX.now);
        let (header, start) = (
            SYNTAX.format_bytes(HEADER),
            SYNTAX.format_bytes([HEADER, AT].concat()),
        );
        let records = join_with_commas(appends.iter().map(|append| {
            let (key, record) = (
                SYNTAX.format_bytes(&append.key),
                SYNTAX.format_bytes(&append.record),
            );
            let keep = append.keep;
            format!("({key},{now}+{keep},CONCAT({start},keep_until-{keep},{record}))")
        }));
        let is_ours = format!("LEFT(log, {}) = {header}", HEADER.len());
        // The lock timeout applies to each row. To limit the whole statement, a row that is locked
        // after the deadline is assigned NULL, which is an error. MariaDB's `max_statement_time` is
        // unsuitable: it can also interrupt the commit's wait for a replica.
        let is_late = format!(
            "SYSDATE(6) > NOW(6) + INTERVAL {} MICROSECOND",
            self.response_timeout.as_micros()
        );
        let mut request = format!(
            "INSERT INTO {table} (name, keep_until, log) VALUES {records}
             ON DUPLICATE KEY UPDATE
                 keep_until = IF({is_late}, NULL,
                     IF({is_ours}, GREATEST(keep_until, VALUES(keep_until)), keep_until)),
                 log = IF({is_ours}, CONCAT(log, SUBSTRING(VALUES(log), {header_len} + 1)), log)",
            header_len = HEADER.len(),
        );
        let has_returning = self.has_returning.load(Relaxed);
        if has_returning {
            request += " RETURNING HEX(name), log";
        } else {
            let keys = join_with_commas(
                appends
                    .iter()
                    .map(|append| SYNTAX.format_bytes(&append.key)),
            );
            request += &format!("; SELECT HEX(name), log FROM {table} WHERE name IN ({keys})");
        }
        let snapshots = join_with_commas(appends.iter().filter_map(|append| {
            let (snapshot, key) = (
                SYNTAX.format_bytes(append.snapshot.as_ref()?),
                SYNTAX.format_bytes(&append.key),
            );
            Some(format!("({key},{snapshot},0)"))
        }));
        if !snapshots.is_empty() {
            let mark_at = format!("LOCATE(RIGHT(VALUES(log), {MARK_LEN}), log)");
            request += &format!(
                "; INSERT INTO {table} (name, log, keep_until) VALUES {snapshots}
                 ON DUPLICATE KEY UPDATE log = IF(
                     {mark_at} > 0, CONCAT(VALUES(log), SUBSTRING(log, {mark_at} + {MARK_LEN})), log
                 )"
            );
        }
        match has_returning && snapshots.is_empty() {
            true => request.into(),
            false => format!("BEGIN; {request}; COMMIT").into(),
        }
    }

    fn build_delete(&self, condition: &str) -> String {
        format!(
            "DELETE FROM {} WHERE {condition}",
            self.table.to_quoted('`')
        )
    }
}

#[async_trait]
impl Session for MySqlConnection {
    async fn execute_request(&mut self, request: &Request) -> sqlx::Result<ResultSet> {
        let rows = sqlx::raw_sql(request.sql.clone()).fetch_all(self).await?;
        collect_result_set(&rows, |row, column| {
            Ok(String::from_utf8_lossy(row.try_get_unchecked(column)?).into_owned())
        })
    }

    async fn close(self: Box<Self>) -> sqlx::Result<()> {
        Connection::close(*self).await
    }
}
