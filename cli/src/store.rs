//! Validates the store URL and connects to the store.

use std::sync::Arc;

use leasehold::{Backend, Builder, Error, Locks, Result, backend::StoreUrl};

/// Parses the value of `--url` or `LEASEHOLD_URL`. There is no default, because a local store would
/// let two hosts run the same job.
pub(crate) fn parse_url(url_argument: Option<&str>) -> Result<StoreUrl> {
    let Some(text) = url_argument.filter(|text| !text.trim().is_empty()) else {
        return Err(Error::config(
            "no store URL is set: set LEASEHOLD_URL or --url to a store that all hosts share, \
             such as redis://HOST, or to sqlite:locks.db for a single machine",
        ));
    };
    let url: StoreUrl = text.parse()?;
    if url.scheme().starts_with("memory") {
        return Err(Error::config(
            "memory:// is private to one process, so it cannot exclude other commands: \
             use sqlite:locks.db for a single machine",
        ));
    }
    Ok(url)
}

/// A client and its backend. The backend is used to detect a grace period.
pub(crate) struct Store {
    pub(crate) locks: Locks,
    pub(crate) backend: Arc<dyn Backend>,
}

impl Store {
    /// Connects without waiting for a grace period. The first acquire waits for it instead, within
    /// the timeout of that acquire.
    pub(crate) async fn connect(url: StoreUrl) -> Result<Self> {
        let settings = url.settings().clone();
        let backend = leasehold::connect_backend(url).await?;
        let locks = Builder::new(Arc::clone(&backend))
            .settings(&settings)
            .build();
        Ok(Self { locks, backend })
    }

    /// Connects to `url`, runs `operation` and closes the client.
    pub(crate) async fn with_connection<T>(
        url: StoreUrl,
        operation: impl AsyncFnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let store = Self::connect(url).await?;
        let result = operation(&store).await;
        store.locks.close().await;
        result
    }
}
