//! `Fence::check` in the application's transactions.

use std::assert_matches;

use anyhow::{Context as _, Result};
use futures_util::future::try_join_all;
use leasehold_conformance::{Case, Context};
use leasehold_core::{ErrorKind, Token};
use leasehold_sql::Fence;
use sqlx::Pool;

use crate::support::*;

pub(crate) fn list_cases<DB: TestDatabase>() -> Vec<Case> {
    generic_cases![DB;
        only_lower_token_is_rejected,
        rollback_discards_token,
        resources_are_compared_byte_for_byte,
        concurrent_transactions_commit_in_token_order,
        stale_snapshot_does_not_accept_stale_token,
        missing_table_error_names_the_table,
    ]
}

/// Builds a token above 2^53, where consecutive integers are equal if converted to `f64`.
fn build_token(offset: u64) -> Token {
    ((1 << 62) + offset)
        .to_string()
        .parse()
        .expect("the token must be valid")
}

async fn create_fence<DB: TestDatabase>(context: &Context) -> Result<(Fence, Pool<DB>)> {
    let (fence, pool) = (
        Fence::new(build_identifier(context).parse()?),
        open_pool::<DB>(context, 8).await?,
    );
    try_join_all((0..4).map(|_| fence.create_table(&pool))).await?;
    Ok((fence, pool))
}

/// Checks the token in a new transaction, and returns true if the transaction commits.
async fn is_accepted<DB: TestDatabase>(
    fence: &Fence,
    pool: &Pool<DB>,
    resource: &str,
    offset: u64,
) -> Result<bool> {
    let mut transaction = pool.begin().await?;
    match fence
        .check(&mut transaction, resource, build_token(offset))
        .await
    {
        Err(error) if error.kind() == ErrorKind::Lost => return Ok(false),
        result => result?,
    }
    transaction.commit().await?;
    Ok(true)
}

async fn only_lower_token_is_rejected<DB: TestDatabase>(context: Context) -> Result<()> {
    let (fence, pool) = create_fence::<DB>(&context).await?;
    for (offset, expected) in [(2, true), (2, true), (1, false), (3, true), (2, false)] {
        assert_eq!(
            is_accepted(&fence, &pool, "stock", offset).await?,
            expected,
            "{offset}"
        );
    }
    // A commit after a rejected check does not decrease the stored token.
    let mut transaction = pool.begin().await?;
    let result = fence.check(&mut transaction, "stock", build_token(1)).await;
    expect_error(
        result,
        ErrorKind::Lost,
        &["stock", &build_token(3).to_string()],
    )?;
    transaction.commit().await?;
    assert!(!is_accepted(&fence, &pool, "stock", 2).await?);
    Ok(())
}

async fn rollback_discards_token<DB: TestDatabase>(context: Context) -> Result<()> {
    let (fence, pool) = create_fence::<DB>(&context).await?;
    let mut transaction = pool.begin().await?;
    fence
        .check(&mut transaction, "stock", build_token(2))
        .await?;
    transaction.rollback().await?;
    assert!(is_accepted(&fence, &pool, "stock", 1).await?);
    Ok(())
}

async fn resources_are_compared_byte_for_byte<DB: TestDatabase>(context: Context) -> Result<()> {
    let (fence, pool) = create_fence::<DB>(&context).await?;
    let (longest, other_longest) = ("x".repeat(1024), "x".repeat(1023) + "y");
    let resources = [
        "e",
        "E",
        "é",
        "e ",
        "e\0",
        "'; --",
        "🔒",
        &longest,
        &other_longest,
    ];
    for (resource, offset) in resources.into_iter().zip((1..100).rev()) {
        assert!(
            is_accepted(&fence, &pool, resource, offset).await?,
            "{resource:?}"
        );
        assert!(
            !is_accepted(&fence, &pool, resource, offset - 1).await?,
            "{resource:?}"
        );
    }
    for invalid_resource in ["", &(longest + "x")] {
        let result = fence
            .check(&mut pool.begin().await?, invalid_resource, build_token(1))
            .await;
        expect_error(result, ErrorKind::InvalidInput, &["1024"])?;
    }
    Ok(())
}

/// Each transaction appends its token to a history column with a read-modify-write.
async fn concurrent_transactions_commit_in_token_order<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    let (fence, pool) = create_fence::<DB>(&context).await?;
    let data_table = format!("{}_data", build_identifier(&context));
    execute_sql::<DB>(
        &context,
        &format!("CREATE TABLE {data_table} (history TEXT)"),
    )
    .await?;
    execute_sql::<DB>(&context, &format!("INSERT INTO {data_table} VALUES ('0')")).await?;
    let select_history = format!("SELECT history FROM {data_table}");
    let append_token = async |offset: u64| {
        let mut transaction = pool.begin().await?;
        match fence
            .check(&mut transaction, "history", build_token(offset))
            .await
        {
            Err(error) if error.kind() == ErrorKind::Lost => return anyhow::Ok(None),
            result => result?,
        }
        let history = DB::query_scalar(&mut transaction, &select_history).await?;
        DB::query_scalar(
            &mut transaction,
            &format!("UPDATE {data_table} SET history = '{history} {offset}'"),
        )
        .await?;
        transaction.commit().await?;
        Ok(Some(offset))
    };
    let mut committed = vec![0];
    for round in 0..8 {
        let transactions = [3, 7, 1, 7, 5, 2, 8, 4].map(|offset| append_token(round * 10 + offset));
        committed.extend(try_join_all(transactions).await?.into_iter().flatten());
        assert!(
            committed.contains(&(round * 10 + 8)),
            "the highest token of round {round} was rejected"
        );
    }
    committed.sort_unstable();
    let expected: Vec<_> = committed.iter().map(u64::to_string).collect();
    assert_eq!(
        execute_sql::<DB>(&context, &select_history).await?,
        expected.join(" ")
    );
    Ok(())
}

async fn stale_snapshot_does_not_accept_stale_token<DB: TestDatabase>(
    context: Context,
) -> Result<()> {
    // Connecting enables SQLite's write-ahead log, without which a reader blocks a writer.
    context.backend().await?;
    let (fence, pool) = create_fence::<DB>(&context).await?;
    assert!(is_accepted(&fence, &pool, "stock", 1).await?);
    let mut stale_transaction = pool.begin().await?;
    if DB::SCHEME == "postgres" {
        DB::query_scalar(
            &mut stale_transaction,
            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",
        )
        .await?;
    }
    DB::query_scalar(
        &mut stale_transaction,
        &format!("SELECT token FROM {}", build_identifier(&context)),
    )
    .await?;
    assert!(is_accepted(&fence, &pool, "stock", 2).await?);

    let error = (fence
        .check(&mut stale_transaction, "stock", build_token(1))
        .await
        .err())
    .context("the stale token was accepted")?;
    assert_matches!(
        error.kind(),
        ErrorKind::Lost | ErrorKind::Unavailable,
        "{error}"
    );
    Ok(())
}

async fn missing_table_error_names_the_table<DB: TestDatabase>(context: Context) -> Result<()> {
    let (fence, pool) = (
        Fence::new(build_identifier(&context).parse()?),
        open_pool::<DB>(&context, 1).await?,
    );
    let result = fence
        .check(&mut pool.begin().await?, "stock", build_token(1))
        .await;
    let error = expect_error(result, ErrorKind::Config, &[&build_identifier(&context)])?;
    expect_driver_error(&error)
}
