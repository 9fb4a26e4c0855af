//! The backend trait, the lock engine and the memory backend of Leasehold.
//!
//! Applications use the `leasehold` crate, which adds the stores. Depend on this crate to write a
//! [backend], or a library that takes [`Locks`] and leaves the choice of store to its users.

pub mod backend;
#[cfg(feature = "blocking")]
pub mod blocking;
mod builder;
mod clock;
mod engine;
mod error;
mod fork;
mod guard;
mod held;
mod hold;
mod inspection;
mod lease;
mod locks;
mod memory;
mod name;
mod receipt;
mod recipes;
mod request;
mod settings;
mod telemetry;
mod token;
mod weak_map;

pub use self::{
    backend::{Backend, Caution, Guarantees},
    builder::Builder,
    error::{Error, ErrorKind, Result},
    guard::Guard,
    hold::Hold,
    inspection::{Claimant, Inspection},
    locks::Locks,
    memory::Memory,
    name::Name,
    recipes::{Election, Guards, Holds, Owner, OwnerGuard},
    request::Request,
    settings::{Namespace, Settings, parse_duration},
    token::Token,
};

/// The type parameters of [`Request`], for code that is generic over requests.
pub mod target {
    pub use crate::{
        held::Held,
        recipes::{LockAll, OwnedLock},
        request::{Lock, Semaphore, Target},
    };
}
