//! Reentrant locks.

use anyhow::Result;
use leasehold_core::ErrorKind;

use super::support::{check, check_eq, expect_error, expect_success, is_locked};
use crate::{case::Case, cases, context::Context, wait::WAIT_TIMEOUT};

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        nested_holds_share_one_token,
        owners_exclude_each_other,
        read_then_write_is_invalid_input,
        lost_lock_is_reacquired_with_a_new_token,
    ]
}

async fn nested_holds_share_one_token(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    let owner = client_a.owner();
    let outer_guard = owner.lock("x").await?;
    let (inner_guard, read_guard) = (
        expect_success(owner.lock("x")).await?,
        expect_success(owner.read("x")).await?,
    );
    check_eq!(
        [inner_guard.token(), read_guard.token()],
        [outer_guard.token(); 2]
    );
    for guard in [outer_guard, read_guard, inner_guard] {
        check!(guard.is_held() && is_locked(&client_b, "x").await?);
        guard.release().await?;
    }
    check!(!is_locked(&client_b, "x").await?);
    Ok(())
}

async fn owners_exclude_each_other(cx: Context) -> Result<()> {
    let client_a = cx.with_long_ttl().client().await?;
    let (first_owner, second_owner) = (client_a.owner(), client_a.owner());
    let guard = first_owner.lock("x").await?;
    check!(
        second_owner.lock("x").try_acquire().await?.is_none() && is_locked(&client_a, "x").await?
    );
    let token = guard.token();
    drop(guard);
    check!(expect_success(second_owner.lock("x")).await?.token() > token);
    Ok(())
}

async fn read_then_write_is_invalid_input(cx: Context) -> Result<()> {
    let owner = cx.with_long_ttl().client().await?.owner();
    let read_guard = owner.read("x").await?;
    expect_error(owner.lock("x").await, ErrorKind::InvalidInput)?;
    read_guard.release().await?;
    expect_success(owner.lock("x")).await.map(drop)
}

async fn lost_lock_is_reacquired_with_a_new_token(cx: Context) -> Result<()> {
    let ((client_a, proxies), client_b) = (cx.proxied_client().await?, cx.client().await?);
    let owner = client_a.owner();
    let stale_guard = owner.lock("x").await?;
    proxies.reject_connections();
    stale_guard.lost().await;
    proxies.clear_faults();
    let new_guard = owner.lock("x").timeout(WAIT_TIMEOUT).await?;
    check!(new_guard.token() > stale_guard.token());
    expect_error(stale_guard.release().await, ErrorKind::Lost)?;
    check!(new_guard.is_held() && is_locked(&client_b, "x").await?);
    Ok(())
}
