//! A shared resource that holders in several processes update.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use leasehold_core::Token;

/// A file that stores a count and the fencing token of the last write.
pub(crate) struct FileCounter<'a> {
    pub(crate) path: &'a Path,
    /// If true, a write with a token below the stored token is rejected.
    pub(crate) is_fenced: bool,
}

impl FileCounter<'_> {
    /// The initial file contents: count 0 and token 0.
    pub(crate) const INITIAL_CONTENTS: &'static str = "0 0";

    pub(crate) fn read_state(&self) -> Result<(u32, Token)> {
        let contents = fs::read_to_string(self.path)?;
        let (count, token) = contents
            .split_once(' ')
            .context("the counter file is not in the format `COUNT TOKEN`")?;
        Ok((count.parse()?, token.parse()?))
    }

    /// Writes `count` and `token`. Returns false if the fence rejects the write.
    pub(crate) fn write_count(&self, count: u32, token: Token) -> Result<bool> {
        let is_accepted = !self.is_fenced || token >= self.read_state()?.1;
        if is_accepted {
            fs::write(self.path, format!("{count} {token}"))?;
        }
        Ok(is_accepted)
    }
}
