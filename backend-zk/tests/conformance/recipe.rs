//! The lock recipe: claim nodes, sessions and tickets.

use std::{any::Any, assert_matches, time::Duration};

use anyhow::{Context as _, Result};
use leasehold_conformance::{
    Case, Context, Topology, cases,
    servers::{ZooKeeper, ZooKeeperStore},
    wait_until,
};
use leasehold_core::{
    Backend, Name, Namespace,
    backend::{Claim, Share, Standing},
};
use leasehold_zookeeper::ZooKeeperBackend;

use crate::support::*;

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        acquire_retried_after_a_lost_response_creates_one_node,
        release_deletes_a_node_whose_create_response_was_lost,
        failed_delete_is_retried_in_the_background,
        downgrade_retried_after_a_lost_response_keeps_its_ticket,
        expired_session_is_replaced,
        tickets_increase_within_a_batch_on_one_name,
        tickets_increase_after_the_queue_is_recreated,
        queue_node_of_a_frequently_used_name_is_kept,
        expired_linger_of_a_dropped_client_is_deleted,
        deleted_buckets_and_clock_are_recreated,
        ttl_is_the_negotiated_session_timeout,
    ]
}

async fn acquire_retried_after_a_lost_response_creates_one_node(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let (backend, proxies) = context.proxied_backend().await?;
    let claim = build_claim(&context, "a", Share::EXCLUSIVE)?;
    proxies.drop_reply_to(claim.id.to_string());
    assert!(backend.acquire(&claim).await.is_err());
    let expected_paths = wait_for_node_count(&context, "a", 1).await?;

    let ticket = expect_held(backend.acquire(&claim).await)?;
    assert_eq!(list_claim_paths(&context, "a").await?, expected_paths);
    let driver_client = connect_driver(context.store()?).await?;
    let (_, stat) = driver_client.get_data(&expected_paths[0]).await?;
    assert_eq!(i64::try_from(ticket)?, stat.czxid);
    Ok(())
}

async fn release_deletes_a_node_whose_create_response_was_lost(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let (backend, proxies) = context.proxied_backend().await?;
    let claim = build_claim(&context, "a", Share::EXCLUSIVE)?;
    proxies.drop_reply_to(claim.id.to_string());
    assert!(backend.acquire(&claim).await.is_err());
    wait_for_node_count(&context, "a", 1).await?;

    assert!(backend.release(&claim, Duration::ZERO).await?);
    assert_eq!(list_claim_paths(&context, "a").await?, [""; 0]);
    Ok(())
}

async fn failed_delete_is_retried_in_the_background(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let (backend, proxies) = context.proxied_backend().await?;
    let held_claim = build_claim(&context, "held", Share::EXCLUSIVE)?;
    let mut released_claim = build_claim(&context, "released", Share::EXCLUSIVE)?;
    released_claim.lease = Duration::from_secs(3);
    expect_held(backend.acquire(&held_claim).await)?;
    expect_held(backend.acquire(&released_claim).await)?;

    proxies.blackhole_open_connections();
    assert!(
        backend
            .release(&released_claim, Duration::ZERO)
            .await
            .is_err()
    );
    wait_for_node_count(&context, "released", 0).await?;
    // A successful renewal proves that the node was not deleted by a session expiry.
    expect_held(backend.renew(&held_claim).await).map(drop)
}

async fn downgrade_retried_after_a_lost_response_keeps_its_ticket(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let (backend, proxies) = context.proxied_backend().await?;
    let mut claim = build_claim(&context, "a", Share::EXCLUSIVE)?;
    let expected_ticket = expect_held(backend.acquire(&claim).await)?;
    claim.share = Share::READ;
    proxies.drop_reply_to(format!("{}-1-{}-", claim.id, Share::UNLIMITED));
    assert!(backend.renew(&claim).await.is_err());

    assert_eq!(expect_held(backend.renew(&claim).await)?, expected_ticket);
    assert!(backend.release(&claim, Duration::ZERO).await?);
    assert_eq!(list_claim_paths(&context, "a").await?, [""; 0]);
    Ok(())
}

async fn expired_session_is_replaced(context: Context) -> Result<()> {
    let proxies = context.open_proxies().await?;
    let client = connect_client_to(&context, &context.url_at(&proxies.endpoints())?).await?;
    let old_guard = client.lock("a").await?;
    proxies.reject_connections();
    wait_for_node_count(&context, "a", 0).await?;
    assert!(!old_guard.is_held());

    proxies.clear_faults();
    let new_guard = client.lock("a").await?;
    assert!(new_guard.token() > old_guard.token());
    Ok(())
}

async fn tickets_increase_within_a_batch_on_one_name(context: Context) -> Result<()> {
    let backend = context.backend().await?;
    let read_claims: Vec<_> = (0..20)
        .map(|_| build_claim(&context, "a", Share::READ))
        .collect::<Result<_>>()?;
    let responses = backend.acquire_all(&read_claims).await;
    let tickets: Vec<_> = responses
        .into_iter()
        .map(expect_held)
        .collect::<Result<_>>()?;
    assert!(
        tickets.is_sorted_by(|previous, next| previous < next),
        "{tickets:?}"
    );
    Ok(())
}

async fn tickets_increase_after_the_queue_is_recreated(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let backend = context.backend().await?;
    let mut previous_ticket = 0;
    for _ in 0..3 {
        let claim = build_claim(&context, "a", Share::EXCLUSIVE)?;
        let ticket = expect_held(backend.acquire(&claim).await)?;
        assert!(list_claim_paths(&context, "a").await?[0].ends_with("lock-0000000000"));
        assert!(ticket > previous_ticket);
        previous_ticket = ticket;
        backend.release(&claim, Duration::ZERO).await?;
        wait_until_namespace_empty(&context).await?;
    }
    Ok(())
}

/// If every release deleted the queue node, another client's enqueue could abort on each attempt,
/// alternately with `NodeExists` and `NoNode`.
async fn queue_node_of_a_frequently_used_name_is_kept(context: Context) -> Result<()> {
    let client = connect_client(&context).await?;
    let driver_client = connect_driver(context.store()?).await?;
    let queue_path = build_queue_path(&context.settings().namespace, "a");
    wait_until("the queue node to exist after a release", || async {
        for _ in 0..3 {
            client.lock("a").await?.release().await?;
        }
        let stat = driver_client.check_stat(&queue_path).await?;
        stat.with_context(|| format!("{queue_path} does not exist"))
    })
    .await?;
    Ok(())
}

async fn expired_linger_of_a_dropped_client_is_deleted(context: Context) -> Result<()> {
    let (backend, _scanning_backend) = (context.backend().await?, context.backend().await?);
    let claim = build_claim(&context, "used-once", Share::EXCLUSIVE)?;
    expect_held(backend.acquire(&claim).await)?;
    assert!(backend.release(&claim, Duration::from_secs(1)).await?);
    drop(backend);
    wait_until_namespace_empty(&context).await
}

async fn deleted_buckets_and_clock_are_recreated(context: Context) -> Result<()> {
    let backend = context.backend().await?;
    let driver_client = connect_driver(context.store()?).await?;
    let namespace_path = format!("/{}", context.settings().namespace);
    let mut transaction = driver_client.new_multi_writer();
    for child in driver_client.list_children(&namespace_path).await? {
        transaction.add_delete(&format!("{namespace_path}/{child}"), None)?;
    }
    transaction.add_delete(&namespace_path, None)?;
    transaction.commit().await?;

    let claims = [
        build_claim(&context, "a", Share::READ)?,
        build_claim(&context, "b", Share::READ)?,
    ];
    for response in backend.acquire_all(&claims).await {
        expect_held(response)?;
    }
    Ok(())
}

async fn ttl_is_the_negotiated_session_timeout(context: Context) -> Result<()> {
    let context = context.with_ttl(Duration::from_hours(1));
    assert_eq!(
        connect_client(&context).await?.ttl(),
        Duration::from_mins(1)
    );
    Ok(())
}

pub(crate) async fn queue_order_is_preserved_after_sequence_overflow() -> Result<()> {
    let store = ZooKeeper::single().start().await?;
    let zookeeper_store: &ZooKeeperStore = (&*store as &dyn Any)
        .downcast_ref()
        .context("the store is not a ZooKeeperStore")?;
    let queue_path = build_queue_path(&Namespace::default(), "a");
    connect_driver(&*store)
        .await?
        .mkdir(&queue_path, &PERSISTENT_OPEN_ACL)
        .await?;

    let server = zookeeper_store.server(0);
    server.kill()?;
    let directory = server.folder();
    let source = include_str!("SetSequenceNumber.java");
    let mut arguments = prepare_java_program(directory, source, &[])?;
    arguments.extend([
        "data".to_owned(),
        queue_path.clone(),
        (i32::MAX - 2).to_string(),
    ]);
    let arguments = Vec::from_iter(arguments.iter().map(String::as_str));
    directory.run(&ZooKeeper::JAVA, &arguments).await?;
    zookeeper_store.serve().await?;

    let url = format!("{}?ttl=60s", store.url(&store.endpoints()));
    let backend = ZooKeeperBackend::connect(url.parse()?).await?;
    let (name, lease) = (Name::new("a")?, Duration::from_mins(1));
    let claims = [(); 12].map(|()| Claim::new(name.clone(), Share::EXCLUSIVE, lease));
    // The counter wraps for pipelined creates, and saturates at `i32::MAX` for sequential creates.
    backend.acquire_all(&claims[..6]).await;
    for claim in &claims[6..] {
        backend.acquire(claim).await?;
    }
    let children = connect_driver(&*store)
        .await?
        .list_children(&queue_path)
        .await?;
    let has_max_sequence_number = |child: &String| child.ends_with(&i32::MAX.to_string());
    assert!(children.iter().any(has_max_sequence_number), "{children:?}");

    let mut previous_ticket = 0;
    for (index, claim) in claims.iter().enumerate() {
        let mut responses = backend.renew_all(&claims[index..]).await;
        let ticket = expect_held(responses.remove(0))?;
        assert!(ticket > previous_ticket);
        previous_ticket = ticket;
        for response in responses {
            assert_matches!(response?.standing, Standing::Waiting { .. });
        }
        assert!(backend.release(claim, Duration::ZERO).await?);
    }
    Ok(())
}
