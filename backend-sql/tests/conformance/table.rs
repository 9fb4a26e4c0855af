//! Creation, naming and validation of the lock table.

use std::{assert_matches, collections::BTreeSet, env, io, process::Stdio, time::Duration};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use leasehold_conformance::{Case, Context, Need, wait_until};
use leasehold_core::{Backend, ErrorKind, backend::Standing};
use leasehold_sql::SqlBackend;
use tokio::process::Command;

use crate::support::*;

/// The environment variable that passes the URL to the child processes that create the table.
pub(crate) const CHILD_URL_VARIABLE: &str = "LEASEHOLD_SQL_CHILD_URL";

pub(crate) fn list_cases<DB: TestDatabase>() -> Vec<Case> {
    generic_cases![DB;
        sixteen_processes_create_table_concurrently: Need::OwnStore,
        locks_in_different_tables_are_independent,
        table_with_different_columns_is_rejected,
        foreign_and_newer_rows_are_not_modified,
    ]
}

/// Waits for EOF on stdin, then connects, acquires a lock and prints its ticket.
#[tokio::main(flavor = "current_thread")]
pub(crate) async fn run_child_process(url: &str) -> Result<()> {
    io::read_to_string(io::stdin())?;
    let backend = SqlBackend::connect(url.parse()?).await?;
    let claim = build_claim("first");
    let acquire_lock = || async { expect_held(backend.acquire(&claim).await?) };
    print!("{}", wait_until("a grant", acquire_lock).await?);
    backend.release(&claim, Duration::ZERO).await?;
    backend.close().await;
    Ok(())
}

async fn sixteen_processes_create_table_concurrently<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    let context = context.with_long_ttl();
    let mut command = Command::new(env::current_exe()?);
    command
        .env(CHILD_URL_VARIABLE, context.url()?)
        .kill_on_drop(true);
    (command.stdin(Stdio::piped()).stdout(Stdio::piped())).stderr(Stdio::piped());
    let children: Vec<_> = (0..16).map(|_| command.spawn()).collect::<Result<_, _>>()?;
    let mut tickets = BTreeSet::new();
    for output in try_join_all(children.into_iter().map(|child| child.wait_with_output())).await? {
        ensure!(output.status.success(), "{output:?}");
        tickets.insert(String::from_utf8(output.stdout)?.parse::<u64>()?);
    }
    assert_eq!(tickets.len(), 16);
    if DB::SCHEME == "postgres" {
        let storage_query = "SELECT attstorage::text FROM pg_attribute
            WHERE attrelid = 'leasehold_locks'::regclass AND attname = 'log'";
        assert_eq!(
            execute_sql::<DB>(&context, storage_query).await?,
            "e",
            "the log column must use EXTERNAL storage"
        );
    }
    assert!(!read_log::<DB>(&context, "first").await?.is_empty());
    check_server_log(&context)
}

async fn locks_in_different_tables_are_independent<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    let context = context.with_long_ttl();
    let (reserved_word, longest_name) = ("Order", format!("{:x<50}", build_identifier(&context)));
    expect_held(
        context
            .backend()
            .await?
            .acquire(&build_claim("job"))
            .await?,
    )?;
    for table in [reserved_word, &longest_name] {
        let holder_client = connect_to_table(&context, table).await?;
        let waiter_client = connect_to_table(&context, table).await?;
        expect_held(holder_client.acquire(&build_claim("job")).await?)?;
        let response = waiter_client.acquire(&build_claim("job")).await?;
        assert_matches!(response.standing, Standing::Waiting { .. });
    }
    let count_query = format!("SELECT count(*) FROM {longest_name}");
    assert_eq!(execute_sql::<DB>(&context, &count_query).await?, "1");
    expect_config_error(&format!("{}&table=a;b", context.url()?), &["a;b"]).await?;
    expect_config_error(
        &format!("{}&tabel=locks", context.url()?),
        &["did you mean table"],
    )
    .await?;
    Ok(())
}

async fn table_with_different_columns_is_rejected<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    let table = build_identifier(&context);
    execute_sql::<DB>(&context, &format!("CREATE TABLE {table} (name VARCHAR(9))")).await?;
    execute_sql::<DB>(&context, &format!("INSERT INTO {table} VALUES ('foreign')")).await?;
    expect_config_error(&format!("{}&table={table}", context.url()?), &["log"]).await?;
    assert_eq!(
        execute_sql::<DB>(&context, &format!("SELECT name FROM {table}")).await?,
        "foreign"
    );
    Ok(())
}

async fn foreign_and_newer_rows_are_not_modified<DB: TestDatabase>(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let backend = context.backend().await?;
    let rows = [
        ("foreign", "application's\tdata", "Leasehold did not write"),
        ("newer", "leasehold-sql/2\n", "upgrade Leasehold"),
    ];
    for (name, log, expected) in rows {
        acquire_and_release(&*backend, name, LONG_LEASE).await?;
        write_log::<DB>(&context, name, log).await?;
        let batch = [build_claim(name), build_claim(&format!("sibling {name}"))];
        let mut results = backend.acquire_all(&batch).await;
        expect_held(results.remove(1)?)?;
        let endpoint = backend.guarantees().store;
        expect_error(
            results.remove(0),
            ErrorKind::Config,
            &[expected, name, &endpoint],
        )?;
    }

    for name in ["foreign", "newer", "sibling newer"] {
        let filter = build_row_filter::<DB>(&context, name);
        execute_sql::<DB>(
            &context,
            &format!("UPDATE leasehold_locks SET keep_until = 0 {filter}"),
        )
        .await?;
    }
    let _sweeping_client = context.backend().await?;
    wait_until("a sweep", || async {
        ensure!(read_log::<DB>(&context, "sibling newer").await?.is_empty());
        Ok(())
    })
    .await?;
    for (name, log, _) in rows {
        assert_eq!(read_log::<DB>(&context, name).await?, log);
    }
    Ok(())
}
