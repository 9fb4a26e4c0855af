//! Fixtures and assertions shared by the Redis cases.

use std::{fmt::Debug, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use leasehold_conformance::{
    Context, TTL,
    servers::{RedisServer, RedisStore},
    supervise::Port,
};
use leasehold_core::{
    Backend, Error, ErrorKind, Name,
    backend::{Answer, Claim, Share, Standing},
};
use leasehold_redis::RedisBackend;
use redis::{FromRedisValue, aio::MultiplexedConnection};

pub(crate) const NO_LINGER: Duration = Duration::ZERO;
/// A lease or linger that does not expire during a test, even on an overloaded machine.
pub(crate) const LONG_LEASE: Duration = TTL.saturating_mul(200);

pub(crate) const REDIS_DOCS: &str = include_str!("../../../docs/backends/redis.md");

/// Returns the arguments of the `ACL SETUSER` command for `user` in the Markdown text `page`.
pub(crate) fn parse_acl_command<'a>(page: &'a str, user: &str) -> Result<Vec<&'a str>> {
    let offset = page
        .find(&format!("\nACL SETUSER {user} "))
        .with_context(|| format!("the page has no ACL SETUSER command for user {user}"))?;
    let args = page[offset..].split_whitespace();
    Ok(args.take_while(|arg| *arg != "```").collect())
}

pub(crate) fn build_claim(name: &str, share: Share) -> Result<Claim> {
    Ok(Claim::new(Name::new(name)?, share, LONG_LEASE))
}

pub(crate) fn build_exclusive_claim(name: &str) -> Result<Claim> {
    build_claim(name, Share::EXCLUSIVE)
}

/// Checks that the status in `response` is `Held`, and returns its ticket.
pub(crate) fn expect_held(response: Answer) -> Result<u64> {
    match response.standing {
        Standing::Held { ticket } => Ok(ticket),
        status => bail!("expected Held, got {status:?}"),
    }
}

pub(crate) fn expect_waiting(response: Answer) -> Result<()> {
    match response.standing {
        Standing::Waiting { .. } => Ok(()),
        status => bail!("expected Waiting, got {status:?}"),
    }
}

/// Checks that `result` is an error of `kind` whose message contains all of `substrings`.
pub(crate) fn expect_error<T: Debug>(
    result: Result<T, Error>,
    kind: ErrorKind,
    substrings: &[&str],
) -> Result<Error> {
    let error = match result {
        Ok(value) => bail!("expected an error containing {substrings:?}, got {value:?}"),
        Err(error) => error,
    };
    let contains_all = substrings
        .iter()
        .all(|substring| error.message().contains(substring));
    ensure!(
        error.kind() == kind && contains_all,
        "expected {kind} containing {substrings:?}, got {error}"
    );
    Ok(error)
}

/// Runs every Lua script of `backend` on the queue of the name `x`, which it leaves empty.
pub(crate) async fn run_all_scripts(backend: &dyn Backend) -> Result<()> {
    let (writer, reader) = (build_exclusive_claim("x")?, build_claim("x", Share::READ)?);
    backend.ready().await?;
    expect_held(backend.acquire(&writer).await?)?;
    expect_held(backend.renew(&writer).await?)?;
    expect_waiting(backend.acquire(&reader).await?)?;
    ensure!(backend.release(&writer, LONG_LEASE).await?);
    ensure!(backend.list("", None).await?.lines.len() == 1);
    ensure!(backend.force(&writer.name).await?.len() == 1);
    expect_held(backend.renew(&reader).await?)?;
    ensure!(backend.release(&reader, NO_LINGER).await?);
    Ok(())
}

pub(crate) fn get_servers(cx: &Context) -> Result<&[RedisServer]> {
    Ok(cx.store_as::<RedisStore>()?.servers())
}

pub(crate) fn get_server(cx: &Context) -> Result<&RedisServer> {
    get_servers(cx)?.first().context("the store has no server")
}

/// Starts a cluster node with no peers and no slots. The caller must keep the returned bus port
/// reserved while the node runs.
pub(crate) async fn start_isolated_cluster_node() -> Result<(RedisServer, Port)> {
    let bus_port = Port::reserve()?;
    let port_arg = bus_port.to_string();
    let options = ["--cluster-enabled", "yes", "--cluster-port", &port_arg];
    Ok((RedisServer::start(&options).await?, bus_port))
}

pub(crate) fn format_address(server: &RedisServer) -> String {
    server.server().address().to_string()
}

/// Returns the case's namespace followed by `suffix`.
pub(crate) fn build_key(cx: &Context, suffix: &str) -> String {
    format!("{}{suffix}", cx.settings().namespace)
}

/// Connects to `url` without retrying.
pub(crate) async fn connect_backend(url: &str) -> Result<RedisBackend, Error> {
    RedisBackend::connect(url.parse()?).await
}

/// A direct connection to a server as the default user, which bypasses the backend.
pub(crate) struct RawClient {
    pub(crate) connection: MultiplexedConnection,
}

impl RawClient {
    pub(crate) async fn connect(server: &RedisServer) -> Result<Self> {
        let client = redis::Client::open(format!("redis://{}", format_address(server)))?;
        let config = redis::AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        let connection = client
            .get_multiplexed_async_connection_with_config(&config)
            .await?;
        Ok(Self { connection })
    }

    pub(crate) async fn send_command<T: FromRedisValue>(&self, args: &[&str]) -> Result<T> {
        let response = redis::Cmd::new()
            .arg(args)
            .query_async(&mut self.connection.clone())
            .await;
        response.with_context(|| format!("command {args:?} failed"))
    }

    /// Sends a command and discards a successful response.
    pub(crate) async fn run_command(&self, args: &[&str]) -> Result<()> {
        self.send_command(args).await
    }

    pub(crate) async fn has_key(&self, key: &str) -> Result<bool> {
        self.send_command(&["EXISTS", key]).await
    }

    /// Returns the server's Unix time in microseconds.
    pub(crate) async fn get_time_micros(&self) -> Result<u64> {
        let (seconds, micros): (u64, u64) = self.send_command(&["TIME"]).await?;
        Ok(seconds * 1_000_000 + micros)
    }

    /// Returns the server's total call count for the commands whose names start with `prefix`.
    pub(crate) async fn count_commands(&self, prefix: &str) -> Result<u64> {
        let stats: String = self.send_command(&["INFO", "commandstats"]).await?;
        let parse_call_count = |row: &str| {
            let (_, fields) = row
                .strip_prefix("cmdstat_")?
                .strip_prefix(prefix)?
                .split_once(":calls=")?;
            fields.split(',').next()?.parse::<u64>().ok()
        };
        Ok(stats.lines().filter_map(parse_call_count).sum())
    }
}
