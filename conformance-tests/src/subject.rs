//! A backend on one topology, with the cases to run on it.

use std::sync::Arc;

use anyhow::bail;
use futures_util::FutureExt;
use leasehold_core::{Backend, backend::StoreUrl};

use crate::{
    case::{Case, Need},
    context::{BackendFactory, Connector},
    skip::matches_case,
    store::Topology,
};

/// The backend under test, with its store and its cases.
pub struct Subject {
    pub(crate) name: String,
    pub(crate) source: StoreSource,
    cases: Vec<Case>,
    /// The patterns passed to `expect_skips`, or `None` if it was not called.
    expected_skips: Option<Vec<String>>,
}

#[derive(Clone)]
pub(crate) enum StoreSource {
    Served(Arc<dyn Topology>, Connector),
    /// Creates an empty store, and returns the factory for its backends.
    InProcess(Arc<dyn Fn() -> BackendFactory + Send + Sync>),
}

impl Subject {
    /// Creates a subject that runs all standard cases on `topology`. `connect` creates a backend
    /// from a store URL.
    pub fn served<B, F>(
        topology: impl Topology,
        connect: impl Fn(StoreUrl) -> F + Send + Sync + 'static,
    ) -> Self
    where
        B: Backend,
        F: Future<Output = leasehold_core::Result<B>> + Send + 'static,
    {
        let connect: Connector = Arc::new(move |url| {
            let connect_future = connect(url);
            async { Ok(Arc::new(connect_future.await?) as Arc<dyn Backend>) }.boxed()
        });
        Self::new(
            topology.name(),
            StoreSource::Served(Arc::new(topology), connect),
        )
    }

    /// Creates a subject that runs all standard cases on a backend with no server. `create_store`
    /// creates an empty store for each case, and each client receives a clone of it.
    pub fn in_process<B: Backend + Clone>(
        name: &str,
        create_store: impl Fn() -> B + Send + Sync + 'static,
    ) -> Self {
        let create_factory = move || -> BackendFactory {
            let store = create_store();
            Arc::new(move || Arc::new(store.clone()))
        };
        Self::new(
            name.to_owned(),
            StoreSource::InProcess(Arc::new(create_factory)),
        )
    }

    fn new(name: String, source: StoreSource) -> Self {
        Self {
            name,
            source,
            cases: crate::cases::list_all_cases(),
            expected_skips: None,
        }
    }

    /// Adds backend-specific `cases`.
    #[must_use]
    pub fn with(mut self, cases: impl IntoIterator<Item = Case>) -> Self {
        self.cases.extend(cases);
        self
    }

    /// Replaces all cases with `cases`, for a server that is configured to test one feature.
    #[must_use]
    pub fn only(mut self, cases: impl IntoIterator<Item = Case>) -> Self {
        self.cases.clear();
        self.with(cases)
    }

    /// Runs only the cases in `expected_failures`, for an intentionally defective backend. Each
    /// pair is a case name and a message, and the case passes only if it fails with an error that
    /// contains the message.
    #[must_use]
    pub fn expect_failures(mut self, expected_failures: &[(&str, &'static str)]) -> Self {
        let cases = std::mem::take(&mut self.cases);
        self.with(expected_failures.iter().map(|&(name, expected_message)| {
            match cases.iter().find(|case| case.name == name) {
                Some(case) => case.clone().with_expected_failure(expected_message),
                None => Case::new(name, |_| async {
                    bail!("expect_failures lists a case that does not exist")
                }),
            }
        }))
    }

    /// Declares the cases that are skipped because the backend lacks an optional method.
    ///
    /// Each of `patterns` is a case name (`topic::case`) or a topic prefix (`topic::`). After this
    /// call, even with no patterns, each of the following is a test failure:
    ///
    /// - a case needs a missing `inspect`, `list`, `settings` or error source, and matches no
    ///   pattern;
    /// - a case matches a pattern, and is not skipped;
    /// - a pattern matches no case.
    ///
    /// Cases that do not apply to the topology, or whose programs are missing, need no pattern.
    #[must_use]
    pub fn expect_skips(mut self, patterns: &[&str]) -> Self {
        (self.expected_skips.get_or_insert_default())
            .extend(patterns.iter().map(ToString::to_string));
        self
    }

    /// Returns the cases that the store supports, with the checks of `expect_skips` applied.
    pub(crate) fn select_cases(&self) -> Vec<Case> {
        let supported_cases = self
            .cases
            .iter()
            .filter(|case| self.source.supports(case.need))
            .cloned();
        let Some(patterns) = &self.expected_skips else {
            return supported_cases.collect();
        };
        let checked_cases = supported_cases.map(|case| {
            let is_skip_expected = patterns
                .iter()
                .any(|pattern| matches_case(pattern, &case.name));
            case.with_skip_check(is_skip_expected)
        });
        let unmatched_patterns = patterns.iter().filter(|pattern| {
            !self
                .cases
                .iter()
                .any(|case| matches_case(pattern, &case.name))
        });
        let failing_cases = unmatched_patterns.map(|pattern| {
            Case::new(pattern, |_| async {
                bail!("this expect_skips pattern matches no case")
            })
        });
        checked_cases.chain(failing_cases).collect()
    }
}

impl StoreSource {
    fn supports(&self, need: Need) -> bool {
        match (self, need) {
            (_, Need::Namespace) | (Self::Served(..), Need::Url) => true,
            (Self::Served(topology, _), Need::OwnStore) => topology.is_throwaway(),
            (Self::Served(topology, _), Need::Fault(fault)) => topology.faults().contains(&fault),
            (Self::InProcess(_), _) => false,
        }
    }
}
