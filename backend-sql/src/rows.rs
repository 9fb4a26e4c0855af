//! The lock table as rows of bytes and text, in the statements that all dialects share.

use std::{ops::Range, sync::Arc, time::Duration};

use foldhash::HashMap;
use leasehold_core::Result;

use crate::{
    connection::{ConnectionPool, ConnectionRole, ResultSet},
    dialect::{Append, Dialect, Syntax, join_with_commas},
    log::HEADER,
    table::Table,
};

/// The most rows that one statement of a sweep deletes.
const SWEEP_PAGE: usize = 1000;

/// A row as it was read.
pub(crate) struct Row {
    pub(crate) key: Vec<u8>,
    pub(crate) log: String,
    /// The database's time.
    pub(crate) read_at: Duration,
}

pub(crate) struct Rows {
    pub(crate) dialect: Arc<dyn Dialect>,
    pub(crate) pool: ConnectionPool,
    pub(crate) table: Table,
    syntax: &'static Syntax,
    quoted: String,
}

impl Rows {
    /// Creates the table if it does not exist, and checks its columns and the user's permissions.
    pub(crate) async fn open(
        dialect: Arc<dyn Dialect>,
        table: Table,
        response_timeout: Duration,
    ) -> Result<Self> {
        let pool = ConnectionPool::new(dialect.clone(), response_timeout);
        dialect.install_schema(&pool).await?;
        let syntax = dialect.syntax();
        let quoted = table.to_quoted(syntax.quote);
        let check = format!(
            "INSERT INTO {quoted} (name, log, keep_until)
             SELECT name, log, keep_until FROM {quoted} WHERE 1 = 0;
             UPDATE {quoted} SET log = log WHERE name = '' AND 1 = 0;
             DELETE FROM {quoted} WHERE name = '' AND 1 = 0"
        );
        (pool.execute_request(ConnectionRole::Setup, dialect.wrap_statement(check))).await?;
        Ok(Self {
            dialect,
            pool,
            table,
            syntax,
            quoted,
        })
    }

    /// Appends in one transaction, and returns logs by key. `appends` are in key order, so that no
    /// two transactions wait for each other.
    pub(crate) async fn append(
        &self,
        role: ConnectionRole,
        appends: &[Append],
        durable: bool,
    ) -> Result<HashMap<Vec<u8>, String>> {
        let dialect = &self.dialect;
        let response = (self
            .pool
            .execute_request(role, dialect.build_append(appends, durable)))
        .await?;
        let keyed = |row: Vec<String>| {
            let [key, log] = row.try_into().ok()?;
            Some((const_hex::decode(key).ok()?, log))
        };
        Ok((dialect
            .parse_append_response(response)
            .into_iter()
            .filter_map(keyed))
        .collect())
    }

    /// Those of the rows that exist.
    pub(crate) async fn get(&self, keys: impl IntoIterator<Item = Vec<u8>>) -> Result<Vec<Row>> {
        let keys = join_with_commas(keys.into_iter().map(|key| self.syntax.format_bytes(key)));
        self.select("log", &format!("name IN ({keys})")).await
    }

    /// The first `limit` rows of a range.
    pub(crate) async fn scan(&self, keys: Range<&[u8]>, limit: usize) -> Result<Vec<Row>> {
        let (start, end) = (
            self.syntax.format_bytes(keys.start),
            self.syntax.format_bytes(keys.end),
        );
        let rest = format!("name >= {start} AND name < {end} ORDER BY name LIMIT {limit}");
        self.select("log", &rest).await
    }

    /// Deletes a page of the rows `after` a key whose time has passed, in any namespace. Returns
    /// where to go on from, unless that was all.
    pub(crate) async fn sweep(&self, after: &[u8]) -> Result<Option<Vec<u8>>> {
        let is_ours = format!("substr(log, 1, {}) = '{HEADER}'", HEADER.len());
        let rest = format!(
            "name > {} AND keep_until < (SELECT {}) AND {is_ours} ORDER BY name LIMIT {SWEEP_PAGE}",
            self.syntax.format_bytes(after),
            self.syntax.now,
        );
        let mut idle = self.select("''", &rest).await?;
        let Some(now) = idle.first().map(|row| row.read_at.as_micros()) else {
            return Ok(None);
        };
        let keys = join_with_commas(idle.iter().map(|row| self.syntax.format_bytes(&row.key)));
        // Asked again, since a row may have been used in between.
        let condition = format!("name IN ({keys}) AND keep_until < {now}");
        let delete = self.dialect.build_delete(&condition);
        self.pool
            .execute_request(ConnectionRole::General, delete)
            .await?;
        let is_full = idle.len() == SWEEP_PAGE;
        Ok(idle.pop().filter(|_| is_full).map(|row| row.key))
    }

    async fn select(&self, log: &str, rest: &str) -> Result<Vec<Row>> {
        let Syntax {
            name_in_hex, now, ..
        } = self.syntax;
        let table = &self.quoted;
        let select = format!("SELECT {name_in_hex}, {log}, {now} FROM {table} WHERE {rest}");
        let request = self.dialect.wrap_statement(select);
        let response = self
            .pool
            .execute_request(ConnectionRole::General, request)
            .await?;
        parse(response).ok_or_else(|| {
            self.pool
                .build_unavailable_error("the response to SELECT has an unexpected format")
        })
    }
}

fn parse(response: ResultSet) -> Option<Vec<Row>> {
    let row = |row: Vec<String>| {
        let [key, log, now] = row.try_into().ok()?;
        Some(Row {
            key: const_hex::decode(key).ok()?,
            log,
            read_at: Duration::from_micros(now.parse().ok()?),
        })
    };
    response.into_iter().map(row).collect()
}
