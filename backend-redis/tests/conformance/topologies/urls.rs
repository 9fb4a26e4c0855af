//! URL aliases, malformed URLs, and URLs whose scheme does not match the server's role.

use anyhow::{Context as _, Result, ensure};
use leasehold_conformance::{Case, Context, cases, servers::RedisFailoverStore};
use leasehold_core::ErrorKind::Config;

use super::support::{acquire_lock, expect_connect_error, expect_locked, get_store};

const PRIMARY_NAME: &str = RedisFailoverStore::NAME;

pub(super) fn list_sentinel_cases() -> Vec<Case> {
    cases![
        invalid_sentinel_urls_are_rejected_with_a_hint,
        database_number_follows_the_primary_name,
        url_aliases_share_locks,
    ]
}

pub(super) fn list_cluster_cases() -> Vec<Case> {
    cases![
        invalid_cluster_urls_are_rejected_with_a_hint,
        url_aliases_share_locks
    ]
}

/// Checks that each URL fails with a `Config` error that contains its hint but not the password.
async fn expect_config_errors(urls_and_hints: &[(String, &str)]) -> Result<()> {
    for (url, hint) in urls_and_hints {
        let error = expect_connect_error(url, Config, hint).await?;
        ensure!(!error.message().contains("hunter2"), "{error}");
    }
    Ok(())
}

async fn invalid_sentinel_urls_are_rejected_with_a_hint(cx: Context) -> Result<()> {
    let store = get_store(&cx)?;
    let (sentinel, shard) = (store.sentinels()[0].address(), &store.shards()[0]);
    let (primary, replica) = (shard.primary().address(), shard.replica().address());
    let valid_url = format!("redis+sentinel://{sentinel}/{PRIMARY_NAME}");
    expect_config_errors(&[
        (
            format!("redis://{sentinel}"),
            "a sentinel: use a URL such as redis+sentinel://",
        ),
        (
            format!("redis://{replica}"),
            &format!("a replica of {primary}"),
        ),
        (format!("redis://{primary},{replica}"), "redis+sentinel://"),
        (
            format!("redis+sentinel://{sentinel}"),
            "has no primary name",
        ),
        (
            format!("redis+sentinel://{sentinel}/other"),
            "no primary named \"other\"",
        ),
        (
            format!("redis+sentinel://{primary}/{PRIMARY_NAME}"),
            "is not a sentinel",
        ),
        (
            format!("redis+cluster://{primary}"),
            "not a node of a cluster",
        ),
        (
            format!("redis+cluster://{sentinel}"),
            "not a node of a cluster",
        ),
        (format!("{valid_url}/99"), "database number"),
        (format!("{valid_url}?master=a"), "no option \"master\""),
        (
            format!("{valid_url}?sentinel_pasword=hunter2"),
            "did you mean",
        ),
        (format!("{valid_url}?sentinel_password=a&hunter2"), "%26"),
        (
            format!("redis+sentinels://{sentinel}/{PRIMARY_NAME}"),
            "is not the scheme",
        ),
    ])
    .await
}

async fn invalid_cluster_urls_are_rejected_with_a_hint(cx: Context) -> Result<()> {
    let shard = &get_store(&cx)?.shards()[0];
    let (primary, replica) = (shard.primary().address(), shard.replica().address());
    expect_config_errors(&[
        (format!("redis://{primary}"), "use a redis+cluster:// URL"),
        (format!("redis://{replica}"), "use a redis+cluster:// URL"),
        (
            format!("redis+sentinel://{primary}/{PRIMARY_NAME}"),
            "is not a sentinel",
        ),
        (format!("redis+cluster://{primary}/3"), "database 0"),
    ])
    .await
}

async fn database_number_follows_the_primary_name(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let url = cx.url()?.replace('?', "/3?");
    let (holder, contender) = (cx.client_at(&url).await?, cx.client_at(&url).await?);
    let default_database_client = cx.client().await?;
    let _guard = acquire_lock(&holder, "x").await?;
    expect_locked(&contender, "x").await?;
    ensure!(default_database_client.try_lock("x").await?.is_some());
    Ok(())
}

async fn url_aliases_share_locks(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (holder, url) = (cx.client().await?, cx.url()?);
    let _guard = acquire_lock(&holder, "x").await?;
    for alias in [
        url.replace("redis+", "Valkey+"),
        url.replace("redis+", "redis-"),
        url.replace("127.0.0.1", "localhost").replace(',', ", "),
        url.replace('?', "/?protocol=resp3&"),
    ] {
        let contender = cx.client_at(&alias).await?;
        expect_locked(&contender, "x").await.context(alias)?;
    }
    Ok(())
}
