//! Opens a driver connection, with the TLS settings of the URL if it has any.

use std::sync::Arc;

use redis::{AsyncConnectionConfig, RedisResult, aio::MultiplexedConnection};
use tokio_util::task::AbortOnDropHandle;

use crate::config::ServerClient;

#[derive(Clone)]
pub(super) struct OpenConnection {
    pub(super) connection: MultiplexedConnection,
    /// The task that reads and writes a TLS stream. The driver owns the task of other connections.
    _stream_task: Option<Arc<AbortOnDropHandle<()>>>,
}

/// Connects to `server` on the current runtime.
pub(super) async fn open_connection(
    server: &ServerClient,
    config: AsyncConnectionConfig,
) -> RedisResult<OpenConnection> {
    #[cfg(feature = "tls")]
    if let Some(tls) = &server.tls
        && let info = server.client.get_connection_info()
        && let redis::ConnectionAddr::Tcp(host, port) = info.addr()
    {
        let server_name = host.clone().try_into().map_err(std::io::Error::other)?;
        let stream = tokio::net::TcpStream::connect((host.as_str(), *port)).await?;
        stream.set_nodelay(true)?;
        let stream = tls.connector.connect(server_name, stream).await?;
        let (connection, stream_task) =
            MultiplexedConnection::new_with_config(info.redis_settings(), stream, config).await?;
        return Ok(OpenConnection {
            connection,
            _stream_task: Some(Arc::new(AbortOnDropHandle::new(tokio::spawn(stream_task)))),
        });
    }
    Ok(OpenConnection {
        connection: (server
            .client
            .get_multiplexed_async_connection_with_config(&config))
        .await?,
        _stream_task: None,
    })
}
