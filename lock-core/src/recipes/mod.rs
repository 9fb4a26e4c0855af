//! Lock primitives that are composed of requests and guards, and never access a claim.

mod election;
mod lock_all;
mod once;
mod owner;

#[cfg(feature = "blocking")]
pub(crate) use self::once::OnceAttempt;
pub use self::{
    election::Election,
    lock_all::{Guards, Holds, LockAll},
    owner::{OwnedLock, Owner, OwnerGuard},
};
