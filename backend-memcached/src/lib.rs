//! Leasehold locks on one memcached server, version 1.6.18 or later.
//!
//! memcached has no scripts or transactions, so this backend is built on `add`, compare-and-swap
//! (CAS) and item expiry. A lease is an item, and a ticket is derived from the CAS id with which
//! that item was first stored.
//!
//! Most programs use this crate through the `memcached` feature of the `leasehold` crate.

mod backend;
mod config;
mod connection;
mod error;
mod incarnation;
mod layout;
mod operations;

pub use self::backend::MemcachedBackend;
