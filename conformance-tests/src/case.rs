//! A test case and its requirements.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use futures_util::{FutureExt, future::LocalBoxFuture};

use crate::{context::Context, skip::check_skip, store::Fault, supervise::Program};

type CaseBody = dyn Fn(Context) -> LocalBoxFuture<'static, Result<()>> + Send + Sync;

/// A named test that runs on a [`Subject`](crate::Subject). It fails if it returns an error or
/// panics.
#[derive(Clone)]
pub struct Case {
    pub(crate) name: String,
    pub(crate) need: Need,
    pub(crate) programs: Vec<Program>,
    pub(crate) timeout: Duration,
    pub(crate) body: Arc<CaseBody>,
}

/// The store that a case requires. The case is not registered for a subject that cannot provide it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// A unique namespace, on a store that other cases use concurrently.
    Namespace,
    /// A unique namespace, on a store with a URL that other processes can connect to.
    Url,
    /// A dedicated store, which the case may stop or reconfigure.
    OwnStore,
    /// A dedicated store that supports this fault.
    Fault(Fault),
}

impl Case {
    /// The timeout of a case that does not call [`with_timeout`](Self::with_timeout).
    pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(150);

    /// Creates a case that requires only a [namespace](Need::Namespace).
    pub fn new<F>(name: &str, body: impl Fn(Context) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<()>> + 'static,
    {
        Self {
            name: name.to_owned(),
            need: Need::Namespace,
            programs: Vec::new(),
            timeout: Self::DEFAULT_TIMEOUT,
            body: Arc::new(move |context| body(context).boxed_local()),
        }
    }

    /// Sets the store that the case requires.
    #[must_use]
    pub fn needs(self, need: Need) -> Self {
        Self { need, ..self }
    }

    /// Adds a `program` that must be installed in addition to the topology's programs.
    #[must_use]
    pub fn requires_program(mut self, program: Program) -> Self {
        self.programs.push(program);
        self
    }

    /// Sets the case's timeout, which excludes the startup of its store.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Returns a case that passes only if this case fails with an error containing
    /// `expected_message`.
    pub(crate) fn with_expected_failure(self, expected_message: &'static str) -> Self {
        self.map_result(move |result| match result {
            Ok(()) => bail!("expected the case to fail with {expected_message:?}, but it passed"),
            Err(error) if format!("{error:#}").contains(expected_message) => Ok(()),
            Err(error) => {
                bail!("expected an error containing {expected_message:?}, actual: {error:#}")
            }
        })
    }

    /// Returns a case that fails if its result contradicts `is_skip_expected`.
    pub(crate) fn with_skip_check(self, is_skip_expected: bool) -> Self {
        self.map_result(move |result| check_skip(result, is_skip_expected))
    }

    fn map_result(
        self,
        convert_result: impl Fn(Result<()>) -> Result<()> + Copy + Send + Sync + 'static,
    ) -> Self {
        let original_body = self.body;
        Self {
            body: Arc::new(move |context| original_body(context).map(convert_result).boxed_local()),
            ..self
        }
    }

    pub(crate) fn needs_dedicated_store(&self) -> bool {
        matches!(self.need, Need::OwnStore | Need::Fault(_))
    }
}

/// Builds a `Vec` of [`Case`]s from async functions. Each case is named `MODULE::FUNCTION`, where
/// `MODULE` is the last segment of the calling module's path.
///
/// ```
/// # use leasehold_conformance::{Context, Need, cases};
/// async fn uses_shared_store(cx: Context) -> anyhow::Result<()> { Ok(()) }
/// async fn restarts_store(cx: Context) -> anyhow::Result<()> { Ok(()) }
///
/// let cases = cases![uses_shared_store, restarts_store: Need::OwnStore];
/// ```
#[macro_export]
macro_rules! cases {
    ($($body:ident $(: $need:expr)?),* $(,)?) => {{
        let topic = module_path!().rsplit("::").next().unwrap_or_default();
        vec![$(
            $crate::Case::new(&format!("{topic}::{}", stringify!($body)), $body)$(.needs($need))?
        ),*]
    }};
}
