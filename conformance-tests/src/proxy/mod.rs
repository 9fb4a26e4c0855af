//! A loopback TCP proxy that injects network faults without root privileges.

mod channel;
mod controls;
mod listener;
mod relay;

pub(crate) use self::channel::FaultChannel;
pub use self::{
    controls::FaultControls,
    listener::{FaultProxies, FaultProxy},
};
