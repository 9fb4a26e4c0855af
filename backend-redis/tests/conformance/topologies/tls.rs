//! TLS with a private certificate authority and client certificates.

use std::{fs, path::Path};

use anyhow::{Context as _, Result, ensure};
use leasehold_conformance::{
    Case, Context, Need, cases,
    supervise::{Certificates, Folder},
};
use leasehold_core::{ErrorKind::Config, Locks};
use leasehold_redis::{
    RedisBackend,
    driver::{Client, ClientTlsConfig, TlsCertificates},
};

use super::support::{
    acquire_after_loss, acquire_on_shard, check_hand_off, expect_connect_error, expect_locked,
    get_store,
};

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        release_notifies_the_waiter,
        untrusted_certificate_authority_is_rejected,
        client_reconnects_after_a_failover: Need::OwnStore,
    ]
}

pub(super) fn list_single_server_cases() -> Vec<Case> {
    cases![
        rediss_url_connects_to_a_single_server,
        missing_or_untrusted_client_certificate_is_a_config_error,
        hostname_mismatch_is_rejected,
        from_client_uses_the_tls_settings_of_the_client,
        invalid_tls_options_are_rejected,
    ]
}

fn get_certificates(cx: &Context) -> Result<&Certificates> {
    get_store(cx)?
        .certificates()
        .context("the store does not use TLS")
}

/// Builds a `rediss://` URL from the primary's address and the query string of the store's URL.
fn build_rediss_url(cx: &Context) -> Result<String> {
    let (url, primary) = (cx.url()?, get_store(cx)?.shards()[0].primary());
    let (_, query) = url.split_once('?').context("the URL has no query string")?;
    Ok(format!("rediss://{}?{query}", primary.address()))
}

fn replace_path(url: &str, old_path: &Path, new_path: &Path) -> String {
    url.replace(&*old_path.to_string_lossy(), &new_path.to_string_lossy())
}

async fn release_notifies_the_waiter(cx: Context) -> Result<()> {
    let [holder, waiter] = cx.with_long_ttl().clients().await?;
    check_hand_off(&holder, &waiter, "x").await
}

async fn untrusted_certificate_authority_is_rejected(cx: Context) -> Result<()> {
    let (cx, directory) = (cx.with_long_ttl(), Folder::new()?);
    let unrelated_ca = Certificates::issue(&directory)?.ca;
    let url = replace_path(&cx.url()?, &get_certificates(&cx)?.ca, &unrelated_ca);
    expect_connect_error(&url, Config, "tls_ca").await.map(drop)
}

async fn client_reconnects_after_a_failover(cx: Context) -> Result<()> {
    let ([holder, contender], store) = (cx.clients().await?, get_store(&cx)?);
    let shard = &store.shards()[0];
    let (name, guard) = acquire_on_shard(&cx, &holder, shard).await?;
    shard.primary().server().kill()?;
    store.promote(shard).await?;
    acquire_after_loss(&contender, &name, &guard)
        .await
        .map(drop)
}

async fn rediss_url_connects_to_a_single_server(cx: Context) -> Result<()> {
    let ip_url = build_rediss_url(&cx.clone().with_long_ttl())?;
    let hostname_url = ip_url.replace("rediss://127.0.0.1", "valkeys://localhost");
    let holder = cx.client_at(&ip_url).await?;
    let waiter = cx.client_at(&hostname_url).await?;
    check_hand_off(&holder, &waiter, "x").await
}

async fn missing_or_untrusted_client_certificate_is_a_config_error(cx: Context) -> Result<()> {
    let (cx, directory) = (cx.with_long_ttl(), Folder::new()?);
    let (trusted, untrusted) = (get_certificates(&cx)?, Certificates::issue(&directory)?);
    let url = build_rediss_url(&cx)?;
    let (anonymous_url, _) = url
        .split_once("&tls_cert")
        .context("the URL has no tls_cert option")?;
    let untrusted_url = replace_path(&url, &trusted.client_cert, &untrusted.client_cert);
    let untrusted_url = replace_path(&untrusted_url, &trusted.client_key, &untrusted.client_key);
    for url in [anonymous_url, &untrusted_url] {
        expect_connect_error(url, Config, "tls_cert").await?;
    }
    Ok(())
}

async fn hostname_mismatch_is_rejected(cx: Context) -> Result<()> {
    let address = get_store(&cx)?.shards()[0].primary().address();
    // The IPv4-mapped address reaches the same socket, but the certificate does not list it.
    let alias = format!("[::ffff:127.0.0.1]:{}", address.port());
    let url = build_rediss_url(&cx.with_long_ttl())?.replace(&address.to_string(), &alias);
    expect_connect_error(&url, Config, "not valid for name")
        .await
        .map(drop)
}

async fn from_client_uses_the_tls_settings_of_the_client(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (contender, paths) = (cx.client().await?, get_certificates(&cx)?);
    let certificates = TlsCertificates {
        root_cert: Some(fs::read(&paths.ca)?),
        client_tls: Some(ClientTlsConfig {
            client_cert: fs::read(&paths.client_cert)?,
            client_key: fs::read(&paths.client_key)?,
        }),
    };
    let url = format!(
        "rediss://{}",
        get_store(&cx)?.shards()[0].primary().address()
    );
    // The driver's TLS needs a default provider, which is the application's choice.
    #[allow(deprecated, reason = "ring is the provider that this crate builds")]
    let _ = tokio_rustls::rustls::crypto::ring::default_provider().install_default();
    let client = Client::build_with_tls(url, certificates)?;
    let backend = RedisBackend::from_client(&client, cx.settings()).await?;
    let builder = Locks::builder(backend).settings(cx.settings());
    let _guard = builder.connect().await?.lock("x").await?;
    expect_locked(&contender, "x").await
}

async fn invalid_tls_options_are_rejected(cx: Context) -> Result<()> {
    let paths = get_certificates(&cx)?;
    let address = get_store(&cx)?.shards()[0].primary().address();
    let (ca, key) = (paths.ca.display(), paths.client_key.display());
    for (scheme, query, expected) in [
        ("rediss", format!("tls_ca={ca}.missing"), "cannot be read"),
        ("rediss", format!("tls_ca={key}"), "contains no CERTIFICATE"),
        (
            "rediss",
            format!("tls_cert={ca}&tls_key={ca}"),
            "contains no PRIVATE KEY",
        ),
        ("rediss", format!("tls_key={key}"), "both tls_cert"),
        (
            "rediss",
            "tls_key=-----BEGIN SECRET".to_owned(),
            "not its contents",
        ),
        ("redis", format!("tls_ca={ca}"), "rediss://"),
        ("redis", "ssl=true".to_owned(), "rediss://"),
        ("redis+cluster", "tls=true".to_owned(), "rediss+cluster://"),
    ] {
        let url = format!("{scheme}://{address}?{query}");
        let error = expect_connect_error(&url, Config, expected).await?;
        ensure!(!error.message().contains("SECRET"), "{error}");
    }
    Ok(())
}
