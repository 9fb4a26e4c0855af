//! The interfaces that each database implements for the connection pool.

use std::sync::Arc;

use async_trait::async_trait;
use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr, error::DatabaseError};

use crate::error::ErrorClass;

/// The rows of a response, with every column as text.
pub(crate) type ResultSet = Vec<Vec<String>>;

/// One or more statements that are sent together.
#[derive(Clone)]
pub(crate) struct Request {
    pub(crate) sql: SqlStr,
    /// The bind parameters. A request that has any is prepared. Only SQLite uses them.
    #[cfg(feature = "sqlite")]
    pub(crate) values: Vec<String>,
}

impl From<String> for Request {
    fn from(sql: String) -> Self {
        Self {
            sql: AssertSqlSafe(Arc::new(sql)).into_sql_str(),
            #[cfg(feature = "sqlite")]
            values: Vec::new(),
        }
    }
}

/// One open connection.
#[async_trait]
pub(crate) trait Session: Send {
    async fn execute_request(&mut self, request: &Request) -> sqlx::Result<ResultSet>;

    /// Closes the connection gracefully, so that the server does not log an aborted connection.
    async fn close(self: Box<Self>) -> sqlx::Result<()>;
}

/// Opens connections to one database, and classifies their errors.
#[async_trait]
pub(crate) trait Connector: Send + Sync {
    /// Returns the kind of database and its address, without the password.
    fn describe_endpoint(&self) -> String;

    /// Returns the maximum number of concurrent requests, excluding renewals.
    fn max_connections(&self) -> usize {
        4
    }

    /// Opens a connection. The future has its own thread, so it may block.
    async fn connect(&self) -> sqlx::Result<Box<dyn Session>>;

    fn classify_error(&self, error: &dyn DatabaseError) -> ErrorClass;
}
