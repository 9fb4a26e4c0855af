//! Protocol-independent TCP probes that verify the effect of a fault on a server.

use std::{io::ErrorKind, net::SocketAddr};

use futures_util::future::join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_util::task::AbortOnDropHandle;

/// Returns the number of `endpoints` for which `connect` fails with `ConnectionRefused`.
pub(super) async fn count_refused_connections(endpoints: &[SocketAddr]) -> usize {
    let results = join_all(endpoints.iter().map(TcpStream::connect)).await;
    let errors = results.into_iter().filter_map(Result::err);
    errors
        .filter(|error| error.kind() == ErrorKind::ConnectionRefused)
        .count()
}

/// Sends CRLF to `endpoint`, half-closes the connection and waits for data or EOF. Every running,
/// reachable server either responds or closes the connection.
pub(super) async fn probe_endpoint(endpoint: SocketAddr) {
    let _ = async {
        let mut stream = TcpStream::connect(endpoint).await?;
        stream.write_all(b"\r\n").await?;
        stream.shutdown().await?;
        stream.read(&mut [0]).await
    }
    .await;
}

/// One `probe_endpoint` task per endpoint. The tasks are aborted on drop.
pub(super) struct BackgroundProbes(Vec<AbortOnDropHandle<()>>);

impl BackgroundProbes {
    pub(super) fn spawn(endpoints: &[SocketAddr]) -> Self {
        let tasks = endpoints
            .iter()
            .map(|&endpoint| tokio::spawn(probe_endpoint(endpoint)));
        Self(tasks.map(AbortOnDropHandle::new).collect())
    }

    pub(super) fn count_pending(&self) -> usize {
        self.0.iter().filter(|task| !task.is_finished()).count()
    }
}
