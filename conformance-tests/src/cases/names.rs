//! Any string is a valid name, and names are compared bytewise within a namespace.

use anyhow::Result;
use futures_util::future::try_join_all;
use leasehold_core::{ErrorKind, Name};

use super::{
    operating::list_names,
    support::{Waiter, check, check_eq, expect_error, is_locked},
};
use crate::{
    case::{Case, Need},
    cases,
    context::Context,
};

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        distinct_names_are_distinct_locks,
        waiters_are_notified_for_any_name,
        list_preserves_names_and_matches_prefixes_literally,
        empty_and_overlong_names_are_invalid_input,
        namespaces_are_isolated: Need::Url,
    ]
}

/// Builds names that could collide through collation, path or pattern syntax, encoding or
/// truncation.
fn build_edge_case_names() -> Vec<String> {
    #[rustfmt::skip]
    let short_names = [
        "job", "Job", "job ", " job", "job\0", "job\0x", "job\n", "e", "é", "e\u{301}", "ß", "ss",
        "a", "a/", "a/b", "a//b", "/a", "a%2Fb", "a:b", "a_b", "a.b", "a\\b", "a+b", "a b", "61",
        ".", "..", "/", "../a", "%", "_", "*", "?", "[a]", "\\", "'", "\"", "`", "';--", "$1",
        "\r\n", "\0", "\u{7f}", "\u{ffff}", "\u{10ffff}", "🔒", "🔓", "{client_a}b", "a{}b", "}", "{",
        "marker", "counter", "line", "lock", "zookeeper", "a:line", "a-0000000001",
    ];
    let build_long_name = |last_char| format!("{}{last_char}", "x".repeat(Name::MAX_LEN - 1));
    let long_names = [
        build_long_name('a'),
        build_long_name('b'),
        "🔒".repeat(Name::MAX_LEN / 4),
        "%".repeat(Name::MAX_LEN),
    ];
    short_names
        .map(str::to_owned)
        .into_iter()
        .chain(long_names)
        .collect()
}

async fn distinct_names_are_distinct_locks(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let mut guards = Vec::new();
    for name in build_edge_case_names() {
        let guard = client_a.try_lock(&name).await?;
        check!(guard.is_some(), "{name:?} collides with another name");
        guards.extend(guard);
    }
    for guard in guards {
        let name = guard.name();
        check!(
            is_locked(&client_b, &name).await?,
            "{name:?} was acquired while it was held"
        );
        guard.release().await?;
        check!(
            !is_locked(&client_b, &name).await?,
            "{name:?} is still locked after its release"
        );
    }
    Ok(())
}

async fn waiters_are_notified_for_any_name(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let guards = client_a.lock_all(build_edge_case_names()).await?;
    let mut waiters = Vec::new();
    for name in build_edge_case_names() {
        waiters.push(Waiter::enqueue(&client_b, client_b.lock(name)).await?);
    }
    guards.release().await?;
    try_join_all(waiters.into_iter().map(Waiter::wait_for_grant))
        .await
        .map(drop)
}

async fn list_preserves_names_and_matches_prefixes_literally(cx: Context) -> Result<()> {
    let (client_a, mut names) = (cx.with_long_ttl().client().await?, build_edge_case_names());
    names.sort();
    let _guards = client_a.lock_all(&names).await?;
    let prefixes = [
        "",
        "job",
        "job\0",
        "a",
        "a/",
        "a_",
        "e",
        "%",
        "*",
        "?",
        "[",
        "\\",
        "{",
        "🔒",
        "\u{10ffff}",
        &"x".repeat(1000),
    ];
    for prefix in prefixes {
        let expected_names = Vec::from_iter(
            names
                .iter()
                .filter(|name| name.starts_with(prefix))
                .cloned(),
        );
        check_eq!(
            (prefix, list_names(&client_a, prefix).await?),
            (prefix, expected_names)
        );
    }
    Ok(())
}

async fn empty_and_overlong_names_are_invalid_input(cx: Context) -> Result<()> {
    let client_a = cx.client().await?;
    for name in [String::new(), "x".repeat(Name::MAX_LEN + 1)] {
        expect_error(client_a.lock(&name).await, ErrorKind::InvalidInput)?;
        expect_error(
            client_a.lock_all(["x", &name]).await,
            ErrorKind::InvalidInput,
        )?;
    }
    check_eq!(client_a.enqueue_count(), 0);
    Ok(())
}

async fn namespaces_are_isolated(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let client_a = cx.client().await?;
    let _own_guard = client_a.lock("own").await?;
    let receipt = client_a.lock("x").await?.detach(client_a.ttl()).await?;
    // Two namespaces have the first as a prefix, and one differs from it only in case.
    let namespace = cx.settings().namespace.as_str();
    for other_namespace in [
        format!("{namespace}x"),
        format!("{namespace}.x"),
        namespace.to_uppercase(),
    ] {
        let client_b = cx
            .client_at(&cx.url()?.replace(namespace, &other_namespace))
            .await?;
        check!(
            !client_b.release(&receipt).await? && !is_locked(&client_b, "x").await?,
            "namespace {other_namespace} shares a lock with {namespace}"
        );
        let _guard = client_b.lock("theirs").await?;
        if client_a.guarantees().can_list {
            check_eq!(list_names(&client_a, "").await?, ["own", "x"]);
            check_eq!(list_names(&client_b, "").await?, ["theirs"]);
        }
    }
    check!(is_locked(&client_a, "x").await?);
    Ok(())
}
