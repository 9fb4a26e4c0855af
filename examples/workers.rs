//! Three workers process the same 60 rows, and each skips the rows that another has locked.
//!
//! ```text
//! cargo run --example workers --features sqlite
//! ```

mod support;

use std::{
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::Duration,
};

use anyhow::Result;
use futures_util::future::try_join_all;
use leasehold::Locks;

const ROW_COUNT: usize = 60;
const WORKER_COUNT: usize = 3;

#[tokio::main]
async fn main() -> Result<()> {
    let directory = tempfile::tempdir()?;
    // Each worker has a separate client, as it would on another machine.
    let workers =
        try_join_all((0..WORKER_COUNT).map(|_| support::connect_store(directory.path(), &[])))
            .await?;
    let handle_counts = [0; ROW_COUNT].map(AtomicU32::new);

    let worker_counts = try_join_all(
        workers
            .iter()
            .map(|locks| run_worker(locks, &handle_counts)),
    )
    .await?;
    for (worker_index, (handled_count, skipped_count)) in worker_counts.iter().enumerate() {
        println!(
            "worker {worker_index} handled {handled_count} rows and skipped {skipped_count} locked rows"
        );
    }
    let exactly_once_count = handle_counts
        .iter()
        .filter(|count| count.load(SeqCst) == 1)
        .count();
    println!("{exactly_once_count} of {ROW_COUNT} rows were handled exactly once");
    Ok(())
}

/// Returns the row_index of rows handled, and the row_index skipped because they were locked.
async fn run_worker(locks: &Locks, rows: &[AtomicU32]) -> Result<(usize, usize)> {
    let (mut handled_count, mut skipped_count) = (0, 0);
    for (row_index, row) in rows
        .iter()
        .enumerate()
        .filter(|(_, row)| row.load(SeqCst) == 0)
    {
        match locks
            .lock(format!("row/{row_index}"))
            .try_run(|_hold| handle_row(row))
            .await?
        {
            Some(true) => handled_count += 1,
            Some(false) => {}
            None => skipped_count += 1,
        }
    }
    locks.close().await;
    Ok((handled_count, skipped_count))
}

/// Returns false if `row` was already handled.
async fn handle_row(row: &AtomicU32) -> bool {
    // The row is checked again under the lock, because another worker may have handled it since.
    if row.load(SeqCst) > 0 {
        return false;
    }
    tokio::time::sleep(Duration::from_millis(20)).await;
    row.fetch_add(1, SeqCst);
    true
}
