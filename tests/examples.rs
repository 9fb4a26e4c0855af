//! Runs each example and checks its output, with the default store and with each store's URL.

use std::{collections::HashMap, env, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, ensure};
use escargot::{CargoBuild, format::Message};
use futures_util::future::try_join_all;
use leasehold::Settings;
use leasehold_conformance::{Suite, TTL, Topology, client_url, servers};
use tokio::process::Command;

/// Each example's name and the lines that it must print. The last of them must end its output.
const EXPECTED_OUTPUTS: [(&str, &[&str]); 5] = [
    ("flash_sale", &["sold 10 of 10"]),
    ("fenced_sale", &["  sold 200 of 100", "  sold 100 of 100"]),
    ("transfers", &["the total is 500 of 500"]),
    ("workers", &["60 of 60 rows were handled exactly once"]),
    ("standby", &["the standby took over with a higher token"]),
];

fn main() -> Result<ExitCode> {
    // The build runs before the suite, so that it does not count toward a test's time limit.
    let examples: &Examples = Box::leak(Box::new(Examples::build()?));
    let mut suite = Suite::new()
        .test("default::examples_print_expected_output", &[], move || {
            verify_outputs(examples, None)
        })
        .test("default::flash_sale_oversells_without_lock", &[], || {
            verify_oversell(examples)
        });
    let topology_factories: [fn() -> Box<dyn Topology>; _] = [
        || Box::new(servers::Redis::SINGLE),
        || Box::new(servers::Redis::REDLOCK),
        || Box::new(servers::RedisFailover::SENTINEL),
        || Box::new(servers::RedisFailover::CLUSTER),
        || Box::new(servers::Postgres),
        || Box::new(servers::MySql),
        || Box::new(servers::Memcached),
        || Box::new(servers::ZooKeeper::single()),
    ];
    for create_topology in topology_factories {
        let topology = create_topology();
        let test_name = format!("{}::examples_print_expected_output", topology.name());
        suite = suite.test(&test_name, &topology.programs(), move || {
            verify_outputs_on_store(examples, create_topology())
        });
    }
    Ok(suite.run())
}

async fn verify_outputs_on_store(examples: &Examples, topology: Box<dyn Topology>) -> Result<()> {
    let store = topology.start().await?;
    let mut settings = Settings::default();
    (settings.ttl, settings.grace) = (TTL, TTL);
    let url = client_url(&*store, &store.endpoints(), &settings);
    verify_outputs(examples, Some(&url)).await
}

async fn verify_outputs(examples: &Examples, url: Option<&str>) -> Result<()> {
    let verify_output = async |(name, expected_lines): (&str, &[&str])| {
        let output = examples.run_example(name, &[], url).await?;
        let has_expected_lines = expected_lines
            .iter()
            .all(|expected| output.lines().any(|actual| actual == *expected));
        ensure!(
            has_expected_lines && output.lines().last() == expected_lines.last().copied(),
            "expected {name} to print {expected_lines:?}, but its output is:\n{output}"
        );
        ensure!(
            !output.contains("the minimum balance was -"),
            "an account was overdrawn:\n{output}"
        );
        Ok(())
    };
    try_join_all(EXPECTED_OUTPUTS.map(verify_output)).await?;
    Ok(())
}

async fn verify_oversell(examples: &Examples) -> Result<()> {
    let output = examples
        .run_example("flash_sale", &["--no-lock"], None)
        .await?;
    let sold_count: u32 = output
        .lines()
        .last()
        .and_then(|line| line.strip_prefix("sold ")?.strip_suffix(" of 10"))
        .with_context(|| format!("the last line is not \"sold N of 10\":\n{output}"))?
        .parse()?;
    ensure!(
        sold_count > 10,
        "expected more than 10 sales, but the output is:\n{output}"
    );
    Ok(())
}

/// The executables of the examples, by name.
struct Examples {
    executables: HashMap<String, PathBuf>,
}

impl Examples {
    /// Builds the examples and reads their paths from Cargo's JSON messages, because Cargo sets
    /// `CARGO_BIN_EXE_*` only for binaries.
    ///
    /// The features and profile match those of `cargo test --workspace`, with or without
    /// `--all-features`. That command has already built the examples, so nothing is recompiled.
    fn build() -> Result<Self> {
        let mut build = CargoBuild::new()
            .manifest_path(env!("CARGO_MANIFEST_PATH"))
            .args(["--workspace", "--quiet"])
            .current_release();
        for (name, _) in EXPECTED_OUTPUTS {
            build = build.example(name);
        }
        if cfg!(all(feature = "blocking", feature = "metrics")) {
            build = build.all_features();
        }
        // Cargo sets these variables for this test. Build scripts such as ring's track them with
        // `rerun-if-env-changed`, so inheriting them would invalidate the build cache.
        for (name, _) in env::vars_os() {
            if let Some(name) = name.to_str()
                && (name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
            {
                build = build.env_remove(name);
            }
        }
        let mut executables = HashMap::new();
        for message in build.exec()? {
            if let Message::CompilerArtifact(artifact) = message?.decode()?
                && let Some(path) = artifact.executable
            {
                executables.insert(artifact.target.name.into_owned(), path.into_owned());
            }
        }
        Ok(Self { executables })
    }

    /// Runs the example `name` with `url` as `LEASEHOLD_URL`, and returns its stdout.
    async fn run_example(
        &self,
        name: &str,
        arguments: &[&str],
        url: Option<&str>,
    ) -> Result<String> {
        let path = self
            .executables
            .get(name)
            .with_context(|| format!("Cargo reported no executable for the example {name}"))?;
        let output = Command::new(path)
            .args(arguments)
            .env_remove("LEASEHOLD_URL")
            .envs(url.map(|url| ("LEASEHOLD_URL", url)))
            .kill_on_drop(true)
            .output()
            .await
            .with_context(|| format!("failed to run {}", path.display()))?;
        ensure!(
            output.status.success(),
            "{name} failed with {}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8(output.stdout)?)
    }
}
