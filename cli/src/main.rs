//! The `leasehold` command: flock across machines.

#[cfg(not(target_os = "linux"))]
compile_error!("the leasehold command requires Linux to find and terminate descendant processes");

mod args;
mod check;
mod failure;
mod format;
mod inspect;
mod logging;
mod output;
mod redact;
mod run;
mod runtime;
mod store;
mod terminal;

use std::process::ExitCode;

use clap::CommandFactory;

use self::{
    args::{Args, Subcommand},
    failure::Failure,
    runtime::block_on,
};

fn main() -> ExitCode {
    let args = Args::parse_or_exit();
    logging::init_subscriber(args.verbose);
    // The drivers link two providers, so rustls has no default, and `verify-ca` on SQL needs one.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    run_subcommand(args).unwrap_or_else(|failure| {
        output::print_diagnostic(&failure);
        failure.exit_code()
    })
}

fn run_subcommand(args: Args) -> Result<ExitCode, Failure> {
    // The error is deferred because `completions` does not require a URL.
    let url = store::parse_url(args.url.as_deref());
    match args.subcommand {
        Subcommand::Run(run_args) => return run::run_with_lock(url?, &run_args, args.verbose),
        Subcommand::Status { name, format } => block_on(inspect::print_status(url?, &name, format)),
        Subcommand::List { prefix, format } => {
            let prefix = prefix.unwrap_or_default();
            block_on(inspect::list_locks(url?, &prefix, format))
        }
        Subcommand::Break { name, format } => block_on(inspect::break_lock(url?, &name, format)),
        Subcommand::Check { format } => block_on(check::check_store(url?, format)),
        Subcommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "leasehold", &mut script);
            output::write_stdout(&script)
        }
    }?;
    Ok(ExitCode::SUCCESS)
}
