//! The dialect for an SQLite file that the processes of one machine share.

mod guard;
mod queue;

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
    AssertSqlSafe, ConnectOptions, Pool, Row, Sqlite, SqliteConnection, error::DatabaseError,
    query::Query, sqlite::SqliteConnectOptions,
};

use tokio::sync::OnceCell;

use self::{guard::ConnectionGuard, queue::WriteQueue};
use super::{
    Append, Dialect, Driver, Syntax, build_caution, collect_result_set, get_scalar,
    join_with_commas,
};
use crate::{
    connection::{ConnectionPool, ConnectionRole, Connector, Request, ResultSet, Session},
    error::{ErrorClass, build_url_error},
    log::{AT, HEADER, MARK_LEN},
    table::Table,
};

const SYNTAX: Syntax = Syntax {
    quote: '"',
    binary_delimiters: ["X'", "'"],
    name_in_hex: "hex(name)",
    now: "CAST(round(unixepoch('subsec') * 1000) AS INTEGER) * 1000",
};

struct File {
    options: SqliteConnectOptions,
    table: Table,
    /// False for an application's pool: the application sets the journal mode, even of a new file.
    may_enable_wal: bool,
    has_wal: AtomicBool,
    queue: OnceCell<WriteQueue>,
}

/// A connection whose writes go through the [`WriteQueue`].
struct QueuedSession {
    /// `None` after a write was cancelled.
    connection: Option<ConnectionGuard>,
    queue: WriteQueue,
}

pub(crate) fn create_dialect(url: &StoreUrl, table: &Table) -> Result<Arc<dyn Dialect>> {
    let options: SqliteConnectOptions =
        (url.for_driver("sqlite").expose_secret().parse()).map_err(build_url_error)?;
    File::new_shared(options.create_if_missing(true), table, true)
}

#[async_trait]
impl Driver for Sqlite {
    fn build_lock_ddl(table: &Table) -> String {
        let default = Table::default().to_quoted('"');
        include_str!("../../../sql/sqlite.sql").replace(&default, &table.to_quoted('"'))
    }

    fn dialect_from_pool(
        pool: &Pool<Self>,
        table: &Table,
        _: &Settings,
    ) -> Result<Arc<dyn Dialect>> {
        File::new_shared((*pool.connect_options()).clone(), table, false)
    }

    fn classify_error(error: &dyn DatabaseError) -> ErrorClass {
        let extended = error.code().and_then(|code| code.parse::<u32>().ok());
        match extended.map(|code| code & 0xff) {
            // BUSY, LOCKED, PROTOCOL
            Some(5 | 6 | 15) => ErrorClass::Contention,
            // NOMEM, IOERR, FULL
            Some(7 | 10 | 13) => ErrorClass::Outage,
            _ => ErrorClass::Config,
        }
    }

    fn build_fence_ddl(table: &Table) -> String {
        format!(
            "CREATE TABLE IF NOT EXISTS {} (resource BLOB NOT NULL PRIMARY KEY, token INTEGER NOT NULL)",
            table.to_quoted('"')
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
        let upsert = format!(
            "INSERT INTO {} (resource, token) VALUES (?, ?)
             ON CONFLICT (resource) DO UPDATE SET token = max(token, excluded.token)
             RETURNING token",
            table.to_quoted('"')
        );
        let upsert = sqlx::query_scalar(AssertSqlSafe(upsert))
            .bind(resource)
            .bind(token);
        upsert.fetch_one(connection).await
    }
}

impl File {
    fn new_shared(
        mut options: SqliteConnectOptions,
        table: &Table,
        may_enable_wal: bool,
    ) -> Result<Arc<dyn Dialect>> {
        // The path is made absolute, so that a change of the working directory does not affect it.
        if !options
            .get_filename()
            .to_string_lossy()
            .starts_with("file:")
        {
            let path = std::path::absolute(options.get_filename()).map_err(|error| {
                Error::config(format_args!(
                    "the SQLite URL requires a file path, as in sqlite:locks.db: {error}"
                ))
                .with_source(error)
            })?;
            options = options.filename(path);
        }
        let options = (options.disable_statement_logging())
            // Applies to other programs' writes. It blocks the write queue, so it is short, and the
            // connection pool retries.
            .busy_timeout(Duration::from_millis(8));
        Ok(Arc::new(Self {
            options,
            table: table.clone(),
            may_enable_wal,
            has_wal: AtomicBool::new(false),
            queue: OnceCell::new(),
        }))
    }

    /// Builds a write transaction. It takes all locks at its start, so only its start can be busy.
    fn build_transaction(&self, statements: &[String], durable: bool) -> String {
        let has_wal = self.has_wal.load(Relaxed);
        // Without a write-ahead log, a level below FULL can corrupt the file.
        let level = if has_wal && !durable {
            "NORMAL"
        } else {
            "FULL"
        };
        let statements = match statements {
            // With a write-ahead log, autocommit is equivalent and saves thread wake-ups.
            [statement] if has_wal => statement.clone(),
            _ => format!("BEGIN EXCLUSIVE; {}; COMMIT", statements.join("; ")),
        };
        format!("PRAGMA synchronous = {level}; {statements}")
    }
}

#[async_trait]
impl Connector for File {
    fn describe_endpoint(&self) -> String {
        format!("SQLite at {}", self.options.get_filename().display())
    }

    /// SQLite allows one writer at a time.
    fn max_connections(&self) -> usize {
        1
    }

    async fn connect(&self) -> sqlx::Result<Box<dyn Session>> {
        let mut connection = self.options.connect().await?;
        let queue = self
            .queue
            .get_or_try_init(|| open_write_queue(&mut connection));
        Ok(Box::new(QueuedSession {
            queue: queue.await?.clone(),
            connection: Some(ConnectionGuard::new(connection)),
        }))
    }

    fn classify_error(&self, error: &dyn DatabaseError) -> ErrorClass {
        Sqlite::classify_error(error)
    }
}

#[async_trait]
impl Dialect for File {
    fn syntax(&self) -> &'static Syntax {
        &SYNTAX
    }

    async fn install_schema(&self, pool: &ConnectionPool) -> Result<()> {
        let run = |sql: &str| pool.execute_request(ConnectionRole::Setup, sql.to_owned());
        // The journal mode is persistent, so it is not changed if the file already has tables.
        let is_new = get_scalar(&run("SELECT count(*) FROM sqlite_schema").await?) == "0";
        let mode = if is_new && self.may_enable_wal {
            run("PRAGMA journal_mode = WAL").await?
        } else {
            run("PRAGMA journal_mode").await?
        };
        self.has_wal.store(get_scalar(&mode) == "wal", Relaxed);
        run(&Sqlite::build_lock_ddl(&self.table)).await.map(drop)
    }

    async fn fetch_cautions(&self, _pool: &ConnectionPool) -> Result<Vec<Caution>> {
        let no_wal = build_caution(
            "the database has no write-ahead log, so a long read transaction blocks renewals",
            "run PRAGMA journal_mode = WAL, or use a separate file for locks",
        );
        Ok(Vec::from_iter(
            (!self.has_wal.load(Relaxed)).then_some(no_wal),
        ))
    }

    /// Preparing a statement costs more than running it, so the rows come as one value of JSON.
    fn build_append(&self, appends: &[Append], durable: bool) -> Request {
        let (table, now) = (self.table.to_quoted('"'), SYNTAX.now);
        let row = |append: &Append, text: &str| {
            let (key, text) = (const_hex::encode(&append.key), const_hex::encode(text));
            format!(r#""{key}":"{:020}{text}""#, append.keep)
        };
        let (keep, text) = (
            "substr(value, 1, 20)",
            "CAST(unhex(substr(value, 21)) AS TEXT)",
        );
        let mut values = vec![join_with_commas(
            appends.iter().map(|append| row(append, &append.record)),
        )];
        let mut statements = vec![format!(
            "INSERT INTO {table} (name, log, keep_until)
             SELECT unhex(key), '{HEADER}{AT}' || ({now}) || {text}, {now} + {keep}
             FROM json_each('{{' || ? || '}}') WHERE true
             ON CONFLICT (name) DO UPDATE
             SET log = log || substr(excluded.log, {header_len} + 1),
                 keep_until = max(keep_until, excluded.keep_until)
             WHERE substr(log, 1, {header_len}) = '{HEADER}'
             RETURNING hex(name), log",
            header_len = HEADER.len(),
        )];
        let snapshots = join_with_commas(
            appends
                .iter()
                .filter_map(|append| Some(row(append, append.snapshot.as_ref()?))),
        );
        if !snapshots.is_empty() {
            let mark_at = format!("instr(log, substr(excluded.log, -{MARK_LEN}))");
            values.push(snapshots);
            statements.push(format!(
                "INSERT INTO {table} (name, log, keep_until)
                 SELECT unhex(key), {text}, 0 FROM json_each('{{' || ? || '}}') WHERE true
                 ON CONFLICT (name) DO UPDATE
                 SET log = excluded.log || substr(log, {mark_at} + {MARK_LEN})
                 WHERE {mark_at} > 0"
            ));
        }
        Request {
            values,
            ..self.build_transaction(&statements, durable).into()
        }
    }

    fn build_delete(&self, condition: &str) -> String {
        let table = self.table.to_quoted('"');
        self.build_transaction(&[format!("DELETE FROM {table} WHERE {condition}")], false)
    }
}

/// Uses the path that SQLite resolved, so that all paths to one file share a queue.
async fn open_write_queue(connection: &mut SqliteConnection) -> sqlx::Result<WriteQueue> {
    let query = "SELECT file FROM pragma_database_list WHERE name = 'main'";
    match get_scalar(&run(connection, query.to_owned().into()).await?) {
        "" => Err(sqlx::Error::Configuration(
            "an in-memory SQLite database is not shared between clients: use a file, as in \
             sqlite:locks.db, or use memory://"
                .into(),
        )),
        path => WriteQueue::open(path).map_err(|error| sqlx::Error::Configuration(error.into())),
    }
}

async fn run(
    connection: &mut SqliteConnection,
    Request { sql, values }: Request,
) -> sqlx::Result<ResultSet> {
    let query = sqlx::query(sql).persistent(!values.is_empty());
    let query = values.into_iter().fold(query, Query::bind);
    let rows = query.fetch_all(connection).await?;
    collect_result_set(&rows, |row, column| {
        Ok(String::from_utf8_lossy(row.try_get_unchecked(column)?).into_owned())
    })
}

#[async_trait]
impl Session for QueuedSession {
    async fn execute_request(&mut self, request: &Request) -> sqlx::Result<ResultSet> {
        let mut connection = self.connection.take().ok_or(sqlx::Error::WorkerCrashed)?;
        let (only_reads, request) = (request.sql.as_str().starts_with("SELECT"), request.clone());
        let running = async move { (run(connection.get_mut(), request).await, connection) };
        let (response, connection) = match only_reads {
            true => running.await,
            false => self.queue.submit_write(running).await?,
        };
        self.connection = Some(connection);
        response
    }

    async fn close(self: Box<Self>) -> sqlx::Result<()> {
        match self.connection {
            Some(connection) => connection.close().await,
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use leasehold_conformance::supervise::Folder;

    use super::*;

    /// SQLite applies `PRAGMA synchronous` at prepare time, and an append is prepared only once.
    #[tokio::test]
    async fn each_append_sets_its_own_durability() {
        let directory = Folder::new().unwrap();
        let url = format!("sqlite:{}/locks.db", directory.path().display());
        let dialect = create_dialect(&url.parse().unwrap(), &Table::default()).unwrap();
        let pool = ConnectionPool::new(dialect.clone(), Duration::from_secs(60));
        dialect.install_schema(&pool).await.unwrap();
        for (durable, expected) in [(true, "2"), (false, "1")].repeat(3) {
            let append = Append {
                key: b"job".into(),
                record: String::new(),
                keep: 0,
                snapshot: None,
            };
            let request = dialect.build_append(&[append], durable);
            pool.execute_request(ConnectionRole::General, request)
                .await
                .unwrap();
            let response =
                pool.execute_request(ConnectionRole::General, "PRAGMA synchronous".to_owned());
            assert_eq!(get_scalar(&response.await.unwrap()), expected);
        }
    }
}
