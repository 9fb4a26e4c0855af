//! End-to-end tests of the runner binary: a subset of the matrix, defect detection and the
//! command line.

mod command_line;
mod defective;
mod harness;
mod matrix;

use std::{env, process::ExitCode};

use leasehold_conformance::Suite;

fn main() -> ExitCode {
    if env::var_os(defective::RUNNER_MODE_VARIABLE).is_some() {
        return defective::run_comparison();
    }
    let suite = matrix::register_tests(Suite::new());
    let suite = defective::register_tests(suite);
    command_line::register_tests(suite).run()
}
