//! Checks fencing tokens on a value in the application's own Redis.

use leasehold_core::{Error, ErrorKind, Result, Token};
use redis::{FromRedisValue, ToSingleRedisArg, Value, aio::ConnectionLike};

use crate::{
    error::{convert_driver_error, convert_server_error},
    lua,
};

/// The endpoint in errors. The application's connection does not expose its address.
const ENDPOINT: &str = "the fenced value's Redis";

/// A Redis value that rejects any token older than one that has already read or written it.
///
/// A holder can be paused past the end of its lease, and then resume as if it still held the lock.
/// Only a check in the data store can reject its writes. The lock can be on any backend.
///
/// ```no_run
/// # use leasehold_core::Token;
/// # use leasehold_redis::{Fence, driver::aio::MultiplexedConnection};
/// # async fn sell_item(mut redis: MultiplexedConnection, token: Token) -> leasehold_core::Result<()> {
/// let stock = Fence::new("stock:42");
/// let item_count: Option<u32> = stock.read(&mut redis, token).await?;
/// if let Some(item_count @ 1..) = item_count {
///     stock.write(&mut redis, token, item_count - 1).await?;
/// }
/// # Ok(()) }
/// ```
///
/// The key is a hash with the fields `value` and `fence`. Both fields therefore expire, fail over
/// and migrate between cluster shards together, and `HGET key value` reads without a token. After
/// the key is deleted, the next request is accepted with any token.
///
/// All tokens for one key must come from exclusive holds of one lock. Readers and semaphore
/// permits hold concurrently, so their tokens do not fence writes.
///
/// # Errors
///
/// - [`Lost`](ErrorKind::Lost): the key has a newer token, and nothing was changed.
/// - [`Unavailable`](ErrorKind::Unavailable): the request may have been executed. It can be retried.
/// - [`Config`](ErrorKind::Config): the key contains other data, or `EVAL`, `HGET` or `HSET` is denied.
/// - [`InvalidInput`](ErrorKind::InvalidInput): the value cannot be converted to the requested type.
///
/// # Cancel safety
///
/// A request whose future is dropped may still be executed, atomically.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fence {
    key: String,
}

impl Fence {
    /// Creates a handle for the value at `key`, which does not have to exist yet.
    pub fn new(key: impl Into<String>) -> Self {
        Self { key: key.into() }
    }

    /// Reads the value and records `token`. Older tokens are rejected from then on, so no stale
    /// write can be applied between this read and the following write.
    pub async fn read<T: FromRedisValue>(
        &self,
        connection: &mut impl ConnectionLike,
        token: Token,
    ) -> Result<Option<T>> {
        let value = self.execute_script(connection, token, Vec::new()).await?;
        FromRedisValue::from_redis_value(value).map_err(|_| {
            let (key, expected_type) = (&self.key, std::any::type_name::<T>());
            Error::invalid_input(format_args!(
                "the value at {key:?} cannot be converted to {expected_type}"
            ))
        })
    }

    /// Writes `value`. The same `token` can write any number of times.
    pub async fn write(
        &self,
        connection: &mut impl ConnectionLike,
        token: Token,
        value: impl ToSingleRedisArg,
    ) -> Result<()> {
        let value = value.to_redis_args();
        (self.execute_script(connection, token, value).await).map(drop)
    }

    /// Executes `fence.lua`. An empty `value` selects a read.
    async fn execute_script(
        &self,
        connection: &mut impl ConnectionLike,
        token: Token,
        value: Vec<Vec<u8>>,
    ) -> Result<Value> {
        let (key, token) = (&self.key, u64::from(token));
        let mut command = redis::cmd("EVAL");
        command.arg(lua::FENCE_SOURCE).arg(1).arg(key);
        command.arg(format!("{token:019}")).arg(value);
        let response = command.query_async::<(u64, Value)>(connection).await;
        let (highest_token, value) = response.map_err(|error| match error.code() {
            Some("WRONGTYPE") => Error::config(format_args!(
                "a fenced value must be a hash, but {key:?} has another type: move its value to \
                 the field \"value\" of a hash"
            )),
            Some(code) => {
                let detail = error.detail().unwrap_or_default();
                convert_server_error(ENDPOINT, code, detail, Some(key))
            }
            None => convert_driver_error(ENDPOINT, &error),
        })?;
        if highest_token > token {
            let message = format_args!(
                "token {token} was rejected because {key:?} has the newer token {highest_token}"
            );
            return Err(Error::new(ErrorKind::Lost, message));
        }
        Ok(value)
    }
}
