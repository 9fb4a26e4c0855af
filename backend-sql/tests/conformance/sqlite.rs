//! Validation and journal mode of the SQLite file.

use std::{fs::File, time::Duration};

use anyhow::{Result, ensure};
use leasehold_conformance::{Case, Context, Need, cases, supervise::Folder, wait_until};
use leasehold_core::backend::runtime;
use leasehold_sql::SqlBackend;
use sqlx::Sqlite;
use tokio::{
    process::Command,
    time::{sleep, timeout},
};

use crate::support::*;

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        url_without_valid_database_file_is_rejected,
        blocked_file_open_does_not_block_background_runtime,
        new_file_uses_write_ahead_log: Need::OwnStore,
        journal_mode_of_existing_database_is_preserved: Need::OwnStore,
    ]
}

async fn url_without_valid_database_file_is_rejected(_: Context) -> Result<()> {
    let directory = Folder::new()?;
    let text_file = directory.write("notes.txt", "not a database, and not to be overwritten")?;
    let (base_path, original_contents) = (directory.path().display(), std::fs::read(&text_file)?);
    expect_config_error("sqlite:", &["sqlite:locks.db"]).await?;
    expect_config_error("sqlite::memory:", &["memory://"]).await?;
    expect_config_error(
        &format!("sqlite:{base_path}/a.db?mode=memory"),
        &["memory://"],
    )
    .await?;
    expect_config_error(
        &format!("sqlite:{base_path}/no/a.db"),
        &["/no/a.db", "unable to open"],
    )
    .await?;
    expect_config_error(
        &format!("sqlite:{base_path}/notes.txt"),
        &["notes.txt", "not a database"],
    )
    .await?;
    assert_eq!(std::fs::read(&text_file)?, original_contents);
    Ok(())
}

/// The queue file is a FIFO, so opening it blocks until the case opens it for writing.
async fn blocked_file_open_does_not_block_background_runtime(_: Context) -> Result<()> {
    let directory = Folder::new()?;
    let database_path = directory.path().join("locks.db");
    let queue_path = directory.path().join("locks.db-queue");
    ensure!(
        Command::new("mkfifo")
            .arg(&queue_path)
            .status()
            .await?
            .success()
    );
    let url = format!("sqlite:{}", database_path.display()).parse()?;
    let probe_runtime = async {
        wait_until("the database file", || async {
            Ok(database_path.metadata()?)
        })
        .await?;
        // The queue file is opened one query after the database, which the case cannot observe.
        sleep(Duration::from_millis(200)).await;
        let result = timeout(Duration::from_secs(3), runtime::run(async { Ok(()) })).await;
        let writer = File::options().read(true).write(true).open(&queue_path)?;
        anyhow::Ok((result.is_ok(), writer))
    };
    let (backend, probe_result) = tokio::join!(SqlBackend::connect(url), probe_runtime);
    ensure!(probe_result?.0, "the background runtime was blocked");
    Ok(backend.map(drop)?)
}

async fn new_file_uses_write_ahead_log(context: Context) -> Result<()> {
    assert_eq!(context.backend().await?.cautions().await?, []);
    assert_eq!(
        execute_sql::<Sqlite>(&context, "PRAGMA journal_mode").await?,
        "wal"
    );
    Ok(())
}

async fn journal_mode_of_existing_database_is_preserved(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    execute_sql::<Sqlite>(&context, "CREATE TABLE stock (count INT)").await?;
    let backend = context.backend().await?;
    acquire_and_release(&*backend, "job", LONG_LEASE).await?;
    assert_eq!(backend.cautions().await?.len(), 1);
    assert_eq!(
        execute_sql::<Sqlite>(&context, "PRAGMA journal_mode").await?,
        "delete"
    );
    Ok(())
}
