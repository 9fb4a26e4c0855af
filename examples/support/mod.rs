//! Connection setup shared by the examples.

use std::path::Path;

use leasehold::Locks;

/// Connects to `LEASEHOLD_URL` or, if that is unset, to a SQLite file in `directory`. Each of
/// `default_options` is appended to the URL unless the URL already sets that option.
pub(crate) async fn connect_store(
    directory: &Path,
    default_options: &[(&str, &str)],
) -> leasehold::Result<Locks> {
    // The subscriber prints the warning that `connect` logs while it waits for a grace period.
    let _ = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .without_time()
        .try_init();
    let mut url = std::env::var("LEASEHOLD_URL")
        .unwrap_or_else(|_| format!("sqlite:{}", directory.join("locks.db").display()));
    for (key, value) in default_options {
        if !url.contains(&format!("{key}=")) {
            url += &format!("{}{key}={value}", if url.contains('?') { '&' } else { '?' });
        }
    }
    leasehold::connect(url).await
}
