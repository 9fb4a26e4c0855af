//! The server ends a statement whose client has stopped waiting for it.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use leasehold_conformance::{Case, Context, Need, cases, wait_until};
use leasehold_core::{Backend, ErrorKind};
use sqlx::{Pool, Postgres, Transaction};
use tokio::time::sleep;

use crate::support::*;

/// Above the response timeout of 1 s plus one lock wait, and below the maximum timeout of 5 s.
const MAX_STATEMENT_SECONDS: f64 = 4.0;

pub(crate) fn list_cases<DB: TestDatabase>() -> Vec<Case> {
    generic_cases![DB;
        statement_blocked_on_row_ends_after_timeout,
        statements_blocked_on_table_end_after_timeout,
        timeout_limits_total_wait_of_batch,
        connect_waits_for_table_longer_than_lock_timeout,
    ]
}

pub(crate) fn list_direct_cases() -> Vec<Case> {
    cases![
        statement_of_cancelled_request_ends_before_lock_timeout,
        commit_without_synchronous_standby_is_not_a_grant: Need::OwnStore,
    ]
}

pub(crate) fn list_pooler_cases() -> Vec<Case> {
    cases![timeout_settings_do_not_leak_through_pooler: Need::OwnStore]
}

/// A lock table that only one case uses, and the connections that block it.
struct Fixture<DB: TestDatabase> {
    context: Context,
    table: String,
    pool: Pool<DB>,
    backend: Arc<dyn Backend>,
}

impl<DB: TestDatabase> Fixture<DB> {
    /// Creates the table with one row for each of `names`.
    async fn create(context: Context, names: &[&str]) -> Result<Self> {
        let table = build_identifier(&context);
        let setup_backend = connect_to_table(&context.clone().with_long_ttl(), &table).await?;
        for name in names {
            acquire_and_release(&*setup_backend, name, LONG_LEASE).await?;
        }
        setup_backend.close().await;
        Ok(Self {
            backend: connect_to_table(&context, &table).await?,
            pool: open_pool::<DB>(&context, 10).await?,
            context,
            table,
        })
    }

    async fn lock_row(&self, name: &str) -> Result<Transaction<'static, DB>> {
        let filter = build_row_filter::<DB>(&self.context, name);
        let query = format!("SELECT 1 FROM {} {filter} FOR UPDATE", self.table);
        let mut transaction = self.pool.begin().await?;
        ensure!(DB::query_scalar(&mut transaction, &query).await? == "1");
        Ok(transaction)
    }

    /// Locks the table until [`unlock_table`](Self::unlock_table).
    async fn lock_table(&self) -> Result<Transaction<'static, DB>> {
        let mode = select_by_dialect::<DB, _>("IN ACCESS EXCLUSIVE MODE", "WRITE");
        let mut transaction = self.pool.begin().await?;
        DB::query_scalar(
            &mut transaction,
            &format!("LOCK TABLE {} {mode}", self.table),
        )
        .await?;
        Ok(transaction)
    }

    async fn unlock_table(mut transaction: Transaction<'static, DB>) -> Result<()> {
        if DB::SCHEME == "mysql" {
            DB::query_scalar(&mut transaction, "UNLOCK TABLES").await?;
        }
        Ok(transaction.rollback().await?)
    }

    /// Returns the age in seconds of the backend's oldest statement in the server's process list.
    async fn fetch_statement_age(&self) -> Result<Option<f64>> {
        let table = &self.table;
        let query = select_by_dialect::<DB, _>(
            format!(
                "SELECT date_part('epoch', clock_timestamp() - query_start) FROM pg_stat_activity
                 WHERE state = 'active' AND query LIKE '%\"{table}%' AND pid <> pg_backend_pid()
                 ORDER BY 1 DESC"
            ),
            format!(
                "SELECT CAST(time AS CHAR) FROM information_schema.processlist
                 WHERE info LIKE '%`{table}%' AND id <> CONNECTION_ID() ORDER BY time DESC"
            ),
        );
        let age = DB::query_scalar(&mut *self.pool.acquire().await?, &query).await?;
        Ok((!age.is_empty()).then(|| age.parse()).transpose()?)
    }

    async fn wait_for_statement(&self) -> Result<()> {
        wait_until("a blocked statement", || async {
            ensure!(self.fetch_statement_age().await?.is_some());
            Ok(())
        })
        .await
    }

    /// Waits until the backend has no statement, and fails if one exceeds the maximum age.
    async fn check_statements_end(&self) -> Result<()> {
        while let Some(age) = self.fetch_statement_age().await? {
            ensure!(
                age < MAX_STATEMENT_SECONDS,
                "a statement is still running after {age} s"
            );
            sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }
}

async fn statement_blocked_on_row_ends_after_timeout<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    let fixture = Fixture::<DB>::create(context, &["job"]).await?;
    let transaction = fixture.lock_row("job").await?;
    let claim = build_claim("job");
    let (result, wait_result) = tokio::join!(
        fixture.backend.acquire(&claim),
        fixture.wait_for_statement()
    );
    wait_result?;
    expect_error(result, ErrorKind::Unavailable, &[])?;
    fixture.check_statements_end().await?;

    transaction.rollback().await?;
    let observer = connect_to_table(&fixture.context.with_long_ttl(), &fixture.table).await?;
    assert_eq!(observer.inspect(&claim.name).await?, []);
    Ok(())
}

async fn statements_blocked_on_table_end_after_timeout<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    let fixture = Fixture::<DB>::create(context, &[]).await?;
    let (transaction, claim) = (fixture.lock_table().await?, build_claim("job"));
    let (write_result, read_result) = tokio::join!(
        fixture.backend.acquire(&claim),
        fixture.backend.inspect(&claim.name)
    );
    expect_error(write_result, ErrorKind::Unavailable, &[])?;
    expect_error(read_result, ErrorKind::Unavailable, &[])?;
    let result = fixture.check_statements_end().await;
    Fixture::unlock_table(transaction).await?;
    result
}

/// Each row of the batch is blocked for less than the lock timeout.
async fn timeout_limits_total_wait_of_batch<DB: TestDatabase>(context: Context) -> Result<()> {
    let names = ["a", "b", "c", "d", "e", "f", "g", "h"];
    let fixture = Fixture::<DB>::create(context, &names).await?;
    let mut transactions = Vec::new();
    for name in names {
        transactions.push(fixture.lock_row(name).await?);
    }
    let unlock_rows = async {
        for transaction in transactions {
            sleep(Duration::from_millis(700)).await;
            transaction.rollback().await?;
        }
        Ok(())
    };
    let send_batch = async {
        let mut results = fixture.backend.acquire_all(&names.map(build_claim)).await;
        expect_error(results.remove(0), ErrorKind::Unavailable, &[])?;
        fixture.check_statements_end().await
    };
    tokio::try_join!(unlock_rows, send_batch).map(drop)
}

async fn connect_waits_for_table_longer_than_lock_timeout<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    let fixture = Fixture::<DB>::create(context, &[]).await?;
    let transaction = fixture.lock_table().await?;
    let url = format!("{}&table={}", fixture.context.url()?, fixture.table).parse()?;
    let unlock_table = async {
        sleep(3 * fixture.context.settings().response_timeout()).await;
        Fixture::unlock_table(transaction).await
    };
    let (backend, unlock_result) =
        tokio::join!(leasehold_sql::SqlBackend::connect(url), unlock_table);
    backend?;
    unlock_result
}

async fn statement_of_cancelled_request_ends_before_lock_timeout(context: Context) -> Result<()> {
    let fixture = Fixture::<Postgres>::create(context.with_long_ttl(), &["job"]).await?;
    let (_transaction, claim) = (fixture.lock_row("job").await?, build_claim("job"));
    let wait_for_append = wait_until("a blocked append", || async {
        ensure!(fixture.fetch_statement_age().await? > Some(0.2));
        Ok(())
    });
    tokio::select! {
        result = fixture.backend.acquire(&claim) => anyhow::bail!("expected to block, got {result:?}"),
        result = wait_for_append => result?,
    }
    fixture.check_statements_end().await
}

async fn commit_without_synchronous_standby_is_not_a_grant(context: Context) -> Result<()> {
    let backend = context.backend().await?;
    configure_postgres(&context, "synchronous_standby_names", "missing").await?;
    // The checkpointer applies the setting asynchronously.
    let claim = build_claim("job");
    wait_until("a commit to wait for the standby", || async {
        ensure!(backend.acquire(&claim).await.is_err());
        Ok(())
    })
    .await?;
    let result = backend.acquire(&build_claim("other")).await;
    expect_error(result, ErrorKind::Unavailable, &["did not respond"])?;
    let log = context.store()?.log();
    ensure!(
        !log.contains("canceling wait for synchronous replication"),
        "{log}"
    );
    Ok(())
}

async fn timeout_settings_do_not_leak_through_pooler(context: Context) -> Result<()> {
    let backend = context.clone().with_long_ttl().backend().await?;
    acquire_and_release(&*backend, "job", LONG_LEASE).await?;
    backend.list("", None).await?;
    // The pooler assigns its server connections round-robin, so this loop queries all of them.
    for _ in 0..20 {
        let query = "SELECT current_setting('lock_timeout') || ' '
            || current_setting('client_connection_check_interval')";
        assert_eq!(execute_sql::<Postgres>(&context, query).await?, "0 0");
    }
    Ok(())
}
