//! Chroots, authentication, ACLs, foreign data and connection errors.

use std::{error::Error as _, io, iter};

use anyhow::Result;
use leasehold_conformance::{Case, Context, cases, supervise::Port};
use leasehold_core::{Error, ErrorKind, Locks, backend::Share};
use leasehold_zookeeper::{
    ZooKeeperBackend,
    driver::{self, Acl, Acls, AuthId, Client, CreateMode, Permission},
};

use crate::support::*;

const FOREIGN_DATA_TEXT: &str = "Leasehold did not write";

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        chroots_are_created_and_isolate_locks,
        namespace_created_with_a_password_requires_it,
        minimum_permissions_are_sufficient,
        users_of_a_shared_namespace_can_access_each_others_nodes,
        missing_permission_fails_only_the_affected_claim,
        foreign_or_newer_namespace_is_rejected_and_unmodified,
        foreign_or_newer_claim_node_is_rejected_and_unmodified,
        connect_error_includes_the_address_and_cause,
        connection_loss_has_the_driver_error_as_its_source,
        invalid_url_error_includes_the_cause,
        from_connector_uses_the_connectors_credentials,
    ]
}

fn build_url_with_credentials(context: &Context, credentials: &str) -> Result<String> {
    Ok(context.url()?.replace("://", &format!("://{credentials}@")))
}

async fn connect_with_credentials(context: &Context, credentials: &str) -> Result<Locks> {
    connect_client_to(context, &build_url_with_credentials(context, credentials)?).await
}

#[track_caller]
fn assert_error_matches(error: &Error, expected_kind: ErrorKind, expected_texts: &[&str]) {
    assert_eq!(error.kind(), expected_kind, "{error}");
    for text in expected_texts {
        assert!(
            error.message().contains(text),
            "expected {text:?} in: {error}"
        );
    }
}

fn get_source<T: std::error::Error + 'static>(error: &Error) -> Option<&T> {
    error.source()?.downcast_ref()
}

#[track_caller]
fn assert_error_chain_omits(error: &dyn std::error::Error, password: &str) {
    for cause in iter::successors(Some(error), |&cause| cause.source()) {
        assert!(
            !format!("{cause} {cause:?}").contains(password),
            "{cause:?}"
        );
    }
}

/// Creates the namespace node with an ACL that grants `permissions` to each of `user_credentials`.
async fn create_namespace_node(
    context: &Context,
    permissions: Permission,
    user_credentials: &[&str],
) -> Result<()> {
    let admin_client = connect_driver(context.store()?).await?;
    for credentials in user_credentials {
        admin_client.auth("digest", credentials.as_bytes()).await?;
    }
    let acls = [Acl::new(permissions, AuthId::authed())];
    let options = CreateMode::Persistent.with_acls(Acls::new(&acls));
    let namespace_path = format!("/{}", context.settings().namespace);
    admin_client.create(&namespace_path, &[], &options).await?;
    Ok(())
}

async fn chroots_are_created_and_isolate_locks(context: Context) -> Result<()> {
    let namespace = &context.settings().namespace;
    let url = context.url()?;
    let build_url = |chroot: &str| url.replace('?', &format!("/{namespace}-{chroot}?"));
    let _guard = connect_client_to(&context, &build_url("x/deep"))
        .await?
        .lock("a")
        .await?;
    let same_chroot_client = connect_client_to(&context, &build_url("x/deep/")).await?;
    assert!(same_chroot_client.try_lock("a").await?.is_none());
    let other_chroot_client = connect_client_to(&context, &build_url("y")).await?;
    assert!(other_chroot_client.try_lock("a").await?.is_some());

    let queue_path = format!("/{namespace}-x/deep{}", build_queue_path(namespace, "a"));
    let driver_client = connect_driver(context.store()?).await?;
    assert_eq!(driver_client.list_children(&queue_path).await?.len(), 1);
    Ok(())
}

async fn namespace_created_with_a_password_requires_it(context: Context) -> Result<()> {
    let holder = connect_with_credentials(&context, "app:s3%2Fcret").await?;
    let _guard = holder.lock("a").await?;
    let contender = connect_with_credentials(&context, "app:s3%2Fcret").await?;
    assert!(contender.try_lock("a").await?.is_none());

    let address = context.store()?.endpoints()[0].to_string();
    let wrong_password_url = build_url_with_credentials(&context, "app:guessed")?;
    for url in [wrong_password_url, context.url()?] {
        let error = expect_connect_error(&url).await?;
        assert_error_matches(&error, ErrorKind::Config, &["password", &address]);
        assert_eq!(get_source(&error), Some(&driver::Error::NoAuth));
        assert_error_chain_omits(&error, "guessed");
    }
    let queue_path = build_queue_path(&context.settings().namespace, "a");
    let anonymous_client = connect_driver(context.store()?).await?;
    let result = anonymous_client.list_children(&queue_path).await;
    assert_eq!(result, Err(driver::Error::NoAuth));
    Ok(())
}

async fn minimum_permissions_are_sufficient(context: Context) -> Result<()> {
    let permissions =
        Permission::CREATE | Permission::DELETE | Permission::READ | Permission::WRITE;
    create_namespace_node(&context, permissions, &["app:one"]).await?;
    let client = connect_with_credentials(&context, "app:one").await?;
    let mut guard = client.lock("a").await?;
    guard.downgrade().await?;
    let receipt = guard.detach(context.settings().ttl * 20).await?;
    assert!(client.release(receipt).await?);
    Ok(())
}

async fn users_of_a_shared_namespace_can_access_each_others_nodes(context: Context) -> Result<()> {
    create_namespace_node(&context, Permission::ALL, &["app:one", "operator:two"]).await?;
    let app_client = connect_with_credentials(&context, "app:one").await?;
    let _guard = app_client.lock("a").await?;
    let operator_client = connect_with_credentials(&context, "operator:two").await?;
    assert_eq!(operator_client.force_release("a").await?.len(), 1);
    assert!(operator_client.try_lock("a").await?.is_some());
    Ok(())
}

async fn missing_permission_fails_only_the_affected_claim(context: Context) -> Result<()> {
    let backend = context.backend().await?;
    let driver_client = connect_driver(context.store()?).await?;
    let queue_path = build_queue_path(&context.settings().namespace, "read-only");
    let read_only_options = CreateMode::Persistent.with_acls(Acls::anyone_read());
    driver_client
        .create(&queue_path, b"keep", &read_only_options)
        .await?;

    let claims: Vec<_> = ["before", "read-only", "after"]
        .into_iter()
        .map(|name| build_claim(&context, name, Share::EXCLUSIVE))
        .collect::<Result<_>>()?;
    let mut responses = backend.acquire_all(&claims).await;
    let error = responses.remove(1).unwrap_err();
    assert_error_matches(&error, ErrorKind::Config, &["permission", &queue_path]);
    for response in responses {
        expect_held(response)?;
    }
    Ok(())
}

async fn foreign_or_newer_namespace_is_rejected_and_unmodified(context: Context) -> Result<()> {
    let driver_client = connect_driver(context.store()?).await?;
    let namespace_path = format!("/{}", context.settings().namespace);
    driver_client
        .mkdir(&namespace_path, &PERSISTENT_OPEN_ACL)
        .await?;
    for (marker, expected_text) in [("settings", FOREIGN_DATA_TEXT), ("leasehold/2", "upgrade")] {
        let expected_stat = driver_client
            .set_data(&namespace_path, marker.as_bytes(), None)
            .await?;
        let error = expect_connect_error(&context.url()?).await?;
        assert_error_matches(&error, ErrorKind::Config, &[expected_text, &namespace_path]);
        let actual_node = driver_client.get_data(&namespace_path).await?;
        assert_eq!(actual_node, (marker.into(), expected_stat));
    }
    Ok(())
}

async fn foreign_or_newer_claim_node_is_rejected_and_unmodified(context: Context) -> Result<()> {
    let client = connect_client(&context).await?;
    let driver_client = connect_driver(context.store()?).await?;
    for (name, node_name, expected_text) in [
        ("a", "notes", FOREIGN_DATA_TEXT),
        ("b", "lh2-x-lock-0000000000", "upgrade"),
    ] {
        let queue_path = build_queue_path(&context.settings().namespace, name);
        let path = format!("{queue_path}/{node_name}");
        driver_client.mkdir(&path, &PERSISTENT_OPEN_ACL).await?;
        let error = client.lock(name).await.unwrap_err();
        assert_error_matches(&error, ErrorKind::Config, &[expected_text, &path]);
        assert_eq!(wait_for_node_count(&context, name, 1).await?, [path]);
    }
    Ok(())
}

async fn connect_error_includes_the_address_and_cause(_: Context) -> Result<()> {
    let unused_port = Port::reserve()?;
    let address = unused_port.address().to_string();
    let error = expect_connect_error(&format!("zk://app:s3cret@{address}")).await?;
    assert_error_matches(&error, ErrorKind::Unavailable, &[&address, "refused"]);
    let source_kind = get_source(&error).map(io::Error::kind);
    assert_eq!(source_kind, Some(io::ErrorKind::ConnectionRefused));
    assert_error_chain_omits(&error, "s3cret");
    Ok(())
}

async fn connection_loss_has_the_driver_error_as_its_source(context: Context) -> Result<()> {
    let proxies = context.open_proxies().await?;
    let url = context.url_at(&proxies.endpoints())?;
    let backend = context
        .backend_at(&url.replace("://", "://app:s3cret@"))
        .await?;
    proxies.drop_reply_to("lost-response");
    let claim = build_claim(&context, "lost-response", Share::EXCLUSIVE)?;
    let error = backend.acquire(&claim).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    assert!(get_source::<driver::Error>(&error).is_some(), "{error:?}");
    assert_error_chain_omits(&error, "s3cret");
    Ok(())
}

async fn invalid_url_error_includes_the_cause(context: Context) -> Result<()> {
    let url = context.url()?;
    for (invalid_url, expected_text) in [
        (build_url_with_credentials(&context, "app")?, "password"),
        (url.replace('?', "/a/../b?"), "relative path"),
        (format!("{url}&colour=red"), "colour"),
        (format!("{url}&tls=true"), "TLS"),
        (url.replace("zookeeper:", "redis:"), "zookeeper://"),
    ] {
        let error = expect_connect_error(&invalid_url).await?;
        assert_error_matches(&error, ErrorKind::Config, &[expected_text]);
    }
    Ok(())
}

async fn from_connector_uses_the_connectors_credentials(context: Context) -> Result<()> {
    let connector = Client::connector().with_auth("digest", b"app:one");
    let servers = format!("tcp://{}/", context.store()?.endpoints()[0]);
    let (acls, settings) = (Acls::creator_all(), context.settings());
    let backend = ZooKeeperBackend::from_connector(connector, &servers, acls, settings).await?;
    let _guard = Locks::builder(backend).build().lock("a").await?;
    let url_client = connect_with_credentials(&context, "app:one").await?;
    assert!(url_client.try_lock("a").await?.is_none());
    Ok(())
}
