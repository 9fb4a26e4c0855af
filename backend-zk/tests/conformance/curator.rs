//! Mutual exclusion with Curator's `InterProcessMutex` on the documented queue path.

use std::{fs, path::Path, time::Duration};

use anyhow::{Result, bail, ensure};
use futures_util::future::try_join_all;
use leasehold_conformance::{
    Topology, WAIT_TIMEOUT,
    servers::ZooKeeper,
    supervise::{Folder, Process, Program},
    wait_until,
};
use leasehold_core::{Locks, Namespace};
use leasehold_zookeeper::ZooKeeperBackend;
use tokio::time::sleep;

use crate::support::*;

pub(crate) const CURATOR_RECIPES_JAR: Program = Program {
    names: &["curator-recipes.jar"],
    package: "libcurator-recipes-java",
    folders: &["/usr/share/java"],
};

const CURATOR_JARS: [&str; 4] = [
    "curator-recipes.jar",
    "curator-framework.jar",
    "curator-client.jar",
    "guava.jar",
];
const CURATOR_UPDATE_COUNT: usize = 60;

pub(crate) async fn shared_counter_loses_no_update() -> Result<()> {
    let (store, directory) = (ZooKeeper::single().start().await?, Folder::new()?);
    let url = store.url(&store.endpoints());
    let counter_file = directory.write("counter", "0")?;
    let driver_client = connect_driver(&*store).await?;
    let queue_path = build_queue_path(&Namespace::default(), "counter");
    let source = include_str!("CuratorCounter.java");
    let mut command = directory.command(&ZooKeeper::JAVA)?;
    command
        .args(prepare_java_program(&directory, source, &CURATOR_JARS)?)
        .arg(store.endpoints()[0].to_string())
        .arg(&queue_path)
        .arg(&counter_file)
        .arg(CURATOR_UPDATE_COUNT.to_string());
    let clients = try_join_all((0..2).map(async |_| {
        let backend = ZooKeeperBackend::connect(url.parse()?).await?;
        anyhow::Ok(Locks::builder(backend).build())
    }))
    .await?;

    // The update loops start after Curator has enqueued, because they would starve the Java compiler
    // of CPU time.
    let initial_guard = clients[0].lock("counter").await?;
    let curator = Process::spawn(&mut command)?;
    wait_until("Curator's node in the queue", || async {
        let children = driver_client.list_children(&queue_path).await?;
        ensure!(children.len() == 2, "{}", directory.log());
        Ok(())
    })
    .await?;
    assert_eq!(read_counter(&counter_file)?, (0, false));
    initial_guard.release().await?;

    let run_update_loop = async |client: &Locks| {
        let (mut update_count, mut handoff_count) = (0, 0);
        while curator.status()?.is_none() {
            let Ok(mut guard) = client.lock("counter").timeout(WAIT_TIMEOUT).await else {
                bail!("lock failed; queue: {:?}", client.inspect("counter").await?);
            };
            // Original, downgraded and lingering nodes must all exclude Curator.
            if update_count % 3 == 1 {
                guard.downgrade().await?;
            }
            if update_count % 3 == 2 {
                let receipt = guard.detach(Duration::from_mins(10)).await?;
                handoff_count += usize::from(increment_counter(&counter_file).await?);
                ensure!(client.release(receipt).await?);
            } else {
                handoff_count += usize::from(increment_counter(&counter_file).await?);
                guard.release().await?;
            }
            update_count += 1;
        }
        anyhow::Ok((update_count, handoff_count))
    };
    let counts = try_join_all(clients.iter().map(run_update_loop)).await?;
    let (update_counts, handoff_counts): (Vec<usize>, Vec<usize>) = counts.into_iter().unzip();

    ensure!(curator.wait().await?.success(), "{}", directory.log());
    assert_eq!(
        read_counter(&counter_file)?.0,
        CURATOR_UPDATE_COUNT + update_counts.iter().sum::<usize>()
    );
    assert!(
        handoff_counts.iter().sum::<usize>() >= 10,
        "expected at least 10 hand-offs from Curator, actual {handoff_counts:?}"
    );
    Ok(())
}

/// Returns the value in `counter_file`, and true if Curator wrote that value.
fn read_counter(counter_file: &Path) -> Result<(usize, bool)> {
    let contents = fs::read_to_string(counter_file)?;
    let digits = contents.trim_end_matches(" curator");
    Ok((digits.parse()?, digits != contents))
}

/// Increments the value in `counter_file`. Returns true if Curator wrote the previous value.
async fn increment_counter(counter_file: &Path) -> Result<bool> {
    let (count, is_written_by_curator) = read_counter(counter_file)?;
    sleep(Duration::from_millis(2)).await;
    fs::write(counter_file, (count + 1).to_string())?;
    Ok(is_written_by_curator)
}
