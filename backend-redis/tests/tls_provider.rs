//! The default rustls provider is process-wide, so this test has a process of its own.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use leasehold_conformance::{Suite, Topology, client_url, servers::RedisFailover};
use leasehold_core::Settings;
use leasehold_redis::RedisBackend;
use tokio_rustls::rustls::crypto::CryptoProvider;

const TOPOLOGY: RedisFailover = RedisFailover::SENTINEL.over_tls();

fn main() -> ExitCode {
    let name = "tls::connect_installs_no_default_provider";
    (Suite::new().test(name, &TOPOLOGY.programs(), check_default_provider)).run()
}

async fn check_default_provider() -> Result<()> {
    let store = TOPOLOGY.start().await?;
    let url = client_url(&*store, &store.endpoints(), &Settings::default());
    RedisBackend::connect(url.parse()?).await?;
    ensure!(
        CryptoProvider::get_default().is_none(),
        "connect installed a default rustls provider"
    );
    Ok(())
}
