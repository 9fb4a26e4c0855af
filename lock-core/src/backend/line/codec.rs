//! The ASCII encoding of a queue, for stores that keep a whole queue in one value.

use std::{
    fmt::{Display, Write},
    time::Duration,
};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::{Entry, Line};
use crate::{
    backend::{
        claim::Share,
        errors::{build_foreign_data_error, build_layout_version_error},
        label::Label,
        response::TICKET_LIMIT,
    },
    error::Result,
};

const HEADER_PREFIX: &str = "leasehold/";
const LAYOUT_VERSION: &str = "1";
const ESCAPED_CHARACTERS: &AsciiSet = &CONTROLS.add(b'%');

impl Line {
    /// Encodes the queue as the header row `leasehold/1`, followed by one row per entry:
    ///
    /// ```text
    /// ID TICKET PERMITS LIMIT EXPIRY-IN-MICROSECONDS leased|lingering PERCENT-ENCODED-LABEL
    /// ```
    pub fn encode(&self) -> String {
        let mut encoded = [HEADER_PREFIX, LAYOUT_VERSION].concat();
        for entry in &self.entries {
            let Entry { id, ticket, .. } = entry;
            let Share { permits, limit } = entry.share;
            let expiry_micros = entry.ends.as_nanos().div_ceil(1000);
            let state = if entry.lingering {
                "lingering"
            } else {
                "leased"
            };
            let label = utf8_percent_encode(entry.label.stored(), ESCAPED_CHARACTERS);
            // Writing to a `String` cannot fail.
            let _ = write!(
                encoded,
                "\n{id} {ticket} {permits} {limit} {expiry_micros} {state} {label}"
            );
        }
        encoded
    }

    /// Decodes the output of [`encode`](Self::encode). Any other input is a `Config` error that
    /// names `location`, the key or row that `encoded` was read from.
    pub fn decode(encoded: &[u8], location: impl Display) -> Result<Self> {
        let build_error = || build_foreign_data_error(&location);
        let text = str::from_utf8(encoded).map_err(|_| build_error())?;
        let mut rows = text.split('\n');
        let version = rows
            .next()
            .and_then(|header| header.strip_prefix(HEADER_PREFIX))
            .ok_or_else(build_error)?;
        if version != LAYOUT_VERSION {
            return Err(build_layout_version_error(location, version));
        }
        let entries = rows
            .map(decode_entry)
            .collect::<Option<_>>()
            .ok_or_else(build_error)?;
        Ok(Self { entries })
    }
}

fn decode_entry(row: &str) -> Option<Entry> {
    let mut fields = row.splitn(7, ' ');
    Some(Entry {
        id: fields.next()?.parse().ok()?,
        ticket: fields
            .next()?
            .parse()
            .ok()
            .filter(|&ticket| ticket < TICKET_LIMIT)?,
        share: Share {
            permits: fields.next()?.parse().ok()?,
            limit: fields.next()?.parse().ok()?,
        },
        ends: Duration::from_micros(fields.next()?.parse().ok()?),
        lingering: match fields.next()? {
            "leased" => false,
            "lingering" => true,
            _ => return None,
        },
        label: Label::from_stored(&percent_decode_str(fields.next()?).decode_utf8().ok()?),
    })
}
