//! Replicated Redis, with Sentinel or as a Cluster.

mod cluster;
mod node;
mod sentinel;
mod store;
mod topology;

pub use self::{
    node::{RedisNode, RedisShard},
    store::RedisFailoverStore,
    topology::RedisFailover,
};
