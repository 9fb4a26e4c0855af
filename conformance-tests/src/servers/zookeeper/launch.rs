//! The configuration files and command line of each ZooKeeper server.

use std::{fmt::Write, fs};

use anyhow::Result;

use crate::{
    proxy::FaultProxy,
    supervise::{Certificates, Folder, Port, Program, Server},
};

pub(super) const JAVA: Program = Program {
    names: &["java"],
    package: "zookeeper",
    folders: &[],
};

pub(super) const JAR: Program = Program {
    names: &["zookeeper.jar"],
    package: "zookeeper",
    folders: &["/usr/share/java"],
};

const COMMON_CONFIG: &str = "dataDir=./data
clientPortAddress=127.0.0.1
maxClientCnxns=0
admin.enableServer=false
4lw.commands.whitelist=srvr,wchp
";

const DEFAULT_TIMING_CONFIG: &str = "tickTime=2000
initLimit=10
syncLimit=5
";

/// Disables `fsync`, which would only slow the tests: killing a process loses no completed write.
/// The limits are in ticks, and are long enough that the ensemble keeps its quorum under load.
const FAST_TIMING_CONFIG: &str = "tickTime=200
initLimit=100
syncLimit=25
maxSessionTimeout=60000
forceSync=no
preAllocSize=1024
metricsProvider.className=org.apache.zookeeper.metrics.impl.NullMetricsProvider
";

/// JVM options that reduce startup time and memory. Fewer threads also reduce scheduling latency
/// under load.
const LIGHTWEIGHT_JVM_ARGS: &[&str] = &[
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-Xms64m",
    "-Xmx512m",
    "-Dzookeeper.nio.numWorkerThreads=0",
    "-Dzookeeper.commitProcessor.numWorkerThreads=0",
    "-Dzookeeper.digest.enabled=false",
];

#[derive(Clone, Copy, Debug)]
pub(super) struct LaunchOptions {
    pub(super) server_count: usize,
    pub(super) uses_default_config: bool,
    pub(super) uses_tls: bool,
    pub(super) is_partitionable: bool,
}

/// One server of an ensemble.
#[derive(Debug)]
pub(super) struct Member {
    pub(super) server: Server,
    /// The TLS client port and its certificates.
    pub(super) tls_endpoint: Option<(Port, Certificates)>,
    /// The proxies to the other servers' quorum ports, which this server uses as a follower.
    pub(super) peer_proxies: Vec<FaultProxy>,
    _peer_ports: [Port; 2],
}

/// Writes the configuration of every server, without starting any.
pub(super) async fn configure_members(options: LaunchOptions) -> Result<Vec<Member>> {
    let reserve_ports = |_| Ok([Port::reserve()?, Port::reserve()?]);
    let peer_ports: Vec<_> = (0..options.server_count)
        .map(reserve_ports)
        .collect::<Result<_>>()?;
    let peer_addresses = Vec::from_iter(
        peer_ports
            .iter()
            .map(|ports| ports.each_ref().map(Port::address)),
    );
    let mut certificates = None;
    let mut members = Vec::new();
    for (index, own_ports) in peer_ports.into_iter().enumerate() {
        let (directory, port) = (Folder::new()?, Port::reserve()?);
        let timing_config = if options.uses_default_config {
            DEFAULT_TIMING_CONFIG
        } else {
            FAST_TIMING_CONFIG
        };
        let mut config = format!("{COMMON_CONFIG}{timing_config}clientPort={port}\n");

        let mut peer_proxies = Vec::new();
        for (peer_index, &[mut quorum_address, election_address]) in peer_addresses
            .iter()
            .enumerate()
            .filter(|_| peer_addresses.len() > 1)
        {
            if options.is_partitionable && peer_index != index {
                let proxy = FaultProxy::open(quorum_address).await?;
                quorum_address = proxy.address();
                peer_proxies.push(proxy);
            }
            writeln!(
                config,
                "server.{}={quorum_address}:{}",
                peer_index + 1,
                election_address.port()
            )?;
        }

        if options.uses_tls && certificates.is_none() {
            certificates = Some(Certificates::issue(&directory)?);
        }
        let mut tls_endpoint = None;
        if let Some(certificates) = &certificates {
            let port = Port::reserve()?;
            config += &write_tls_config(&directory, &port, certificates)?;
            tls_endpoint = Some((port, certificates.clone()));
        }

        fs::create_dir(directory.path().join("data"))?;
        directory.write("data/myid", (index + 1).to_string())?;
        directory.write("zoo.cfg", config)?;
        members.push(Member {
            server: Server::new(JAVA, build_java_args(options)?, directory, port),
            tls_endpoint,
            peer_proxies,
            _peer_ports: own_ports,
        });
    }
    Ok(members)
}

fn write_tls_config(
    directory: &Folder,
    port: &Port,
    certificates: &Certificates,
) -> Result<String> {
    let identity = [
        fs::read(&certificates.server_key)?,
        fs::read(&certificates.server_cert)?,
    ]
    .concat();
    directory.write("identity.pem", identity)?;
    directory.write("trusted.pem", fs::read(&certificates.ca)?)?;
    Ok(format!(
        "secureClientPortAddress=127.0.0.1
secureClientPort={port}
serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory
ssl.keyStore.location=identity.pem
ssl.trustStore.location=trusted.pem
"
    ))
}

fn build_java_args(options: LaunchOptions) -> Result<Vec<String>> {
    let jar = JAR.find()?;
    let dependency_jars =
        ["slf4j-simple.jar", "netty-codec.jar"].map(|name| jar.with_file_name(name));
    let class_path = std::env::join_paths([jar].into_iter().chain(dependency_jars))?;
    let common_args = [
        // Without this flag, a killed JVM leaves a performance data file in /tmp.
        "-XX:-UsePerfData",
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        "-Dzookeeper.jmx.log4j.disable=true",
        "-cp",
        &class_path.to_string_lossy(),
        "org.apache.zookeeper.server.quorum.QuorumPeerMain",
        "./zoo.cfg",
    ]
    .map(str::to_owned);
    let jvm_args = LIGHTWEIGHT_JVM_ARGS
        .iter()
        .copied()
        .filter(|_| !options.uses_default_config);
    Ok(jvm_args.map(str::to_owned).chain(common_args).collect())
}
