//! Moves the file I/O of closing a connection off the background runtime's thread.

use leasehold_core::backend::runtime;
use sqlx::{Connection, SqliteConnection};

/// A connection that is closed on a thread of the blocking pool, also if it is dropped.
///
/// sqlx shares the SQLite handle between the connection and its worker thread, and whichever drops
/// it last closes the file. That can include a checkpoint and a disk flush.
pub(super) struct ConnectionGuard(Option<SqliteConnection>);

impl ConnectionGuard {
    pub(super) fn new(connection: SqliteConnection) -> Self {
        Self(Some(connection))
    }

    pub(super) fn get_mut(&mut self) -> &mut SqliteConnection {
        (self.0.as_mut()).expect("only close and drop take the connection")
    }

    pub(super) async fn close(mut self) -> sqlx::Result<()> {
        let Some(connection) = self.0.take() else {
            return Ok(());
        };
        let task = tokio::task::spawn_blocking(|| futures_executor::block_on(connection.close()));
        task.await.map_err(|_| sqlx::Error::WorkerCrashed)?
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        if let Some(connection) = self.0.take()
            && let Ok(runtime) = runtime::get_handle()
        {
            runtime.spawn_blocking(|| drop(connection));
        }
    }
}
