//! The adapters for the SQL peers: two advisory-lock crates, and a recipe with one row per held
//! lock.

use anyhow::Result;
use async_trait::async_trait;
use distributed_lock_core::traits::{DistributedLock, LockHandle, LockProvider};
use distributed_lock_mysql::MySqlLockProvider;
use distributed_lock_postgres::PostgresLockProvider;
use sqlx::{
    Database, MySqlPool, PgPool, Pool, SqlitePool,
    pool::PoolOptions,
    sqlite::{SqliteConnectOptions, SqliteJournalMode},
};
use tokio::sync::Mutex;

use super::{
    client::{Client, ReleaseFuture, TTL},
    polling::Recipe,
};
use crate::stores::StoreAddress;

/// An advisory-lock provider. Each waiter blocks in the database on its own connection.
pub(super) struct AdvisoryLockClient<P> {
    provider: P,
    try_acquire_first: bool,
}

pub(super) async fn connect_postgres_provider(
    address: &StoreAddress,
    pool_size: usize,
    try_acquire_first: bool,
) -> Result<impl Client + use<>> {
    let provider = PostgresLockProvider::builder()
        .pool(connect_sqlx_08_pool(address, pool_size).await?)
        // Transaction mode saves one round trip in `acquire`, and adds one to `try_acquire`.
        .use_transaction(!try_acquire_first)
        .build()
        .await?;
    Ok(AdvisoryLockClient {
        provider,
        try_acquire_first,
    })
}

pub(super) async fn connect_mysql_provider(
    address: &StoreAddress,
    pool_size: usize,
) -> Result<impl Client + use<>> {
    let builder =
        MySqlLockProvider::builder().pool(connect_sqlx_08_pool(address, pool_size).await?);
    Ok(AdvisoryLockClient {
        provider: builder.build().await?,
        try_acquire_first: false,
    })
}

#[async_trait]
impl<P: LockProvider> Client for AdvisoryLockClient<P> {
    async fn acquire_lock<'a>(&'a self, name: &'a str) -> Result<ReleaseFuture<'a>> {
        let lock = self.provider.create_lock(name);
        let handle = if self.try_acquire_first
            && let Some(handle) = lock.try_acquire().await?
        {
            handle
        } else {
            // MariaDB rejects the timeout of -1 that the crate sends for `None`.
            lock.acquire(Some(60 * TTL)).await?
        };
        Ok(Box::pin(async { Ok(handle.release().await?) }))
    }
}

/// Returns `pool_size + 1`. A connection returns to its pool asynchronously, and a spare one avoids
/// waiting for that.
fn add_spare_connection(pool_size: usize) -> Result<u32> {
    Ok(u32::try_from(pool_size + 1)?)
}

async fn connect_sqlx_08_pool<D: sqlx_08::Database>(
    address: &StoreAddress,
    pool_size: usize,
) -> Result<sqlx_08::Pool<D>> {
    let pool_size = add_spare_connection(pool_size)?;
    let options = sqlx_08::pool::PoolOptions::new().test_before_acquire(false);
    let options = options
        .min_connections(pool_size)
        .max_connections(pool_size);
    Ok(options.connect(&address.url).await?)
}

fn build_pool_options<D: Database>(pool_size: u32) -> PoolOptions<D> {
    let options = PoolOptions::new().test_before_acquire(false);
    options
        .min_connections(pool_size)
        .max_connections(pool_size)
}

/// Connects an acquire pool and a release pool, so that a release never queues behind the waiters'
/// acquire attempts.
async fn connect_pool_pair<D: Database>(
    address: &StoreAddress,
    pool_size: usize,
) -> Result<[Pool<D>; 2]> {
    let pool_size = add_spare_connection(pool_size)?;
    let connect_pool = || build_pool_options(pool_size).connect(&address.url);
    Ok(tokio::try_join!(connect_pool(), connect_pool())?.into())
}

/// The SQL recipe. Every statement binds the owner first and the name second.
pub(super) enum LockTable {
    Postgres([PgPool; 2]),
    MySql([MySqlPool; 2]),
    /// Uses one connection, because SQLite allows one writer and its busy handler sleeps for long
    /// intervals.
    Sqlite(SqlitePool),
}

impl LockTable {
    pub(super) async fn connect_postgres(address: &StoreAddress, pool_size: usize) -> Result<Self> {
        Self::Postgres(connect_pool_pair(address, pool_size).await?)
            .create_table()
            .await
    }

    pub(super) async fn connect_mysql(address: &StoreAddress, pool_size: usize) -> Result<Self> {
        Self::MySql(connect_pool_pair(address, pool_size).await?)
            .create_table()
            .await
    }

    pub(super) async fn connect_sqlite(address: &StoreAddress) -> Result<Self> {
        let connect_options: SqliteConnectOptions =
            format!("{}.recipe?mode=rwc", address.url).parse()?;
        let pool = build_pool_options(1).min_connections(0);
        let pool = pool.connect_lazy_with(connect_options.journal_mode(SqliteJournalMode::Wal));
        Self::Sqlite(pool).create_table().await
    }

    async fn create_table(self) -> Result<Self> {
        const CREATE_TABLE: &str = "CREATE TABLE IF NOT EXISTS recipe_locks
            (name VARCHAR(100) PRIMARY KEY, owner BIGINT NOT NULL, expires TIMESTAMP NULL)";
        /// Serializes table creation, because concurrent `CREATE TABLE IF NOT EXISTS` statements
        /// can fail.
        static CREATE_MUTEX: Mutex<()> = Mutex::const_new(());
        let _guard = CREATE_MUTEX.lock().await;
        match &self {
            Self::Postgres([pool, _]) => {
                sqlx::raw_sql(CREATE_TABLE).execute(pool).await.map(drop)?
            }
            Self::MySql([pool, _]) => sqlx::raw_sql(CREATE_TABLE).execute(pool).await.map(drop)?,
            Self::Sqlite(pool) => sqlx::raw_sql(CREATE_TABLE).execute(pool).await.map(drop)?,
        }
        Ok(self)
    }
}

/// Without `NOT EXISTS`, every failed attempt would lock the row and wait for a disk sync.
const POSTGRES_LOCK: &str = "
    INSERT INTO recipe_locks (owner, name, expires) SELECT $1, $2, now() + interval '10 s'
    WHERE NOT EXISTS (SELECT FROM recipe_locks WHERE name = $2 AND expires > now())
    ON CONFLICT (name) DO UPDATE SET owner = $1, expires = excluded.expires
    WHERE recipe_locks.expires <= now()";
const SQLITE_LOCK: &str = "
    INSERT INTO recipe_locks (owner, name, expires) VALUES ($1, $2, unixepoch() + 10)
    ON CONFLICT (name) DO UPDATE SET owner = $1, expires = excluded.expires
    WHERE expires <= unixepoch()";
const UNLOCK: &str = "DELETE FROM recipe_locks WHERE owner = $1 AND name = $2";

/// The affected-row count is the same for an insert and an unchanged row, so a rejected attempt
/// sets `LAST_INSERT_ID` to 1.
const MYSQL_LOCK: &str = "
    INSERT INTO recipe_locks (owner, name, expires) VALUES (?, ?, NOW() + INTERVAL 10 SECOND)
    ON DUPLICATE KEY UPDATE
        owner = IF(expires <= NOW(), VALUES(owner), owner * CAST(LAST_INSERT_ID(1) AS SIGNED)),
        expires = IF(expires <= NOW(), VALUES(expires), expires)";
const MYSQL_UNLOCK: &str = "DELETE FROM recipe_locks WHERE owner = ? AND name = ?";

/// Runs a statement on a PostgreSQL, MySQL or SQLite pool.
macro_rules! execute {
    ($pool:expr, $sql:expr, $owner:expr, $name:expr) => {
        (sqlx::query($sql).bind($owner).bind($name))
            .execute($pool)
            .await?
    };
}

impl Recipe for LockTable {
    type OwnerId = i64;

    async fn try_lock(&self, name: &str) -> Result<Option<i64>> {
        let owner: i64 = rand::random();
        let is_acquired = match self {
            Self::Postgres([pool, _]) => {
                execute!(pool, POSTGRES_LOCK, owner, name).rows_affected() == 1
            }
            Self::MySql([pool, _]) => execute!(pool, MYSQL_LOCK, owner, name).last_insert_id() == 0,
            Self::Sqlite(pool) => execute!(pool, SQLITE_LOCK, owner, name).rows_affected() == 1,
        };
        Ok(is_acquired.then_some(owner))
    }

    async fn unlock(&self, name: &str, owner: i64) -> Result<bool> {
        let deleted_count = match self {
            Self::Postgres([_, pool]) => execute!(pool, UNLOCK, owner, name).rows_affected(),
            Self::MySql([_, pool]) => execute!(pool, MYSQL_UNLOCK, owner, name).rows_affected(),
            Self::Sqlite(pool) => execute!(pool, UNLOCK, owner, name).rows_affected(),
        };
        Ok(deleted_count == 1)
    }
}
