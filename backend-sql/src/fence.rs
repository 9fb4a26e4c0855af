//! Checks a fencing token inside the application's transaction.

use leasehold_core::{Error, ErrorKind, Name, Result, Token};
use sqlx::{Pool, Transaction};

use crate::{
    dialect::Database,
    error::{classify_error, convert_error},
    table::Table,
};

/// A table that stores the highest fencing token of each resource.
///
/// A holder can be suspended until after its lease expires, and then write without holding the
/// lock. [`check`](Self::check) prevents that write by rejecting a token that is lower than the
/// highest committed one. The table must be in the same database as the protected data. The locks
/// can be on any backend. Its statements run on the application's connections and runtime.
///
/// ```no_run
/// # use leasehold_core::Token;
/// # use leasehold_sql::{Fence, sqlx::{self, PgPool}};
/// # async fn sell_item(pool: PgPool, token: Token) -> Result<(), Box<dyn std::error::Error>> {
/// let fence = Fence::default();
/// fence.create_table(&pool).await?; // once, at startup
///
/// let mut transaction = pool.begin().await?;
/// fence.check(&mut transaction, "sku/42", token).await?;
/// sqlx::query("UPDATE stock SET count = count - 1 WHERE sku = 42")
///     .execute(&mut *transaction)
///     .await?;
/// transaction.commit().await?;
/// # Ok(()) }
/// ```
///
/// All tokens for one resource must come from exclusive holds of one lock. Read locks and semaphore
/// permits are held concurrently, so their tokens cannot fence writes.
///
/// A resource's row exists until the application deletes it. The first check after a deletion
/// accepts any token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fence {
    table: Table,
}

/// Uses the table `leasehold_fences`.
impl Default for Fence {
    fn default() -> Self {
        Self::new(Table::default_for_fences())
    }
}

impl Fence {
    /// Creates a fence that stores its tokens in `table`.
    pub fn new(table: Table) -> Self {
        Self { table }
    }

    /// Returns the statement that creates the table, for use in a migration.
    pub fn ddl<DB: Database>(&self) -> String {
        DB::build_fence_ddl(&self.table)
    }

    /// Creates the table if it does not exist. Concurrent calls from several processes are safe.
    ///
    /// [`check`](Self::check) does not create the table, because on MySQL a DDL statement commits
    /// the caller's transaction.
    pub async fn create_table<DB: Database>(&self, pool: &Pool<DB>) -> Result<()> {
        let result = DB::execute_ddl(pool, self.ddl::<DB>()).await;
        result.map_err(|error| self.convert_error::<DB>(error))
    }

    /// Rejects `token` if a higher token is stored for `resource`, and otherwise stores it. The
    /// same token is accepted any number of times.
    ///
    /// Call this method first in `transaction`, before reading the data to be modified. It locks
    /// the resource's row until `transaction` ends, which serializes the checked transactions: each
    /// reads the writes of the previous one, and none commits after one with a higher token. A
    /// rollback also discards the token. If a later transaction depends on a read, check in both.
    ///
    /// # Errors
    ///
    /// - [`Lost`](ErrorKind::Lost): a higher token is stored. Drop the transaction.
    /// - [`Unavailable`](ErrorKind::Unavailable): an outage, a deadlock or a serialization
    ///   failure. The whole transaction can be retried.
    /// - [`Config`](ErrorKind::Config): the table or a permission is missing.
    /// - [`InvalidInput`](ErrorKind::InvalidInput): `resource` is not 1 to 1024 bytes long.
    ///
    /// # Cancel safety
    ///
    /// As with any query, drop the transaction after dropping this future.
    pub async fn check<DB: Database>(
        &self,
        transaction: &mut Transaction<'_, DB>,
        resource: &str,
        token: Token,
    ) -> Result<()> {
        if !(1..=Name::MAX_LEN).contains(&resource.len()) {
            return Err(Error::invalid_input(format_args!(
                "resource must be 1 to {} bytes long, got {} bytes",
                Name::MAX_LEN,
                resource.len()
            )));
        }
        let highest_token =
            DB::upsert_token(transaction, &self.table, resource.as_bytes(), token.into())
                .await
                .map_err(|error| self.convert_error::<DB>(error))?;
        if highest_token != i64::from(token) {
            return Err(Error::new(
                ErrorKind::Lost,
                format_args!(
                    "fencing token {token} is stale: the highest token for {resource:?} is {highest_token}"
                ),
            ));
        }
        Ok(())
    }

    fn convert_error<DB: Database>(&self, error: sqlx::Error) -> Error {
        let location = format_args!("the fence table {} in {}", self.table, DB::NAME);
        let class = classify_error(&error, DB::classify_error);
        convert_error(location, error, class)
    }
}
