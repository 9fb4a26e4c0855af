//! Converts error responses and driver errors into errors that name the endpoint, cause and fix.

use std::time::Duration;

use leasehold_core::{
    Error,
    backend::errors::{build_foreign_data_error, build_layout_version_error},
};
use redis::{ErrorKind, RedisError};

/// Converts an error response from Redis or from a script. `key` is the affected key, if known.
pub(crate) fn convert_server_error(
    endpoint: &str,
    code: &str,
    detail: &str,
    key: Option<&str>,
) -> Error {
    // Redis appends the script's hash and line number, which do not help the user.
    let detail = detail.split(" script: ").next().unwrap_or(detail);
    let key = key.unwrap_or_default();
    let contains_any = |patterns: &[&str]| {
        (patterns.iter()).any(|pattern| code.contains(pattern) || detail.contains(pattern))
    };
    // The scripts' arguments are valid, so only a stored value can cause a Lua runtime error.
    let is_runtime_error = contains_any(&["user_script:", "not an integer", "invalid expire time"]);
    match code {
        "GRACE" => {
            let remaining = Duration::from_micros(detail.parse().unwrap_or_default());
            Error::in_grace(endpoint, remaining)
        }
        "EVICTS" => Error::config(format_args!(
            "{endpoint} has a maxmemory limit and maxmemory-policy={detail}, so it may evict live \
             locks: set maxmemory-policy to noeviction, or add evictable=true to the URL to rely \
             on fencing tokens only"
        )),
        "FOREIGN" if detail.starts_with("leasehold/") && detail != "leasehold/1" => {
            build_layout_version_error(format_args!("key {key:?} on {endpoint}"), detail)
        }
        _ if matches!(code, "FOREIGN" | "WRONGTYPE") || is_runtime_error => {
            build_foreign_key_error(endpoint, key)
        }
        "NORUN" => Error::config(format_args!(
            "{endpoint} returned no run_id or master_replid2 in INFO, so a restart or failover \
             cannot be detected and could cause a second holder: connect to Redis directly, not \
             through a proxy"
        )),
        "WINDOW" => Error::unavailable(format_args!(
            "{endpoint} rejected a ticket for {key:?} that is more than half the grace period \
             ahead of its clock: synchronize the servers' clocks"
        )),
        "NOAUTH" => Error::config(format_args!(
            "{endpoint} requires a password, and none is configured"
        )),
        "WRONGPASS" => Error::config(format_args!("{endpoint} rejected the username or password")),
        // The NOPERM code is dropped inside a script on Redis 7.0, and in the driver's handshake.
        _ if code == "NOPERM"
            || contains_any(&["The user executing the script", "no permissions"]) =>
        {
            Error::config(format_args!(
                "{endpoint} denied a permission that Leasehold requires ({detail}): grant it with \
                 ACL SETUSER (for example +info), or connect as a user that has it"
            ))
        }
        "ERR" if is_unknown_command(detail) => Error::config(format_args!(
            "{endpoint} does not support a command that Leasehold requires: use Redis 7 or \
                 later, or Valkey, with HELLO, INFO, EVAL and SUBSCRIBE enabled"
        )),
        "ERR" if contains_any(&["DB index", "SELECT is not allowed"]) => Error::config(
            format_args!("{endpoint} rejected the database number: {detail}"),
        ),
        "OOM" => Error::unavailable(format_args!(
            "{endpoint} is out of memory, and rejects writes until memory is freed"
        )),
        _ => Error::unavailable(format_args!(
            "{endpoint} returned the error {code} {detail}"
        )),
    }
}

/// Converts an error that the driver returned while opening or using a connection.
pub(crate) fn convert_driver_error(endpoint: &str, error: &RedisError) -> Error {
    let convert_code = |code, detail| convert_server_error(endpoint, code, detail, None);
    let converted_error = match (error.code(), error.kind()) {
        (Some(code), _) => convert_code(code, error.detail().unwrap_or_default()),
        (_, ErrorKind::AuthenticationFailed) => convert_code("WRONGPASS", ""),
        (_, ErrorKind::RESP3NotSupported) => convert_code("ERR", "unknown command"),
        (_, ErrorKind::InvalidClientConfig) => Error::config(format_args!("{endpoint}: {error}")),
        _ => Error::unavailable(format_args!("{endpoint}: {error}")),
    };
    if error.kind() == ErrorKind::RESP3NotSupported
        || error.detail().is_some_and(is_unknown_command)
    {
        return converted_error;
    }
    converted_error.with_source(error.clone())
}

/// Returns true for an error `detail` that repeats the arguments, which for HELLO include the
/// password. Such an error is neither quoted nor kept as a source.
fn is_unknown_command(detail: &str) -> bool {
    detail.starts_with("unknown command") || detail.contains("Unknown Redis command")
}

/// Converts an error that the driver returned during a handshake.
///
/// The driver reports a rejected TLS certificate as an I/O error. A retry cannot fix it, so it
/// becomes a `Config` error.
pub(crate) fn convert_handshake_error(endpoint: &str, error: &RedisError) -> Error {
    let message = error.to_string();
    let fix = if message.starts_with("invalid peer certificate") {
        "the server certificate must match the host name, and be signed by a system CA or a CA in \
         tls_ca=FILE"
    } else if message.starts_with("received fatal alert") {
        "if the server requires a client certificate, set tls_cert=FILE and tls_key=FILE to one \
         that it trusts"
    } else {
        return convert_driver_error(endpoint, error);
    };
    Error::config(format_args!(
        "TLS handshake with {endpoint} failed ({message}): {fix}"
    ))
    .with_source(error.clone())
}

/// Sets the source of `error`, which summarizes several servers, to the first of their `errors`.
pub(crate) fn attach_first_cause<'a>(
    error: Error,
    errors: impl IntoIterator<Item = &'a Error>,
) -> Error {
    match errors.into_iter().next() {
        Some(cause) => error.with_source(cause.clone()),
        None => error,
    }
}

/// Builds the error for unparsable data in `key`, or in the queue or ticket key of the same name.
pub(crate) fn build_foreign_key_error(endpoint: &str, key: &str) -> Error {
    build_foreign_data_error(format_args!("key {key:?} (or a related key) on {endpoint}"))
}

pub(crate) fn build_invalid_cursor_error() -> Error {
    Error::invalid_input("the cursor was not returned by a list request to this store")
}
