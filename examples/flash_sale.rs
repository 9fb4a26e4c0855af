//! 500 buyers in 4 processes compete for 10 tickets. Each buyer reads and then writes the stock.
//!
//! ```text
//! cargo run --example flash_sale --features sqlite
//! cargo run --example flash_sale --features sqlite -- --no-lock
//! LEASEHOLD_URL=redis://localhost cargo run --example flash_sale --features redis
//! ```

mod support;

use std::{
    env, fs,
    io::{BufRead, BufReader, Read, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join_all;

const TICKET_COUNT: u32 = 10;
const BUYER_COUNT: usize = 500;
const PROCESS_COUNT: usize = 4;

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => run_sale(true).await,
        ["--no-lock"] => run_sale(false).await,
        ["--worker", directory, use_lock] => {
            run_worker(Path::new(directory), use_lock.parse()?).await
        }
        _ => bail!("usage: flash_sale [--no-lock]"),
    }
}

/// Runs one worker process's share of the buyers, starting when stdin is closed.
async fn run_worker(directory: &Path, use_lock: bool) -> Result<()> {
    let locks = support::connect_store(directory, &[]).await?;
    let stock = Stock(directory.to_owned());
    println!("ready");
    std::io::stdin().read_to_end(&mut Vec::new())?;

    let buyers = (0..BUYER_COUNT / PROCESS_COUNT).map(async |buyer_index| {
        if use_lock {
            locks
                .lock("flash-sale/tickets")
                .run(|_hold| buy_ticket(&stock, buyer_index))
                .await?
        } else {
            buy_ticket(&stock, buyer_index).await
        }
    });
    let result = try_join_all(buyers).await;
    locks.close().await;
    result.map(drop)
}

/// Performs a read-modify-write of `stock`, which is correct only under mutual exclusion.
async fn buy_ticket(stock: &Stock, buyer_index: usize) -> Result<()> {
    let remaining = stock.read_remaining()?;
    if remaining > 0 {
        tokio::time::sleep(Duration::from_millis(10)).await; // This simulates the payment.
        stock.write_remaining(remaining - 1)?;
        stock.issue_ticket(&format!(
            "buyer {buyer_index} of process {}",
            std::process::id()
        ))?;
    }
    Ok(())
}

/// Starts the worker processes simultaneously, and then prints the tickets that they issued.
async fn run_sale(use_lock: bool) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let stock = Stock(directory.path().to_owned());
    stock.write_remaining(TICKET_COUNT)?;

    let locks = support::connect_store(directory.path(), &[]).await?;
    let lock_description = if use_lock {
        format!("locking on {}", locks.guarantees().store)
    } else {
        "with no lock".to_owned()
    };
    locks.close().await;
    println!(
        "{BUYER_COUNT} buyers in {PROCESS_COUNT} processes compete for {TICKET_COUNT} tickets, {lock_description}"
    );

    let mut workers = Vec::new();
    for _ in 0..PROCESS_COUNT {
        let mut worker = Command::new(env::current_exe()?);
        worker
            .arg("--worker")
            .arg(directory.path())
            .arg(use_lock.to_string());
        workers.push(
            worker
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()?,
        );
    }
    for worker in &mut workers {
        BufReader::new(
            worker
                .stdout
                .as_mut()
                .context("the worker's stdout is not piped")?,
        )
        .read_line(&mut String::new())?;
    }
    let started_at = Instant::now();
    workers
        .iter_mut()
        .for_each(|worker| drop(worker.stdin.take()));
    for worker in &mut workers {
        let status = worker.wait()?;
        ensure!(status.success(), "a worker process failed with {status}");
    }

    let owners = stock.read_ticket_owners()?;
    for (ticket_number, owner) in (1..=TICKET_COUNT).zip(&owners) {
        println!("  ticket {ticket_number:>2} went to {owner}");
    }
    if let Some(oversold_count @ 1..) = owners.len().checked_sub(TICKET_COUNT as usize) {
        println!("  and {oversold_count} more buyers paid for tickets that do not exist");
    }
    println!(
        "all buyers finished within {:.0?}, and the remaining stock is {}",
        started_at.elapsed(),
        stock.read_remaining()?
    );
    println!("sold {} of {TICKET_COUNT}", owners.len());
    Ok(())
}

/// A directory with two files: the remaining ticket count, and the owner of each issued ticket.
struct Stock(PathBuf);

impl Stock {
    fn read_remaining(&self) -> Result<u32> {
        Ok(fs::read_to_string(self.0.join("remaining"))?.parse()?)
    }

    /// Replaces the file atomically, so that a reader never sees a partial write even with no lock.
    fn write_remaining(&self, remaining: u32) -> Result<()> {
        let temporary_path = self.0.join(format!("remaining.{}", std::process::id()));
        fs::write(&temporary_path, remaining.to_string())?;
        Ok(fs::rename(temporary_path, self.0.join("remaining"))?)
    }

    fn issue_ticket(&self, owner: &str) -> Result<()> {
        let mut file = fs::File::options()
            .create(true)
            .append(true)
            .open(self.0.join("issued"))?;
        Ok(file.write_all(format!("{owner}\n").as_bytes())?)
    }

    fn read_ticket_owners(&self) -> Result<Vec<String>> {
        Ok(fs::read_to_string(self.0.join("issued"))?
            .lines()
            .map(str::to_owned)
            .collect())
    }
}
