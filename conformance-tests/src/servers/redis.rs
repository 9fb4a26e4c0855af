//! A single Redis server, and the independent servers of Redlock.

use std::{collections::BTreeSet, fs, io, net::SocketAddr, process::Stdio};

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use futures_util::future::try_join_all;
use leasehold_core::Namespace;
use tokio::process::Command;

use crate::{
    store::{Fault, Store, Topology},
    supervise::{Folder, Port, Program, Server},
};

/// One Redis process, with automatic snapshots disabled.
#[derive(Debug)]
pub struct RedisServer {
    pub(super) server: Server,
}

impl RedisServer {
    /// The server executable.
    pub const PROGRAM: Program = Program {
        names: &["redis-server", "valkey-server"],
        package: "redis-server",
        folders: &[],
    };
    /// The command-line client.
    pub const CLIENT: Program = Program {
        names: &["redis-cli", "valkey-cli"],
        package: "redis-tools",
        folders: &[],
    };

    /// Starts a server, with `options` appended to its command line.
    pub async fn start(options: &[&str]) -> Result<Self> {
        let (directory, port) = (Folder::new()?, Port::reserve()?);
        let port_arg = port.to_string();
        let default_args = ["--bind", "127.0.0.1", "--port", &port_arg, "--save", ""];
        let args = default_args.iter().chain(options);
        let server = Server::new(Self::PROGRAM, args, directory, port);
        let redis = Self { server };
        redis.restart().await?;
        Ok(redis)
    }

    /// Returns the supervised server process.
    pub fn server(&self) -> &Server {
        &self.server
    }

    /// Starts the server if it is not running, and waits until it has loaded its data.
    pub(super) async fn restart(&self) -> Result<()> {
        self.server.start().await?;
        let check_loaded = || async {
            match self.command(&["PING"]).await {
                Err(error) if !error.to_string().contains("NOAUTH") => Err(error),
                _ => Ok(()),
            }
        };
        self.server
            .wait_until("a response to PING", check_loaded)
            .await
    }

    /// Runs the command in `args` as the default user, and returns the output of `redis-cli`.
    pub async fn command(&self, args: &[&str]) -> Result<String> {
        let port = self.server.address().port().to_string();
        let mut client = Command::new(Self::CLIENT.find()?);
        client
            .args(["-e", "-h", "127.0.0.1", "-p", &port])
            .args(args);
        let output = (client.stdin(Stdio::null()).kill_on_drop(true).output()).await?;
        let output_text = [output.stdout, output.stderr].concat();
        let output_text = String::from_utf8_lossy(&output_text).trim_end().to_owned();
        ensure!(output.status.success(), "{args:?}: {output_text}");
        Ok(output_text)
    }

    /// Kills the server, and deletes its snapshot.
    pub(super) fn kill_and_wipe(&self) -> Result<()> {
        self.server.kill()?;
        match fs::remove_file(self.server.folder().path().join("dump.rdb")) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Lists the keys in `namespace`, quoted as by `redis-cli`.
    pub async fn keys(&self, namespace: &Namespace) -> Result<Vec<String>> {
        let pattern = format!("{namespace}[:/]*");
        let reply = self.command(&["--no-raw", "KEYS", &pattern]).await?;
        let keys = reply.lines().filter_map(|line| line.split_once(") "));
        Ok(keys.map(|(_, key)| key.to_owned()).collect())
    }

    async fn inject(&self, fault: Fault) -> Result<()> {
        match fault {
            Fault::Crash => self.command(&["SAVE"]).await.and(self.server.kill()),
            Fault::Wipe | Fault::MinorityDown | Fault::MajorityDown => self.kill_and_wipe(),
            Fault::Rollback => self.command(&["SAVE"]).await.map(drop),
            Fault::Freeze => self.server.freeze(),
            Fault::Flush => self.command(&["FLUSHALL"]).await.map(drop),
            Fault::Failover => bail!("unreplicated Redis does not support the fault {fault}"),
        }
    }

    async fn recover(&self, fault: Fault) -> Result<()> {
        match fault {
            Fault::Rollback => self.server.kill()?,
            _ => self.server.thaw()?,
        }
        self.restart().await
    }
}

/// Independent Redis servers, with no replication.
#[derive(Clone, Copy, Debug)]
pub struct Redis {
    name: &'static str,
    scheme: &'static str,
    server_count: usize,
}

impl Redis {
    /// One server.
    pub const SINGLE: Self = Self {
        name: "redis",
        scheme: "redis",
        server_count: 1,
    };
    /// Three servers, with a quorum of two.
    pub const REDLOCK: Self = Self {
        name: "redlock",
        scheme: "redlock",
        server_count: 3,
    };
}

#[async_trait]
impl Topology for Redis {
    fn name(&self) -> String {
        self.name.to_owned()
    }

    fn programs(&self) -> Vec<Program> {
        vec![RedisServer::PROGRAM, RedisServer::CLIENT]
    }

    fn faults(&self) -> Vec<Fault> {
        use Fault::{Crash, Flush, Freeze, MajorityDown, MinorityDown, Rollback, Wipe};
        let mut faults = vec![Crash, Wipe, Rollback, Freeze, Flush];
        if self.server_count > 1 {
            faults.extend([MinorityDown, MajorityDown]);
        }
        faults
    }

    async fn start(&self) -> Result<Box<dyn Store>> {
        let servers = (0..self.server_count).map(|_| RedisServer::start(&[]));
        Ok(Box::new(RedisStore {
            scheme: self.scheme,
            servers: try_join_all(servers).await?,
        }))
    }
}

/// The running servers of a [`Redis`] topology.
#[derive(Debug)]
pub struct RedisStore {
    scheme: &'static str,
    servers: Vec<RedisServer>,
}

impl RedisStore {
    /// Returns the servers in URL order.
    pub fn servers(&self) -> &[RedisServer] {
        &self.servers
    }

    fn select_affected_servers(&self, fault: Fault) -> &[RedisServer] {
        let server_count = self.servers.len();
        &self.servers[..match fault {
            Fault::MinorityDown => (server_count - 1) / 2,
            Fault::MajorityDown => server_count / 2 + 1,
            _ => server_count,
        }]
    }
}

#[async_trait]
impl Store for RedisStore {
    fn endpoints(&self) -> Vec<SocketAddr> {
        self.servers
            .iter()
            .map(|redis| redis.server.address())
            .collect()
    }

    fn url(&self, endpoints: &[SocketAddr]) -> String {
        let hosts: Vec<_> = endpoints.iter().map(ToString::to_string).collect();
        format!("{}://{}", self.scheme, hosts.join(","))
    }

    /// Counts each key once, even if it exists on several servers.
    async fn stored(&self, namespace: &Namespace) -> Result<Option<usize>> {
        let keys = try_join_all(self.servers.iter().map(|redis| redis.keys(namespace))).await?;
        Ok(Some(BTreeSet::from_iter(keys.concat()).len()))
    }

    async fn inject(&self, fault: Fault) -> Result<()> {
        try_join_all(
            self.select_affected_servers(fault)
                .iter()
                .map(|redis| redis.inject(fault)),
        )
        .await?;
        Ok(())
    }

    async fn recover(&self, fault: Fault) -> Result<()> {
        try_join_all(
            self.select_affected_servers(fault)
                .iter()
                .map(|redis| redis.recover(fault)),
        )
        .await?;
        Ok(())
    }

    fn log(&self) -> String {
        self.servers
            .iter()
            .map(|redis| redis.server.log())
            .collect()
    }
}
