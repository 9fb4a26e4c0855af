//! Distributed locks with fencing tokens, on Redis, ZooKeeper, SQL and memcached.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> leasehold::Result<()> {
//! let locks = leasehold::connect("memory://").await?; // or redis://, postgres://, zk://
//! let token = locks.lock("sku/42").run(async |hold| hold.token()).await?;
//! assert!(locks.lock("sku/42").await?.token() > token);
//! locks.close().await;
//! # Ok(()) }
//! ```
//!
//! | To | See |
//! |---|---|
//! | choose a store, and its feature | [`connect`] |
//! | use the application's own pool or client | [`Locks::builder`] |
//! | acquire a lock, with a timeout or without waiting | [`Locks::lock`], [`Request`] |
//! | detect a lost lock, and fence writes | [`Hold`], [`Token`] |
//! | share a lock | [`Locks::read`], [`Locks::semaphore`], [`Guard::downgrade`] |
//! | lock several names, or lock reentrantly | [`Locks::lock_all`], [`Owner`] |
//! | run a job once, or elect a leader | [`Locks::once`], [`Election`] |
//! | hand a lock to another process | [`Guard::detach`] |
//! | inspect or force-release a lock | [`Locks::inspect`], [`Locks::list`], [`Locks::force_release`] |
//! | test your own code | [`Memory`] |
//! | add a store | [`Backend`] |
//!
//! No feature is on by default. Besides one for each store there are `tls`, `blocking` and
//! `metrics`. The manual is in the `docs` directory of the package.

mod connect;

pub use leasehold_core::{
    Backend, Builder, Caution, Claimant, Election, Error, ErrorKind, Guarantees, Guard, Guards,
    Hold, Holds, Inspection, Locks, Memory, Name, Namespace, Owner, OwnerGuard, Request, Result,
    Settings, Token, backend, parse_duration, target,
};
#[cfg(feature = "memcached")]
pub use leasehold_memcached as memcached;
#[cfg(feature = "redis")]
pub use leasehold_redis as redis;
#[cfg(any(feature = "postgres", feature = "mysql", feature = "sqlite"))]
pub use leasehold_sql as sql;
#[cfg(feature = "zookeeper")]
pub use leasehold_zookeeper as zookeeper;

pub use self::connect::{connect, connect_backend};

/// Locks for synchronous code.
#[cfg(feature = "blocking")]
pub mod blocking {
    pub use leasehold_core::blocking::{Election, Guard, Locks, Owner, Request};

    /// The blocking form of [`connect`](crate::connect).
    pub fn connect(url: impl AsRef<str>) -> crate::Result<Locks> {
        Locks::start(crate::connect(url))
    }
}

/// Compiles the Rust blocks of the manual.
#[cfg(all(
    doctest,
    feature = "blocking",
    feature = "redis",
    feature = "zookeeper"
))]
#[cfg(all(
    feature = "postgres",
    feature = "mysql",
    feature = "sqlite",
    feature = "memcached"
))]
mod manual {
    macro_rules! include_pages {
        ($($name:ident: $path:literal,)*) => {
            $(#[doc = include_str!(concat!("../", $path))] mod $name {})*
        };
    }

    include_pages! {
        readme: "README.md",
        guide: "docs/guide.md",
        fencing: "docs/fencing.md",
        memcached: "docs/backends/memcached.md",
        redis: "docs/backends/redis.md",
        redis_failover: "docs/backends/redis-failover.md",
        redlock: "docs/backends/redlock.md",
        sql: "docs/backends/sql.md",
        zookeeper: "docs/backends/zookeeper.md",
    }
}
