//! A minimal ZooKeeper client, independent of the driver under test.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result, bail};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

const OP_COUNT_DESCENDANTS: i32 = 104;
const OP_CLOSE_SESSION: i32 = -11;
const ERROR_NO_NODE: i32 = -101;

/// Sends a four-letter `command`, and returns the response.
pub(super) async fn send_command(server: SocketAddr, command: &str) -> Result<String> {
    let mut stream = TcpStream::connect(server).await?;
    stream.write_all(command.as_bytes()).await?;
    let mut response = String::new();
    // During startup, a server may accept the connection and never respond.
    timeout(Duration::from_secs(2), stream.read_to_string(&mut response)).await??;
    Ok(response)
}

/// Returns `standalone`, `leader` or `follower`, or an error if the server is not serving requests.
pub(super) async fn fetch_mode(server: SocketAddr) -> Result<String> {
    let response = send_command(server, "srvr").await?;
    let mode = response
        .lines()
        .find_map(|line| line.strip_prefix("Mode: "));
    mode.map(str::to_owned).with_context(|| response.clone())
}

/// Counts the descendants of the node at `path`.
pub(super) async fn count_descendants(server: SocketAddr, path: &str) -> Result<usize> {
    let mut stream = TcpStream::connect(server).await?;
    // The fields are the protocol version, last zxid, timeout, session id and password length.
    send_request(&mut stream, &[0, 0, 0, 10_000, 0, 0, 16], &[0; 16]).await?;
    let request = [1, OP_COUNT_DESCENDANTS, path.len().try_into()?];
    let response = send_request(&mut stream, &request, path.as_bytes()).await?;
    send_request(&mut stream, &[2, OP_CLOSE_SESSION], &[]).await?;
    // The fields are the xid, the zxid (two words), the error code and the count.
    match response[..] {
        [_, _, _, 0, count] => Ok(count.try_into()?),
        [_, _, _, ERROR_NO_NODE] => Ok(0),
        _ => bail!("unexpected response to getAllChildrenNumber: {response:?}"),
    }
}

/// Sends a frame of 32-bit `words` followed by `bytes`, and returns the response as 32-bit words.
async fn send_request(stream: &mut TcpStream, words: &[i32], bytes: &[u8]) -> Result<Vec<i32>> {
    let length = i32::try_from(words.len() * 4 + bytes.len())?;
    let words = [&[length], words].concat().into_iter();
    let frame = Vec::from_iter(
        words
            .flat_map(i32::to_be_bytes)
            .chain(bytes.iter().copied()),
    );
    stream.write_all(&frame).await?;
    let mut response = vec![0; stream.read_u32().await?.try_into()?];
    stream.read_exact(&mut response).await?;
    Ok(response
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(i32::from_be_bytes)
        .collect())
}
