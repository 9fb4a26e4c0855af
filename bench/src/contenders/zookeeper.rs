//! The adapters for the ZooKeeper peers: the driver's lock, and a recipe that polls one ephemeral
//! node.

use anyhow::Result;
use async_trait::async_trait;
use futures_util::future::join_all;
use zookeeper_client::{self as zk, Acls, CreateMode, LockOptions, LockPrefix};

use super::{
    client::{Client, ReleaseFuture, TTL},
    polling::Recipe,
};
use crate::stores::StoreAddress;

pub(super) async fn open_session(address: &StoreAddress) -> Result<zk::Client> {
    let connector = zk::Client::connector().with_session_timeout(TTL);
    let client = connector.connect(&address.endpoints[0].to_string()).await?;
    let create_options = CreateMode::Persistent.with_acls(Acls::anyone_all());
    client.mkdir("/peers", &create_options).await?;
    Ok(client)
}

/// Deletes the peers' empty containers, which the server would otherwise delete during later
/// rounds.
pub(crate) async fn delete_peer_znodes(address: &StoreAddress) -> Result<()> {
    let client = open_session(address).await?;
    for names in client.list_children("/peers").await?.chunks(1000) {
        let paths = Vec::from_iter(names.iter().map(|name| format!("/peers/{name}")));
        // A failed delete means that the server has already removed the container.
        join_all(paths.iter().map(|path| client.delete(path, None))).await;
    }
    Ok(())
}

#[async_trait]
impl Client for zk::Client {
    async fn acquire_lock<'a>(&'a self, name: &'a str) -> Result<ReleaseFuture<'a>> {
        let parent_path = format!("/peers/{name}");
        let options = LockOptions::new(Acls::anyone_all())
            .with_ancestor_options(CreateMode::Container.with_acls(Acls::anyone_all()))?;
        let prefix = LockPrefix::new_curator(&parent_path, "lock-")?;
        let guard = self.lock(prefix, b"", options).await?;
        Ok(Box::pin(async move {
            self.delete(guard.lock_path(), None).await?;
            // The guard has no awaitable release, and its `Drop` would send a second delete.
            std::mem::forget(guard);
            Ok(())
        }))
    }
}

impl Recipe for zk::Client {
    /// The path of the node, which the session owns until it expires.
    type OwnerId = String;

    async fn try_lock(&self, name: &str) -> Result<Option<String>> {
        let path = format!("/peers/{name}");
        let create_options = CreateMode::Ephemeral.with_acls(Acls::anyone_all());
        match self.create(&path, b"", &create_options).await {
            Ok(_) => Ok(Some(path)),
            Err(zk::Error::NodeExists) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    async fn unlock(&self, _name: &str, path: String) -> Result<bool> {
        self.delete(&path, None).await?;
        Ok(true)
    }
}
