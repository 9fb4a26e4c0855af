//! The open file limit.

use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit, setrlimit};

/// Raises the soft open file limit to the hard limit, for this process and the servers that it
/// starts afterwards. The usual 1024 is too low for many clients with a fault proxy per endpoint.
pub fn raise_open_file_limit() -> Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).context("cannot raise the open file limit (RLIMIT_NOFILE)")
}
