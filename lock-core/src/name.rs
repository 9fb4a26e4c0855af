//! Lock names.

use std::{borrow::Borrow, fmt, ops::Deref, sync::Arc};

use crate::error::{Error, Result};

/// A lock's name: 1 to 1024 bytes of any UTF-8, compared byte for byte.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<str>);

impl Name {
    /// The maximum length of a name, in bytes.
    pub const MAX_LEN: usize = 1024;

    /// Creates a name, or returns `InvalidInput` if `name` is empty or longer than
    /// [`MAX_LEN`](Self::MAX_LEN).
    pub fn new(name: &str) -> Result<Self> {
        match name.len() {
            1..=Self::MAX_LEN => Ok(Self(name.into())),
            byte_count => Err(Error::invalid_input(format_args!(
                "a lock name must be 1 to {} bytes, not {byte_count}",
                Self::MAX_LEN
            ))),
        }
    }

    /// Returns the name as a string slice.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl AsRef<str> for Name {
    fn as_ref(&self) -> &str {
        self
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        self
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Formats the name quoted and escaped, for logs and error messages.
impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
