//! Connections to a server that requires TLS and a client certificate.

use std::{
    env,
    process::Command,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use anyhow::{Context as _, Result, ensure};
use leasehold_conformance::{
    Case, Context, cases,
    supervise::{Certificates, Folder},
};
use leasehold_core::{Backend, ErrorKind};
use leasehold_zookeeper::ZooKeeperBackend;
use tokio::task::spawn_blocking;
use tokio_rustls::rustls::crypto::{CryptoProvider, GetRandomFailed, SecureRandom, aws_lc_rs};

use crate::support::*;

/// If this variable is set, the test binary runs only [`check_crypto_provider`] on its value.
pub(crate) const PROVIDER_CHECK_URL_ENV_VAR: &str = "LEASEHOLD_PROVIDER_CHECK_URL";

/// A random source that counts its calls, which shows that a handshake used its provider.
#[derive(Debug)]
struct CountingRandom(AtomicUsize);

impl SecureRandom for CountingRandom {
    fn fill(&self, buffer: &mut [u8]) -> Result<(), GetRandomFailed> {
        self.0.fetch_add(1, Relaxed);
        aws_lc_rs::default_provider().secure_random.fill(buffer)
    }
}

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        lock_is_handed_off_between_tls_clients,
        wrong_or_invalid_ca_file_is_a_config_error,
        connect_fails_without_tls_or_a_client_certificate,
        applications_crypto_provider_is_used,
    ]
}

async fn lock_is_handed_off_between_tls_clients(context: Context) -> Result<()> {
    let holder = connect_client(&context).await?;
    let contender = connect_client(&context).await?;
    let guard = holder.lock("a").await?;
    assert!(contender.try_lock("a").await?.is_none());
    let (token, waiter) = (guard.token(), spawn_waiter(&contender, "a"));
    guard.release().await?;
    assert!(waiter.await??.token() > token);
    Ok(())
}

async fn wrong_or_invalid_ca_file_is_a_config_error(context: Context) -> Result<()> {
    let (address, directory) = (context.store()?.endpoints()[0], Folder::new()?);
    // Warms up the server, because the JVM's first handshake exceeds the client's connect timeout.
    context.backend().await?;
    let unrelated_certificates = Certificates::issue(&directory)?;
    for (ca_path, expected_text) in [
        (unrelated_certificates.ca, "certificate"),
        (unrelated_certificates.client_key, "no PEM certificate"),
        (directory.path().join("missing.crt"), "missing.crt"),
        ("-----BEGIN SECRET".into(), "not its contents"),
    ] {
        let url = format!("zookeeper://{address}?tls_ca={}", ca_path.display());
        let error = expect_connect_error(&url).await?;
        assert_eq!(error.kind(), ErrorKind::Config, "{error}");
        assert!(error.message().contains(expected_text), "{error}");
    }
    Ok(())
}

async fn connect_fails_without_tls_or_a_client_certificate(context: Context) -> Result<()> {
    let url = context.url()?;
    context.backend().await?;
    for option in ["?tls_ca", "&tls_cert"] {
        let (truncated_url, _) =
            (url.split_once(option)).with_context(|| format!("the URL has no {option}"))?;
        let error = expect_connect_error(truncated_url).await?;
        assert!(error.message().contains("TLS"), "{error}");
    }
    Ok(())
}

/// Runs in a child process, because a process can install a default provider only once.
async fn applications_crypto_provider_is_used(context: Context) -> Result<()> {
    context.backend().await?;
    let mut command = Command::new(env::current_exe()?);
    command.env(PROVIDER_CHECK_URL_ENV_VAR, context.with_long_ttl().url()?);
    let output = spawn_blocking(move || command.output()).await??;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn check_crypto_provider(url: &str) -> Result<()> {
    static RANDOM: CountingRandom = CountingRandom(AtomicUsize::new(0));
    expect_connect_error(&format!("{url}&colour=red")).await?;
    let provider = CryptoProvider {
        secure_random: &RANDOM,
        ..aws_lc_rs::default_provider()
    };
    ensure!(
        provider.install_default().is_ok(),
        "a rejected URL installed a provider"
    );
    ZooKeeperBackend::connect(url.parse()?).await?.close().await;
    ensure!(
        RANDOM.0.load(Relaxed) > 0,
        "the handshake did not use the installed provider"
    );
    Ok(())
}
