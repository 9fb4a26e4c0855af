//! Parses the URLs of standalone servers, Sentinel, Cluster and Redlock.

mod client;
mod tls;

use leasehold_core::{Error, Result, backend::StoreUrl};
use redis::Client;
use secrecy::{ExposeSecret, SecretString};

pub(crate) use self::client::{Address, ClientConfig, ServerClient};
use self::tls::TlsConfig;

const REDIS_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;

/// The deployment that a Redis URL describes.
pub(crate) enum Deployment {
    /// One primary at a fixed address.
    Standalone(ServerClient),
    /// Primaries whose addresses are discovered through Sentinel or Cluster.
    Discovered(DiscoveryConfig),
}

/// Selects the peers that vote on which server is the primary.
pub(crate) enum DiscoveryMode {
    /// The sentinels that monitor `primary_name` vote.
    Sentinel { primary_name: String },
    /// The primaries that serve at least one slot vote, as in the cluster's own elections.
    Cluster,
}

pub(crate) struct DiscoveryConfig {
    pub(crate) mode: DiscoveryMode,
    /// The distinct peer addresses in the URL.
    pub(crate) seeds: Vec<Address>,
    pub(crate) peer_config: ClientConfig,
    pub(crate) primary_config: ClientConfig,
}

/// Parses any Redis URL except a Redlock URL.
pub(crate) fn parse_redis_url(url: &mut StoreUrl) -> Result<Deployment> {
    let scheme = url.scheme().to_owned();
    let (product, suffix) = scheme.split_once(['+', '-']).unwrap_or((&scheme, ""));
    let uses_tls = matches!(product, "rediss" | "valkeys");
    let is_redis = uses_tls || matches!(product, "redis" | "valkey");
    match (product, suffix) {
        (_, "sentinel") if is_redis => {
            parse_sentinel_url(url, uses_tls).map(Deployment::Discovered)
        }
        (_, "cluster") if is_redis => parse_cluster_url(url, uses_tls).map(Deployment::Discovered),
        (_, "") if is_redis && url.hosts(REDIS_PORT)?.len() > 1 => Err(Error::config(
            "a redis:// URL accepts one host: for several hosts, use redis+sentinel://, \
             redis+cluster:// or redlock://",
        )),
        (_, "") if is_redis => parse_standalone_url(url, "redis", uses_tls),
        ("redis" | "valkey", "unix") | ("unix", "") => {
            parse_standalone_url(url, "redis+unix", false)
        }
        _ => Err(Error::config(format_args!(
            "{scheme}: is not the scheme of a Redis URL, such as redis://localhost"
        ))),
    }
}

/// Returns a client for each host of a Redlock URL. They share credentials, database and TLS.
pub(crate) fn parse_redlock_url(url: &mut StoreUrl) -> Result<Vec<ServerClient>> {
    let uses_tls = match url.scheme() {
        "redlock" => false,
        "redlocks" => true,
        scheme => {
            return Err(Error::config(format_args!(
                "{scheme}: is not the scheme of a Redlock URL, such as redlock://a,b,c"
            )));
        }
    };
    let database = match url.path().trim_matches('/') {
        "" => 0,
        path => path.parse().map_err(|_| {
            Error::config(
                "the path of a Redlock URL must be a database number, as in redlock://a,b,c/2",
            )
        })?,
    };
    let config = ClientConfig::take_from_url(url, uses_tls)?.with_database(database);
    url.deny_other_options()?;
    (url.hosts(REDIS_PORT)?.into_iter())
        .map(|(host, port)| config.build_client(&Address::new(&host, port)))
        .collect()
}

/// Takes the TLS options, and passes the rest of `url` to the driver's parser as `driver_scheme`.
fn parse_standalone_url(
    url: &mut StoreUrl,
    driver_scheme: &str,
    uses_tls: bool,
) -> Result<Deployment> {
    let tls = TlsConfig::take_from_url(url, uses_tls)?;
    let client = Client::open(url.for_driver(driver_scheme).expose_secret())
        .map_err(|error| Error::config(format_args!("the Redis URL is invalid: {error}")))?;
    Ok(Deployment::Standalone(ServerClient { client, tls }))
}

/// Parses `redis+sentinel://[user:password@]sentinel,.../primary[/database]`.
fn parse_sentinel_url(url: &mut StoreUrl, uses_tls: bool) -> Result<DiscoveryConfig> {
    let user = (url.take("sentinel_user")?).or(url.take("sentinel_username")?);
    let password = url.take("sentinel_password")?.map(SecretString::from);
    let config = ClientConfig::take_from_url(url, uses_tls)?;
    // After an unescaped '&', the unknown option is part of the password and must not be printed.
    url.deny_other_options().map_err(|error| match password {
        Some(_) => Error::config(
            "the URL has an unknown option, or sentinel_password contains an '&' that is not \
             encoded as %26",
        ),
        None => error,
    })?;

    let path = url.path();
    let path = path.trim_matches('/');
    let (primary_name, database) = (path.rsplit_once('/'))
        .and_then(|(name, database)| Some((name, database.parse().ok()?)))
        .unwrap_or((path, 0));
    if primary_name.is_empty() {
        return Err(Error::config(
            "the Sentinel URL has no primary name: add it as the path, as in \
             redis+sentinel://host1,host2/mymaster",
        ));
    }
    Ok(DiscoveryConfig {
        mode: DiscoveryMode::Sentinel {
            primary_name: primary_name.to_owned(),
        },
        seeds: parse_seeds(url, SENTINEL_PORT)?,
        peer_config: config.with_credentials(user, password),
        primary_config: config.with_database(database),
    })
}

/// Parses `redis+cluster://[user:password@]node,...`.
fn parse_cluster_url(url: &mut StoreUrl, uses_tls: bool) -> Result<DiscoveryConfig> {
    let config = ClientConfig::take_from_url(url, uses_tls)?;
    url.deny_other_options()?;
    if !matches!(url.path().trim_matches('/'), "" | "0") {
        return Err(Error::config(
            "Redis Cluster stores locks in database 0 only: remove the path from the URL",
        ));
    }
    Ok(DiscoveryConfig {
        mode: DiscoveryMode::Cluster,
        seeds: parse_seeds(url, REDIS_PORT)?,
        peer_config: config.clone(),
        primary_config: config,
    })
}

fn parse_seeds(url: &StoreUrl, default_port: u16) -> Result<Vec<Address>> {
    let mut seeds = Vec::new();
    for (host, port) in url.hosts(default_port)? {
        let address = Address::new(&host, port);
        if !seeds.contains(&address) {
            seeds.push(address);
        }
    }
    Ok(seeds)
}
