//! Parses the credentials, hosts and path of a store URL.

use crate::error::{Error, Result};

/// The part of a URL between the scheme and the query, still percent-encoded.
pub(super) struct Location<'a> {
    /// `user[:password]`.
    pub(super) credentials: Option<&'a str>,
    /// A comma-separated list of `host[:port]`. Empty if the URL has no `//`.
    pub(super) hosts: &'a str,
    pub(super) path: &'a str,
}

impl<'a> Location<'a> {
    pub(super) fn parse(location: &'a str) -> Self {
        let (authority, path) = match location.strip_prefix("//") {
            Some(suffix) => suffix.split_at(suffix.find('/').unwrap_or(suffix.len())),
            None => ("", location),
        };
        let (credentials, hosts) = match authority.rsplit_once('@') {
            Some((credentials, hosts)) => (Some(credentials), hosts),
            None => (None, authority),
        };
        Self {
            credentials,
            hosts,
            path,
        }
    }

    /// Rejects a URL whose password would be parsed as a host, path or option, which error messages
    /// may print.
    ///
    /// An unescaped `/`, `?` or `#` in a password ends the authority early, and a wrong number of
    /// slashes after `scheme` moves the credentials into the path. `options` are the `key=value`
    /// pairs of the query.
    pub(super) fn validate_credentials<'b>(
        &self,
        scheme: &str,
        mut options: impl Iterator<Item = &'b str>,
    ) -> Result<()> {
        let authority_has_colon = self.credentials.is_some() || split_port(self.hosts).1.is_some();
        let has_late_at_sign = self.path.contains('@') || options.any(has_unexpected_at_sign);
        let first_segment = (self.path.split('/')).find(|segment| !segment.trim().is_empty());
        let path_resembles_credentials =
            self.hosts.is_empty() && first_segment.is_some_and(|segment| segment.contains(':'));
        // A SQLite path may contain any character, and a SQLite URL has no password.
        if path_resembles_credentials && has_late_at_sign && !scheme.starts_with("sqlite") {
            return Err(Error::config(
                "a user and password must follow a scheme and exactly two slashes, as in \
                 postgres://user:password@host",
            ));
        }
        let credentials_have_hash = (self.credentials).is_some_and(|text| text.contains('#'));
        if authority_has_colon && has_late_at_sign || credentials_have_hash {
            return Err(Error::config(
                "the URL's user or password appears to contain '/', '?' or '#': percent-encode \
                 them as %2F, %3F and %23, and an '@' after the host as %40",
            ));
        }
        Ok(())
    }
}

/// Splits `address` into its host and optional port. An IPv6 host keeps its brackets.
pub(super) fn split_port(address: &str) -> (&str, Option<&str>) {
    match address.rsplit_once(':') {
        Some((host, port)) if !address.ends_with(']') => (host, Some(port)),
        _ => (address, None),
    }
}

/// Returns true if `option` contains an `@`, unless it is in the value of a credential option such
/// as `user=me@server`.
fn has_unexpected_at_sign(option: &str) -> bool {
    let (key, value) = option.split_once('=').unwrap_or((option, ""));
    let is_credential = ["user", "name", "password"]
        .iter()
        .any(|suffix| key.ends_with(suffix));
    key.contains('@') || value.contains('@') && !is_credential
}
