//! Test registration.

/// Adds async functions to a suite as tests named `MODULE::FUNCTION`.
macro_rules! register_tests {
    ($suite:expr, $($test:ident),+ $(,)?) => {{
        let topic = module_path!().trim_start_matches("suite::");
        $suite$(.test(&format!("{topic}::{}", stringify!($test)), &[], $test))+
    }};
}

pub(crate) use register_tests;
