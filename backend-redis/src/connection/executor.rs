//! Executes one script or command on one bucket, over any [`Transport`].

use std::{sync::Arc, time::Duration};

use leasehold_core::{Error, Result, Settings};
use parking_lot::Mutex;
use redis::{Cmd, ServerErrorKind, Value};
use tokio::time::Instant;

use super::transport::{ConnectionRole, Route, Transport};
use crate::{
    error::{build_foreign_key_error, convert_server_error},
    layout::{
        Bucket, ClientId,
        arguments::{ArgumentWriter, BatchItem},
    },
    lua::Script,
};

/// The interval at which acquire requests check that eviction is still disabled.
const EVICTION_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A script and the options for executing it.
#[derive(Clone, Copy)]
pub(crate) struct ScriptCall {
    pub(crate) script: &'static Script,
    pub(crate) role: ConnectionRole,
    /// If true, the script fails on a server that may evict locks.
    pub(crate) checks_eviction: bool,
    /// If true, `KEYS` includes the Redlock ticket keys.
    pub(crate) uses_ticket_keys: bool,
}

impl ScriptCall {
    pub(crate) fn new(script: &'static Script) -> Self {
        Self {
            script,
            role: ConnectionRole::Main,
            checks_eviction: false,
            uses_ticket_keys: false,
        }
    }
}

/// The response to one script call.
pub(crate) struct ScriptOutput {
    /// One value per item, followed by any values that describe the server.
    pub(crate) values: Vec<Value>,
    /// The time from which leases count, if it precedes the request.
    pub(crate) lease_start: Option<Instant>,
}

/// Executes scripts for one client in one namespace.
pub(crate) struct ScriptExecutor {
    transport: Arc<dyn Transport>,
    buckets: Vec<Bucket>,
    client_id: ClientId,
    settings: Settings,
    /// The time of the last successful check of the eviction policy.
    last_eviction_check: Mutex<Option<Instant>>,
}

impl ScriptExecutor {
    pub(crate) fn new(
        transport: Arc<dyn Transport>,
        client_id: ClientId,
        settings: &Settings,
    ) -> Self {
        Self {
            buckets: Bucket::build_all(&settings.namespace, transport.is_cluster()),
            transport,
            client_id,
            settings: settings.clone(),
            last_eviction_check: Mutex::new(None),
        }
    }

    pub(crate) fn transport(&self) -> &dyn Transport {
        &*self.transport
    }

    pub(crate) fn buckets(&self) -> &[Bucket] {
        &self.buckets
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(crate) fn is_eviction_check_due(&self) -> bool {
        !self.settings.evictable
            && (self.last_eviction_check.lock())
                .is_none_or(|checked_at| checked_at.elapsed() >= EVICTION_CHECK_INTERVAL)
    }

    /// Executes `call` for `items`, which must all belong to `bucket`. `write_arguments` appends
    /// the script's own arguments. The script is sent by hash, and by source if it is not cached.
    pub(crate) async fn execute_script<T: BatchItem>(
        &self,
        call: ScriptCall,
        bucket: &Bucket,
        items: &[&T],
        write_arguments: &(impl Fn(&mut ArgumentWriter<T>) + Sync),
    ) -> Result<ScriptOutput> {
        let epoch = self.transport.epoch();
        let build_command = |command_name: &str, script: &str| {
            let mut command = Cmd::with_capacity(16 + 4 * items.len(), 128 + 192 * items.len());
            let key_count = 1 + items.len() * if call.uses_ticket_keys { 3 } else { 2 };
            command.arg(command_name).arg(script).arg(key_count);
            command.arg(&bucket.marker_key);
            let mut writer = ArgumentWriter::new(&mut command, items, self.client_id);
            writer.write_keys(&bucket.lock_prefix);
            writer.write_keys(&bucket.queue_prefix);
            if call.uses_ticket_keys {
                writer.write_keys(&bucket.tickets_prefix);
            }
            writer.command.arg(items.len());
            writer.command.arg(self.settings.grace.as_micros());
            writer.command.arg(call.checks_eviction);
            match epoch {
                Some(epoch) => writer.command.arg(epoch),
                None => writer.command.arg(""),
            };
            write_arguments(&mut writer);
            command
        };
        let route = Route {
            role: call.role,
            slot: bucket.slot,
            epoch,
        };
        let command = build_command("EVALSHA", &call.script.hash);
        let mut response = self.transport.send_command(route, &command).await?;
        if let Value::ServerError(error) = &response.value
            && error.kind() == Some(ServerErrorKind::NoScript)
        {
            // Unlike SCRIPT LOAD followed by EVALSHA, EVAL cannot race with a script cache flush.
            let command = build_command("EVAL", call.script.source);
            response = self.transport.send_command(route, &command).await?;
        }
        let values = match response.value {
            Value::Array(values) if values.len() >= items.len() => values,
            shared_value @ Value::Int(_) => vec![shared_value; items.len()],
            Value::ServerError(error) => return Err(self.convert_error(&error, &bucket.marker_key)),
            _ => return Err(self.build_parse_error(&bucket.marker_key)),
        };
        if call.checks_eviction {
            *self.last_eviction_check.lock() = Some(Instant::now());
        }
        Ok(ScriptOutput {
            values,
            lease_start: response.lease_start,
        })
    }

    /// Sends `command` to the primary of `bucket`, and converts an error response to an error.
    pub(crate) async fn execute_command(&self, bucket: &Bucket, command: &Cmd) -> Result<Value> {
        let route = Route {
            role: ConnectionRole::Main,
            slot: bucket.slot,
            epoch: None,
        };
        match self.transport.send_command(route, command).await?.value {
            Value::ServerError(error) => Err(self.convert_error(&error, &bucket.lock_prefix)),
            value => Ok(value),
        }
    }

    /// Parses one of `values` per item. An error names the lock key of its item.
    pub(crate) fn parse_values<T: BatchItem, R>(
        &self,
        bucket: &Bucket,
        items: &[&T],
        values: Vec<Value>,
        parse_value: impl Fn(Value) -> Option<R>,
    ) -> Vec<Result<R>> {
        let parse_item = |(item, value): (&&T, Value)| {
            let build_key = || format!("{}{}", bucket.lock_prefix, item.name());
            match value {
                Value::ServerError(error) => Err(self.convert_error(&error, &build_key())),
                value => parse_value(value).ok_or_else(|| self.build_parse_error(&build_key())),
            }
        };
        items.iter().zip(values).map(parse_item).collect()
    }

    /// Builds the error for an unparsable response about `key`, which only foreign data can cause.
    pub(crate) fn build_parse_error(&self, key: &str) -> Error {
        build_foreign_key_error(self.transport.endpoint(), key)
    }

    fn convert_error(&self, error: &redis::ServerError, key: &str) -> Error {
        let detail = error.details().unwrap_or_default();
        convert_server_error(self.transport.endpoint(), error.code(), detail, Some(key))
            .with_source(redis::RedisError::from(error.clone()))
    }
}
