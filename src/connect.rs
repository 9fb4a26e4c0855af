//! Selects and connects the backend for the scheme of a URL.

use std::sync::Arc;

use leasehold_core::{Backend, Builder, Error, Locks, Memory, Result, backend::StoreUrl};

/// Connects to the store at `url`, and returns once it would grant a lock.
///
/// | Feature | URLs |
/// |---|---|
/// | | `memory://`, a new and private [`Memory`] store each time |
/// | `sqlite` | `sqlite:locks.db` |
/// | `postgres` | `postgres://user:password@host/database` |
/// | `mysql` | `mysql://user:password@host/database` |
/// | `redis` | `redis://host`, `redis+sentinel://h1,h2/primary`, `redis+cluster://h1,h2`, `redlock://h1,h2,h3` |
/// | `zookeeper` | `zookeeper://h1,h2/chroot` |
/// | `memcached` | `memcached://host` |
///
/// The options in [`Settings`](crate::Settings) are Leasehold's, as in `?namespace=shop&ttl=5s`. The
/// driver gets the rest.
///
/// # Errors
///
/// `Config` for a bad URL, a wrong password or a store whose configuration is unsafe.
/// `Unavailable` for a store that does not respond, with no retry.
///
/// # Cancel safety
///
/// It creates no claim.
pub fn connect<U: AsRef<str>>(url: U) -> impl Future<Output = Result<Locks>> + Send + use<U> {
    let url = url.as_ref().parse::<StoreUrl>();
    async move { Builder::new(connect_backend(url?).await?).connect().await }
}

/// Connects the backend that [`connect`] would use, for code that wraps or tests it. A [`Builder`]
/// takes the URL's `ttl` and `token_offset` from it.
///
/// # Cancel safety
///
/// It creates no claim.
pub async fn connect_backend(url: StoreUrl) -> Result<Arc<dyn Backend>> {
    Ok(match StoreKind::from_scheme(url.scheme())? {
        StoreKind::Memory => {
            url.deny_other_options()?;
            Arc::new(Memory::new().with_settings(url.settings().clone()))
        }
        #[cfg(feature = "redis")]
        StoreKind::Redis => Arc::new(leasehold_redis::RedisBackend::connect(url).await?),
        #[cfg(feature = "redis")]
        StoreKind::Redlock => Arc::new(leasehold_redis::RedlockBackend::connect(url).await?),
        #[cfg(feature = "zookeeper")]
        StoreKind::ZooKeeper => {
            Arc::new(leasehold_zookeeper::ZooKeeperBackend::connect(url).await?)
        }
        #[cfg(feature = "postgres")]
        StoreKind::Postgres => Arc::new(leasehold_sql::SqlBackend::connect(url).await?),
        #[cfg(feature = "mysql")]
        StoreKind::MySql => Arc::new(leasehold_sql::SqlBackend::connect(url).await?),
        #[cfg(feature = "sqlite")]
        StoreKind::Sqlite => Arc::new(leasehold_sql::SqlBackend::connect(url).await?),
        #[cfg(feature = "memcached")]
        StoreKind::Memcached => {
            Arc::new(leasehold_memcached::MemcachedBackend::connect(url).await?)
        }
        #[allow(unreachable_patterns, reason = "reached unless every feature is on")]
        kind => {
            let feature = kind.feature_name();
            return Err(Error::config(format_args!(
                "a {}: URL needs Leasehold's `{feature}` feature: cargo add leasehold --features {feature}",
                url.scheme()
            )));
        }
    })
}

#[derive(Clone, Copy)]
enum StoreKind {
    Memory,
    Redis,
    Redlock,
    ZooKeeper,
    Postgres,
    MySql,
    Sqlite,
    Memcached,
}

impl StoreKind {
    /// Ignores a suffix after `+` or `-`, which the backend validates.
    fn from_scheme(scheme: &str) -> Result<Self> {
        match scheme.split(['+', '-']).next().unwrap_or(scheme) {
            "memory" => Ok(Self::Memory),
            "redis" | "rediss" | "valkey" | "valkeys" | "unix" => Ok(Self::Redis),
            "redlock" | "redlocks" => Ok(Self::Redlock),
            "zookeeper" | "zk" => Ok(Self::ZooKeeper),
            "postgres" | "postgresql" => Ok(Self::Postgres),
            "mysql" | "mariadb" => Ok(Self::MySql),
            "sqlite" | "sqlite3" => Ok(Self::Sqlite),
            "memcached" | "memcache" => Ok(Self::Memcached),
            _ => Err(Error::config(format_args!(
                "the URL scheme {scheme}: is not supported; the supported schemes are redis, redis+sentinel, \
                 redis+cluster, redlock, zookeeper, postgres, mysql, sqlite, memcached and memory"
            ))),
        }
    }

    fn feature_name(self) -> &'static str {
        match self {
            Self::Memory => "default",
            Self::Redis | Self::Redlock => "redis",
            Self::ZooKeeper => "zookeeper",
            Self::Postgres => "postgres",
            Self::MySql => "mysql",
            Self::Sqlite => "sqlite",
            Self::Memcached => "memcached",
        }
    }
}

#[cfg(test)]
mod tests {
    use leasehold_core::ErrorKind;

    use super::*;

    #[tokio::test]
    async fn url_options_are_case_insensitive() {
        let locks = connect("Memory://?TTL=2s&token_offset=1000").await.unwrap();
        assert_eq!(locks.ttl().as_secs(), 2);
        assert_eq!(u64::from(locks.lock("job").await.unwrap().token()), 1256);
    }

    #[tokio::test]
    async fn error_names_unknown_scheme_or_option_without_the_password() {
        for (url, expected_text) in [
            ("mongodb://me:hunter2@host", "mongodb"),
            ("memory://?colour=red", "colour"),
        ] {
            let error = connect(url).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(
                error.message().contains(expected_text) && !error.message().contains("hunter2"),
                "{error}"
            );
        }
    }

    #[test]
    fn scheme_aliases_map_to_their_features() {
        let schemes = [
            "valkey",
            "redis+cluster",
            "redlock",
            "zk",
            "postgresql",
            "mariadb",
            "sqlite3",
            "memcache",
        ];
        let features = [
            "redis",
            "redis",
            "redis",
            "zookeeper",
            "postgres",
            "mysql",
            "sqlite",
            "memcached",
        ];
        assert_eq!(
            schemes.map(|scheme| StoreKind::from_scheme(scheme).unwrap().feature_name()),
            features
        );
    }
}
