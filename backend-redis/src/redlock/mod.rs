//! Redlock: each of several independent servers (nodes) stores a queue, in the same ticket order.

// Each module imports only the modules below it in this order: `backend`, `rounds`, `health`,
// `inspect`, `release`, `registry`, `nodes`, `responses`, `protocol`, `clock`, `quorum`, `status`.
mod backend;
mod clock;
mod health;
mod inspect;
mod nodes;
mod protocol;
mod quorum;
mod registry;
mod release;
mod responses;
mod rounds;
#[cfg(test)]
mod simulation;
mod status;

pub use self::backend::RedlockBackend;
