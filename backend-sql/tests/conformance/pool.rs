//! `SqlBackend::from_pool`.

use anyhow::Result;
use leasehold_conformance::{Case, Context};
use leasehold_sql::{SqlBackend, Table};
use tokio::time::timeout;

use crate::support::*;

pub(crate) fn list_cases<DB: TestDatabase>() -> Vec<Case> {
    generic_cases![DB;
        hold_is_renewed_while_application_pool_is_exhausted,
        application_transaction_and_session_settings_are_unaffected,
    ]
}

async fn hold_is_renewed_while_application_pool_is_exhausted<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    let contender = context.backend().await?;
    let pool = open_pool::<DB>(&context, 1).await?;
    let _only_connection = pool.acquire().await?;
    let backend = SqlBackend::from_pool(&pool, Table::default(), context.settings()).await?;
    let guard = create_client(&context, backend).await?.lock("job").await?;

    assert!(
        timeout(2 * context.settings().ttl, guard.lost())
            .await
            .is_err()
    );
    assert!(expect_held(contender.acquire(&build_claim("job")).await?).is_err());
    Ok(guard.release().await?)
}

async fn application_transaction_and_session_settings_are_unaffected<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    let context = context.with_long_ttl();
    let contender = context.backend().await?;
    let settings_query = match DB::SCHEME {
        "postgres" => {
            "SELECT current_setting('synchronous_commit') || current_setting('lock_timeout')"
        }
        "mysql" => "SELECT CONCAT(@@sql_mode, @@innodb_lock_wait_timeout)",
        _ => "SELECT synchronous || timeout FROM pragma_synchronous, pragma_busy_timeout",
    };
    let pool = open_pool::<DB>(&context, 1).await?;
    let initial_settings = DB::query_scalar(&mut *pool.acquire().await?, settings_query).await?;
    let backend = SqlBackend::from_pool(&pool, Table::default(), context.settings()).await?;
    let locks = create_client(&context, backend).await?;
    locks.lock("earlier").await?.release().await?;

    let transaction = pool.begin().await?;
    let _guard = locks.lock("job").await?;
    transaction.rollback().await?;
    assert!(expect_held(contender.acquire(&build_claim("job")).await?).is_err());

    locks.close().await;
    assert_eq!(
        DB::query_scalar(&mut *pool.acquire().await?, settings_query).await?,
        initial_settings
    );
    Ok(())
}
