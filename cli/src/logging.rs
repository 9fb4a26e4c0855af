//! Prints the library's log events to stderr.

use std::fmt::{self, Write as _};

use tracing::{Event, Level, Subscriber, field::Field};
use tracing_subscriber::{Layer, filter::Targets, layer::Context, prelude::*};

use crate::output;

/// Installs a global subscriber for the library's warnings and, if `verbose`, its info events.
/// Driver events are filtered out because they may contain passwords.
pub(crate) fn init_subscriber(verbose: bool) {
    let level = if verbose { Level::INFO } else { Level::WARN };
    let filter = Targets::new().with_target("leasehold", level);
    tracing_subscriber::registry()
        .with(StderrLayer)
        .with(filter)
        .init();
}

struct StderrLayer;

impl<S: Subscriber> Layer<S> for StderrLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, "{value:?}"),
                name => write!(line, "; {name}: {value:?}"),
            };
        });
        output::print_diagnostic(line);
    }
}
