//! Verifies the effect of each fault that the proxy injects.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Result, ensure};
use leasehold_conformance::{
    Store, Suite,
    proxy::{FaultProxies, FaultProxy},
    wait_until,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    time::{Instant, timeout},
};

use crate::support::register_tests;

/// Exceeds the delivery time of any data that the proxy does not block.
const OBSERVATION_PERIOD: Duration = Duration::from_millis(300);

pub(crate) fn add_tests(suite: Suite) -> Suite {
    register_tests!(
        suite,
        blackhole_buffers_traffic_until_cleared,
        reset_closes_open_connections_and_reject_closes_new_ones,
        blackholed_open_connections_stay_blocked,
        request_is_delivered_when_its_reply_is_dropped,
        delays_apply_in_both_directions,
        retarget_affects_only_new_connections,
        server_addresses_in_replies_are_rewritten,
    )
}

/// A TCP server that records each request and sends it back.
struct EchoServer {
    address: SocketAddr,
    requests: mpsc::UnboundedReceiver<Vec<u8>>,
}

impl EchoServer {
    async fn start() -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        let (request_sender, requests) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let request_sender = request_sender.clone();
                tokio::spawn(async move {
                    let mut buffer = [0; 256];
                    while let byte_count @ 1.. = client.read(&mut buffer).await? {
                        request_sender.send(buffer[..byte_count].to_vec())?;
                        client.write_all(&buffer[..byte_count]).await?;
                    }
                    anyhow::Ok(())
                });
            }
        });
        Ok(Self { address, requests })
    }

    async fn start_with_proxy() -> Result<(Self, FaultProxy, TcpStream)> {
        let mut server = Self::start().await?;
        let proxy = FaultProxy::open(server.address).await?;
        let mut client = TcpStream::connect(proxy.address()).await?;
        assert_eq!(send_request(&mut client, "hello").await?, "hello");
        server.requests.recv().await;
        Ok((server, proxy, client))
    }
}

async fn send_request(client: &mut TcpStream, request: &str) -> Result<String> {
    client.write_all(request.as_bytes()).await?;
    read_reply(client, request.len()).await
}

async fn read_reply(client: &mut TcpStream, byte_count: usize) -> Result<String> {
    let mut reply = vec![0; byte_count];
    client.read_exact(&mut reply).await?;
    Ok(String::from_utf8(reply)?)
}

async fn send_on_new_connection(proxy: &FaultProxy) -> Result<String> {
    send_request(&mut TcpStream::connect(proxy.address()).await?, "new").await
}

async fn blackhole_buffers_traffic_until_cleared() -> Result<()> {
    let (mut server, proxy, mut client) = EchoServer::start_with_proxy().await?;
    proxy.blackhole();
    assert!(
        timeout(OBSERVATION_PERIOD, send_request(&mut client, "late"))
            .await
            .is_err()
    );
    assert!(server.requests.is_empty());
    proxy.pause_replies();
    assert_eq!(server.requests.recv().await, Some(b"late".to_vec()));
    assert!(
        timeout(OBSERVATION_PERIOD, read_reply(&mut client, 4))
            .await
            .is_err()
    );
    proxy.clear_faults();
    assert_eq!(read_reply(&mut client, 4).await?, "late");
    Ok(())
}

async fn reset_closes_open_connections_and_reject_closes_new_ones() -> Result<()> {
    let (_server, proxy, mut client) = EchoServer::start_with_proxy().await?;
    assert_eq!(proxy.open_connections(), 1);
    proxy.reset();
    assert!(send_request(&mut client, "old").await.is_err());
    assert_eq!(send_on_new_connection(&proxy).await?, "new");
    proxy.reject_connections();
    assert!(send_on_new_connection(&proxy).await.is_err());
    proxy.clear_faults();
    assert_eq!(send_on_new_connection(&proxy).await?, "new");
    assert_eq!(proxy.accepted_connections(), 4);
    wait_until("the connections to close", || async {
        ensure!(proxy.open_connections() == 0);
        Ok(())
    })
    .await
}

async fn blackholed_open_connections_stay_blocked() -> Result<()> {
    let (_server, proxy, mut client) = EchoServer::start_with_proxy().await?;
    proxy.blackhole_open_connections();
    assert_eq!(send_on_new_connection(&proxy).await?, "new");
    proxy.clear_faults();
    assert!(
        timeout(OBSERVATION_PERIOD, send_request(&mut client, "old"))
            .await
            .is_err()
    );
    Ok(())
}

async fn request_is_delivered_when_its_reply_is_dropped() -> Result<()> {
    let (mut server, proxy, mut client) = EchoServer::start_with_proxy().await?;
    proxy.drop_reply_to("SET");
    assert_eq!(send_request(&mut client, "GET x").await?, "GET x");
    assert!(send_request(&mut client, "SET x").await.is_err());
    server.requests.recv().await;
    assert_eq!(server.requests.recv().await, Some(b"SET x".to_vec()));

    proxy.drop_reply_after(1);
    assert_eq!(send_on_new_connection(&proxy).await?, "new");
    assert!(send_on_new_connection(&proxy).await.is_err());
    assert_eq!(send_on_new_connection(&proxy).await?, "new");
    assert_eq!(proxy.dropped_replies(), 2);
    Ok(())
}

async fn delays_apply_in_both_directions() -> Result<()> {
    let (mut server, proxy, mut client) = EchoServer::start_with_proxy().await?;
    proxy.delay_requests(OBSERVATION_PERIOD);
    proxy.delay_replies(OBSERVATION_PERIOD);
    let send_time = Instant::now();
    client.write_all(b"slow").await?;
    server.requests.recv().await;
    assert!(send_time.elapsed() >= OBSERVATION_PERIOD);
    assert_eq!(read_reply(&mut client, 4).await?, "slow");
    assert!(send_time.elapsed() >= 2 * OBSERVATION_PERIOD);
    Ok(())
}

async fn retarget_affects_only_new_connections() -> Result<()> {
    let ((first_server, proxy, mut client), second_server) = (
        EchoServer::start_with_proxy().await?,
        EchoServer::start().await?,
    );
    proxy.retarget(second_server.address);
    send_request(&mut client, "old").await?;
    assert_eq!(
        (first_server.requests.len(), second_server.requests.len()),
        (1, 0)
    );
    send_on_new_connection(&proxy).await?;
    assert_eq!(
        (first_server.requests.len(), second_server.requests.len()),
        (1, 1)
    );
    Ok(())
}

impl Store for EchoServer {
    fn endpoints(&self) -> Vec<SocketAddr> {
        vec![self.address]
    }

    fn url(&self, endpoints: &[SocketAddr]) -> String {
        format!("echo://{}", endpoints[0])
    }

    fn address_patterns(&self, endpoint: SocketAddr) -> Vec<String> {
        vec![format!("MOVED {endpoint}")]
    }
}

async fn server_addresses_in_replies_are_rewritten() -> Result<()> {
    let server = EchoServer::start().await?;
    let proxies = FaultProxies::open(&server).await?;
    let (server_address, proxy_address) = (server.address, proxies.endpoints()[0]);
    let mut client = TcpStream::connect(proxy_address).await?;
    let reply = send_request(
        &mut client,
        &format!("MOVED {server_address}, {server_address}"),
    )
    .await?;
    assert_eq!(reply, format!("MOVED {proxy_address}, {server_address}"));
    Ok(())
}
