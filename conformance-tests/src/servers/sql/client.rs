//! Queries through the command-line clients, independent of the driver under test.

use anyhow::{Result, ensure};
use leasehold_core::Namespace;
use tokio::process::Command;

use crate::supervise::Program;

/// Builds the query that counts the rows whose key starts with `NAMESPACE:`. `key_expression` must
/// be comparable with text.
pub(super) fn build_count_query(namespace: &Namespace, key_expression: &str) -> String {
    format!(
        "SELECT count(*) FROM leasehold_locks \
         WHERE {key_expression} > '{namespace}:' AND {key_expression} < '{namespace};'"
    )
}

/// Runs `program` with `args`, and returns its trimmed stdout.
pub(super) async fn capture_stdout(program: &Program, args: &[&str]) -> Result<String> {
    let mut command = Command::new(program.find()?);
    let output = command.args(args).kill_on_drop(true).output().await?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program}: {}", stderr.trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
