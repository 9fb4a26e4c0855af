//! A TCP proxy that lets a case run an action between two commands of one pipelined request.

use std::{mem, net::SocketAddr, sync::Arc};

use anyhow::{Result, bail, ensure};
use futures_util::{FutureExt, future::BoxFuture};
use leasehold_conformance::Context;
use leasehold_core::Backend;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::{mpsc, oneshot},
    task::JoinSet,
};

use crate::support::build_long_ttl_url;

/// A request line, and the sender that makes the proxy forward it.
type PendingLine = (String, oneshot::Sender<()>);

/// Blocks each request line until one of the `run_*` or `record_lines` methods forwards it.
pub(crate) struct InterceptingProxy {
    pub(crate) address: SocketAddr,
    pending_lines: mpsc::UnboundedReceiver<PendingLine>,
    _tasks: JoinSet<()>,
}

impl InterceptingProxy {
    pub(crate) async fn start(context: &Context) -> Result<Self> {
        let server_address = context.store()?.endpoints()[0];
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        let (line_sender, pending_lines) = mpsc::unbounded_channel();
        let mut tasks = JoinSet::new();
        tasks.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(forward_connection(
                    client,
                    server_address,
                    line_sender.clone(),
                ));
            }
        });
        Ok(Self {
            address,
            pending_lines,
            _tasks: tasks,
        })
    }

    /// Connects a backend through the proxy, and waits until it is ready.
    pub(crate) async fn connect_backend(&mut self, context: &Context) -> Result<Arc<dyn Backend>> {
        let url = build_long_ttl_url(context, self.address, "3s");
        self.record_lines(context.backend_at(&url)).await?.0
    }

    /// Runs `operation`. Before each request line is forwarded, awaits the action that `hook`
    /// returns for it, if any.
    pub(crate) async fn run_with_hook<'a, T>(
        &mut self,
        operation: impl Future<Output = T>,
        mut hook: impl FnMut(&str) -> Option<BoxFuture<'a, Result<()>>>,
    ) -> Result<T> {
        let forward_lines = async {
            while let Some((line, resume_sender)) = self.pending_lines.recv().await {
                if let Some(action) = hook(&line) {
                    action.await?;
                }
                let _ = resume_sender.send(());
            }
            bail!("the proxy's accept loop has terminated")
        };
        tokio::select! {
            output = operation => Ok(output),
            failure = forward_lines => failure,
        }
    }

    /// Runs `operation`, and awaits `action` before the first line that starts with `prefix`.
    pub(crate) async fn run_with_breakpoint<T>(
        &mut self,
        operation: impl Future<Output = T>,
        prefix: &str,
        action: impl Future<Output = Result<()>> + Send,
    ) -> Result<T> {
        let mut action = Some(action.boxed());
        let hook = |line: &str| action.take_if(|_| line.starts_with(prefix));
        let output = self.run_with_hook(operation, hook).await?;
        ensure!(action.is_none(), "no request line started with {prefix:?}");
        Ok(output)
    }

    /// Runs `operation`, and returns its output and the request lines that it sent.
    pub(crate) async fn record_lines<T>(
        &mut self,
        operation: impl Future<Output = T>,
    ) -> Result<(T, Vec<String>)> {
        let mut lines = Vec::new();
        let record_line = |line: &str| {
            lines.push(line.to_owned());
            None
        };
        Ok((self.run_with_hook(operation, record_line).await?, lines))
    }
}

async fn forward_connection(
    client: TcpStream,
    server_address: SocketAddr,
    line_sender: mpsc::UnboundedSender<PendingLine>,
) -> Result<()> {
    let server = TcpStream::connect(server_address).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (client_reader, mut client_writer) = client.into_split();
    let (mut server_reader, mut server_writer) = server.into_split();
    let forward_requests = async {
        let (mut client_reader, mut line) = (BufReader::new(client_reader), String::new());
        while client_reader.read_line(&mut line).await? > 0 {
            let (resume_sender, resume_receiver) = oneshot::channel();
            line_sender.send((line.clone(), resume_sender))?;
            resume_receiver.await?;
            server_writer
                .write_all(mem::take(&mut line).as_bytes())
                .await?;
        }
        Ok(())
    };
    tokio::select! {
        result = forward_requests => result,
        result = tokio::io::copy(&mut server_reader, &mut client_writer) => Ok(result.map(drop)?),
    }
}
