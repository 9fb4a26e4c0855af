//! Fault proxies for one endpoint, and for all endpoints of a store.

use std::{net::SocketAddr, ops::Deref, sync::Arc};

use anyhow::{Result, ensure};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::{controls::FaultControls, relay::Route};
use crate::{store::Store, supervise::Port};

/// A proxy in front of one endpoint. Dropping it closes its connections.
#[derive(Debug)]
pub struct FaultProxy {
    route: Arc<Route>,
    _accept_task: AbortOnDropHandle<()>,
    port: Port,
}

impl FaultProxy {
    /// Starts a proxy to `target` on the current runtime.
    pub async fn open(target: SocketAddr) -> Result<Self> {
        Self::start_listener(
            Port::reserve()?,
            target,
            FaultControls::default(),
            Vec::new(),
        )
        .await
    }

    async fn start_listener(
        port: Port,
        target: SocketAddr,
        controls: FaultControls,
        rewrites: Vec<(String, String)>,
    ) -> Result<Self> {
        let listener = TcpListener::bind(port.address()).await?;
        let route = Arc::new(Route {
            target: target.into(),
            controls,
            rewrites,
        });
        Ok(Self {
            _accept_task: AbortOnDropHandle::new(tokio::spawn(
                route.clone().accept_connections(listener),
            )),
            route,
            port,
        })
    }

    /// Returns the address that clients connect to.
    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Forwards new connections to `target`. Open connections keep their target until a
    /// [reset](FaultControls::reset).
    pub fn retarget(&self, target: SocketAddr) {
        *self.route.target.lock() = target;
    }
}

impl Deref for FaultProxy {
    type Target = FaultControls;

    fn deref(&self) -> &FaultControls {
        &self.route.controls
    }
}

/// One proxy for each endpoint of a store, for use by one client. They share one [`FaultControls`].
///
/// To inject different faults per endpoint, open a [`FaultProxy`] for each.
#[derive(Debug, Default)]
pub struct FaultProxies {
    proxies: Vec<FaultProxy>,
    controls: FaultControls,
}

impl FaultProxies {
    /// Starts a proxy for every endpoint of `store` on the current runtime.
    pub async fn open(store: &dyn Store) -> Result<Self> {
        let mut routes = Vec::new();
        let mut rewrites = Vec::new();
        for target in store.endpoints() {
            let port = Port::reserve()?;
            let proxy_patterns = store.address_patterns(port.address());
            rewrites.extend(
                store
                    .address_patterns(target)
                    .into_iter()
                    .zip(proxy_patterns),
            );
            routes.push((port, target));
        }
        for (server_pattern, proxy_pattern) in &rewrites {
            let is_replaceable =
                !server_pattern.is_empty() && server_pattern.len() == proxy_pattern.len();
            ensure!(
                is_replaceable,
                "{server_pattern:?} and {proxy_pattern:?} must have the same non-zero length"
            );
        }
        let controls = FaultControls::default();
        let mut proxies = Vec::new();
        for (port, target) in routes {
            proxies.push(
                FaultProxy::start_listener(port, target, controls.clone(), rewrites.clone())
                    .await?,
            );
        }
        Ok(Self { proxies, controls })
    }

    /// Returns the proxy addresses, in the order of the store's [endpoints](Store::endpoints).
    pub fn endpoints(&self) -> Vec<SocketAddr> {
        self.proxies.iter().map(FaultProxy::address).collect()
    }
}

impl Deref for FaultProxies {
    type Target = FaultControls;

    fn deref(&self) -> &FaultControls {
        &self.controls
    }
}
