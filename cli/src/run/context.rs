//! The wrapper's state, used both while it waits for the lock and while the command runs.

use nix::sys::signal::Signal;

use super::{
    exit::{ExitAction, ExitStatus},
    ipc::{Channel, WatchdogEvent, WatchdogRequest},
    process_tree::Subreaper,
    signals::{SignalListener, SignalTarget},
};
use crate::{args::RunArgs, terminal::Terminal};

pub(super) struct WrapperContext<'a> {
    pub(super) args: &'a RunArgs,
    pub(super) terminal: Option<&'a Terminal>,
    /// True if stderr is a terminal or `--verbose` is set.
    pub(super) show_progress: bool,
    pub(super) signals: SignalListener,
    pub(super) channel: Channel<WatchdogRequest, WatchdogEvent>,
    pub(super) subreaper: Subreaper,
}

impl WrapperContext<'_> {
    pub(super) fn is_in_foreground(&self) -> bool {
        self.terminal
            .is_some_and(Terminal::is_wrapper_in_foreground)
    }

    /// Returns the exit action of a wrapper that terminates because of `signal`.
    pub(super) fn choose_exit_action(&self, signal: Signal) -> ExitAction {
        if signal == Signal::SIGINT && self.is_in_foreground() {
            ExitAction::RaiseSigint(SignalTarget::Process)
        } else {
            ExitAction::Exit(ExitStatus::from_signal(signal))
        }
    }
}
