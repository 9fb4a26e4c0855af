//! Sends commands and scripts to the primary that owns their keys.

mod caller;
mod discovery;
mod executor;
mod handshake;
mod lazy;
mod server;
mod standalone;
mod transport;

use std::sync::Arc;

use leasehold_core::{Result, Settings};

use self::discovery::DiscoveryTransport;
pub(crate) use self::{
    executor::{ScriptCall, ScriptExecutor},
    standalone::StandaloneTransport,
    transport::{ConnectionRole, Subscriber, Transport},
};
use crate::config::Deployment;

/// Connects to `deployment`. The transport delivers pub/sub messages to `subscriber`.
pub(crate) async fn open_transport(
    deployment: Deployment,
    settings: &Settings,
    subscriber: Arc<dyn Subscriber>,
) -> Result<Arc<dyn Transport>> {
    Ok(match deployment {
        Deployment::Standalone(client) => {
            let transport = StandaloneTransport::new(&client, settings, subscriber)?;
            transport.verify_server().await?;
            Arc::new(transport)
        }
        Deployment::Discovered(config) => {
            Arc::new(DiscoveryTransport::connect(config, settings, subscriber).await?)
        }
    })
}
