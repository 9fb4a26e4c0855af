//! Forwards the TCP connections of a fault proxy.

use std::{io, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::mpsc,
    task::JoinSet,
    time::{Instant, timeout},
};

use super::{
    channel::{Direction, FaultChannel, find_subslice},
    controls::FaultControls,
};

/// How long replies are forwarded after the client closes its side. A stalled server never closes
/// its side, so each reconnect would otherwise leak two sockets.
const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// The target and settings of one proxy.
#[derive(Debug)]
pub(super) struct Route {
    pub(super) target: Mutex<SocketAddr>,
    pub(super) controls: FaultControls,
    /// Patterns to find in replies, each with a replacement of the same length.
    pub(super) rewrites: Vec<(String, String)>,
}

impl Route {
    pub(super) async fn accept_connections(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                // `accept` fails if the client has already disconnected.
                accept_result = listener.accept() => if let Ok((client, _)) = accept_result {
                    connections.spawn(Connection::new(self.clone()).run(client));
                },
                Some(_) = connections.join_next() => {}
            }
        }
    }

    fn rewrite_addresses(&self, reply: &mut [u8]) {
        for (server_pattern, proxy_pattern) in &self.rewrites {
            while let Some(offset) = find_subslice(reply, server_pattern.as_bytes()) {
                reply[offset..offset + proxy_pattern.len()]
                    .copy_from_slice(proxy_pattern.as_bytes());
            }
        }
    }
}

struct Connection {
    route: Arc<Route>,
    channel: FaultChannel,
}

impl Connection {
    fn new(route: Arc<Route>) -> Self {
        let channel = FaultChannel::new(&route.controls);
        route.controls.0.send_modify(|state| {
            state.open_count += 1;
            state.accepted_count += 1;
        });
        Self { route, channel }
    }

    async fn run(self, mut client: TcpStream) {
        let result = self
            .channel
            .run_until_reset(self.forward_connection(&mut client))
            .await;
        if result.is_err() {
            // A zero linger turns the close into a reset. It fails only if the client has
            // disconnected.
            let _ = client.set_zero_linger();
        }
    }

    async fn forward_connection(&self, client: &mut TcpStream) -> io::Result<()> {
        self.channel
            .wait_for_delivery(Direction::Requests, Instant::now())
            .await;
        let target = *self.route.target.lock();
        let mut server = TcpStream::connect(target).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let (client_reader, client_writer) = client.split();
        let (server_reader, server_writer) = server.split();
        let mut requests =
            pin!(self.forward_stream(Direction::Requests, client_reader, server_writer));
        let mut replies =
            pin!(self.forward_stream(Direction::Replies, server_reader, client_writer));
        tokio::select! {
            request_result = &mut requests => {
                request_result?;
                timeout(HALF_CLOSE_TIMEOUT, replies).await?
            }
            reply_result = &mut replies => {
                reply_result?;
                requests.await
            }
        }
    }

    /// Copies data from `reader` to `writer`. Reading continues while earlier chunks are delayed,
    /// so that delays overlap as they do on a network.
    async fn forward_stream(
        &self,
        direction: Direction,
        mut reader: ReadHalf<'_>,
        mut writer: WriteHalf<'_>,
    ) -> io::Result<()> {
        let (chunk_sender, mut chunk_receiver) = mpsc::channel(1024);
        let read_loop = async move {
            let mut buffer = vec![0; 64 * 1024];
            // A read error is treated as EOF, which is delivered after the queued chunks.
            while let Ok(byte_count @ 1..) = reader.read(&mut buffer).await {
                let mut chunk = buffer[..byte_count].to_vec();
                let delivery_time = match direction {
                    Direction::Requests => self.channel.schedule_request(&chunk),
                    Direction::Replies => {
                        self.route.rewrite_addresses(&mut chunk);
                        self.channel.schedule_reply()?
                    }
                };
                chunk_sender
                    .send((delivery_time, chunk))
                    .await
                    .map_err(io::Error::other)?;
            }
            Ok(())
        };
        let write_loop = async {
            while let Some((delivery_time, chunk)) = chunk_receiver.recv().await {
                self.channel
                    .wait_for_delivery(direction, delivery_time)
                    .await;
                // Reply write errors are ignored, because a disconnected client's requests must
                // still be delivered.
                match writer.write_all(&chunk).await {
                    Err(error) if direction == Direction::Requests => return Err(error),
                    _ => {}
                }
            }
            self.channel
                .wait_for_delivery(direction, Instant::now())
                .await;
            let _ = writer.shutdown().await;
            Ok(())
        };
        tokio::try_join!(read_loop, write_loop).map(drop)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.route
            .controls
            .0
            .send_modify(|state| state.open_count -= 1);
    }
}
