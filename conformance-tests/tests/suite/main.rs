//! Runs the conformance suite on the memory backend, and tests the suite's own infrastructure.

mod defects;
mod proxy;
mod runner;
mod supervise;
mod support;

use std::process::ExitCode;

use leasehold_conformance::{Subject, Suite};
use leasehold_core::Memory;

fn main() -> anyhow::Result<ExitCode> {
    supervise::run_child_process_if_requested()?;
    if let Some(sample_suite) = runner::build_sample_suite_if_requested() {
        return Ok(sample_suite.run());
    }
    let suite = Suite::new()
        .subject(Subject::in_process("memory", Memory::new).expect_skips(&[]))
        .subjects(defects::build_subjects());
    let suite = proxy::add_tests(suite);
    let suite = supervise::add_tests(suite);
    Ok(runner::add_tests(suite).run())
}
