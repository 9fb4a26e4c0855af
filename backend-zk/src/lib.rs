//! Leasehold locks on ZooKeeper 3.6 or later.
//!
//! Each lock name has a queue, which is a container node. A claim is an ephemeral sequential child
//! of that node, and its name is compatible with Curator's `InterProcessMutex` on the same path.
//! A claim's ticket is the zxid that created it, and the ttl is the negotiated session timeout.
//!
//! ```no_run
//! # async fn connect() -> leasehold_core::Result<()> {
//! use leasehold_zookeeper::ZooKeeperBackend;
//!
//! let backend = ZooKeeperBackend::connect("zookeeper://zk1,zk2,zk3/shop".parse()?).await?;
//! # Ok(()) }
//! ```

mod backend;
mod config;
mod connection;
mod error;
mod incarnation;
mod layout;
mod notify;
mod operations;
mod response;

/// The `zookeeper-client` crate, whose types [`ZooKeeperBackend::from_connector`] takes.
pub use zookeeper_client as driver;

pub use self::backend::ZooKeeperBackend;
