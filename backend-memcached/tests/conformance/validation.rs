//! The errors for invalid URLs, unsafe servers and foreign data.

use std::{error::Error as _, io};

use anyhow::{Context as _, Result, ensure};
use leasehold_conformance::{
    Case, Context, Fault, Need, Store, cases, servers::MemcachedStore, supervise::Folder,
    wait_until,
};
use leasehold_core::{
    Backend, ErrorKind,
    backend::{Claim, Label},
};
use leasehold_memcached::MemcachedBackend;

use crate::support::{
    NO_LINGER, build_claim, expect_error, expect_held, expect_waiting, poll_claim,
};

/// The server arguments for a memory limit of 2 MB.
const LOW_MEMORY_ARGS: [&str; 2] = ["-m", "2"];

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        invalid_url_error_names_the_cause,
        stopped_server_error_names_the_address: Need::OwnStore,
        errors_keep_source_and_omit_password,
        server_without_cas_is_rejected_before_any_write,
        server_that_requires_authentication_is_rejected,
        server_with_eviction_risk_is_rejected_unless_evictable,
        eviction_of_holder_does_not_grant_lock,
        many_holders_renew_despite_eviction_risk,
        out_of_memory_server_with_eviction_disabled_is_rejected,
        full_queue_rejects_new_claim_and_retains_existing_claims,
        foreign_data_is_reported_and_not_modified: Need::OwnStore,
    ]
}

async fn connect_backend(
    store: &dyn Store,
    options: &str,
) -> leasehold_core::Result<MemcachedBackend> {
    let base_url = store.url(&store.endpoints());
    MemcachedBackend::connect(format!("{base_url}?ttl=15s&grace=0s&{options}").parse()?).await
}

/// Writes 4 MB, which exceeds the limit in [`LOW_MEMORY_ARGS`].
async fn exhaust_memory(store: &MemcachedStore) -> Result<()> {
    write_megabytes(store, 4).await
}

async fn write_megabytes(store: &MemcachedStore, megabyte_count: usize) -> Result<()> {
    let value = "x".repeat(4000);
    let commands: Vec<_> = (0..250 * megabyte_count)
        .map(|index| format!("set cached/{index} 0 0 4000\r\n{value}"))
        .collect();
    store.send_command(&commands.join("\r\n")).await.map(drop)
}

async fn invalid_url_error_names_the_cause(context: Context) -> Result<()> {
    let address = context.store()?.endpoints()[0];
    for (url, expected) in [
        (format!("redis://{address}"), "start with memcached://"),
        (format!("memcached://{address},{address}"), "one server"),
        (
            format!("memcached://me:hunter2@{address}"),
            "no user or password",
        ),
        (format!("memcached://{address}/0"), "namespace="),
        (format!("memcached://{address}?compress=true"), "compress"),
    ] {
        let result = MemcachedBackend::connect(url.parse()?).await;
        ensure!(!format!("{result:?}").contains("hunter2"));
        expect_error(result, ErrorKind::Config, &[expected])?;
    }
    let namespace = &context.settings().namespace;
    let alias_url = format!("Memcache://{address}/?namespace={namespace}&grace=0s");
    let client = context.backend_at(&alias_url).await?;
    expect_held(client.acquire(&build_claim("x")).await?).map(drop)
}

async fn stopped_server_error_names_the_address(context: Context) -> Result<()> {
    let store = context.store()?;
    let client = connect_backend(store, "").await?;
    let address = store.endpoints()[0].to_string();
    let expected = [&address, "refused"];
    store.inject(Fault::Wipe).await?;
    expect_error(
        connect_backend(store, "").await,
        ErrorKind::Unavailable,
        &expected,
    )?;
    let result = client.acquire(&build_claim("x")).await;
    expect_error(result, ErrorKind::Unavailable, &expected)?;
    store.recover(Fault::Wipe).await?;
    expect_held(client.acquire(&build_claim("x")).await?).map(drop)
}

async fn errors_keep_source_and_omit_password(_: Context) -> Result<()> {
    let store = MemcachedStore::start(&["-I", "2048", "-o", "slab_chunk_max=1024"]).await?;
    let url = format!("memcached://me:hunter2@{}", store.endpoints()[0]);
    let error = (MemcachedBackend::connect(url.parse()?).await.err())
        .context("a URL with a password was accepted")?;
    let chain = anyhow::Error::from(error);
    for cause in chain.chain() {
        ensure!(!format!("{cause} {cause:?}").contains("hunter2"));
    }

    // The lease of this claim exceeds the item size limit, so the server returns `SERVER_ERROR`.
    let client = connect_backend(&store, "").await?;
    let mut claim = build_claim("x");
    claim.label = Label::from_stored(&"x".repeat(4096));
    let error = (client.acquire(&claim).await.err()).context("an oversized lease was stored")?;
    ensure!(
        (error.source()).is_some_and(|source| source.is::<memcache::exp::Error>()),
        "expected a driver error as the source of {error:?}"
    );

    store.inject(Fault::Wipe).await?;
    let error = (client.cautions().await.err()).context("a stopped server responded")?;
    let source = (error.source()).and_then(|source| source.downcast_ref::<io::Error>());
    ensure!(
        source.map(io::Error::kind) == Some(io::ErrorKind::ConnectionRefused),
        "expected ConnectionRefused as the source of {error:?}"
    );
    Ok(())
}

async fn server_without_cas_is_rejected_before_any_write(_: Context) -> Result<()> {
    let store = MemcachedStore::start(&["-C"]).await?;
    let address = store.endpoints()[0].to_string();
    let result = connect_backend(&store, "evictable=true").await;
    expect_error(result, ErrorKind::Config, &[&address, "CAS", "-C"])?;
    let stats = store.send_command("stats").await?;
    ensure!(stats.contains("STAT cmd_set 0\r\n"));
    Ok(())
}

async fn server_that_requires_authentication_is_rejected(_: Context) -> Result<()> {
    let directory = Folder::unprivileged()?;
    let auth_file = directory.write("users", "me:hunter2\n")?;
    let store = MemcachedStore::start(&["-Y", &auth_file.to_string_lossy()]).await?;
    let address = store.endpoints()[0].to_string();
    let result = connect_backend(&store, "").await;
    expect_error(result, ErrorKind::Config, &[&address, "password"])
}

async fn server_with_eviction_risk_is_rejected_unless_evictable(_: Context) -> Result<()> {
    let store = MemcachedStore::start(&LOW_MEMORY_ARGS).await?;
    let (client, holder) = (connect_backend(&store, "").await?, build_claim("x"));
    expect_held(client.acquire(&holder).await?)?;
    ensure!(client.cautions().await?.is_empty());
    exhaust_memory(&store).await?;

    let expected = ["evicting", "-m", "evictable=true"];
    expect_error(
        connect_backend(&store, "").await,
        ErrorKind::Config,
        &expected,
    )?;
    let expect_not_ready =
        || async { expect_error(client.ready().await, ErrorKind::Config, &expected) };
    wait_until("the client to detect the eviction risk", expect_not_ready).await?;
    let result = client.acquire(&build_claim("y")).await;
    expect_error(result, ErrorKind::Config, &expected)?;
    expect_held(client.renew(&holder).await?)?;

    let evictable_client = connect_backend(&store, "evictable=true").await?;
    ensure!(evictable_client.cautions().await?.len() == 1);
    expect_held(evictable_client.acquire(&build_claim("y")).await?).map(drop)
}

async fn eviction_of_holder_does_not_grant_lock(_: Context) -> Result<()> {
    let store = MemcachedStore::start(&LOW_MEMORY_ARGS).await?;
    let holder_client = connect_backend(&store, "").await?;
    let waiter_client = connect_backend(&store, "").await?;
    let (holders, waiter) = (["x", "y"].map(build_claim), build_claim("y"));
    for holder in &holders {
        expect_held(holder_client.acquire(holder).await?)?;
    }
    expect_waiting(waiter_client.acquire(&waiter).await?)?;
    // Eviction depends on the item size, so the holders' leases are deleted explicitly.
    exhaust_memory(&store).await?;
    for key in store.keys(&"leasehold".parse()?).await? {
        let value = store.send_command(&format!("get {key}")).await?;
        let is_lease_of = |claim: &Claim| value.contains(&format!("leasehold/1\n{}", claim.id));
        if holders.iter().any(is_lease_of) {
            store.send_command(&format!("delete {key}")).await?;
        }
    }

    let expected = ["evicting", "evictable=true"];
    expect_error(
        poll_claim(&waiter_client, &waiter).await,
        ErrorKind::Config,
        &expected,
    )?;
    expect_error(
        waiter_client.renew(&waiter).await,
        ErrorKind::Config,
        &expected,
    )?;
    let result = waiter_client.acquire(&build_claim("x")).await;
    expect_error(result, ErrorKind::Config, &expected)
}

async fn many_holders_renew_despite_eviction_risk(_: Context) -> Result<()> {
    const HOLDER_COUNT: usize = 17_000;
    // Without the page mover, the large items evict only each other.
    let store = MemcachedStore::start(&["-m", "12", "-o", "slab_automove=0"]).await?;
    let client = connect_backend(&store, "").await?;
    let holders: Vec<_> = (0..HOLDER_COUNT)
        .map(|index| build_claim(&index.to_string()))
        .collect();
    // Small batches keep the background thread, which all cases share, responsive.
    for batch in holders.chunks(16) {
        for result in client.acquire_all(batch).await {
            expect_held(result?)?;
        }
    }
    write_megabytes(&store, 12).await?;
    ensure!(client.cautions().await?.len() == 1);
    for holder in holders.iter().step_by(100) {
        expect_held(client.renew(holder).await?)?;
    }
    Ok(())
}

async fn out_of_memory_server_with_eviction_disabled_is_rejected(_: Context) -> Result<()> {
    let store = MemcachedStore::start(&[&LOW_MEMORY_ARGS[..], &["-M"]].concat()).await?;
    connect_backend(&store, "").await?;
    exhaust_memory(&store).await?;
    let result = connect_backend(&store, "").await;
    expect_error(
        result,
        ErrorKind::Config,
        &["out of memory", "evictable=true"],
    )
}

async fn full_queue_rejects_new_claim_and_retains_existing_claims(_: Context) -> Result<()> {
    let store = MemcachedStore::start(&["-I", "2048", "-o", "slab_chunk_max=1024"]).await?;
    let client = connect_backend(&store, "").await?;
    let claims: Vec<_> = (0..21).map(|_| build_claim("x")).collect();
    for claim in &claims {
        client.acquire(claim).await?;
    }
    let result = client.acquire(&build_claim("x")).await;
    expect_error(result, ErrorKind::Unavailable, &["21 claims", "-I"])?;
    ensure!(client.inspect(&claims[0].name).await?.len() == claims.len());
    expect_held(client.acquire(&claims[0]).await?).map(drop)
}

async fn foreign_data_is_reported_and_not_modified(context: Context) -> Result<()> {
    let store = context.store_as::<MemcachedStore>()?;
    let write_foreign_value = async |key: &str| {
        let command = format!("set {key} 0 0 7\r\nforeign");
        store.send_command(&command).await
    };
    let has_foreign_value = async |key: &str| {
        let response = store.send_command(&format!("get {key}")).await?;
        anyhow::Ok(response.contains("foreign"))
    };
    write_foreign_value("occupied:marker").await?;
    let result = connect_backend(store, "namespace=occupied").await;
    expect_error(result, ErrorKind::Config, &["occupied:marker"])?;
    ensure!(has_foreign_value("occupied:marker").await?);

    let (client, holder) = (
        connect_backend(store, "namespace=app").await?,
        build_claim("x"),
    );
    expect_held(client.acquire(&holder).await?)?;
    let keys = store.keys(&"app".parse()?).await?;
    let queue_key =
        (keys.iter().max_by_key(|key| key.len())).context("the namespace has no keys")?;
    write_foreign_value(queue_key).await?;
    let mut results = client.acquire_all(&["x", "y"].map(build_claim)).await;
    expect_error(results.remove(0), ErrorKind::Config, &[queue_key])?;
    expect_held(results.remove(0)?)?;
    expect_error(client.renew(&holder).await, ErrorKind::Config, &[queue_key])?;
    let result = client.release(&holder, NO_LINGER).await;
    expect_error(result, ErrorKind::Config, &[queue_key])?;
    ensure!(has_foreign_value(queue_key).await?);
    Ok(())
}
