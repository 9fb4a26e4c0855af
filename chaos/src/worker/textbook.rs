//! The control lock: `SET key id NX PX ttl` to acquire, and compare-and-delete to release.
//!
//! This is the safest form of that algorithm: the guard measures the ttl from before the request
//! was sent, and `is_held()` is false after that deadline.

use std::{sync::Arc, time::Duration};

use leasehold::{Error, ErrorKind, Result, backend::StoreUrl};
use parking_lot::Mutex;
use redis::{Cmd, FromRedisValue, aio::MultiplexedConnection};
use tokio::time::{Instant, sleep};

const RETRY_INTERVAL: Duration = Duration::from_millis(10);
const RELEASE_SCRIPT: &str =
    "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end return 0";

#[derive(Clone)]
pub(super) struct TextbookClient {
    redis_client: redis::Client,
    connection: Arc<Mutex<Option<MultiplexedConnection>>>,
    ttl: Duration,
}

pub(super) struct TextbookGuard {
    client: TextbookClient,
    key: &'static str,
    owner_id: u64,
    deadline: Instant,
}

impl TextbookClient {
    pub(super) fn new(url: &StoreUrl) -> Result<Self> {
        let address = url.hosts(6379)?.swap_remove(0);
        Ok(Self {
            redis_client: redis::Client::open(address).map_err(Error::config)?,
            connection: Arc::default(),
            ttl: url.settings().ttl,
        })
    }

    pub(super) async fn acquire_lock(
        &self,
        key: &'static str,
        timeout: Option<Duration>,
    ) -> Result<TextbookGuard> {
        let (owner_id, started_at) = (rand::random::<u64>(), Instant::now());
        let mut set_command = redis::cmd("SET");
        set_command.arg(key).arg(owner_id).arg("NX");
        set_command.arg("PX").arg(self.ttl.as_millis().to_string());
        while timeout.is_none_or(|timeout| started_at.elapsed() < timeout) {
            let deadline = Instant::now() + self.ttl.mul_f64(0.98);
            if self.send_command(&set_command).await? {
                let client = self.clone();
                return Ok(TextbookGuard {
                    client,
                    key,
                    owner_id,
                    deadline,
                });
            }
            sleep(RETRY_INTERVAL).await;
        }
        let message = format!("key {key:?} still existed when the timeout elapsed");
        Err(Error::new(ErrorKind::TimedOut, message))
    }

    /// Sends `command`. Any error discards the connection, so that the next call reconnects.
    async fn send_command<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        let cached_connection = self.connection.lock().clone();
        let mut connection = match cached_connection {
            Some(connection) => connection,
            None => (self.redis_client.get_multiplexed_async_connection().await)
                .map_err(Error::unavailable)?,
        };
        let reply = command.query_async(&mut connection).await;
        *self.connection.lock() = reply.is_ok().then_some(connection);
        reply.map_err(Error::unavailable)
    }
}

impl TextbookGuard {
    pub(super) fn is_held(&self) -> bool {
        Instant::now() < self.deadline
    }

    pub(super) async fn release(self) -> Result<()> {
        let mut release_command = redis::cmd("EVAL");
        release_command
            .arg(RELEASE_SCRIPT)
            .arg(1)
            .arg(self.key)
            .arg(self.owner_id);
        self.client.send_command(&release_command).await
    }
}
