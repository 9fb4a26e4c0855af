//! A seller of 100 bottles stalls past its lease, between reading the stock and writing it.
//!
//! A lock cannot prevent the stale write, because the seller cannot detect its own stall. A fence
//! can: the database rejects a token that is lower than the highest token it has recorded.
//!
//! ```text
//! cargo run --example fenced_sale --features sqlite
//! ```

mod support;

use std::{path::Path, sync::mpsc, thread};

use anyhow::Result;
use leasehold::{
    ErrorKind, Token,
    sql::{
        Fence,
        sqlx::{self, Sqlite, SqlitePool, Transaction, sqlite::SqliteConnectOptions},
    },
};
use tokio::sync::oneshot;

const INITIAL_STOCK: i64 = 100;
const LOCK_NAME: &str = "fenced-sale/bottles";

#[tokio::main]
async fn main() -> Result<()> {
    for (description, fence) in [
        ("without the fence", None),
        ("with the fence", Some(Fence::default())),
    ] {
        println!("{description}:");
        println!("  sold {} of {INITIAL_STOCK}", run_sale(fence).await?);
    }
    Ok(())
}

async fn run_sale(fence: Option<Fence>) -> Result<i64> {
    let directory = tempfile::tempdir()?;
    let stock = Stock::create(directory.path(), fence).await?;
    let locks = support::connect_store(directory.path(), &[("ttl", "2s")]).await?;
    let sell_remaining_stock = async || {
        while locks
            .lock(LOCK_NAME)
            .run(|hold| stock.sell_bottle(hold.token()))
            .await??
        {}
        anyhow::Ok(())
    };

    let (stalled_sender, stalled_receiver) = oneshot::channel();
    let (resume_sender, resume_receiver) = mpsc::channel();
    let (path, shared_stock) = (directory.path().to_owned(), stock.clone());
    let stalled_seller = thread::spawn(move || {
        run_stalled_seller(&path, &shared_stock, stalled_sender, &resume_receiver)
    });
    if stalled_receiver.await.is_ok() {
        sell_remaining_stock().await?;
        println!("  A's lease expires, and seller B sells every bottle");
        resume_sender.send(())?;
    }
    tokio::task::spawn_blocking(|| stalled_seller.join().expect("seller A's thread panicked"))
        .await??;
    sell_remaining_stock().await?;

    locks.close().await;
    stock.read_sold_count().await
}

/// Runs seller A, which stalls without checking its guard. Blocking a thread does not stop renewals,
/// so `max_hold` ends the hold, as a pause of the whole process would.
#[tokio::main(flavor = "current_thread")]
async fn run_stalled_seller(
    directory: &Path,
    stock: &Stock,
    stalled_sender: oneshot::Sender<()>,
    resume_receiver: &mpsc::Receiver<()>,
) -> Result<()> {
    let locks = support::connect_store(directory, &[("ttl", "2s")]).await?;
    let guard = locks.lock(LOCK_NAME).max_hold(locks.ttl()).await?;
    let remaining = stock.read_remaining(guard.token()).await?;
    println!("  seller A acquires the lock, reads a stock of {remaining}, and stalls");
    let _ = stalled_sender.send(());
    resume_receiver.recv()?;

    match stock.record_sale(remaining, guard.token()).await {
        Ok(()) => println!(
            "  A resumes and writes a stock of {}, so B sells those bottles again",
            remaining - 1
        ),
        Err(error) if is_stale_token_error(&error) => {
            println!("  A resumes, and its write is rejected")
        }
        Err(error) => return Err(error),
    }
    locks.close().await;
    Ok(())
}

fn is_stale_token_error(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<leasehold::Error>()
        .is_some_and(|error| error.kind() == ErrorKind::Lost)
}

#[derive(Clone)]
struct Stock {
    pool: SqlitePool,
    fence: Option<Fence>,
}

impl Stock {
    async fn create(directory: &Path, fence: Option<Fence>) -> Result<Self> {
        let options = SqliteConnectOptions::new()
            .filename(directory.join("stock.db"))
            .create_if_missing(true);
        let pool = SqlitePool::connect_with(options).await?;
        let create_sql = "CREATE TABLE stock AS SELECT ? AS remaining, 0 AS sold";
        sqlx::query(create_sql)
            .bind(INITIAL_STOCK)
            .execute(&pool)
            .await?;
        if let Some(fence) = &fence {
            fence.create_table(&pool).await?;
        }
        Ok(Self { pool, fence })
    }

    /// Sells one bottle. Returns false if the stock is empty.
    async fn sell_bottle(&self, token: Token) -> Result<bool> {
        let remaining = self.read_remaining(token).await?;
        if remaining > 0 {
            self.record_sale(remaining, token).await?;
        }
        Ok(remaining > 0)
    }

    /// Reads the stock. Reads are also fenced, because otherwise a stale write could commit between
    /// a new holder's read and its write.
    async fn read_remaining(&self, token: Token) -> Result<i64> {
        let mut transaction = self.begin_transaction(token).await?;
        let remaining: i64 = sqlx::query_scalar("SELECT remaining FROM stock")
            .fetch_one(&mut *transaction)
            .await?;
        transaction.commit().await?;
        Ok(remaining)
    }

    async fn record_sale(&self, remaining: i64, token: Token) -> Result<()> {
        let mut transaction = self.begin_transaction(token).await?;
        let update_sql = "UPDATE stock SET remaining = ?, sold = sold + 1";
        sqlx::query(update_sql)
            .bind(remaining - 1)
            .execute(&mut *transaction)
            .await?;
        Ok(transaction.commit().await?)
    }

    /// Fails with `ErrorKind::Lost` if the fence has recorded a token higher than `token`.
    async fn begin_transaction(&self, token: Token) -> Result<Transaction<'static, Sqlite>> {
        let mut transaction = self.pool.begin().await?;
        if let Some(fence) = &self.fence {
            fence.check(&mut transaction, LOCK_NAME, token).await?;
        }
        Ok(transaction)
    }

    async fn read_sold_count(&self) -> Result<i64> {
        Ok(sqlx::query_scalar("SELECT sold FROM stock")
            .fetch_one(&self.pool)
            .await?)
    }
}
