//! Four clients transfer money between five accounts, locking both accounts for each transfer.
//!
//! Transfers from A to B and from B to A run concurrently, and `lock_all` prevents a deadlock.
//!
//! ```text
//! cargo run --example transfers --features sqlite
//! ```

mod support;

use std::{
    path::Path,
    sync::atomic::{AtomicI64, Ordering::SeqCst},
    time::Duration,
};

use anyhow::Result;
use futures_util::future::try_join_all;

const ACCOUNT_COUNT: usize = 5;
const OPENING_BALANCE: i64 = 100;
const CLIENT_COUNT: usize = 4;
const TRANSFERS_PER_CLIENT: usize = 50;

/// A simulated database with plain reads and writes, and no transactions.
struct Bank {
    balances: [AtomicI64; ACCOUNT_COUNT],
    min_balance: AtomicI64,
}

#[tokio::main]
async fn main() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let bank = Bank {
        balances: [OPENING_BALANCE; ACCOUNT_COUNT].map(AtomicI64::new),
        min_balance: OPENING_BALANCE.into(),
    };
    let completed_count: usize =
        try_join_all((0..CLIENT_COUNT).map(|_| run_client(directory.path(), &bank)))
            .await?
            .iter()
            .sum();

    let balances = bank.balances.map(AtomicI64::into_inner);
    println!(
        "{completed_count} transfers completed, and {} were rejected for insufficient funds",
        CLIENT_COUNT * TRANSFERS_PER_CLIENT - completed_count
    );
    println!("the balances are {balances:?}");
    println!("the minimum balance was {}", bank.min_balance.into_inner());
    println!(
        "the total is {} of {}",
        balances.iter().sum::<i64>(),
        OPENING_BALANCE * ACCOUNT_COUNT as i64
    );
    Ok(())
}

/// Runs transfers on a separate client, as another machine would. Returns the number completed.
async fn run_client(directory: &Path, bank: &Bank) -> Result<usize> {
    let locks = support::connect_store(directory, &[]).await?;
    let mut completed_count = 0;
    for _ in 0..TRANSFERS_PER_CLIENT {
        let source_index = rand::random_range(0..ACCOUNT_COUNT);
        let target_index = (source_index + rand::random_range(1..ACCOUNT_COUNT)) % ACCOUNT_COUNT;
        let request = locks
            .lock_all([source_index, target_index].map(|account| format!("account/{account}")));
        completed_count += usize::from(
            request
                .run(|_holds| {
                    bank.transfer_funds(source_index, target_index, rand::random_range(1..=80))
                })
                .await?,
        );
    }
    locks.close().await;
    Ok(completed_count)
}

impl Bank {
    /// Returns false if the source account's balance is less than `amount`.
    async fn transfer_funds(&self, source_index: usize, target_index: usize, amount: i64) -> bool {
        let [source_balance, target_balance] =
            [source_index, target_index].map(|account| self.balances[account].load(SeqCst));
        if source_balance < amount {
            return false;
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
        let new_balance = self.balances[source_index].fetch_sub(amount, SeqCst) - amount;
        self.min_balance.fetch_min(new_balance, SeqCst);
        self.balances[target_index].store(target_balance + amount, SeqCst);
        true
    }
}
