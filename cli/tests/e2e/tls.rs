//! Tests each driver's TLS in a binary that links every driver, and so several crypto providers.

use anyhow::Result;
use leasehold_conformance::{Case, Context, cases, servers::SqlServer};

use crate::shell::Shell;

pub(crate) fn list_cases() -> Vec<Case> {
    cases![tls_trusts_only_the_configured_ca]
}

async fn tls_trusts_only_the_configured_ca(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    // This connection warms up the server: a JVM's first handshake exceeds the command's timeout.
    cx.backend().await?;
    let url = cx.url()?;
    let Ok(server) = cx.store_as::<SqlServer>() else {
        return check_ca_verification(url).await;
    };
    let verify_options = if url.starts_with("postgres") {
        ["sslmode=verify-full", "sslmode=verify-ca"]
    } else {
        ["ssl-mode=verify_identity", "ssl-mode=verify_ca"]
    };
    let ca_path = server.certificates().ca.display();
    for option in verify_options {
        check_ca_verification(format!("{url}&{option}&ssl-ca={ca_path}")).await?;
    }
    Ok(())
}

async fn check_ca_verification(url: String) -> Result<()> {
    let script = "leasehold run job -- echo ran";
    let wrong_ca_shell = Shell::from_url(url.replace("/ca.crt", "/client.crt"))?;
    assert_eq!(Shell::from_url(url)?.expect_success(script).await?, "ran\n");
    wrong_ca_shell
        .run_script(script)
        .await?
        .expect_exit(78, "certificate")
}
