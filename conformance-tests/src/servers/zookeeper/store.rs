//! Running ZooKeeper servers, and fault injection on them.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use futures_util::future::try_join_all;
use leasehold_core::Namespace;

use super::{launch::Member, protocol};
use crate::{
    store::{Fault, Store},
    supervise::Server,
    wait::wait_until,
};

/// The number of nodes that every namespace contains, even with no claims: 256 buckets and the
/// clock node.
const FIXED_NODE_COUNT: usize = 257;

/// Running ZooKeeper servers.
#[derive(Debug)]
pub struct ZooKeeperStore {
    pub(super) members: Vec<Member>,
}

impl ZooKeeperStore {
    /// Returns the server at `index` of the [endpoints](Store::endpoints). Its data directory is
    /// `data`.
    pub fn server(&self, index: usize) -> &Server {
        &self.members[index].server
    }

    /// Returns the index of the leader, or of the standalone server.
    pub async fn leader(&self) -> Result<usize> {
        for (index, member) in self.members.iter().enumerate() {
            let mode = protocol::fetch_mode(member.server.address()).await;
            if mode.is_ok_and(|mode| mode != "follower") {
                return Ok(index);
            }
        }
        bail!("no server is the leader")
    }

    /// Counts the sessions on the first server that have a data watch on `path`.
    pub async fn count_watchers(&self, path: &str) -> Result<usize> {
        let watches = protocol::send_command(self.server(0).address(), "wchp").await?;
        let sessions = watches.lines().skip_while(|line| *line != path).skip(1);
        Ok(sessions.take_while(|line| line.starts_with('\t')).count())
    }

    /// Blackholes the connection from the server at `follower_index` to the leader. Client
    /// connections are not affected.
    pub fn partition_follower(&self, follower_index: usize) -> Result<()> {
        let peer_proxies = &self.members[follower_index].peer_proxies;
        ensure!(
            !peer_proxies.is_empty(),
            "this ensemble is not partitionable"
        );
        peer_proxies.iter().for_each(|proxy| proxy.blackhole());
        Ok(())
    }

    /// Clears all faults, restarts stopped servers, and waits until every server is serving
    /// requests.
    pub async fn serve(&self) -> Result<()> {
        for Member {
            server,
            peer_proxies,
            ..
        } in &self.members
        {
            peer_proxies.iter().for_each(|proxy| proxy.clear_faults());
            server.thaw()?;
            server.spawn()?;
        }
        self.wait_until_serving().await
    }

    async fn wait_until_serving(&self) -> Result<()> {
        let running_servers = self.servers().filter(|server| server.is_running());
        let readiness_checks = running_servers.map(|server| {
            server.wait_until("the server to serve requests", || {
                protocol::fetch_mode(server.address())
            })
        });
        try_join_all(readiness_checks).await.map(drop)
    }

    fn servers(&self) -> impl Iterator<Item = &Server> {
        self.members.iter().map(|member| &member.server)
    }
}

#[async_trait]
impl Store for ZooKeeperStore {
    fn endpoints(&self) -> Vec<SocketAddr> {
        let get_endpoint = |member: &Member| match &member.tls_endpoint {
            Some((port, _)) => port.address(),
            None => member.server.address(),
        };
        self.members.iter().map(get_endpoint).collect()
    }

    fn url(&self, endpoints: &[SocketAddr]) -> String {
        let hosts = Vec::from_iter(endpoints.iter().map(SocketAddr::to_string)).join(",");
        match &self.members[0].tls_endpoint {
            None => format!("zookeeper://{hosts}"),
            Some((_, certificates)) => {
                format!("zookeeper://{hosts}?{}", certificates.format_url_options())
            }
        }
    }

    async fn stored(&self, namespace: &Namespace) -> Result<Option<usize>> {
        let leader = self.server(self.leader().await?).address();
        let node_count = protocol::count_descendants(leader, &format!("/{namespace}")).await?;
        Ok(Some(node_count.saturating_sub(FIXED_NODE_COUNT)))
    }

    async fn inject(&self, fault: Fault) -> Result<()> {
        match fault {
            Fault::Crash => self.servers().try_for_each(Server::kill),
            Fault::Freeze => self.servers().try_for_each(Server::freeze),
            Fault::Failover => {
                self.server(self.leader().await?).kill()?;
                let election_result = wait_until("a new leader", || self.leader()).await;
                election_result.with_context(|| self.log())?;
                self.wait_until_serving().await
            }
            Fault::MinorityDown | Fault::MajorityDown => {
                let leader = self.leader().await?;
                let followers = self
                    .servers()
                    .enumerate()
                    .filter(|(index, _)| *index != leader);
                let kill_count = if fault == Fault::MinorityDown { 1 } else { 2 };
                followers
                    .take(kill_count)
                    .try_for_each(|(_, server)| server.kill())
            }
            _ => bail!("ZooKeeper does not support the fault {fault}"),
        }
    }

    async fn recover(&self, _fault: Fault) -> Result<()> {
        self.serve().await
    }

    /// A JVM restart can take over 30 s under load. The value must not exceed `maxSessionTimeout`.
    fn recovery_timeout(&self) -> Duration {
        Duration::from_mins(1)
    }

    fn log(&self) -> String {
        self.servers().map(Server::log).collect()
    }
}
