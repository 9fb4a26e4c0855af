//! Command-line arguments and help text.

use std::{env, ffi::OsString, time::Duration};

use clap::{CommandFactory, Parser, ValueHint, error::ErrorKind, value_parser};
use clap_complete::Shell;
use leasehold::Name;

use crate::redact::{is_url_with_password, redact_url};

const EXAMPLES: &str = "\
Examples:
  export LEASEHOLD_URL=redis://locks.internal
  leasehold run deploy -- ./deploy.sh     Acquire the lock, then run the command
  leasehold status deploy                 Show the lock's holders and waiters
  leasehold list backup/ --json           List the locks with this prefix
  leasehold check                         Test the store and report unsafe settings

Store URLs:
  redis://HOST   redis+sentinel://H1,H2/PRIMARY   redis+cluster://H1,H2   redlock://H1,H2,H3
  postgres://USER@HOST/DB   mysql://USER@HOST/DB   zookeeper://H1,H2   memcached://HOST
  sqlite:locks.db (one machine only)
  Options go in the query string: ?namespace=shop&ttl=5s";

const RUN_USAGE: &str = "leasehold run [OPTIONS] <NAME> -- <COMMAND>...";

const RUN_EXAMPLES: &str = "\
Examples:
  leasehold run -w 5m deploy -- ./deploy.sh
      Wait up to five minutes for the lock
  leasehold run -n -E 0 --min-hold 30s cleanup -- ./cleanup.sh
      In the crontabs of several hosts: one runs the command, and the others exit 0
  leasehold run --once 2d report/$(date +%F) -- ./report.sh
      Skip the command if it has already succeeded on any host today
  leasehold run --limit 3 encode -- ffmpeg -i in.mov out.mp4
      Run at most three commands concurrently

The command's environment has LEASEHOLD_NAME and LEASEHOLD_TOKEN, a fencing token. If the lease is
about to expire, the command and its descendants receive SIGTERM and then SIGKILL.

Exit status: the command's, or 128 + the number of the signal that terminated it. Otherwise:
  75 busy or timed out   69 store unavailable   76 lock lost   78 bad configuration
  2 usage error   71 system error   126 command not executable   127 command not found";

/// flock across machines: run commands under distributed locks
#[derive(Parser)]
#[command(name = "leasehold", version, after_help = EXAMPLES)]
pub(crate) struct Args {
    /// URL of the lock store
    #[arg(long, global = true, env = "LEASEHOLD_URL", hide_env_values = true)]
    #[arg(display_order = 100)]
    pub(crate) url: Option<String>,

    /// Print progress messages even if stderr is not a terminal
    #[arg(short, long, global = true, display_order = 100)]
    pub(crate) verbose: bool,

    #[command(subcommand)]
    pub(crate) subcommand: Subcommand,
}

#[derive(clap::Subcommand)]
pub(crate) enum Subcommand {
    /// Run a command while holding a lock
    #[command(after_help = RUN_EXAMPLES)]
    #[command(override_usage = RUN_USAGE)]
    Run(RunArgs),
    /// Show the holders and waiters of a lock
    Status {
        /// Lock name
        #[arg(value_parser = parse_name)]
        name: Name,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// List the locks that have holders or waiters
    List {
        /// List only the names with this prefix
        prefix: Option<String>,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Force-release a lock; its holders keep running until their next renewal
    Break {
        /// Lock name
        #[arg(value_parser = parse_name)]
        name: Name,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Test the store and report its latency, guarantees and unsafe settings
    Check {
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Print a shell completion script
    Completions {
        /// Shell to generate the script for
        shell: Shell,
    },
}

#[derive(clap::Args)]
pub(crate) struct RunArgs {
    /// Fail immediately if the lock is held
    #[arg(short, long, aliases = ["nb", "nonblocking"], conflicts_with = "wait")]
    nonblock: bool,

    /// Timeout for acquiring the lock: 30 (seconds), 500ms, 5m
    #[arg(short, long, alias = "timeout", value_name = "DURATION", value_parser = parse_duration)]
    wait: Option<Duration>,

    /// Acquire a shared lock
    #[arg(short, long, group = "mode")]
    pub(crate) shared: bool,

    /// Acquire an exclusive lock (the default)
    #[arg(short = 'x', short_alias = 'e', long, group = "mode")]
    exclusive: bool,

    /// Acquire one permit of a semaphore with N permits
    #[arg(long, value_name = "N", group = "mode", value_parser = value_parser!(u32).range(1..))]
    pub(crate) limit: Option<u32>,

    /// Exit with CODE instead of 75 if the lock is held; 0 also suppresses the message
    #[arg(short = 'E', long, value_name = "CODE")]
    pub(crate) conflict_exit_code: Option<u8>,

    /// Keep the lock for at least DURATION after acquiring it, even if the command exits sooner
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub(crate) min_hold: Option<Duration>,

    /// Terminate the command and release the lock within DURATION of acquiring it
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub(crate) max_hold: Option<Duration>,

    /// Skip the command if it exited 0 under this lock name within the last DURATION
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    #[arg(conflicts_with_all = ["shared", "limit"])]
    pub(crate) once: Option<Duration>,

    /// Description of the claim, shown by status and list and in waiters' messages
    #[arg(long, value_name = "TEXT")]
    pub(crate) label: Option<String>,

    /// Lock name: 1 to 1024 bytes of UTF-8
    #[arg(value_parser = parse_name)]
    pub(crate) name: Name,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub(crate) command: Vec<OsString>,
}

#[derive(clap::Args, Clone, Copy)]
pub(crate) struct OutputFormat {
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

impl Args {
    /// Parses the command line, or prints the help text or a usage error and exits.
    pub(crate) fn parse_or_exit() -> Self {
        let args = Self::try_parse().unwrap_or_else(|_| Self::build_redacted_error().exit());
        if let Subcommand::Run(run_args) = &args.subcommand
            && run_args.is_name_missing()
        {
            let message = "the lock <NAME> is missing before '--'";
            Self::command()
                .override_usage(RUN_USAGE)
                .error(ErrorKind::MissingRequiredArgument, message)
                .exit()
        }
        // A lock name is stored and printed by `list`, which would expose the password.
        if let Some(name) = args.subcommand.lock_name()
            && is_url_with_password(name)
        {
            let message = "the lock <NAME> is a URL with a password: pass the store URL with --url";
            Self::command()
                .error(ErrorKind::ValueValidation, message)
                .exit()
        }
        args
    }

    /// Parses the command line again with URLs redacted, and returns the error. A clap error quotes
    /// the invalid argument, which may be a misplaced URL with a password.
    fn build_redacted_error() -> clap::Error {
        let redacted_result = Self::try_parse_from(env::args_os().map(redact_url));
        redacted_result.err().unwrap_or_else(|| {
            let message = "an argument that resembles a URL is not valid in its position";
            Self::command().error(ErrorKind::ValueValidation, message)
        })
    }
}

impl Subcommand {
    fn lock_name(&self) -> Option<&Name> {
        match self {
            Self::Run(RunArgs { name, .. })
            | Self::Status { name, .. }
            | Self::Break { name, .. } => Some(name),
            _ => None,
        }
    }
}

impl RunArgs {
    /// Returns the timeout set by `-w` or `-n`. A zero timeout allows one attempt.
    pub(crate) fn wait_timeout(&self) -> Option<Duration> {
        self.nonblock.then_some(Duration::ZERO).or(self.wait)
    }

    /// Returns true if the first word of the command was parsed as the lock name. Without this
    /// check, `run $UNSET -- nice ./job` would acquire the lock `nice`. A name may follow `--` only
    /// if it starts with `-`.
    fn is_name_missing(&self) -> bool {
        let preceding_argument = env::args_os().nth_back(self.command.len() + 1);
        preceding_argument.is_some_and(|argument| argument == "--") && !self.name.starts_with('-')
    }
}

fn parse_name(text: &str) -> Result<Name, String> {
    Name::new(text).map_err(|error| error.message().to_owned())
}

fn parse_duration(text: &str) -> Result<Duration, String> {
    leasehold::parse_duration(text).map_err(|error| error.message().to_owned())
}
