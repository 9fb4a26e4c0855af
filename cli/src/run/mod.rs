//! The `run` subcommand: runs a command while holding a lock.
//!
//! It uses three processes, each in its own process group:
//!
//! - The [wrapper] is the process that the caller started. It acquires and renews the [lock], and
//!   its [supervisor] relays signals and job control between the shell and the command.
//! - The [watchdog] is the wrapper's child. It terminates the command before the lease expires,
//!   which a killed or stopped wrapper cannot do.
//! - The command is the watchdog's child.

mod context;
mod exit;
mod ipc;
mod lock;
mod process_tree;
mod progress;
mod signals;
mod supervisor;
mod wait_timeout;
mod watchdog;
mod wrapper;

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
};

use leasehold::backend::StoreUrl;
use nix::sys::signal::Signal;

use self::{
    context::WrapperContext,
    exit::{ExitAction, ExitStatus},
    ipc::Channel,
    process_tree::Subreaper,
    signals::SignalListener,
    watchdog::ForkRole,
};
use crate::{
    args::RunArgs,
    failure::{Failure, FailureKind},
    runtime::block_on,
    terminal::Terminal,
};

/// Forks the watchdog and runs the command. This function returns in both the wrapper and the
/// watchdog.
pub(crate) fn run_with_lock(
    url: StoreUrl,
    args: &RunArgs,
    verbose: bool,
) -> Result<ExitCode, Failure> {
    let terminal = Terminal::open();
    let terminal = terminal.as_ref();
    let subreaper = Subreaper::enable()?;
    let (role, socket) = watchdog::fork_watchdog()?;
    let ForkRole::Wrapper { watchdog_pid } = role else {
        block_on(watchdog::run_watchdog(args, terminal, socket))?;
        return Ok(ExitCode::SUCCESS);
    };
    signals::block_sigcont()?;
    let result = block_on(async {
        let context = WrapperContext {
            args,
            terminal,
            show_progress: verbose || io::stderr().is_terminal(),
            signals: SignalListener::new()?,
            channel: Channel::new(socket)?,
            subreaper,
        };
        wrapper::run_wrapper(context, url).await
    });
    watchdog::reap_watchdog(watchdog_pid);
    match result {
        Ok(ExitAction::Exit(status)) => Ok(status.to_code().into()),
        Ok(ExitAction::RaiseSigint(target)) => {
            signals::raise_with_default_action(Signal::SIGINT, target)?;
            Ok(ExitStatus::from_signal(Signal::SIGINT).to_code().into())
        }
        Err(failure) if failure.kind() == FailureKind::Busy => match args.conflict_exit_code {
            Some(0) if !verbose => Ok(ExitCode::SUCCESS),
            Some(exit_code) => Err(failure.with_exit_code(exit_code)),
            None => Err(failure),
        },
        Err(failure) => Err(failure),
    }
}
