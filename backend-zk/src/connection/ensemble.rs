//! Opens driver clients, and diagnoses connection failures.

use std::{io, time::Duration};

use futures_util::future::join_all;
use leasehold_core::{Error, ErrorKind, Result, backend::runtime};
use tokio::{net::TcpStream, time::timeout};
use zookeeper_client::{self as zk, Client, Connector};

use crate::config::EnsembleConfig;

const MAX_SERVER_LIST_LEN: usize = 20;

/// The reason that no TCP or TLS connection to one server could be opened.
struct TransportError {
    kind: ErrorKind,
    message: String,
    source: io::Error,
}

impl From<io::Error> for TransportError {
    fn from(source: io::Error) -> Self {
        Self {
            kind: ErrorKind::Unavailable,
            message: source.to_string(),
            source,
        }
    }
}

/// Opens a client with a new session. The negotiated timeout may differ from `session_timeout`.
pub(super) async fn open_client(
    config: &EnsembleConfig,
    session_timeout: Duration,
    connect_timeout: Duration,
) -> Result<Client> {
    let connector = config.build_connector(session_timeout, connect_timeout);
    let server_list = repeat_servers(&config.servers, session_timeout);
    match connect_in_background(connector, server_list).await? {
        Ok(client) => Ok(client),
        Err(error @ (zk::Error::NoHosts | zk::Error::Timeout)) => {
            Err(diagnose_connect_failure(config, connect_timeout, error).await)
        }
        Err(error) => Err(config.endpoint.convert_error(error, "a new session")),
    }
}

/// Returns an upper bound on the servers' `tickTime`, which the protocol does not expose.
///
/// The minimum session timeout is two ticks, so this requests a short `session_timeout` and halves
/// the negotiated value. Returns `None` if the connection fails or `session_timeout` is too short
/// for the handshake.
pub(super) async fn probe_tick(
    config: &EnsembleConfig,
    session_timeout: Duration,
) -> Option<Duration> {
    let connector = config.build_connector(session_timeout, session_timeout);
    let result = connect_in_background(connector, config.servers.join(",")).await;
    Some(result.ok()?.ok()?.session_timeout() / 2)
}

/// Connects on the background runtime, because the driver spawns the session's task on the current
/// runtime. The outer error is the runtime's, and the inner error is the driver's.
async fn connect_in_background(
    connector: Connector,
    server_list: String,
) -> Result<Result<Client, zk::Error>> {
    runtime::run(async move { Ok(connector.connect(&server_list).await) }).await
}

/// Builds a connect string that repeats `servers`, to keep the driver's reconnect delays short.
///
/// The driver doubles its backoff after each iteration over the list. With a short list it would
/// sleep through the second half of a recoverable session. Its second iteration over `n` entries
/// takes about `25n² + 125n` ms in small steps, so `n` is chosen to cover `session_timeout`.
fn repeat_servers(servers: &[String], session_timeout: Duration) -> String {
    let target_millis = session_timeout.as_millis() * 7 / 8;
    let entry_count = (1..MAX_SERVER_LIST_LEN)
        .find(|count| (25 * count * count + 125 * count) as u128 >= target_millis)
        .unwrap_or(MAX_SERVER_LIST_LEN)
        .next_multiple_of(servers.len());
    let entries = servers.iter().map(String::as_str).cycle();
    Vec::from_iter(entries.take(entry_count)).join(",")
}

/// Connects to each server to determine the cause of `driver_error`, which the driver discards.
async fn diagnose_connect_failure(
    config: &EnsembleConfig,
    connect_timeout: Duration,
    driver_error: zk::Error,
) -> Error {
    let probes = config.servers.iter().map(|server| async move {
        let address = server.rsplit('/').next().unwrap_or(server);
        let result = timeout(connect_timeout, check_transport(config, address)).await;
        let error = result.map_or_else(
            |_| {
                let message = format!("the server did not respond within {connect_timeout:.1?}");
                Some(io::Error::new(io::ErrorKind::TimedOut, message).into())
            },
            Result::err,
        );
        let cause = error.as_ref().map_or(
            "the server accepts connections but creates no session: it may have no quorum, have \
             reached maxClientCnxns, or require TLS or a client certificate",
            |error| &error.message,
        );
        (format!("{address}: {cause}"), error)
    });
    let (causes, errors): (Vec<_>, Vec<_>) = join_all(probes).await.into_iter().unzip();
    let (endpoint, causes) = (&config.endpoint, causes.join("; "));
    let message = format!("cannot open a session on {endpoint} ({causes})");
    // A `Config` error on any server takes precedence.
    match (errors.into_iter().flatten()).min_by_key(|error| error.kind != ErrorKind::Config) {
        Some(error) => Error::new(error.kind, message).with_source(error.source),
        None => Error::unavailable(message).with_source(driver_error),
    }
}

/// Opens a TCP connection to `address`, and performs a TLS handshake if `config` enables TLS.
#[cfg_attr(not(feature = "tls"), expect(unused_variables))]
async fn check_transport(config: &EnsembleConfig, address: &str) -> Result<(), TransportError> {
    let stream = TcpStream::connect(address).await?;
    #[cfg(feature = "tls")]
    if let Some(tls_config) = &config.tls {
        use tokio_rustls::rustls::pki_types::ServerName;

        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let result = match ServerName::try_from(host.trim_matches(['[', ']']).to_owned()) {
            Ok(name) => tls_config.diagnostic_connector.connect(name, stream).await,
            Err(error) => Err(io::Error::new(io::ErrorKind::InvalidData, error)),
        };
        result.map_err(|source| match source.kind() {
            io::ErrorKind::InvalidData => TransportError {
                kind: ErrorKind::Config,
                message: format!("TLS handshake failed: {source}"),
                source,
            },
            _ => TransportError {
                kind: ErrorKind::Unavailable,
                message: format!("{source}; check that the port is the server's secureClientPort"),
                source,
            },
        })?;
    }
    Ok(())
}
