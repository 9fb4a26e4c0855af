//! The label that identifies the process that created a claim.

use std::{
    fmt,
    sync::{Arc, LazyLock},
};

use crate::{
    error::{Error, Result},
    fork::ForkDetector,
};

/// The process id and host name of a claim's client, plus optional caller-supplied text.
///
/// A backend persists [`stored`](Self::stored) as opaque UTF-8, which may contain any character.
#[derive(Clone, PartialEq, Eq)]
// `None` represents the current process with empty text. That is the common case, and it avoids
// contention on a shared reference count.
pub struct Label(Option<Arc<str>>);

/// The prefix of the process that first used a label, which a forked child inherits.
static CACHED_PREFIX: LazyLock<(String, ForkDetector)> =
    LazyLock::new(|| (build_process_prefix(), ForkDetector::default()));

fn build_process_prefix() -> String {
    let host = gethostname::gethostname()
        .to_string_lossy()
        .replace(' ', "_");
    format!("{}@{host} ", std::process::id())
}

impl Label {
    /// The maximum length of a label's text, in bytes.
    pub const MAX_LEN: usize = 1024;

    /// Returns the label of the current process with empty text.
    pub fn this_process() -> Self {
        Self(
            CACHED_PREFIX
                .1
                .is_forked()
                .then(|| build_process_prefix().into()),
        )
    }

    /// Returns the label of the current process with `text`, or `InvalidInput` if `text` is longer
    /// than [`MAX_LEN`](Self::MAX_LEN).
    pub fn new(text: &str) -> Result<Self> {
        if text.len() > Self::MAX_LEN {
            return Err(Error::invalid_input(format_args!(
                "a label must be at most {} bytes, not {}",
                Self::MAX_LEN,
                text.len()
            )));
        }
        Ok(Self::from_stored(
            &[Self::this_process().stored(), text].concat(),
        ))
    }

    /// Parses the output of [`stored`](Self::stored). Any other string, such as the value of another
    /// library's lock, becomes the text of a label without a process id or host.
    pub fn from_stored(stored: &str) -> Self {
        Self((stored != CACHED_PREFIX.0).then(|| stored.into()))
    }

    /// Returns the serialized form: `PID@HOST TEXT`.
    pub fn stored(&self) -> &str {
        self.0.as_deref().unwrap_or(&CACHED_PREFIX.0)
    }

    /// Returns the caller-supplied text, which may be empty.
    pub fn text(&self) -> &str {
        self.split_fields()
            .map_or(self.stored(), |(_, _, text)| text)
    }

    /// Returns the client's host name.
    pub fn host(&self) -> Option<&str> {
        self.split_fields().map(|(_, host, _)| host)
    }

    /// Returns the client's process id.
    pub fn pid(&self) -> Option<u32> {
        self.split_fields().map(|(pid, _, _)| pid)
    }

    fn split_fields(&self) -> Option<(u32, &str, &str)> {
        let (process, text) = self.stored().split_once(' ')?;
        let (pid, host) = process.split_once('@')?;
        Some((pid.parse().ok()?, host, text))
    }
}

impl fmt::Debug for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Label").field(&self.stored()).finish()
    }
}
