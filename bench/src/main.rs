//! Benchmarks Leasehold against other lock libraries. `docs/performance.md` describes the method.

mod bulk;
mod compare;
mod contenders;
mod heap;
mod names;
mod options;
mod primitives;
mod report;
mod sample;
mod scale;
mod stores;
mod workloads;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};

/// Benchmarks Leasehold on temporary servers. Prints Markdown to stdout and progress to stderr.
///
/// Without a subcommand, it compares Leasehold with other lock libraries.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    compare_options: compare::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Measures resource usage with many locks, waiters and names
    Scale(scale::Options),
    /// Benchmarks the other primitives at two sizes, with and without added latency
    #[command(name = "rest")]
    Primitives(primitives::Options),
}

#[tokio::main]
async fn main() -> Result<()> {
    let cli = Cli::parse();
    ensure!(
        !cfg!(debug_assertions),
        "measurements from a debug build are not representative: add --release"
    );
    report::print_environment();
    match cli.command {
        None => compare::run_comparisons(cli.compare_options).await,
        Some(Command::Scale(options)) => scale::run_checks(options).await,
        Some(Command::Primitives(options)) => primitives::run_workloads(options).await,
    }
}
