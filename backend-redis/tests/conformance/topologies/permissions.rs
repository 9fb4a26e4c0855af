//! The minimum ACL permissions. The rules are parsed from the docs, so the docs are what is tested.

use anyhow::{Result, ensure};
use futures_util::TryStreamExt;
use leasehold_conformance::{Case, Context, Need, cases, servers::RedisNode};
use leasehold_core::ErrorKind::Config;

use super::support::{acquire_lock, check_hand_off, expect_connect_error, get_store};
use crate::support::{REDIS_DOCS, parse_acl_command};

const FAILOVER_DOCS: &str = include_str!("../../../../docs/backends/redis-failover.md");

pub(super) fn list_cases() -> Vec<Case> {
    cases![documented_permissions_are_sufficient_and_necessary: Need::OwnStore]
}

/// Returns `user` followed by its ACL rules in `page`, with the namespace of `cx` substituted.
fn parse_acl_rules(page: &str, user: &str, cx: &Context) -> Result<Vec<String>> {
    let namespace = cx.settings().namespace.as_str();
    let args = parse_acl_command(page, user)?.into_iter().skip(2);
    Ok(args.map(|arg| arg.replace("shop", namespace)).collect())
}

async fn set_acl_user(nodes: &[&RedisNode], rules: &[String]) -> Result<()> {
    let mut command = vec!["ACL", "SETUSER"];
    command.extend(rules.iter().map(String::as_str));
    for node in nodes {
        node.command(&command).await?;
    }
    Ok(())
}

async fn documented_permissions_are_sufficient_and_necessary(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let store = get_store(&cx)?;
    let data_nodes: Vec<_> = store.data().collect();
    set_acl_user(&data_nodes, &parse_acl_rules(REDIS_DOCS, "locks", &cx)?).await?;
    let mut url = cx.url()?.replacen("://", "://locks:PASSWORD@", 1);
    let (voters, discovery_user) = match store.sentinels() {
        [] => (data_nodes.clone(), "locks"),
        sentinels => {
            url += "&sentinel_user=watcher&sentinel_password=OTHER";
            (sentinels.iter().collect(), "watcher")
        }
    };
    let discovery_rules = parse_acl_rules(FAILOVER_DOCS, discovery_user, &cx)?;
    set_acl_user(&voters, &discovery_rules).await?;

    let (holder, contender) = (cx.client_at(&url).await?, cx.client_at(&url).await?);
    check_hand_off(&holder, &contender, "x").await?;
    let guard = acquire_lock(&holder, "x").await?;
    ensure!(contender.list("").try_collect::<Vec<_>>().await?.len() == 1);
    contender.force_release("x").await?;
    ensure!(guard.release().await.is_err());
    for node in data_nodes.iter().chain(&voters) {
        let acl_log = node.command(&["ACL", "LOG"]).await?;
        ensure!(acl_log.is_empty(), "a command was denied: {acl_log}");
    }

    for (password, invalid_password) in [("PASSWORD", "wrong-1"), ("OTHER", "wrong-2")] {
        if url.contains(password) {
            let invalid_url = url.replace(password, invalid_password);
            let error = expect_connect_error(&invalid_url, Config, "password").await?;
            ensure!(
                !format!("{error:?}").contains(invalid_password),
                "{error:?}"
            );
            let is_sentinel_error = error.message().contains("the sentinel at");
            ensure!(is_sentinel_error == (password == "OTHER"), "{error}");
        }
    }
    for command in discovery_rules
        .iter()
        .filter_map(|rule| rule.strip_prefix('+'))
    {
        let build_rules = |sign| [discovery_user.to_owned(), format!("{sign}{command}")];
        set_acl_user(&voters, &build_rules('-')).await?;
        expect_connect_error(&url, Config, command).await?;
        set_acl_user(&voters, &build_rules('+')).await?;
    }
    Ok(())
}
