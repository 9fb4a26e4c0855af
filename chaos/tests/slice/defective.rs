//! Uses the runner as a library, with deliberately defective backends and stores that it must
//! detect.

use std::{env, net::SocketAddr, process::ExitCode, time::Duration};

use anyhow::ensure;
use leasehold::{
    Backend, Error, Namespace, Result,
    backend::{Answer, Claim, Standing, async_trait},
    redis::RedisBackend,
};
use leasehold_chaos::{Chaos, Subject};
use leasehold_conformance::{Fault, Store, Suite, Topology, servers::Redis};

use crate::harness::{RunnerCommand, RunnerOutput, list_violation_kinds};

/// If this environment variable is set, the test binary calls `run_comparison` instead of the
/// tests.
pub(crate) const RUNNER_MODE_VARIABLE: &str = "LEASEHOLD_CHAOS_TEST_RUNNER";
/// An error message with HTML and a terminal escape sequence, which the reports must escape.
const UNSAFE_MESSAGE: &str = "<script>alert(1)</script>\x1b[2J";

pub(crate) fn run_comparison() -> ExitCode {
    let build_subject = |name, defect| {
        let connect = move |url| async move {
            let inner = RedisBackend::connect(url).await?;
            Ok(DefectiveBackend { inner, defect })
        };
        Subject::new(Redis::SINGLE, connect).named(name)
    };
    Chaos::new()
        .subject(build_subject("always-grants", Defect::AlwaysGrants))
        .subject(build_subject("never-expires", Defect::NeverExpires))
        .subject(build_subject("<b>always-fails</b>", Defect::AlwaysFails).alias("always-fails"))
        .subject(Subject::new(NoOpFaultTopology, RedisBackend::connect))
        .run()
}

pub(crate) fn register_tests(suite: Suite) -> Suite {
    let redis_programs = &Redis::SINGLE.programs();
    suite
        .test(
            "defective::concurrent_exclusive_holders_are_detected",
            redis_programs,
            || async {
                let output = spawn_comparison("-b always-grants -f none -d 2s", 1).await?;
                expect_violations(&output, &["overlap", "token-order", "fenced-loss"])
            },
        )
        .test(
            "defective::non_expiring_lease_is_detected",
            redis_programs,
            || async {
                let output =
                    spawn_comparison("-b never-expires -f holder-killed --patience 5s", 1).await?;
                expect_violations(&output, &["no-progress", "orphan"])
            },
        )
        .test(
            "defective::failing_acquire_is_detected_and_its_error_is_escaped",
            redis_programs,
            || async {
                let output = spawn_comparison("-b always-fails -f none --patience 4s", 1).await?;
                let html = output.read_report("report.html")?;
                ensure!(html.contains("alert(1)") && !html.contains("<script"));
                ensure!(html.contains("always-fails") && !html.contains("<b>always-fails"));
                ensure!(output.stdout.contains("alert(1)") && !output.stdout.contains('\x1b'));
                expect_violations(&output, &["no-progress", "wrong-error"])
            },
        )
        .test(
            "defective::fault_without_effect_is_inconclusive",
            redis_programs,
            || async {
                let output =
                    spawn_comparison("-b no-op-faults -f server-frozen,crash,flush", 3).await?;
                let unobserved_count = output.stdout.matches("fault not observed").count();
                ensure!(unobserved_count == 3, "{}", output.stdout);
                Ok(())
            },
        )
}

/// Runs `run_comparison` in a child process, and waits for it to exit with `exit_code`.
async fn spawn_comparison(arguments: &str, exit_code: i32) -> anyhow::Result<RunnerOutput> {
    let mut runner = RunnerCommand::from_program(env::current_exe()?, arguments)?;
    runner.command.env(RUNNER_MODE_VARIABLE, "1");
    runner.collect_output().await?.expect_exit_code(exit_code)
}

fn expect_violations(output: &RunnerOutput, expected_kinds: &[&str]) -> anyhow::Result<()> {
    let trials = output.read_trials()?;
    let actual_kinds = list_violation_kinds(&trials[0]);
    ensure!(
        expected_kinds
            .iter()
            .all(|kind| actual_kinds.contains(kind)),
        "{}",
        output.stdout
    );
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Defect {
    /// Every claim is granted, with the same ticket.
    AlwaysGrants,
    /// Every lease is extended to 24 hours.
    NeverExpires,
    /// Every `acquire` returns an error.
    AlwaysFails,
}

struct DefectiveBackend {
    inner: RedisBackend,
    defect: Defect,
}

#[async_trait]
impl Backend for DefectiveBackend {
    async fn acquire(&self, claim: &Claim) -> Result<Answer> {
        match self.defect {
            Defect::AlwaysGrants => Ok(Standing::Held { ticket: 1 }.into()),
            Defect::NeverExpires => self.inner.acquire(&extend_lease(claim)).await,
            Defect::AlwaysFails => Err(Error::config(UNSAFE_MESSAGE)),
        }
    }

    async fn renew(&self, claim: &Claim) -> Result<Answer> {
        match self.defect {
            Defect::NeverExpires => self.inner.renew(&extend_lease(claim)).await,
            _ => self.acquire(claim).await,
        }
    }

    async fn release(&self, claim: &Claim, linger: Duration) -> Result<bool> {
        self.inner.release(claim, linger).await
    }
}

fn extend_lease(claim: &Claim) -> Claim {
    let mut claim = claim.clone();
    claim.lease = Duration::from_hours(24);
    claim
}

/// A Redis topology whose `inject` and `recover` succeed without any effect.
struct NoOpFaultTopology;

struct NoOpFaultStore(Box<dyn Store>);

#[async_trait]
impl Topology for NoOpFaultTopology {
    fn name(&self) -> String {
        "no-op-faults".to_owned()
    }

    fn faults(&self) -> Vec<Fault> {
        Redis::SINGLE.faults()
    }

    async fn start(&self) -> anyhow::Result<Box<dyn Store>> {
        Ok(Box::new(NoOpFaultStore(Redis::SINGLE.start().await?)))
    }
}

#[async_trait]
impl Store for NoOpFaultStore {
    fn endpoints(&self) -> Vec<SocketAddr> {
        self.0.endpoints()
    }

    fn url(&self, endpoints: &[SocketAddr]) -> String {
        self.0.url(endpoints)
    }

    async fn stored(&self, namespace: &Namespace) -> anyhow::Result<Option<usize>> {
        self.0.stored(namespace).await
    }

    async fn inject(&self, _fault: Fault) -> anyhow::Result<()> {
        Ok(())
    }

    async fn recover(&self, _fault: Fault) -> anyhow::Result<()> {
        Ok(())
    }
}
