//! Tests that run on every store.

use anyhow::{Result, ensure};
use leasehold_conformance::{Case, Context, Need, cases};

use crate::shell::Shell;

pub(crate) fn list_cases() -> Vec<Case> {
    // One case with a dedicated store limits how many servers start concurrently. Starting all of
    // them at once starves ZooKeeper of CPU on a small machine.
    cases![all_subcommands_work: Need::OwnStore]
}

async fn all_subcommands_work(cx: Context) -> Result<()> {
    verify_mutual_exclusion(&cx).await?;
    verify_admin_subcommands(&cx).await
}

async fn verify_mutual_exclusion(cx: &Context) -> Result<()> {
    let shell = Shell::new(cx)?;
    let increment =
        "n=$(cat count); sleep 0.02; echo $((n + 1)) > count; echo $LEASEHOLD_TOKEN >> tokens";
    shell.write_file("increment", increment)?;
    let parallel_script = "echo 0 > count
        for loop in 1 2 3 4; do
            for iteration in 1 2 3 4 5 6; do leasehold run counter -- sh increment; done &
        done
        wait; cat count";
    assert_eq!(shell.expect_success(parallel_script).await?, "24\n");
    let tokens = shell.wait_for_file("tokens").await?;
    let tokens: Vec<u64> = tokens.lines().map(str::parse).collect::<Result<_, _>>()?;
    ensure!(
        tokens.is_sorted_by(|previous, next| previous < next),
        "the tokens are not strictly increasing: {tokens:?}"
    );
    Ok(())
}

async fn verify_admin_subcommands(cx: &Context) -> Result<()> {
    let shell = Shell::new(cx)?;
    let report = shell.capture_json("leasehold check --json").await?;
    ensure!(
        report["lock_and_release_ms"].as_f64() > Some(0.0),
        "lock_and_release_ms is not positive: {report}"
    );
    shell
        .expect_success("leasehold run --min-hold 1h --label nightly job -- true")
        .await?;
    let status = shell.capture_json("leasehold status job --json").await?;
    assert_eq!(status["holders"][0]["label"], "nightly");
    if report["can_list"] == true {
        assert_eq!(
            shell.capture_json("leasehold list j --json").await?[0]["name"],
            "job"
        );
    } else {
        shell
            .run_script("leasehold list")
            .await?
            .expect_exit(78, "unsupported")?;
    }
    ensure!(!shell.is_lock_free("job").await?);
    ensure!(
        shell
            .expect_success("leasehold break job")
            .await?
            .contains("nightly")
    );
    ensure!(shell.is_lock_free("job").await?);
    Ok(())
}
