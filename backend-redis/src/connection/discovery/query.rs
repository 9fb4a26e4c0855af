//! Fetches and parses the topology report of one sentinel or cluster node.

use std::collections::{BTreeSet, HashMap};

use leasehold_core::{Error, Result};
use redis::{FromRedisValue, Value};

use super::quorum::{PrimaryInfo, TopologyReport};
use crate::{
    config::{Address, DiscoveryMode},
    connection::lazy::LazyConnection,
    error::convert_server_error,
};

type Fields = HashMap<String, String>;

/// Formats the endpoint that errors use for the whole deployment.
pub(super) fn format_store_endpoint(mode: &DiscoveryMode, seeds: &[Address]) -> String {
    let seeds = Vec::from_iter(seeds.iter().map(ToString::to_string)).join(",");
    match mode {
        DiscoveryMode::Sentinel { primary_name } => {
            format!("Redis {primary_name:?} of the sentinels at {seeds}")
        }
        DiscoveryMode::Cluster => format!("Redis Cluster at {seeds}"),
    }
}

/// Formats the endpoint that errors use for the peer at `address`.
pub(super) fn format_peer_endpoint(mode: &DiscoveryMode, address: &Address) -> String {
    match mode {
        DiscoveryMode::Sentinel { .. } => format!("the sentinel at {address}"),
        DiscoveryMode::Cluster => format!("Redis at {address}"),
    }
}

/// One poll of the peer at `address`.
pub(super) struct TopologyQuery<'a> {
    pub(super) mode: &'a DiscoveryMode,
    pub(super) address: &'a Address,
    pub(super) connection: &'a LazyConnection,
}

impl TopologyQuery<'_> {
    /// Fetches the report in one round trip. `seed_count` is the number of peers in the URL.
    pub(super) async fn fetch_report(&self, seed_count: usize) -> Result<TopologyReport> {
        let report = match self.mode {
            DiscoveryMode::Sentinel { primary_name } => {
                let name = Some(primary_name.as_str());
                let (primary_fields, sentinels, primary_address, id) = tokio::join!(
                    self.send_command("SENTINEL", "MASTER", name),
                    self.send_command::<Vec<_>>("SENTINEL", "SENTINELS", name),
                    // The failover leader returns the new address from this command much earlier
                    // than from SENTINEL MASTER.
                    self.send_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name),
                    self.send_command("SENTINEL", "MYID", None),
                );
                let (primary_fields, sentinels) = (primary_fields?, sentinels?);
                parse_sentinel_report(
                    &primary_fields,
                    &sentinels,
                    primary_address?,
                    id?,
                    seed_count,
                )
            }
            DiscoveryMode::Cluster => {
                let (slot_rows, id) = tokio::join!(
                    self.send_command("CLUSTER", "SLOTS", None),
                    self.send_command("CLUSTER", "MYID", None),
                );
                parse_cluster_report(slot_rows?, id?, self.address)
            }
        };
        report.ok_or_else(|| self.build_parse_error())
    }

    async fn send_command<T: FromRedisValue>(
        &self,
        command_name: &str,
        subcommand: &str,
        argument: Option<&str>,
    ) -> Result<T> {
        let mut command = redis::cmd(command_name);
        command.arg(subcommand).arg(argument);
        match self.connection.send_command(&command).await? {
            Value::ServerError(error) => {
                Err(self.convert_error(error.code(), error.details().unwrap_or_default()))
            }
            value => T::from_redis_value(value).map_err(|_| self.build_parse_error()),
        }
    }

    fn convert_error(&self, code: &str, detail: &str) -> Error {
        let address = self.address;
        let is_unknown_command = detail.starts_with("unknown command");
        match self.mode {
            DiscoveryMode::Sentinel { primary_name } if detail.starts_with("No such master") => {
                Error::config(format_args!(
                    "the sentinel at {address} monitors no primary named {primary_name:?}: \
                     SENTINEL MASTERS lists the valid names"
                ))
            }
            DiscoveryMode::Sentinel { .. } if is_unknown_command => Error::config(format_args!(
                "Redis at {address} is not a sentinel: list the sentinels' addresses, or use a \
                 redis:// URL"
            )),
            DiscoveryMode::Cluster
                if is_unknown_command || detail.contains("cluster support disabled") =>
            {
                Error::config(format_args!(
                    "Redis at {address} is not a node of a cluster: use a redis:// or \
                     redis+sentinel:// URL"
                ))
            }
            mode => convert_server_error(&format_peer_endpoint(mode, address), code, detail, None),
        }
    }

    fn build_parse_error(&self) -> Error {
        Error::unavailable(format_args!(
            "{} returned a topology response that this release cannot parse",
            format_peer_endpoint(self.mode, self.address)
        ))
    }
}

fn parse_sentinel_report(
    primary_fields: &Fields,
    other_sentinels: &[Fields],
    (host, port): (String, u16),
    id: String,
    seed_count: usize,
) -> Option<TopologyReport> {
    let parse_address = |fields: &Fields| {
        let port = fields.get("port")?.parse().ok()?;
        Some(Address::new(fields.get("ip")?, port))
    };
    let primary = PrimaryInfo {
        address: Address::new(&host, port),
        epoch: Some(primary_fields.get("config-epoch")?.parse().ok()?),
    };
    // A new sentinel has discovered no others yet, but its quorum and the URL give a lower bound.
    let min_voter_count = seed_count.max(primary_fields.get("quorum")?.parse().ok()?);
    Some(TopologyReport {
        voter_id: Some(id),
        voter_count: min_voter_count.max(other_sentinels.len() + 1),
        voter_addresses: (other_sentinels.iter().map(parse_address)).collect::<Option<_>>()?,
        primaries: vec![(0..=u16::MAX, primary)],
    })
}

/// Parses the `CLUSTER SLOTS` rows, `FIRST LAST [HOST PORT ID ...] REPLICAS...`, that the node at
/// `peer_address` returned.
fn parse_cluster_report(
    rows: Vec<Vec<Value>>,
    id: String,
    peer_address: &Address,
) -> Option<TopologyReport> {
    fn parse_field<T: FromRedisValue>(fields: &[Value], index: usize) -> Option<T> {
        T::from_redis_value_ref(fields.get(index)?).ok()
    }

    let mut voter_ids = BTreeSet::new();
    let (mut voter_addresses, mut primaries) = (Vec::new(), Vec::new());
    for row in rows {
        let primary_fields = row.get(2)?.as_sequence()?;
        let port = parse_field(primary_fields, 1)?;
        let address = match parse_field::<Option<String>>(primary_fields, 0)? {
            Some(host) if !host.is_empty() => Address::new(&host, port),
            // An empty or null host means the host to which the client connected.
            _ => peer_address.with_port(port),
        };
        if voter_ids.insert(parse_field::<String>(primary_fields, 2)?) {
            voter_addresses.push(address.clone());
        }
        let (slots, epoch) = (parse_field(&row, 0)?..=parse_field(&row, 1)?, None);
        primaries.push((slots, PrimaryInfo { address, epoch }));
    }
    Some(TopologyReport {
        voter_count: voter_ids.len(),
        voter_id: voter_ids.take(&id),
        voter_addresses,
        primaries,
    })
}
