//! A subset of the matrix that covers every backend, every fault and both controls.

use anyhow::{Result, ensure};
use leasehold_conformance::{
    Suite, Topology,
    servers::{Memcached, MySql, Postgres, Redis, Sqlite, ZooKeeper},
    supervise::FAKETIME,
};
use serde_json::Value;

use crate::harness::{RunnerCommand, RunnerOutput, list_violation_kinds};

pub(crate) fn register_tests(suite: Suite) -> Suite {
    let redis_programs = Redis::SINGLE.programs();
    let cases = [
        ("zookeeper", "failover", ZooKeeper::ensemble().programs()),
        ("memcached", "flush", Memcached.programs()),
        ("postgres", "crash,partition", Postgres.programs()),
        ("mysql", "bad-network", MySql.programs()),
        ("sqlite", "none,holder-killed", Sqlite.programs()),
        ("sentinel", "failover", redis_programs.clone()),
        ("cluster", "failover", redis_programs.clone()),
        (
            "redlock",
            "minority-down,majority-down",
            redis_programs.clone(),
        ),
        (
            "redis",
            "server-frozen,wipe,rollback,clock-skew",
            [&redis_programs[..], &[FAKETIME]].concat(),
        ),
    ];
    let suite = cases
        .into_iter()
        .fold(suite, |suite, (backend, faults, programs)| {
            let name = format!("matrix::{backend}_violates_no_guarantee");
            suite.test(&name, &programs, move || check_guarantees(backend, faults))
        });
    suite.test(
        "matrix::controls_fail_under_faults_that_leasehold_tolerates",
        &redis_programs,
        check_controls,
    )
}

async fn run_successfully(arguments: &str) -> Result<RunnerOutput> {
    RunnerCommand::new(arguments)?
        .collect_output()
        .await?
        .expect_exit_code(0)
}

async fn check_guarantees(backend: &str, faults: &str) -> Result<()> {
    let output = run_successfully(&format!(
        "--backend {backend} --fault {faults} --duration 2s"
    ))
    .await?;
    let trials = output.read_trials()?;
    ensure!(
        trials.len() == faults.split(',').count(),
        "{}",
        output.stdout
    );
    for trial in trials {
        let injection_count = trial["strikes"].as_array().map_or(0, Vec::len);
        ensure!(
            injection_count >= 2 || trial["fault"] == "none",
            "{trial:#}"
        );
        ensure!(
            trial["outcome"] == "kept" && trial["grants"] != 0,
            "{trial:#}"
        );
    }
    Ok(())
}

async fn check_controls() -> Result<()> {
    let output = run_successfully("--backend redis,textbook --fault holder-frozen,flush").await?;
    let Ok([redis_frozen, redis_flush, textbook_frozen, textbook_flush]) =
        <[Value; 4]>::try_from(output.read_trials()?)
    else {
        anyhow::bail!("expected four trials:\n{}", output.stdout);
    };
    ensure!(
        list_violation_kinds(&textbook_flush).contains(&"overlap"),
        "{textbook_flush:#}"
    );
    ensure!(
        textbook_frozen["unfenced_updates_lost"] != 0,
        "{textbook_frozen:#}"
    );
    ensure!(redis_flush["overlaps"] == 0, "{redis_flush:#}");
    ensure!(
        redis_frozen["unfenced_updates_lost"] != 0,
        "{redis_frozen:#}"
    );
    ensure!(
        redis_frozen["stale_writes_refused"] != 0 && redis_frozen["fenced_updates_lost"] == 0,
        "{redis_frozen:#}"
    );

    let rerun_command = "leasehold-chaos --backend textbook --fault flush --seed 1";
    let html = output.read_report("report.html")?;
    ensure!(html.contains(rerun_command) && html.contains(r#"<i class="violation""#));
    ensure!(output.stdout.contains("OVERLAP"), "{}", output.stdout);
    Ok(())
}
