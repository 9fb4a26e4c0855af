//! Builds driver clients for a deployment whose servers share credentials and TLS settings.

use std::fmt;

use leasehold_core::{Error, Result, backend::StoreUrl};
use redis::{Client, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo};
use secrecy::{ExposeSecret, SecretString};

use super::tls::TlsConfig;

/// A server's host and port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Address {
    host: String,
    port: u16,
}

impl Address {
    /// Accepts an IPv6 `host` with or without brackets.
    pub(crate) fn new(host: &str, port: u16) -> Self {
        let host = host.trim_matches(['[', ']']).to_ascii_lowercase();
        Self { host, port }
    }

    pub(crate) fn with_port(&self, port: u16) -> Self {
        Self::new(&self.host, port)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self { host, port } => write!(f, "{host}:{port}"),
        }
    }
}

/// The address, credentials and TLS settings of one server.
#[derive(Clone)]
pub(crate) struct ServerClient {
    pub(crate) client: Client,
    /// Set for a URL with TLS. A `Client` of the application has its own TLS settings.
    #[cfg_attr(not(feature = "tls"), expect(dead_code))]
    pub(crate) tls: Option<TlsConfig>,
}

impl From<&Client> for ServerClient {
    fn from(client: &Client) -> Self {
        Self {
            client: client.clone(),
            tls: None,
        }
    }
}

/// The username, password, database number and TLS settings of a client.
#[derive(Clone)]
pub(crate) struct ClientConfig {
    connection_info: RedisConnectionInfo,
    tls: Option<TlsConfig>,
}

impl ClientConfig {
    /// Reads the credentials of `url` and takes its TLS options. `uses_tls` comes from the scheme.
    pub(super) fn take_from_url(url: &mut StoreUrl, uses_tls: bool) -> Result<Self> {
        // The driver's `protocol` option is accepted and ignored: every connection uses RESP3.
        url.take("protocol")?;
        Ok(Self {
            connection_info: build_connection_info(url.user(), url.password()),
            tls: TlsConfig::take_from_url(url, uses_tls)?,
        })
    }

    /// Returns a configuration with the same TLS settings and different credentials.
    pub(super) fn with_credentials(
        &self,
        user: Option<String>,
        password: Option<SecretString>,
    ) -> Self {
        Self {
            connection_info: build_connection_info(user, password),
            tls: self.tls.clone(),
        }
    }

    pub(super) fn with_database(self, database: u32) -> Self {
        Self {
            connection_info: self.connection_info.set_db(database.into()),
            ..self
        }
    }

    pub(crate) fn build_client(&self, address: &Address) -> Result<ServerClient> {
        let client = ConnectionAddr::Tcp(address.host.clone(), address.port)
            .into_connection_info()
            .and_then(|info| Client::open(info.set_redis_settings(self.connection_info.clone())))
            .map_err(|error| Error::config(format_args!("Redis at {address}: {error}")))?;
        let tls = self.tls.clone();
        Ok(ServerClient { client, tls })
    }
}

fn build_connection_info(
    user: Option<String>,
    password: Option<SecretString>,
) -> RedisConnectionInfo {
    let mut info = RedisConnectionInfo::default();
    if let Some(user) = user {
        // The driver authenticates only if a password is set. A `nopass` user accepts any password.
        info = info.set_username(user).set_password("");
    }
    if let Some(password) = password {
        info = info.set_password(password.expose_secret());
    }
    info
}
