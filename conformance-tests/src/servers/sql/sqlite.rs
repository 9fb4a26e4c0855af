//! An SQLite file.

use std::{fs, net::SocketAddr};

use anyhow::Result;
use async_trait::async_trait;
use leasehold_core::Namespace;

use super::client::{build_count_query, capture_stdout};
use crate::{
    store::{Store, Topology},
    supervise::{Folder, Program},
};

/// The SQLite shell, which is used only to count rows.
const SQLITE_SHELL: Program = Program {
    names: &["sqlite3"],
    package: "sqlite3",
    folders: &[],
};

/// An SQLite database file, which the first client creates.
#[derive(Clone, Copy, Debug)]
pub struct Sqlite;

struct SqliteStore(Folder);

#[async_trait]
impl Topology for Sqlite {
    fn name(&self) -> String {
        "sqlite".to_owned()
    }

    /// Returns false: a file has one writer at a time, so cases in separate namespaces would block
    /// each other.
    fn is_shared(&self) -> bool {
        false
    }

    async fn start(&self) -> Result<Box<dyn Store>> {
        Ok(Box::new(SqliteStore(Folder::new()?)))
    }
}

impl SqliteStore {
    fn path(&self) -> String {
        self.0.path().join("locks.db").display().to_string()
    }
}

#[async_trait]
impl Store for SqliteStore {
    fn endpoints(&self) -> Vec<SocketAddr> {
        Vec::new()
    }

    fn url(&self, _endpoints: &[SocketAddr]) -> String {
        format!("sqlite:{}", self.path())
    }

    async fn block_writes(&self) -> Result<Option<fs::File>> {
        let queue_file = fs::File::open(format!("{}-queue", self.path()))?;
        let lock_task = tokio::task::spawn_blocking(|| queue_file.lock().map(|()| queue_file));
        Ok(Some(lock_task.await??))
    }

    async fn stored(&self, namespace: &Namespace) -> Result<Option<usize>> {
        if SQLITE_SHELL.find().is_err() {
            return Ok(None);
        }
        let count_query = build_count_query(namespace, "CAST(name AS TEXT)");
        let args = [
            "-init",
            "/dev/null",
            "-cmd",
            ".timeout 10000",
            &self.path(),
            &count_query,
        ];
        Ok(Some(capture_stdout(&SQLITE_SHELL, &args).await?.parse()?))
    }
}
