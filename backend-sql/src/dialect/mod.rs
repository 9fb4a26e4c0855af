//! The database-specific code: connecting, and the SQL of a few statements.
//!
//! Requests to a server are unprepared, for two reasons: a pooler such as PgBouncer can execute
//! another client's prepared statement of the same name, and only an unprepared request can contain
//! a whole transaction. User input is therefore never inserted into SQL as text. Names and records
//! are hex-encoded, and a [`Table`] or namespace cannot contain a quote.

#[cfg(feature = "mysql")]
pub(crate) mod mysql;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod network;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
#[cfg(feature = "sqlite")]
pub(crate) mod sqlite;

use std::{pin::Pin, sync::Arc};

use async_trait::async_trait;
use leasehold_core::{Caution, Result, Settings, backend::WakeUps};
use sqlx::{Pool, Row, error::DatabaseError};

use crate::{
    connection::{ConnectionPool, Connector, Request, ResultSet},
    error::ErrorClass,
    notify::Notification,
    table::Table,
};

/// A supported database: `sqlx::Postgres`, `sqlx::MySql` or `sqlx::Sqlite`.
#[expect(private_bounds, reason = "sealed")]
pub trait Database: Driver {}

impl<DB: Driver> Database for DB {}

/// The operations that depend only on the kind of database, not on a [`Dialect`] instance.
#[async_trait]
pub(crate) trait Driver: sqlx::Database {
    /// Builds the statements that create the lock table.
    fn build_lock_ddl(table: &Table) -> String;

    /// Creates a dialect that uses the connect options of `pool`.
    fn dialect_from_pool(
        pool: &Pool<Self>,
        table: &Table,
        settings: &Settings,
    ) -> Result<Arc<dyn Dialect>>;

    fn classify_error(error: &dyn DatabaseError) -> ErrorClass;

    /// Builds the statement that creates a fence table.
    fn build_fence_ddl(table: &Table) -> String;

    /// Executes `ddl` on the application's `pool`. Concurrent calls are safe.
    async fn execute_ddl(pool: &Pool<Self>, ddl: String) -> sqlx::Result<()>;

    /// Locks the row of `resource`, stores `token` if it is higher, and returns the stored token.
    async fn upsert_token(
        connection: &mut Self::Connection,
        table: &Table,
        resource: &[u8],
        token: i64,
    ) -> sqlx::Result<i64>;
}

/// The statements for one lock table in one database.
#[async_trait]
pub(crate) trait Dialect: Connector {
    fn syntax(&self) -> &'static Syntax;

    /// Rejects a database that is unsafe for locks, and creates the table if it does not exist.
    async fn install_schema(&self, pool: &ConnectionPool) -> Result<()>;

    async fn fetch_cautions(&self, pool: &ConnectionPool) -> Result<Vec<Caution>>;

    /// Builds one transaction that locks the rows in the order of `appends`, creates or appends to
    /// each row of this layout, and applies each snapshot whose mark is still in the log.
    fn build_append(&self, appends: &[Append], durable: bool) -> Request;

    /// Converts the response to [`build_append`](Self::build_append) to rows of a hex-encoded name
    /// and its log.
    fn parse_append_response(&self, response: ResultSet) -> ResultSet {
        response
    }

    /// Builds the request that executes a dialect-independent `statement`.
    fn wrap_statement(&self, statement: String) -> String {
        statement
    }

    /// Builds a request that deletes the rows matching `condition`, and cannot deadlock with appends.
    fn build_delete(&self, condition: &str) -> String;

    /// Builds the request that sends notifications to other clients, if the database supports it.
    fn build_notify(&self, _notifications: &[Notification]) -> Option<String> {
        None
    }

    /// Creates the task that receives notifications until it is dropped, if the database supports it.
    fn create_listener(
        &self,
        _notifier: WakeUps,
    ) -> Option<Pin<Box<dyn Future<Output = ()> + Send>>> {
        None
    }
}

/// The SQL fragments that the dialect-independent statements use.
pub(crate) struct Syntax {
    /// The delimiter of an identifier.
    pub(crate) quote: char,
    /// The prefix and suffix that make hex digits a binary literal.
    pub(crate) binary_delimiters: [&'static str; 2],
    /// The expression for the hex-encoded column `name`.
    pub(crate) name_in_hex: &'static str,
    /// The expression for the Unix time in microseconds. It must be evaluated for each row, not at
    /// the start of the statement. Otherwise a statement that was blocked on one row could assign
    /// an old ticket to a name whose row was swept in the meantime.
    pub(crate) now: &'static str,
}

impl Syntax {
    /// Formats `bytes` as a binary literal.
    pub(crate) fn format_bytes(&self, bytes: impl AsRef<[u8]>) -> String {
        let [prefix, suffix] = self.binary_delimiters;
        [prefix, &const_hex::encode(bytes), suffix].concat()
    }
}

/// The data to append to one row.
pub(crate) struct Append {
    pub(crate) key: Vec<u8>,
    /// The part of the record after its timestamp.
    pub(crate) record: String,
    /// The time during which the row must not be swept, in microseconds from now.
    pub(crate) keep: u64,
    /// Replaces the log up to the mark with which the snapshot ends.
    pub(crate) snapshot: Option<String>,
}

pub(crate) fn join_with_commas(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(",")
}

/// Converts every column of `rows` to text with `read_column`.
fn collect_result_set<R: Row>(
    rows: &[R],
    read_column: impl Fn(&R, usize) -> sqlx::Result<String>,
) -> sqlx::Result<ResultSet> {
    let read_row = |row: &R| {
        (0..row.len())
            .map(|index| read_column(row, index))
            .collect()
    };
    rows.iter().map(read_row).collect()
}

/// Returns the first column of the first row, or an empty string if there is none.
fn get_scalar(result_set: &ResultSet) -> &str {
    (result_set.first().and_then(|row| row.first())).map_or("", String::as_str)
}

fn build_caution(risk: &str, fix: &str) -> Caution {
    Caution {
        risk: risk.to_owned(),
        fix: fix.to_owned(),
    }
}
