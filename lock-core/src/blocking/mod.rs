//! Locks for synchronous code.
//!
//! Each method is the [async one](crate::Locks) of the same name, awaited on the calling thread.
//! Renewals run on the library's background thread.

mod block_on;
mod locks;
mod request;

pub use self::{
    locks::{Election, Locks, Owner},
    request::{Guard, Request},
};
