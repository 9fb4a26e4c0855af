//! The connection count does not grow with waiters, and unused names are cleaned up.

use anyhow::{Result, bail};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use tokio::time::sleep;

use super::support::{STALL_ALLOWANCE, check, spawn_task};
use crate::{
    case::{Case, Need},
    cases,
    context::Context,
    skip::Skip,
    wait::wait_until,
};

const NAME_COUNT: usize = 1000;

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        connection_count_is_independent_of_waiters: Need::Url,
        unused_names_are_deleted_and_tokens_still_increase: Need::Url,
        tokens_increase_after_a_name_has_been_idle,
    ]
}

fn generate_names() -> impl Iterator<Item = String> {
    (0..NAME_COUNT).map(|index| format!("name/{index}"))
}

async fn connection_count_is_independent_of_waiters(cx: Context) -> Result<()> {
    /// Above the size of any fixed pool, and far below one connection per waiter.
    const MAX_CONNECTIONS_PER_ENDPOINT: usize = 40;
    if !cx.has_endpoints() {
        bail!(Skip::NotApplicable("the store has no endpoints"));
    }
    let cx = cx.with_long_ttl();
    let (client_a, (client_b, proxies)) = (cx.client().await?, cx.proxied_client().await?);
    let guards = client_a.lock_all(generate_names()).await?;
    let waiters: Vec<_> = generate_names()
        .map(|name| spawn_task(client_b.lock(name)))
        .collect();
    client_b.wait_for_enqueued(NAME_COUNT).await?;
    guards.release().await?;
    for result in try_join_all(waiters).await? {
        drop(result?);
    }
    let connection_count = proxies.accepted_connections();
    check!(
        connection_count <= MAX_CONNECTIONS_PER_ENDPOINT * proxies.endpoints().len(),
        "{NAME_COUNT} waiters opened {connection_count} connections"
    );
    Ok(())
}

async fn unused_names_are_deleted_and_tokens_still_increase(cx: Context) -> Result<()> {
    /// Allows for markers, counters and parent nodes, whose number is independent of the names.
    const MAX_FIXED_ITEMS: usize = NAME_COUNT / 10;
    let (client_a, (partitioned_client, proxies)) =
        (cx.client().await?, cx.proxied_client().await?);
    let (store, namespace) = (cx.store()?, &cx.settings().namespace);
    let first_token = client_a.lock("first").await?.token();
    let acquire_orphan = |index| {
        partitioned_client
            .read(format!("abandoned/{index}"))
            .into_future()
    };
    let _orphan_guards = try_join_all((0..2 * MAX_FIXED_ITEMS).map(acquire_orphan)).await?;
    let Some(peak_count) = store.stored(namespace).await? else {
        bail!(Skip::NotApplicable(
            "the topology cannot count stored items"
        ));
    };
    check!(
        peak_count >= 2 * MAX_FIXED_ITEMS,
        "expected at least {} stored items, actual {peak_count}",
        2 * MAX_FIXED_ITEMS
    );
    proxies.reject_connections();
    let lock_cycles =
        stream::iter(generate_names()).map(|name| client_a.lock(name).run(async |_| ()));
    lock_cycles.buffer_unordered(50).try_collect::<()>().await?;

    wait_until("unused names to be cleaned up", || async {
        // Some backends clean up only while they receive requests.
        client_a.lock("still in use").await?.release().await?;
        let item_count = store.stored(namespace).await?;
        sleep(STALL_ALLOWANCE / 4).await;
        check!(
            item_count <= Some(MAX_FIXED_ITEMS),
            "expected at most {MAX_FIXED_ITEMS} stored items, actual {item_count:?}"
        );
        Ok(())
    })
    .await?;
    let next_token = client_a.lock("first").await?.token();
    check!(
        next_token > first_token,
        "token {next_token} is not greater than {first_token}"
    );
    Ok(())
}

async fn tokens_increase_after_a_name_has_been_idle(cx: Context) -> Result<()> {
    let client_a = cx.client().await?;
    let mut previous_token = None;
    for _ in 0..5 {
        previous_token = Some(
            client_a
                .lock("x")
                .fair()
                .run(async |hold| hold.token())
                .await?,
        );
    }
    client_a.close().await;
    sleep(client_a.expiry() + cx.settings().grace).await;
    let token = Some(cx.client().await?.lock("x").await?.token());
    check!(
        token > previous_token,
        "token {token:?} is not greater than {previous_token:?}"
    );
    Ok(())
}
