//! Authentication, permissions, TLS, crash recovery and row locks on PostgreSQL and MySQL.

use std::{assert_matches, time::Duration};

use anyhow::{Context as _, Result};
use leasehold_conformance::{
    Case, Context, Fault, Need, cases,
    supervise::{Certificates, Folder, Port},
    wait_until,
};
use leasehold_core::{ErrorKind, backend::Standing};
use leasehold_sql::SqlBackend;
use sqlx::Postgres;

use crate::support::*;

const PASSWORD: &str = "hunter2";

pub(crate) fn list_cases<DB: TestDatabase>() -> Vec<Case> {
    generic_cases![DB;
        minimum_permissions_suffice_on_table_created_from_ddl,
        credential_errors_do_not_contain_secret,
        stopped_server_is_unavailable,
        renewal_does_not_open_new_connection,
        connect_failure_does_not_close_idle_connections,
        tls_trusts_only_configured_ca,
        non_durable_table_is_rejected,
        non_durable_server_setting_is_reported_as_caution: Need::OwnStore,
        acquires_lingers_and_forced_releases_are_durable: Need::OwnStore,
        blocked_batch_reads_clock_for_each_row,
    ]
}

pub(crate) fn list_postgres_cases() -> Vec<Case> {
    cases![old_procedure_is_used_until_privileged_client_connects]
}

/// Creates a user without permissions on any lock table, and returns its URL with `password`.
async fn create_user<DB: TestDatabase>(context: &Context, password: &str) -> Result<String> {
    let user = build_identifier(context);
    let statements = select_by_dialect::<DB, _>(
        format!("CREATE USER {user} PASSWORD '{PASSWORD}'"),
        format!(
            "CREATE USER {user} IDENTIFIED BY '{PASSWORD}';
             CREATE TABLE {user}_own (id INT); GRANT SELECT ON {user}_own TO {user}"
        ),
    );
    get_server(context)?.execute_sql(&statements).await?;
    let url = context.url()?;
    let (_, url_suffix) = url.split_once('@').context("the URL has no user")?;
    Ok(format!("{}://{user}:{password}@{url_suffix}", DB::SCHEME))
}

fn get_endpoint(context: &Context) -> Result<String> {
    Ok(context.store()?.endpoints()[0].to_string())
}

async fn minimum_permissions_suffice_on_table_created_from_ddl<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    let context = context.with_long_ttl();
    let (user, endpoint) = (build_identifier(&context), get_endpoint(&context)?);
    let table = format!("{}.{user}", select_by_dialect::<DB, _>("public", "shop"));
    let url = format!(
        "{}&table={table}",
        create_user::<DB>(&context, PASSWORD).await?
    );
    let error = expect_config_error(&url, &["denied", "SqlBackend::ddl", &endpoint]).await?;
    expect_driver_error(&error)?;

    execute_sql::<DB>(&context, &SqlBackend::ddl::<DB>(&table.parse()?)).await?;
    execute_sql::<DB>(
        &context,
        &format!("GRANT SELECT, INSERT, UPDATE ON {table} TO {user}"),
    )
    .await?;
    expect_config_error(&url, &["denied", &user, &endpoint]).await?;

    execute_sql::<DB>(&context, &format!("GRANT DELETE ON {table} TO {user}")).await?;
    let backend = context.backend_at(&url).await?;
    acquire_and_release(&*backend, "job", LONG_LEASE).await?;
    assert_eq!(backend.cautions().await?, []);
    Ok(())
}

async fn old_procedure_is_used_until_privileged_client_connects(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let (user, table) = (build_identifier(&context), build_identifier(&context));
    let url = create_user::<Postgres>(&context, PASSWORD).await?;
    let old_ddl = SqlBackend::ddl::<Postgres>(&table.parse()?)
        .replace("_append_v2", "_append_v1")
        .replace(" timeout_ms integer,", "")
        .replace("DECLARE", "DECLARE timeout_ms integer := 5000;");
    let statements = format!("{old_ddl} GRANT ALL ON {table} TO {user}");
    execute_sql::<Postgres>(&context, &statements).await?;

    let old_backend = context.backend_at(&format!("{url}&table={table}")).await?;
    let first_ticket = acquire_and_release(&*old_backend, "job", LONG_LEASE).await?;
    // The upgrade must not wait for a reader such as pg_dump, because renewals would queue behind it.
    let mut reader = open_pool::<Postgres>(&context, 1).await?.acquire().await?;
    Postgres::query_scalar(
        &mut reader,
        &format!("BEGIN; SELECT count(*)::text FROM {table}"),
    )
    .await?;
    let new_backend = connect_to_table(&context, &table).await?;
    reader.close().await?;
    let query = format!("SELECT to_regproc('{table}_append_v2') IS NOT NULL");
    assert_eq!(execute_sql::<Postgres>(&context, &query).await?, "t");
    let second_ticket = acquire_and_release(&*new_backend, "job", LONG_LEASE).await?;
    let third_ticket = acquire_and_release(&*old_backend, "job", LONG_LEASE).await?;
    assert!(first_ticket < second_ticket && second_ticket < third_ticket);
    Ok(())
}

async fn credential_errors_do_not_contain_secret<DB: TestDatabase>(context: Context) -> Result<()> {
    let url = create_user::<DB>(&context, "swordfish").await?;
    let errors = [
        expect_config_error(&url, &["password", &get_endpoint(&context)?]).await?,
        expect_config_error(&format!("{url}&pasword=swordfish"), &["password"]).await?,
        expect_config_error(&format!("{url}&pwd=swordfish"), &["use password"]).await?,
        expect_config_error(&format!("{url}&tls_key=swordfish"), &["use ssl-key"]).await?,
        expect_config_error(&format!("{url}&ssl_key=-----BEGIN swordfish"), &["path"]).await?,
        expect_config_error(&format!("{url}&sslpassword=swordfish"), &["password"]).await?,
        expect_config_error(&url.replace("@127.0.0.1", "@127.0.0.1:1"), &["URL"]).await?,
    ];
    expect_driver_error(&errors[0])?;
    for error in errors {
        for cause in anyhow::Error::new(error).chain() {
            let text = format!("{cause} {cause:?}");
            assert!(!text.contains("swordfish"), "{text}");
        }
    }
    Ok(())
}

async fn renewal_does_not_open_new_connection<DB: TestDatabase>(context: Context) -> Result<()> {
    let (context, holder) = (context.with_long_ttl(), build_claim("job"));
    let (user, url) = (
        build_identifier(&context),
        create_user::<DB>(&context, PASSWORD).await?,
    );
    let expected = context.backend().await?.acquire(&holder).await?;
    execute_sql::<DB>(&context, &format!("GRANT ALL ON leasehold_locks TO {user}")).await?;
    let backend = context.backend_at(&url).await?;
    let disable_login = select_by_dialect::<DB, _>("NOLOGIN", "ACCOUNT LOCK");
    execute_sql::<DB>(&context, &format!("ALTER USER {user} {disable_login}")).await?;
    assert_eq!(backend.renew(&holder).await?, expected);
    Ok(())
}

async fn connect_failure_does_not_close_idle_connections<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    let (context, holder) = (context.with_long_ttl(), build_claim("job"));
    let (user, url) = (
        build_identifier(&context),
        create_user::<DB>(&context, PASSWORD).await?,
    );
    let expected = context.backend().await?.acquire(&holder).await?;
    execute_sql::<DB>(&context, &format!("GRANT ALL ON leasehold_locks TO {user}")).await?;
    let backend = context.backend_at(&url).await?;
    let connection_limit =
        select_by_dialect::<DB, _>("CONNECTION LIMIT 1", "WITH MAX_USER_CONNECTIONS 1");
    execute_sql::<DB>(&context, &format!("ALTER USER {user} {connection_limit}")).await?;
    for _ in 0..20 {
        // The second renewal opens a new connection, which is usually rejected after the first
        // renewal completes.
        let (first_result, _) =
            tokio::join!(biased; backend.renew(&holder), backend.renew(&holder));
        assert_eq!(first_result?, expected);
    }
    Ok(())
}

async fn stopped_server_is_unavailable<DB: TestDatabase>(_: Context) -> Result<()> {
    let port = Port::reserve()?;
    let url = format!("{}://{}/shop", DB::SCHEME, port.address());
    let result = SqlBackend::connect(url.parse()?).await;
    let expected = ["refused", &port.address().to_string()];
    expect_driver_error(&expect_error(result, ErrorKind::Unavailable, &expected)?)
}

async fn tls_trusts_only_configured_ca<DB: TestDatabase>(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let verify_option =
        select_by_dialect::<DB, _>("sslmode=verify-full", "ssl-mode=verify_identity");
    let url = format!("{}&{verify_option}&ssl-ca=", context.url()?);
    let trusted_ca = &get_server(&context)?.certificates().ca;
    let backend = context
        .backend_at(&format!("{url}{}", trusted_ca.display()))
        .await?;
    acquire_and_release(&*backend, "job", LONG_LEASE).await?;
    assert!(
        rustls::crypto::CryptoProvider::get_default().is_none(),
        "the connection installed a process-wide rustls provider"
    );

    let directory = Folder::new()?;
    let untrusted_ca = Certificates::issue(&directory)?.ca;
    expect_config_error(
        &format!("{url}{}", untrusted_ca.display()),
        &["certificate"],
    )
    .await?;
    expect_config_error(
        &format!("{url}{}.missing", untrusted_ca.display()),
        &["certificate"],
    )
    .await?;
    Ok(())
}

async fn non_durable_table_is_rejected<DB: TestDatabase>(context: Context) -> Result<()> {
    let table = build_identifier(&context);
    let (ddl, default_engine) = (
        SqlBackend::ddl::<DB>(&table.parse()?),
        "InnoDB ROW_FORMAT = DYNAMIC",
    );
    let (ddl, expected) = select_by_dialect::<DB, _>(
        (
            ddl.replace("CREATE TABLE", "CREATE UNLOGGED TABLE"),
            "SET LOGGED",
        ),
        (
            ddl.replace(default_engine, "MyISAM").replace("1089", "100"),
            "InnoDB",
        ),
    );
    execute_sql::<DB>(&context, &ddl).await?;
    expect_config_error(&format!("{}&table={table}", context.url()?), &[expected]).await?;
    Ok(())
}

async fn non_durable_server_setting_is_reported_as_caution<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    let setting = select_by_dialect::<DB, _>("fsync", "innodb_flush_log_at_trx_commit");
    match DB::SCHEME {
        "postgres" => configure_postgres(&context, setting, "off").await?,
        _ => drop(execute_sql::<DB>(&context, &format!("SET GLOBAL {setting} = 2")).await?),
    }
    let cautions = context.with_long_ttl().backend().await?.cautions().await?;
    assert_matches!(&cautions[..], [caution] if caution.fix.contains(setting));
    Ok(())
}

async fn acquires_lingers_and_forced_releases_are_durable<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    let context = context.with_long_ttl();
    let backend = context.backend().await?;
    backend.close().await;
    if DB::SCHEME == "postgres" {
        // With these settings, a crash loses every commit that does not force a WAL flush.
        configure_postgres(&context, "synchronous_commit", "off").await?;
        configure_postgres(&context, "wal_writer_delay", "10s").await?;
    }
    let crash_server = async || {
        context.store()?.inject(Fault::Crash).await?;
        context.store()?.recover(Fault::Crash).await?;
        wait_until("a new connection", || async { Ok(backend.ready().await?) }).await
    };
    let holder = build_claim("job");
    let first_ticket = expect_held(backend.acquire(&holder).await?)?;
    crash_server().await?;
    assert_eq!(
        backend.acquire(&holder).await?.standing,
        Standing::Held {
            ticket: first_ticket
        }
    );

    backend.release(&holder, LONG_LEASE).await?;
    crash_server().await?;
    assert!(backend.inspect(&holder.name).await?[0].lingering);

    backend.force(&holder.name).await?;
    crash_server().await?;
    assert!(acquire_and_release(&*backend, "job", LONG_LEASE).await? > first_ticket);

    let locks = context.client().await?;
    let receipt = locks.lock("other").await?.detach(LONG_LEASE).await?;
    assert!(locks.release(&receipt).await?);
    crash_server().await?;
    assert_eq!(backend.inspect(&build_claim("other").name).await?, []);
    Ok(())
}

/// While a batch is blocked on its first row, another client acquires and releases the batch's
/// second name, and that row is deleted.
async fn blocked_batch_reads_clock_for_each_row<DB: TestDatabase>(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let table = build_identifier(&context);
    let (blocked_client, other_client) = (
        connect_to_table(&context, &table).await?,
        connect_to_table(&context, &table).await?,
    );
    acquire_and_release(&*other_client, "a", LONG_LEASE).await?;
    let pool = open_pool::<DB>(&context, 2).await?;
    let (mut blocking_transaction, mut admin_connection) =
        (pool.begin().await?, pool.acquire().await?);
    let (first_filter, second_filter) = (
        build_row_filter::<DB>(&context, "a"),
        build_row_filter::<DB>(&context, "b"),
    );
    DB::query_scalar(
        &mut blocking_transaction,
        &format!("SELECT 1 FROM {table} {first_filter} FOR UPDATE"),
    )
    .await?;

    let use_second_name = async {
        let blocked_query = select_by_dialect::<DB, _>(
            format!(
                "SELECT 1 FROM pg_stat_activity
                 WHERE wait_event_type = 'Lock' AND query LIKE 'CALL _{table}%'"
            ),
            format!(
                "SELECT 1 FROM information_schema.processlist
                 WHERE info LIKE 'INSERT INTO `{table}%' AND state = 'update'"
            ),
        );
        while DB::query_scalar(&mut admin_connection, &blocked_query)
            .await?
            .is_empty()
        {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let earlier_ticket = acquire_and_release(&*other_client, "b", LONG_LEASE).await?;
        DB::query_scalar(
            &mut admin_connection,
            &format!("DELETE FROM {table} {second_filter}"),
        )
        .await?;
        blocking_transaction.commit().await?;
        anyhow::Ok(earlier_ticket)
    };
    let batch = [build_claim("a"), build_claim("b")];
    let (mut results, earlier_ticket) =
        tokio::join!(blocked_client.acquire_all(&batch), use_second_name);
    assert!(expect_held(results.remove(1)?)? > earlier_ticket?);
    Ok(())
}
