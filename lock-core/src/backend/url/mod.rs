//! Parses a store URL, and separates Leasehold's options from the driver's.

mod location;

use std::{fmt, str::FromStr, time::Duration};

use percent_encoding::percent_decode_str;
use secrecy::{ExposeSecret, SecretString};

use self::location::{Location, split_port};
use crate::{
    error::{Error, Result},
    settings::{self, Settings, parse_duration},
};

/// A parsed `scheme:[//[user[:password]@]host[,host...]][path][?options]`, with its [`Settings`]
/// extracted.
///
/// The `url` crate is not used because it cannot represent a list of hosts and normalises file
/// paths. `Debug` output and errors never include the credentials or the value of a driver option.
#[derive(Clone)]
pub struct StoreUrl {
    scheme: String,
    /// The verbatim text between the scheme's colon and the query.
    location: SecretString,
    /// The verbatim `key=value` pairs that [`take`](Self::take) has not removed.
    options: Vec<SecretString>,
    settings: Settings,
}

impl FromStr for StoreUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (scheme, suffix) = (text.trim().split_once(':'))
            .filter(|(scheme, _)| is_valid_scheme(scheme))
            .ok_or_else(|| {
                Error::config(
                    "a store URL starts with a scheme, as in redis://localhost or sqlite:locks.db",
                )
            })?;
        let scheme = scheme.to_ascii_lowercase();
        let (location, query) = suffix.split_once('?').unwrap_or((suffix, ""));
        let options = query.split('&').filter(|option| !option.is_empty());
        Location::parse(location).validate_credentials(&scheme, options.clone())?;
        let mut url = Self {
            scheme,
            location: location.into(),
            options: options.map(Into::into).collect(),
            settings: Settings::default(),
        };
        url.take_settings()?;
        Ok(url)
    }
}

impl StoreUrl {
    /// Returns the scheme in lower case.
    pub fn scheme(&self) -> &str {
        &self.scheme
    }

    /// Returns the options that are common to all backends.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Returns the percent-decoded user name, or `None` if it is missing or empty.
    pub fn user(&self) -> Option<String> {
        let credentials = self.parse_location().credentials?;
        let user = credentials
            .split_once(':')
            .map_or(credentials, |(user, _)| user);
        (!user.is_empty()).then(|| decode_component(user))
    }

    /// Returns the percent-decoded password.
    pub fn password(&self) -> Option<SecretString> {
        let (_, password) = self.parse_location().credentials?.split_once(':')?;
        Some(decode_component(password).into())
    }

    /// Returns each host with its port, or with `default_port` if it has none. An IPv6 address
    /// keeps its brackets.
    pub fn hosts(&self, default_port: u16) -> Result<Vec<(String, u16)>> {
        let parse_address = |address: &str| {
            let (host, port) = split_port(address.trim());
            // The error omits `port`: if the `@` is missing, the password is parsed as the port.
            let port = port
                .map_or(Ok(default_port), str::parse)
                .map_err(|_| Error::config("a port in the URL is not a number from 0 to 65535"))?;
            if host.is_empty() {
                return Err(Error::config(format_args!(
                    "the URL has no host: expected a URL such as {}://localhost",
                    self.scheme
                )));
            }
            Ok((host.to_owned(), port))
        };
        let addresses = self.parse_location().hosts.split(',');
        addresses.map(parse_address).collect()
    }

    /// Returns the percent-decoded path, including its leading slash. In a URL without `//`, the
    /// path starts directly after the scheme.
    pub fn path(&self) -> String {
        decode_component(self.parse_location().path)
    }

    /// Removes the backend option `key`, so that it is not passed to the driver, and returns its
    /// percent-decoded value.
    ///
    /// Matching ignores case, `-` and `_`. A duplicate or a likely misspelling of `key` is an error.
    pub fn take(&mut self, key: &str) -> Result<Option<String>> {
        let expected_key = normalize_key(key);
        let max_edit_distance = 1 + expected_key.len() / 8;
        let mut matched_value = None;
        for option in std::mem::take(&mut self.options) {
            let (actual_key, value) = decode_option(&option);
            match strsim::damerau_levenshtein(&normalize_key(&actual_key), &expected_key) {
                0 if matched_value.is_some() => {
                    return Err(Error::config(format_args!(
                        "the URL sets the option {key} twice"
                    )));
                }
                0 => matched_value = Some(value),
                edit_distance if edit_distance <= max_edit_distance => {
                    return Err(Error::config(format_args!(
                        "the URL has an unknown option {actual_key:?}: did you mean {key}?"
                    )));
                }
                _ => self.options.push(option),
            }
        }
        Ok(matched_value)
    }

    /// [Removes](Self::take) the boolean option `key`. An option without a value is true.
    pub fn take_flag(&mut self, key: &str) -> Result<Option<bool>> {
        let parse_flag = |value: String| match value.trim().to_lowercase().as_str() {
            "" | "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err(Error::config(format_args!(
                "{key} must be true or false, not {value:?}"
            ))),
        };
        self.take(key)?.map(parse_flag).transpose()
    }

    /// [Removes](Self::take) the option `key`, whose value is the path of a PEM file. Inline PEM
    /// data is rejected, because later errors may print the value.
    pub fn take_pem_path(&mut self, key: &str) -> Result<Option<String>> {
        match self.take(key)? {
            Some(path) if path.contains("-----BEGIN") => Err(Error::config(format_args!(
                "{key} takes the path of a PEM file, not its contents"
            ))),
            path => Ok(path),
        }
    }

    /// Returns an error if any option remains. A backend calls this if its driver has no options.
    pub fn deny_other_options(&self) -> Result<()> {
        match self.options.first().map(decode_option) {
            Some((key, _)) => Err(Error::config(format_args!(
                "a {}: URL has no option {key:?}",
                self.scheme
            ))),
            None => Ok(()),
        }
    }

    /// Builds the URL to pass to a driver, from the driver's `scheme` and the remaining options.
    pub fn for_driver(&self, scheme: &str) -> SecretString {
        let mut url = format!("{scheme}:{}", self.location.expose_secret());
        for (index, option) in self.options.iter().enumerate() {
            url.push(if index == 0 { '?' } else { '&' });
            url.push_str(option.expose_secret());
        }
        url.into()
    }

    fn take_duration(&mut self, key: &str) -> Result<Option<Duration>> {
        let parse_value = |value: String| {
            parse_duration(&value.replace('+', " "))
                .map_err(|error| Error::config(format_args!("{key}: {}", error.message())))
        };
        self.take(key)?.map(parse_value).transpose()
    }

    fn take_settings(&mut self) -> Result<()> {
        if let Some(namespace) = self.take("namespace")? {
            self.settings.namespace = namespace.parse()?;
        }
        if let Some(ttl) = self.take_duration("ttl")? {
            settings::check_ttl(ttl, None)?;
            self.settings.ttl = ttl;
        }
        if let Some(grace) = self.take_duration("grace")? {
            settings::check_grace(grace)?;
            self.settings.grace = grace;
        }
        if let Some(evictable) = self.take_flag("evictable")? {
            self.settings.evictable = evictable;
        }
        if let Some(offset) = self.take("token_offset")? {
            self.settings.token_offset = offset.trim().parse().map_err(|_| {
                Error::config(format_args!(
                    "token_offset must be a non-negative integer, not {offset:?}"
                ))
            })?;
        }
        Ok(())
    }

    fn parse_location(&self) -> Location<'_> {
        Location::parse(self.location.expose_secret())
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreUrl")
            .field("scheme", &self.scheme)
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}

fn is_valid_scheme(scheme: &str) -> bool {
    scheme.starts_with(|character: char| character.is_ascii_alphabetic())
        && (scheme.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"+-".contains(&byte))
}

fn normalize_key(key: &str) -> String {
    key.to_lowercase().replace(['-', '_', ' '], "")
}

/// Returns the percent-decoded key and value of `option`.
fn decode_option(option: &SecretString) -> (String, String) {
    let option = option.expose_secret();
    let (key, value) = option.split_once('=').unwrap_or((option, ""));
    (decode_component(key), decode_component(value))
}

fn decode_component(component: &str) -> String {
    (percent_decode_str(component).decode_utf8_lossy()).into_owned()
}
