//! Connection settings, parsed from a URL or supplied by the application.

#[cfg(feature = "tls")]
mod tls;

use std::time::Duration;

use leasehold_core::{Error, Result, backend::StoreUrl};
use secrecy::ExposeSecret;
use zookeeper_client::{Acl, Acls, Client, Connector};

#[cfg(feature = "tls")]
use self::tls::TlsConfig;
use crate::error::Endpoint;

const DEFAULT_PORT: u16 = 2181;

/// The minimum session timeout to request. The driver limits the handshake to a fraction of it.
pub(crate) const MIN_SESSION_TIMEOUT: Duration = Duration::from_millis(500);

/// The addresses, credentials and TLS settings of an ensemble.
pub(crate) struct EnsembleConfig {
    connector: Connector,
    /// The server addresses in the driver's format, `[SCHEME://]HOST:PORT`.
    pub(crate) servers: Vec<String>,
    pub(crate) chroot: String,
    /// The ACL for the namespace node, if this client creates it.
    pub(crate) namespace_acls: Vec<Acl>,
    pub(crate) endpoint: Endpoint,
    #[cfg(feature = "tls")]
    pub(crate) tls: Option<TlsConfig>,
}

impl EnsembleConfig {
    pub(crate) fn new(connector: Connector, connect_string: &str, acls: Acls<'_>) -> Self {
        let search_start = connect_string.rfind("://").map_or(0, |index| index + 3);
        let chroot_start = connect_string[search_start..]
            .find('/')
            .map_or(connect_string.len(), |offset| search_start + offset);
        let (server_list, chroot) = connect_string.split_at(chroot_start);
        let servers = server_list.split(',').map(str::trim).map(str::to_owned);
        Self {
            connector: connector.with_readonly(false).with_fail_eagerly(),
            servers: servers.collect(),
            chroot: chroot.to_owned(),
            namespace_acls: acls.to_vec(),
            endpoint: Endpoint::new(connect_string),
            #[cfg(feature = "tls")]
            tls: None,
        }
    }

    pub(crate) fn from_url(mut url: StoreUrl) -> Result<Self> {
        if !matches!(url.scheme(), "zookeeper" | "zk") {
            return Err(Error::config(format_args!(
                "a ZooKeeper URL must start with zookeeper:// or zk://, not {}:",
                url.scheme()
            )));
        }
        let hosts = url.hosts(DEFAULT_PORT)?;
        let servers = hosts.iter().map(|(host, port)| format!("{host}:{port}"));
        let connect_string = Vec::from_iter(servers).join(",") + &url.path();
        let (connector, acls) = match (url.user(), url.password()) {
            (None, None) => (Client::connector(), Acls::anyone_all()),
            (Some(user), Some(password)) => {
                let credentials = format!("{user}:{}", password.expose_secret());
                let connector = Client::connector().with_auth("digest", credentials.as_bytes());
                (connector, Acls::creator_all())
            }
            _ => {
                return Err(Error::config(
                    "a ZooKeeper URL must have both a user and a password, or neither: \
                     zookeeper://user:password@host",
                ));
            }
        };
        let config = Self::new(connector, &connect_string, acls).with_tls(&mut url)?;
        url.deny_other_options()?;
        Ok(config)
    }

    #[cfg(feature = "tls")]
    fn with_tls(mut self, url: &mut StoreUrl) -> Result<Self> {
        self.tls = TlsConfig::from_url(url)?;
        if let Some(tls_config) = &self.tls {
            self.connector = self.connector.with_tls(tls_config.driver_options.clone());
            for server in &mut self.servers {
                server.insert_str(0, tls::SCHEME_PREFIX);
            }
        }
        Ok(self)
    }

    #[cfg(not(feature = "tls"))]
    fn with_tls(self, url: &mut StoreUrl) -> Result<Self> {
        if url.take_flag("tls")? == Some(true) || url.take("tls_ca")?.is_some() {
            return Err(Error::config(
                "TLS is not compiled in: enable Leasehold's feature `tls`",
            ));
        }
        Ok(self)
    }

    pub(crate) fn build_connector(
        &self,
        session_timeout: Duration,
        connect_timeout: Duration,
    ) -> Connector {
        #[cfg(feature = "tls")]
        if (self.servers.iter()).any(|server| server.starts_with(tls::SCHEME_PREFIX)) {
            tls::install_crypto_provider();
        }
        // The driver ignores a connection timeout above 3/5 of the session timeout.
        let connect_timeout = connect_timeout.min(session_timeout / 5 * 3);
        (self.connector.clone())
            .with_session_timeout(session_timeout)
            .with_connection_timeout(connect_timeout)
    }
}
