//! Loopback port reservations that are safe across parallel tests.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    ops::Range,
};

use anyhow::{Context, Result};
use tokio::net::TcpSocket;

/// The range is below the kernel's ephemeral ports. Every port has five digits, so that a fault
/// proxy can replace one in a response without changing the response's length.
const PORT_RANGE: Range<u16> = 12_000..32_000;

/// A free TCP port on 127.0.0.1, reserved until this is dropped.
///
/// The reservation is a UDP socket bound to the same port number. It is visible to every process,
/// persists while a server is down, and is released by the kernel when its owner exits.
#[derive(Debug)]
pub struct Port {
    address: SocketAddr,
    _reservation: UdpSocket,
}

impl Port {
    /// Reserves a port.
    pub fn reserve() -> Result<Self> {
        let mut attempts = (0..1000).map(|_| Self::try_reserve(rand::random_range(PORT_RANGE)));
        (attempts.find_map(Result::ok)).context("no free port on 127.0.0.1 after 1000 attempts")
    }

    fn try_reserve(number: u16) -> std::io::Result<Self> {
        let address = (Ipv4Addr::LOCALHOST, number).into();
        let reservation = UdpSocket::bind(address)?;
        let probe = TcpSocket::new_v4()?;
        probe.set_reuseaddr(true)?;
        probe.bind(address)?;
        Ok(Self {
            address,
            _reservation: reservation,
        })
    }

    /// Returns the port number.
    pub fn number(&self) -> u16 {
        self.address.port()
    }

    /// Returns the port's socket address on 127.0.0.1.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

/// Formats the port number without the IP address.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number().fmt(f)
    }
}
