//! Helpers for the ZooKeeper-specific tests.

use std::{env, time::Duration};

use anyhow::{Result, bail, ensure};
use leasehold_conformance::{
    Context, Store,
    servers::{ZooKeeper, ZooKeeperStore},
    supervise::{Folder, Program},
    wait_until,
};
use leasehold_core::{
    Builder, Error, Guard, Locks, Name, Namespace,
    backend::{Answer, Claim, Share, Standing},
};
use leasehold_zookeeper::{
    ZooKeeperBackend,
    driver::{self, Acls, Client, CreateMode, CreateOptions},
};
use sha2::{Digest, Sha256};
use tokio::task::JoinHandle;

/// `java` requires the compiler to run a source file.
pub(crate) const JDK: Program = Program {
    names: &["javac"],
    package: "default-jdk-headless",
    folders: &[],
};

pub(crate) const PERSISTENT_OPEN_ACL: CreateOptions<'_> =
    CreateMode::Persistent.with_acls(Acls::anyone_all());

/// Builds the documented queue path of `name`, which must not need percent-encoding.
pub(crate) fn build_queue_path(namespace: &Namespace, name: &str) -> String {
    format!("/{namespace}/{:02x}/{name}", Sha256::digest(name)[0])
}

/// Connects a driver client, with which a test reads and creates nodes directly.
pub(crate) async fn connect_driver(store: &dyn Store) -> Result<Client> {
    let address = store.endpoints()[0].to_string();
    let connector = Client::connector().with_session_timeout(Duration::from_mins(1));
    Ok(connector.connect(&address).await?)
}

/// Returns the paths of the claim nodes of `name`, sorted by sequence number.
pub(crate) async fn list_claim_paths(context: &Context, name: &str) -> Result<Vec<String>> {
    let queue_path = build_queue_path(&context.settings().namespace, name);
    let driver_client = connect_driver(context.store()?).await?;
    let mut children = match driver_client.list_children(&queue_path).await {
        Err(driver::Error::NoNode) => Vec::new(),
        result => result?,
    };
    children.sort_by(|left, right| left.rsplit('-').next().cmp(&right.rsplit('-').next()));
    Ok(children
        .iter()
        .map(|child| format!("{queue_path}/{child}"))
        .collect())
}

/// Waits until the queue of `name` has `expected_count` nodes, and returns their paths.
pub(crate) async fn wait_for_node_count(
    context: &Context,
    name: &str,
    expected_count: usize,
) -> Result<Vec<String>> {
    wait_until(&format!("{expected_count} nodes in the queue"), || async {
        let paths = list_claim_paths(context, name).await?;
        ensure!(paths.len() == expected_count, "actual nodes: {paths:?}");
        Ok(paths)
    })
    .await
}

pub(crate) async fn wait_until_watched(context: &Context, path: &str) -> Result<()> {
    wait_until(&format!("a watch on {path}"), || async {
        let store = context.store_as::<ZooKeeperStore>()?;
        ensure!(store.count_watchers(path).await? > 0);
        Ok(())
    })
    .await
}

pub(crate) async fn wait_until_namespace_empty(context: &Context) -> Result<()> {
    wait_until("an empty namespace", || async {
        let node_count = context
            .store()?
            .stored(&context.settings().namespace)
            .await?;
        ensure!(node_count == Some(0), "actual node count: {node_count:?}");
        Ok(())
    })
    .await
}

pub(crate) async fn connect_client_to(context: &Context, url: &str) -> Result<Locks> {
    Ok(Builder::new(context.backend_at(url).await?)
        .connect()
        .await?)
}

pub(crate) async fn connect_client(context: &Context) -> Result<Locks> {
    connect_client_to(context, &context.url()?).await
}

pub(crate) fn spawn_waiter(client: &Locks, name: &str) -> JoinHandle<Result<Guard, Error>> {
    tokio::spawn(client.lock(name).into_future())
}

pub(crate) fn build_claim(context: &Context, name: &str, share: Share) -> Result<Claim> {
    Ok(Claim::new(Name::new(name)?, share, context.settings().ttl))
}

/// Returns the ticket in `response`, or an error if its status is not `Held`.
pub(crate) fn expect_held(response: Result<Answer, Error>) -> Result<u64> {
    match response?.standing {
        Standing::Held { ticket } => Ok(ticket),
        status => bail!("expected status Held, actual {status:?}"),
    }
}

/// Connects to `url` and returns the error. Fails if the connection succeeds.
pub(crate) async fn expect_connect_error(url: &str) -> Result<Error> {
    match ZooKeeperBackend::connect(url.parse()?).await {
        Ok(backend) => bail!("expected an error, but connected to {backend:?}"),
        Err(error) => Ok(error),
    }
}

/// Writes the Java program `source` to `directory`, and returns the `java` arguments that run it.
pub(crate) fn prepare_java_program(
    directory: &Folder,
    source: &str,
    extra_jars: &[&str],
) -> Result<Vec<String>> {
    let zookeeper_jar = ZooKeeper::JAR.find()?;
    let jars = ["zookeeper.jar", "slf4j-nop.jar"].iter().chain(extra_jars);
    let class_path = env::join_paths(jars.map(|jar| zookeeper_jar.with_file_name(jar)))?;
    let source_path = directory.write("Main.java", source)?;
    let (class_path, source_path) = (class_path.to_string_lossy(), source_path.to_string_lossy());
    let arguments = [
        // These three options reduce the JVM's startup cost.
        "-XX:+UseSerialGC",
        "-XX:TieredStopAtLevel=1",
        "-XX:-UsePerfData",
        "-cp",
        &class_path,
        &source_path,
    ];
    Ok(arguments.map(str::to_owned).into())
}
