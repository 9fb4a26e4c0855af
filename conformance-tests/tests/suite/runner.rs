//! The runner never reports a skipped or unfinished test as passed.

use std::{env, future::pending, time::Duration};

use anyhow::Result;
use leasehold_conformance::{
    Case, Need, Store, Subject, Suite, client_url,
    servers::Existing,
    supervise::{Folder, Program},
};
use leasehold_core::{
    Backend, Memory, Settings,
    backend::{Answer, Claim, async_trait},
};
use tokio::process::Command;

use crate::support::register_tests;

const SAMPLE_ENV_VAR: &str = "LEASEHOLD_SAMPLE_SUITE";

const MISSING_PROGRAM: Program = Program {
    names: &["leasehold-no-such-server"],
    package: "example-package",
    folders: &[],
};

pub(crate) fn add_tests(suite: Suite) -> Suite {
    register_tests!(
        suite,
        missing_server_is_ignored_unless_required,
        server_path_is_searched_for_programs,
        case_that_hangs_or_panics_fails,
        existing_server_runs_no_destructive_case,
        suite_settings_replace_those_of_an_existing_url,
        missing_method_is_ignored_without_expect_skips,
        unlisted_skip_fails,
        listed_skip_is_ignored,
        listed_case_that_passes_fails,
        skip_pattern_that_matches_no_case_fails,
        inapplicable_case_needs_no_skip_pattern,
    )
}

/// The memory backend without its optional methods.
#[derive(Clone, Default)]
struct MinimalBackend(Memory);

#[async_trait]
impl Backend for MinimalBackend {
    async fn acquire(&self, claim: &Claim) -> leasehold_core::Result<Answer> {
        self.0.acquire(claim).await
    }

    async fn renew(&self, claim: &Claim) -> leasehold_core::Result<Answer> {
        self.0.renew(claim).await
    }

    async fn release(&self, claim: &Claim, linger: Duration) -> leasehold_core::Result<bool> {
        self.0.release(claim, linger).await
    }
}

const INSPECT_CASE: &str = "election::watch_reports_each_leader_change";
const LIST_CASE: &str = "operating::list_paginates_over_all_matching_locks";

/// Builds the suite that the tests below run in a child process, if this is that process.
pub(crate) fn build_sample_suite_if_requested() -> Option<Suite> {
    env::var_os(SAMPLE_ENV_VAR)?;
    let cases = [
        Case::new("needs_a_server", |_| async { Ok(()) }).requires_program(MISSING_PROGRAM),
        Case::new("failing::hangs", |_| pending()).with_timeout(Duration::from_millis(10)),
        Case::new("failing::panics", |_| async { panic!("intentional panic") }),
    ];
    let connect = |_| async { Ok(Memory::new()) };
    let dedicated_store_case =
        Case::new("needs_dedicated_store", |_| pending()).needs(Need::OwnStore);
    let existing_subject = Subject::served(Existing::new("memory://"), connect)
        .expect_skips(&[])
        .with([dedicated_store_case]);
    let build_minimal_subject = |name| Subject::in_process(name, MinimalBackend::default);
    Some(
        Suite::new().subjects([
            Subject::in_process("sample", Memory::new).only(cases),
            existing_subject,
            build_minimal_subject("undeclared"),
            build_minimal_subject("unlisted").expect_skips(&[]),
            build_minimal_subject("allowed").expect_skips(&[INSPECT_CASE, "operating::"]),
            Subject::in_process("complete", Memory::new)
                .expect_skips(&[INSPECT_CASE, "no_such_topic::"]),
        ]),
    )
}

/// Runs the sample suite with `argument` and `env_vars`. Returns true if it succeeded, and its
/// stdout.
async fn run_sample_suite(argument: &str, env_vars: &[(&str, &str)]) -> Result<(bool, String)> {
    let mut command = Command::new(env::current_exe()?);
    command
        .arg(argument)
        .env(SAMPLE_ENV_VAR, "1")
        .env_remove("LEASEHOLD_REQUIRE_SERVERS");
    let output = command.envs(env_vars.iter().copied()).output().await?;
    Ok((output.status.success(), String::from_utf8(output.stdout)?))
}

async fn missing_server_is_ignored_unless_required() -> Result<()> {
    let (is_success, output) = run_sample_suite("needs_a_server", &[]).await?;
    assert!(
        is_success && output.contains("0 passed; 0 failed; 1 ignored"),
        "{output}"
    );
    assert!(output.contains("install example-package"), "{output}");
    let (is_success, output) =
        run_sample_suite("needs_a_server", &[("LEASEHOLD_REQUIRE_SERVERS", "1")]).await?;
    assert!(
        !is_success && output.contains("install example-package"),
        "{output}"
    );
    Ok(())
}

async fn server_path_is_searched_for_programs() -> Result<()> {
    let directory = Folder::new()?;
    directory.write(MISSING_PROGRAM.names[0], "")?;
    let path = directory.path().to_string_lossy();
    let (is_success, output) =
        run_sample_suite("needs_a_server", &[("LEASEHOLD_SERVER_PATH", &path)]).await?;
    assert!(is_success && output.contains("1 passed"), "{output}");
    Ok(())
}

async fn case_that_hangs_or_panics_fails() -> Result<()> {
    let (is_success, output) = run_sample_suite("failing::", &[]).await?;
    assert!(
        !is_success && output.contains("0 passed; 2 failed"),
        "{output}"
    );
    assert!(
        output.contains("timed out after 10ms") && output.contains("intentional panic"),
        "{output}"
    );
    Ok(())
}

async fn existing_server_runs_no_destructive_case() -> Result<()> {
    let (_, test_list) = run_sample_suite("--list", &[]).await?;
    assert!(test_list.contains("existing::processes::"), "{test_list}");
    assert!(
        !test_list.contains("outages::") && !test_list.contains("needs_dedicated_store"),
        "{test_list}"
    );
    Ok(())
}

/// Runs the one sample test that matches `filter`, and checks its result counts and its message.
async fn check_sample_result(
    filter: &str,
    expected_counts: &str,
    expected_message: &str,
) -> Result<()> {
    let (_, output) = run_sample_suite(filter, &[]).await?;
    assert!(
        output.contains(expected_counts) && output.contains(expected_message),
        "{output}"
    );
    Ok(())
}

const ONE_IGNORED: &str = " 0 passed; 0 failed; 1 ignored";
const ONE_FAILED: &str = " 0 passed; 1 failed; 0 ignored";

async fn missing_method_is_ignored_without_expect_skips() -> Result<()> {
    let filter = format!("undeclared::{INSPECT_CASE}");
    check_sample_result(&filter, ONE_IGNORED, "does not implement `inspect`").await
}

async fn unlisted_skip_fails() -> Result<()> {
    for (case_name, method) in [(INSPECT_CASE, "inspect"), (LIST_CASE, "list")] {
        let expected_message = format!("`{method}`, and the case is not listed in expect_skips");
        check_sample_result(
            &format!("unlisted::{case_name}"),
            ONE_FAILED,
            &expected_message,
        )
        .await?;
    }
    Ok(())
}

/// `INSPECT_CASE` is listed by name, and `LIST_CASE` by its topic prefix.
async fn listed_skip_is_ignored() -> Result<()> {
    for case_name in [INSPECT_CASE, LIST_CASE] {
        check_sample_result(
            &format!("allowed::{case_name}"),
            ONE_IGNORED,
            "does not implement",
        )
        .await?;
    }
    Ok(())
}

async fn listed_case_that_passes_fails() -> Result<()> {
    let filter = format!("complete::{INSPECT_CASE}");
    check_sample_result(&filter, ONE_FAILED, "listed in expect_skips, but it passed").await
}

async fn skip_pattern_that_matches_no_case_fails() -> Result<()> {
    check_sample_result(
        "complete::no_such_topic::",
        ONE_FAILED,
        "pattern matches no case",
    )
    .await
}

async fn inapplicable_case_needs_no_skip_pattern() -> Result<()> {
    let filter = "existing::growth::connection_count_is_independent_of_waiters";
    check_sample_result(filter, ONE_IGNORED, "the store has no endpoints").await
}

async fn suite_settings_replace_those_of_an_existing_url() -> Result<()> {
    let store = Existing::new(" acme://host/db?Namespace=live&sslmode=require&ttl=1h ");
    assert_eq!(
        client_url(&store, &store.endpoints(), &Settings::default()),
        "acme://host/db?sslmode=require&namespace=leasehold&ttl=10000ms&grace=10000ms"
    );
    Ok(())
}
