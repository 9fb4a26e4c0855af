//! Server resources: memory limits, the script cache and the command count per operation.

use anyhow::{Result, ensure};
use leasehold_conformance::{Case, Context, Need, cases, wait_until};
use leasehold_core::{
    Backend,
    ErrorKind::{Config, Unavailable},
    backend::Release,
};

use crate::support::{
    LONG_LEASE, NO_LINGER, RawClient, build_exclusive_claim, connect_backend, expect_error,
    expect_held, expect_waiting, get_server,
};

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        eviction_policy_is_rejected_unless_evictable_is_set: Need::OwnStore,
        out_of_memory_rejects_acquire_but_allows_renew_and_release: Need::OwnStore,
        scripts_are_reloaded_after_script_flush: Need::OwnStore,
        uncontended_claim_costs_one_command: Need::OwnStore,
        hand_off_cost_is_independent_of_queue_length: Need::OwnStore,
    ]
}

async fn eviction_policy_is_rejected_unless_evictable_is_set(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (admin, url) = (RawClient::connect(get_server(&cx)?).await?, cx.url()?);
    admin
        .run_command(&["CONFIG", "SET", "maxmemory-policy", "volatile-lru"])
        .await?;
    // The policy has no effect while `maxmemory` is 0.
    let (backend, holder) = (connect_backend(&url).await?, build_exclusive_claim("x")?);
    expect_held(backend.acquire(&holder).await?)?;

    admin
        .run_command(&["CONFIG", "SET", "maxmemory", "1gb"])
        .await?;
    let expected = ["volatile-lru", "noeviction", "evictable=true"];
    expect_error(connect_backend(&url).await, Config, &expected)?;
    wait_until("the connected backend to detect the policy", || async {
        let result = backend.acquire(&build_exclusive_claim("y")?).await;
        expect_error(result, Config, &expected)
    })
    .await?;
    expect_held(backend.renew(&holder).await?)?;

    let evictable_backend = connect_backend(&format!("{url}&evictable=true")).await?;
    ensure!(evictable_backend.cautions().await?.len() == 1);
    expect_held(
        evictable_backend
            .acquire(&build_exclusive_claim("z")?)
            .await?,
    )
    .map(drop)
}

async fn out_of_memory_rejects_acquire_but_allows_renew_and_release(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (admin, backend) = (
        RawClient::connect(get_server(&cx)?).await?,
        cx.backend().await?,
    );
    let (holder, waiter) = (build_exclusive_claim("x")?, build_exclusive_claim("x")?);
    let uncontended_claim = build_exclusive_claim("y")?;
    let lingering_claim = build_exclusive_claim("z")?;
    for claim in [&holder, &waiter, &uncontended_claim, &lingering_claim] {
        backend.acquire(claim).await?;
    }
    admin
        .run_command(&["CONFIG", "SET", "maxmemory", "1"])
        .await?;
    let new_claim = build_exclusive_claim("new")?;
    expect_error(
        backend.acquire(&new_claim).await,
        Unavailable,
        &["out of memory"],
    )?;
    expect_held(backend.renew(&uncontended_claim).await?)?;
    expect_held(backend.renew(&holder).await?)?;
    ensure!(backend.release(&uncontended_claim, NO_LINGER).await?);
    ensure!(backend.release(&holder, NO_LINGER).await?);
    ensure!(backend.release(&lingering_claim, LONG_LEASE).await?);
    expect_held(backend.renew(&waiter).await?)?;
    admin
        .run_command(&["CONFIG", "SET", "maxmemory", "0"])
        .await?;
    expect_held(backend.acquire(&new_claim).await?).map(drop)
}

async fn scripts_are_reloaded_after_script_flush(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (admin, backend) = (
        RawClient::connect(get_server(&cx)?).await?,
        cx.backend().await?,
    );
    let claim = build_exclusive_claim("x")?;
    let flush_scripts = || admin.run_command(&["SCRIPT", "FLUSH"]);
    flush_scripts().await?;
    backend.ready().await?;
    for _ in 0..2 {
        flush_scripts().await?;
        expect_held(backend.acquire(&claim).await?)?;
        flush_scripts().await?;
        expect_held(backend.renew(&claim).await?)?;
        flush_scripts().await?;
        ensure!(backend.inspect(&claim.name).await?.len() == 1);
        flush_scripts().await?;
        ensure!(backend.release(&claim, NO_LINGER).await?);
    }
    Ok(())
}

async fn uncontended_claim_costs_one_command(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (admin, backend) = (
        RawClient::connect(get_server(&cx)?).await?,
        cx.backend().await?,
    );
    let claims = (0..100).map(|index| build_exclusive_claim(&index.to_string()));
    let claims = claims.collect::<Result<Vec<_>>>()?;
    let releases = claims.iter().cloned().map(|claim| Release {
        claim,
        linger: NO_LINGER,
    });
    let initial_count = admin.count_commands("").await?;
    for response in backend.acquire_all(&claims).await {
        expect_held(response?)?;
    }
    for was_released in backend.release_all(&Vec::from_iter(releases)).await {
        ensure!(was_released?);
    }
    let command_count = admin.count_commands("").await? - initial_count;
    ensure!(
        (100..=115).contains(&command_count),
        "expected 100 to 115 commands for 100 acquire and release cycles, got {command_count}"
    );
    Ok(())
}

async fn hand_off_cost_is_independent_of_queue_length(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (admin, backend) = (
        RawClient::connect(get_server(&cx)?).await?,
        cx.backend().await?,
    );
    // Loads the release script, so that the first measurement does not include loading it.
    backend
        .release(&build_exclusive_claim("warm-up")?, NO_LINGER)
        .await?;
    let mut command_counts = Vec::new();
    for queue_length in [10, 1000] {
        let claims = (0..queue_length).map(|_| build_exclusive_claim(&queue_length.to_string()));
        let claims = claims.collect::<Result<Vec<_>>>()?;
        for response in backend.acquire_all(&claims).await.into_iter().skip(1) {
            expect_waiting(response?)?;
        }
        let initial_command_count = admin.count_commands("").await?;
        let initial_publish_count = admin.count_commands("publish").await?;
        ensure!(backend.release(&claims[0], NO_LINGER).await?);
        command_counts.push(admin.count_commands("").await? - initial_command_count);
        let publish_count = admin.count_commands("publish").await? - initial_publish_count;
        ensure!(
            publish_count == 1,
            "expected 1 notification, got {publish_count}"
        );
    }
    ensure!(
        command_counts[0] == command_counts[1],
        "the command count depends on the queue length: {command_counts:?}"
    );
    Ok(())
}
