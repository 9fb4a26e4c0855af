//! The memcached protocol: commands, connections, the connection pool and server statistics.

pub(crate) mod command;
mod pool;
mod stats;
mod stream;

pub(crate) use self::{
    pool::{ConnectionPool, ConnectionRole},
    stats::{ServerStats, StatsTable},
    stream::Connection,
};
