//! Skipped cases, and the skips that a subject declares.

use std::fmt;

use anyhow::{Result, bail};

/// The error that makes the runner report a case as ignored.
#[derive(Debug)]
pub(crate) enum Skip {
    /// The case does not apply to the topology, for the given reason.
    NotApplicable(&'static str),
    /// The backend does not implement the optional method with the given name.
    MissingMethod(&'static str),
}

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotApplicable(reason) => f.write_str(reason),
            Self::MissingMethod(method) => write!(f, "the backend does not implement `{method}`"),
        }
    }
}

impl std::error::Error for Skip {}

/// Returns true if `pattern` equals `case_name`, or is its `topic::` prefix.
pub(crate) fn matches_case(pattern: &str, case_name: &str) -> bool {
    pattern == case_name || (pattern.ends_with("::") && case_name.starts_with(pattern))
}

/// Converts a case's `result` to a failure if it contradicts `is_skip_expected`.
pub(crate) fn check_skip(result: Result<()>, is_skip_expected: bool) -> Result<()> {
    match &result {
        Ok(()) if is_skip_expected => bail!("the case is listed in expect_skips, but it passed"),
        Err(error)
            if !is_skip_expected
                && let Some(skip @ Skip::MissingMethod(_)) = error.downcast_ref() =>
        {
            bail!("{skip}, and the case is not listed in expect_skips")
        }
        _ => result,
    }
}
