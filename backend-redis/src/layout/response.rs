//! Parses script responses. Each parser returns `None` for a value that no script of this release
//! returns.

use std::time::Duration;

use leasehold_core::backend::{Answer, Label, Place, Share, Standing, TICKET_LIMIT};
use redis::{FromRedisValue, Value};
use tokio::time::Instant;

pub(crate) fn parse_number(value: &Value) -> Option<u64> {
    match value {
        Value::Int(number) => u64::try_from(*number).ok(),
        _ => None,
    }
}

pub(crate) fn parse_ticket(value: &Value) -> Option<u64> {
    parse_number(value).filter(|ticket| (1..TICKET_LIMIT).contains(ticket))
}

/// Parses a claim's status. `lease_start` is set if the lease starts before the request was sent.
pub(crate) fn parse_status(value: Value, lease_start: Option<Instant>) -> Option<Answer> {
    let status = match &value {
        Value::Int(0) => Standing::Absent,
        Value::Array(fields) => Standing::Waiting {
            behind: parse_number(fields.get(1)?)?.try_into().ok()?,
            look_in: Some(Duration::from_millis(parse_number(fields.get(2)?)?)),
        },
        ticket => Standing::Held {
            ticket: parse_ticket(ticket)?,
        },
    };
    Some(Answer {
        counts_from: lease_start,
        ..status.into()
    })
}

/// Parses the entries of one queue, and sorts them by ticket.
pub(crate) fn parse_entries(value: Value) -> Option<Vec<Place>> {
    let rows = value.into_sequence().ok()?.into_iter();
    let mut entries = rows.map(parse_entry).collect::<Option<Vec<_>>>()?;
    entries.sort_by_key(|entry| entry.ticket);
    Some(entries)
}

fn parse_entry(row: Value) -> Option<Place> {
    let (id, ticket, permits, limit, remaining_ms, lease_kind, label) =
        <(String, u64, u32, u32, i64, String, Vec<u8>)>::from_redis_value(row).ok()?;
    Some(Place {
        id: id.parse().ok()?,
        ticket: (ticket != 0).then_some(ticket),
        share: Share { permits, limit },
        label: Label::from_stored(&String::from_utf8_lossy(&label)),
        time_left: u64::try_from(remaining_ms).ok().map(Duration::from_millis),
        lingering: lease_kind == "lingering",
    })
}
