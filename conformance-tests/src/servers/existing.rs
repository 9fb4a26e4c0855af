//! An externally managed server.

use std::net::SocketAddr;

use anyhow::Result;
use async_trait::async_trait;

use crate::store::{Store, Topology};

/// The store at a given URL.
///
/// Cases use only random namespaces that start with `conformance-`. The server is never stopped or
/// flushed: faults are injected between the engine and the backend.
#[derive(Clone)]
pub struct Existing {
    url: String,
}

impl Existing {
    /// Creates the topology for `url`, without the `namespace`, `ttl` and `grace` options, which
    /// the suite sets.
    pub fn new(url: &str) -> Self {
        let (location, options) = url.trim().split_once('?').unwrap_or((url.trim(), ""));
        let is_retained = |option: &&str| {
            let key = option.split_once('=').map_or(*option, |(key, _)| key);
            !["", "namespace", "ttl", "grace"].contains(&key.to_lowercase().as_str())
        };
        let options: Vec<_> = options.split('&').filter(is_retained).collect();
        Self {
            url: format!("{location}?{}", options.join("&")),
        }
    }

    /// Creates the topology for `LEASEHOLD_TEST_URL`, if that URL starts with one of `schemes`.
    pub fn from_env(schemes: &[&str]) -> Option<Self> {
        let url = std::env::var("LEASEHOLD_TEST_URL").ok()?;
        let lowercase_url = url.trim().to_lowercase();
        (schemes
            .iter()
            .any(|scheme| lowercase_url.starts_with(scheme)))
        .then(|| Self::new(&url))
    }
}

#[async_trait]
impl Topology for Existing {
    fn name(&self) -> String {
        "existing".to_owned()
    }

    fn is_throwaway(&self) -> bool {
        false
    }

    async fn start(&self) -> Result<Box<dyn Store>> {
        Ok(Box::new(self.clone()))
    }
}

#[async_trait]
impl Store for Existing {
    fn endpoints(&self) -> Vec<SocketAddr> {
        Vec::new()
    }

    fn url(&self, _endpoints: &[SocketAddr]) -> String {
        self.url.clone()
    }
}
