//! One memcached server.

use std::{collections::HashSet, net::SocketAddr};

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use leasehold_core::Namespace;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    store::{Fault, Store, Topology},
    supervise::{Folder, Port, Program, Server},
};

const MEMCACHED: Program = Program {
    names: &["memcached"],
    package: "memcached",
    folders: &[],
};

/// One memcached server with default settings.
#[derive(Clone, Copy, Debug)]
pub struct Memcached;

#[async_trait]
impl Topology for Memcached {
    fn name(&self) -> String {
        "memcached".to_owned()
    }

    fn programs(&self) -> Vec<Program> {
        vec![MEMCACHED]
    }

    fn faults(&self) -> Vec<Fault> {
        // memcached has no persistence, so `Crash` would be the same as `Wipe`.
        vec![Fault::Wipe, Fault::Freeze, Fault::Flush]
    }

    async fn start(&self) -> Result<Box<dyn Store>> {
        Ok(Box::new(MemcachedStore::start(&[]).await?))
    }
}

/// A running memcached server.
#[derive(Debug)]
pub struct MemcachedStore(Server);

impl MemcachedStore {
    /// Starts a server, with `options` appended to its command line.
    pub async fn start(options: &[&str]) -> Result<Self> {
        let port = Port::reserve()?;
        let default_args = format!("-l 127.0.0.1 -p {port} -U 0 -c 4096");
        let args = default_args.split(' ').chain(options.iter().copied());
        let server = Server::new(MEMCACHED, args, Folder::unprivileged()?, port);
        server.start().await?;
        Ok(Self(server))
    }

    /// Sends `request` in the text protocol, and returns the complete response.
    pub async fn send_command(&self, request: &str) -> Result<String> {
        let mut stream = TcpStream::connect(self.0.address()).await?;
        stream
            .write_all(format!("{request}\r\nquit\r\n").as_bytes())
            .await?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await?;
        Ok(reply)
    }

    /// Lists the keys of the unexpired items in `namespace`.
    pub async fn keys(&self, namespace: &Namespace) -> Result<HashSet<String>> {
        let dump = self
            .0
            .wait_until("the LRU crawler to be idle", || self.fetch_metadump())
            .await?;
        let keys = dump
            .split_whitespace()
            .filter_map(|field| field.strip_prefix("key="));
        let prefix = format!("{namespace}:");
        let keys = keys.map(|key| key.replace("%3A", ":"));
        Ok(keys.filter(|key| key.starts_with(&prefix)).collect())
    }

    /// Returns the LRU crawler's metadata dump. This cannot use `send_command`, because the crawler
    /// rejects the command if another request, even `quit`, is pipelined after it.
    async fn fetch_metadump(&self) -> Result<String> {
        let mut stream = TcpStream::connect(self.0.address()).await?;
        // A scan of the hash table includes items that are in use, which a scan of the LRU lists
        // can miss.
        stream.write_all(b"lru_crawler metadump hash\r\n").await?;
        let mut dump = Vec::new();
        while !dump.ends_with(b"\r\n") {
            ensure!(
                stream.read_buf(&mut dump).await? > 0,
                "the connection closed before the end of the metadump"
            );
        }
        let dump = String::from_utf8(dump)?;
        ensure!(
            dump.ends_with("END\r\n"),
            "the metadump does not end with END: {dump}"
        );
        Ok(dump)
    }
}

#[async_trait]
impl Store for MemcachedStore {
    fn endpoints(&self) -> Vec<SocketAddr> {
        vec![self.0.address()]
    }

    fn url(&self, endpoints: &[SocketAddr]) -> String {
        format!("memcached://{}", endpoints[0])
    }

    async fn stored(&self, namespace: &Namespace) -> Result<Option<usize>> {
        Ok(Some(self.keys(namespace).await?.len()))
    }

    async fn inject(&self, fault: Fault) -> Result<()> {
        match fault {
            Fault::Wipe => self.0.kill(),
            Fault::Freeze => self.0.freeze(),
            Fault::Flush => {
                let reply = self.send_command("flush_all").await?;
                ensure!(reply == "OK\r\n", "flush_all: {reply}");
                Ok(())
            }
            _ => bail!("memcached does not support the fault {fault}"),
        }
    }

    async fn recover(&self, _fault: Fault) -> Result<()> {
        self.0.thaw()?;
        self.0.start().await
    }

    fn log(&self) -> String {
        self.0.log()
    }
}
