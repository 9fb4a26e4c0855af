//! Leasehold locks on PostgreSQL, MySQL, MariaDB and SQLite, and a [`Fence`] that checks fencing
//! tokens in the application's transactions.
//!
//! Each lock is one row of a table that is created on first use. Every operation is one short
//! transaction that the server completes without further input from the client. All timestamps
//! come from the database's clock.
//!
//! The features `postgres`, `mysql` and `sqlite` each enable one driver, and `tls` enables rustls.
#![cfg(any(feature = "postgres", feature = "mysql", feature = "sqlite"))]

mod backend;
mod config;
mod connection;
mod dialect;
mod error;
mod fence;
mod lines;
mod log;
mod notify;
mod rows;
mod sweep;
mod table;

pub use sqlx;

pub use self::{backend::SqlBackend, dialect::Database, fence::Fence, table::Table};
