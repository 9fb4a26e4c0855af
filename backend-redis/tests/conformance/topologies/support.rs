//! Fixtures and assertions shared by the cases for replicated topologies.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use leasehold_conformance::{
    Client, Context, WAIT_TIMEOUT,
    servers::{RedisFailoverStore, RedisShard},
};
use leasehold_core::{Error, ErrorKind, Guard};
use tokio::time::{sleep, timeout};

use crate::support::{connect_backend, expect_error};

/// A ttl longer than a failover. If the new primary skipped its grace period, it would grant a lock
/// while the previous guard is still held.
pub(super) const FAILOVER_TTL: Duration = Duration::from_secs(6);

/// Shorter than the heartbeat interval under `Context::with_long_ttl`, so that only a notification
/// can complete a hand-off in time.
const NOTIFICATION_TIMEOUT: Duration = Duration::from_secs(8);

/// A substring of the error for a discovery poll in which fewer than 2 of 3 voters agree.
pub(super) const NO_QUORUM_MESSAGE: &str = "2 votes required";

pub(super) fn get_store(cx: &Context) -> Result<&RedisFailoverStore> {
    cx.store_as()
}

/// Acquires `name`, retrying during outages for up to `WAIT_TIMEOUT`.
pub(super) async fn acquire_lock(client: &Client, name: &str) -> Result<Guard> {
    Ok(client.lock(name).timeout(WAIT_TIMEOUT).await?)
}

/// Acquires `name`, and checks that `old_guard` is no longer held and has a lower token.
pub(super) async fn acquire_after_loss(
    client: &Client,
    name: &str,
    old_guard: &Guard,
) -> Result<Guard> {
    let new_guard = acquire_lock(client, name).await?;
    ensure!(!old_guard.is_held(), "{name:?} has two holders");
    let (old_token, new_token) = (old_guard.token(), new_guard.token());
    ensure!(
        new_token > old_token,
        "expected a token above {old_token}, got {new_token}"
    );
    Ok(new_guard)
}

/// Checks that `try_lock` on `name` returns `None`, because another client holds it.
pub(super) async fn expect_locked(client: &Client, name: &str) -> Result<()> {
    ensure!(
        client.try_lock(name).await?.is_none(),
        "{name:?} has two holders"
    );
    Ok(())
}

/// Checks that a release by `holder` notifies `waiter`. Both clients must have been created with
/// `Context::with_long_ttl`.
pub(super) async fn check_hand_off(holder: &Client, waiter: &Client, name: &str) -> Result<()> {
    let old_guard = acquire_lock(holder, name).await?;
    let (old_token, enqueue_count) = (old_guard.token(), waiter.enqueue_count() + 1);
    let release = async {
        waiter.wait_for_enqueued(enqueue_count).await?;
        Ok(old_guard.release().await?)
    };
    let hand_off = async { tokio::try_join!(acquire_lock(waiter, name), release) };
    let Ok(result) = timeout(NOTIFICATION_TIMEOUT, hand_off).await else {
        bail!("the waiter for {name:?} was not notified within {NOTIFICATION_TIMEOUT:?}");
    };
    let (new_guard, ()) = result?;
    ensure!(new_guard.token() > old_token);
    Ok(new_guard.release().await?)
}

/// Checks that `guard` is still held after one ttl, which requires a renewal.
pub(super) async fn check_renewal(cx: &Context, guard: &Guard) -> Result<()> {
    let ttl = cx.settings().ttl;
    sleep(ttl).await;
    ensure!(guard.is_held(), "the hold was lost within ttl={ttl:?}");
    Ok(())
}

/// Acquires a lock whose key is on `shard`, and returns its name and guard.
pub(super) async fn acquire_on_shard(
    cx: &Context,
    client: &Client,
    shard: &RedisShard,
) -> Result<(String, Guard)> {
    let address = shard.primary().address();
    for name in (0..64).map(|index| format!("{}-{index}", address.port())) {
        let guard = acquire_lock(client, &name).await?;
        let keys = shard.primary().keys(&cx.settings().namespace).await?;
        if keys.iter().any(|key| key.ends_with(&format!("{name}\""))) {
            return Ok((name, guard));
        }
        guard.release().await?;
    }
    bail!("none of 64 lock names maps to the shard at {address}")
}

/// Checks that connecting to `url` fails with an error of `kind` that contains `substring`.
pub(super) async fn expect_connect_error(
    url: &str,
    kind: ErrorKind,
    substring: &str,
) -> Result<Error> {
    expect_error(connect_backend(url).await, kind, &[substring])
}
