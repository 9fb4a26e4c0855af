//! Tests the engine through the public API, over a simulated network and on tokio's paused clock.

mod batching;
#[cfg(feature = "blocking")]
mod blocking;
mod cancellation;
mod deadlines;
mod harness;
mod input;
mod local_handoff;
mod lost_work;
mod outages;
mod primitives;
mod random_schedules;
mod scale;
mod telemetry;
mod threads;
mod timeouts;
mod urls;
mod wrappers;
