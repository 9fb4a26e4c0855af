//! Detection and redaction of URL credentials in command-line arguments.
//!
//! These functions use no URL parser, because a malformed URL can also contain a password.

use std::ffi::OsString;

/// Replaces everything after the scheme if `argument` resembles a URL.
pub(crate) fn redact_url(argument: OsString) -> OsString {
    let text = argument.to_string_lossy();
    match text.split_once(':') {
        Some((scheme, after_scheme)) if text.contains(":/") || after_scheme.contains('@') => {
            format!("{scheme}://...").into()
        }
        _ => argument,
    }
}

/// Returns true if `text` resembles a URL with a password in its user info or query string.
pub(crate) fn is_url_with_password(text: &str) -> bool {
    let Some((scheme, after_scheme)) = text.split_once(":/") else {
        return false;
    };
    // An HTTP URL is a valid lock name and its path may contain `@`, so its path is not searched.
    let search_text = if scheme.to_lowercase().starts_with("http") {
        let mut segments = after_scheme.split('/');
        let authority = segments.find(|segment| !segment.is_empty());
        authority.unwrap_or(after_scheme)
    } else {
        after_scheme
    };
    search_text
        .rsplit_once('@')
        .is_some_and(|(user_info, _)| user_info.contains(':'))
        || after_scheme.to_lowercase().contains("password=")
}
