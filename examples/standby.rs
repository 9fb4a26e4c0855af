//! Two processes run a leader election. The leader is killed, and the standby takes over within a ttl.
//!
//! ```text
//! cargo run --example standby --features sqlite
//! ```

mod support;

use std::{collections::HashMap, env, path::Path, process::Stdio, time::Instant};

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, stream::BoxStream};
use leasehold::{Claimant, Token};
use tokio::{io::AsyncReadExt, process::Command};

const ELECTION_NAME: &str = "standby/leader";
const URL_OPTIONS: &[(&str, &str)] = &[("ttl", "3s")];

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => run_failover().await,
        ["--candidate", directory, name] => run_candidate(Path::new(directory), name).await,
        _ => bail!("usage: standby"),
    }
}

/// Runs the candidate `name` until stdin is closed.
async fn run_candidate(directory: &Path, name: &str) -> Result<()> {
    let locks = support::connect_store(directory, URL_OPTIONS).await?;
    let election = locks.election(ELECTION_NAME);
    let campaign_loop = async {
        loop {
            let term = election.campaign(name).await?;
            // An application would run the leader's work here, in a `select!` with `term.lost()`.
            term.lost().await;
        }
    };
    let mut stdin = tokio::io::stdin();
    let result = tokio::select! {
        result = campaign_loop => result,
        _ = stdin.read_u8() => Ok(()),
    };
    locks.close().await;
    result
}

async fn run_failover() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let locks = support::connect_store(directory.path(), URL_OPTIONS).await?;
    let mut leaders = locks.election(ELECTION_NAME).watch();
    let mut candidates = HashMap::new();
    for name in ["north", "south"] {
        let mut candidate = Command::new(env::current_exe()?);
        candidate
            .arg("--candidate")
            .arg(directory.path())
            .arg(name)
            .stdin(Stdio::piped());
        candidates.insert(name, candidate.spawn()?);
    }

    let (first_leader, first_token) = wait_for_leader(&mut leaders).await?;
    println!("{first_leader} leads with token {first_token}, and is killed");
    candidates
        .remove(&*first_leader)
        .context("the leader is not a candidate that this process spawned")?
        .kill()
        .await?;
    let killed_at = Instant::now();
    let (second_leader, second_token) = wait_for_leader(&mut leaders).await?;
    println!(
        "{second_leader} leads {:.1?} later with token {second_token}",
        killed_at.elapsed()
    );

    // `wait` closes the candidate's stdin, which makes it exit.
    candidates
        .remove(&*second_leader)
        .context("the standby did not take over")?
        .wait()
        .await?;
    locks.close().await;
    println!(
        "the standby took over with a {} token",
        if second_token > first_token {
            "higher"
        } else {
            "lower"
        }
    );
    Ok(())
}

async fn wait_for_leader(
    leaders: &mut BoxStream<'_, leasehold::Result<Option<Claimant>>>,
) -> Result<(String, Token)> {
    loop {
        if let Some(leader) = leaders.next().await.context("the leader stream ended")?? {
            return Ok((
                leader.label,
                leader.token.context("the leader has no token")?,
            ));
        }
    }
}
