//! The [topologies](crate::Topology) that Leasehold's own backends are tested on.

mod existing;
mod memcached;
mod redis;
mod redis_failover;
mod sql;
mod zookeeper;

pub use self::existing::Existing;
pub use self::memcached::{Memcached, MemcachedStore};
pub use self::redis::{Redis, RedisServer, RedisStore};
pub use self::redis_failover::{RedisFailover, RedisFailoverStore, RedisNode, RedisShard};
pub use self::sql::{MySql, PgBouncer, Postgres, SqlServer, Sqlite};
pub use self::zookeeper::{ZooKeeper, ZooKeeperStore};
