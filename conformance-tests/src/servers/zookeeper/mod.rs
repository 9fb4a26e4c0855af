//! A single ZooKeeper server, or an ensemble of three.

mod launch;
mod protocol;
mod store;
mod topology;

pub use self::{store::ZooKeeperStore, topology::ZooKeeper};
