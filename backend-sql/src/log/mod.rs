//! What a row holds: a snapshot of a line, and a log of the calls made on it since.
//!
//! ```text
//! leasehold-sql/1
//! leasehold/1                                   the snapshot, if any: a stored `Line`
//! ID TICKET PERMITS LIMIT END leased LABEL
//!
//! ticket LAST                                   the end of the snapshot
//! mark RANDOM
//! at MICROSECONDS                               a record: the database's time, and calls
//! join ID PERMITS LIMIT LEASE wait|try LABEL
//! renew ID LIMIT LEASE
//! release ID LINGER
//! mark RANDOM
//! ```
//!
//! A write appends a record unconditionally, so it never has to be tried again and nobody can be
//! starved. Whoever reads the row replays it through [`Line`], and all get the same result.
//!
//! Any client may put a snapshot in place of the log up to a mark that it has seen. Marks are
//! random because a crash can lose the end of a log, and other records then take the same
//! positions.

#[cfg(test)]
mod tests;

use std::{fmt, fmt::Write, time::Duration};

use leasehold_core::{
    Error, Name, Result,
    backend::{
        Claim, Label, Share, TICKET_LIMIT,
        errors::{build_foreign_data_error, build_layout_version_error},
        line::Line,
    },
};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

/// How every log of this layout starts. No statement changes a row that starts otherwise.
pub(crate) const HEADER: &str = "leasehold-sql/1\n";
/// What the database puts in front of the time that starts a record.
pub(crate) const AT: &str = "\nat ";
const MARK: &str = "\nmark ";
/// The length of the mark that ends each record and snapshot.
#[cfg(any(feature = "mysql", feature = "sqlite", test))]
pub(crate) const MARK_LEN: usize = MARK.len() + 16;

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// One call on a line.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call<'a> {
    pub(crate) claim: &'a Claim,
    pub(crate) verb: Verb,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Join,
    Renew,
    Release { linger: Duration },
}

impl Call<'_> {
    /// How long the call can keep its claim in line.
    pub(crate) fn span(&self) -> Duration {
        match self.verb {
            Verb::Join | Verb::Renew => self.claim.lease,
            Verb::Release { linger } => linger,
        }
    }

    /// Whether it must be on disk before it is answered. A plain release need not be: if a crash
    /// undoes it, the lease runs out. One by receipt or by force knows of no lease, and may be
    /// ending a linger of years.
    pub(crate) fn must_last(&self) -> bool {
        match self.verb {
            Verb::Join | Verb::Renew => true,
            Verb::Release { linger } => !linger.is_zero() || self.claim.lease.is_zero(),
        }
    }
}

impl fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (id, span) = (self.claim.id, micros(self.span()));
        let Share { permits, limit } = self.claim.share;
        match self.verb {
            Verb::Join => {
                let mode = if self.claim.waits { "wait" } else { "try" };
                let label = utf8_percent_encode(self.claim.label.stored(), ESCAPED);
                write!(f, "join {id} {permits} {limit} {span} {mode} {label}")
            }
            Verb::Renew => write!(f, "renew {id} {limit} {span}"),
            Verb::Release { .. } => write!(f, "release {id} {span}"),
        }
    }
}

/// The part of a record that follows its time, with a new mark.
pub(crate) fn record<'a>(calls: impl IntoIterator<Item = Call<'a>>) -> String {
    let mut text = String::with_capacity(128);
    // Writing to a `String` cannot fail.
    for call in calls {
        let _ = write!(text, "\n{call}");
    }
    let _ = write!(text, "{MARK}{:016x}", rand::random::<u64>());
    text
}

/// Rounded up, and small enough that the database can add the time to it.
pub(crate) fn micros(span: Duration) -> u64 {
    u64::try_from(span.as_nanos().div_ceil(1000)).map_or(TICKET_LIMIT, |it| it.min(TICKET_LIMIT))
}

/// How much a log would gain from a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Length {
    Short,
    /// Worth a snapshot that travels with the next write.
    Long,
    /// Worth a write of its own.
    Overlong,
}

/// A line as of the records played so far.
#[derive(Debug)]
pub(crate) struct Replay {
    pub(crate) line: Line,
    /// The time of the last record.
    pub(crate) now: Duration,
    name: Name,
    last_ticket: u64,
    mark: u64,
    snapshot_len: usize,
    records_len: usize,
}

impl Replay {
    /// Plays a whole log. Anything else is an error, which says where it was `found_at`.
    pub(crate) fn of(name: &Name, log: &str, found_at: &dyn fmt::Display) -> Result<Self> {
        let Some(body) = log.strip_prefix(HEADER) else {
            return Err(build_header_error(log, found_at));
        };
        let (line, records) = match body.find("\n\n") {
            Some(end) => (
                Line::decode(&body.as_bytes()[..end], found_at)?,
                &body[end + 1..],
            ),
            None => (Line::default(), body),
        };
        let mut replay = Self {
            line,
            now: Duration::ZERO,
            name: name.clone(),
            last_ticket: 0,
            mark: 0,
            snapshot_len: body.len() - records.len(),
            records_len: 0,
        };
        replay.play(records, found_at)?;
        Ok(replay)
    }

    /// Plays more records, and says of each release in them whether its claim was in line.
    pub(crate) fn play(&mut self, records: &str, found_at: &dyn fmt::Display) -> Result<Vec<bool>> {
        let mut released = Vec::new();
        let mut rows = records.split('\n');
        if rows.next() != Some("") || !rows.all(|row| self.play_row(row, &mut released).is_some()) {
            return Err(build_foreign_data_error(found_at));
        }
        self.records_len += records.len();
        Ok(released)
    }

    fn play_row(&mut self, row: &str, released: &mut Vec<bool>) -> Option<()> {
        let time = |field: &str| field.parse().ok().filter(|&it: &u64| it < TICKET_LIMIT);
        let span = |field: &str| field.parse().ok().map(Duration::from_micros);
        let mut fields = row.splitn(7, ' ');
        let mut next = || fields.next();
        match next()? {
            "ticket" => self.last_ticket = time(next()?)?,
            "mark" => self.mark = u64::from_str_radix(next()?, 16).ok()?,
            "at" => {
                self.now = Duration::from_micros(time(next()?)?);
                self.line.expire(self.now);
            }
            "join" => {
                let claim = Claim {
                    name: self.name.clone(),
                    id: next()?.parse().ok()?,
                    share: Share {
                        permits: next()?.parse().ok()?,
                        limit: next()?.parse().ok()?,
                    },
                    lease: span(next()?)?,
                    waits: next().filter(|mode| ["wait", "try"].contains(mode))? == "wait",
                    label: Label::from_stored(&percent_decode_str(next()?).decode_utf8().ok()?),
                };
                // The clock carries the order over a sweep, and the count over a step back.
                let ticket = micros(self.now).max(self.last_ticket + 1);
                (ticket < TICKET_LIMIT).then_some(())?;
                self.line.acquire(&claim, self.now, || {
                    self.last_ticket = ticket;
                    ticket
                });
            }
            "renew" => {
                let id = next()?.parse().ok()?;
                let share = Share {
                    limit: next()?.parse().ok()?,
                    ..Share::EXCLUSIVE
                };
                let mut claim = Claim::new(self.name.clone(), share, span(next()?)?);
                claim.id = id;
                self.line.renew(&claim, self.now);
            }
            "release" => {
                let id = next()?.parse().ok()?;
                released.push(self.line.release(id, span(next()?)?, self.now));
            }
            _ => return None,
        }
        next().is_none().then_some(())
    }

    /// What may stand in place of all that has been played. It ends with the same mark.
    pub(crate) fn snapshot(&self) -> String {
        let (line, ticket, mark) = (self.line.encode(), self.last_ticket, self.mark);
        format!("{HEADER}{line}\n\nticket {ticket}{MARK}{mark:016x}")
    }

    /// Judged against the snapshot, so that the cost of snapshots is in step with the calls made.
    pub(crate) fn length(&self) -> Length {
        match self.records_len {
            len if len > self.snapshot_len + 2048 => Length::Overlong,
            len if len > self.snapshot_len / 4 + 512 => Length::Long,
            _ => Length::Short,
        }
    }
}

/// Builds the error for a `log` that does not start with [`HEADER`].
fn build_header_error(log: &str, location: &dyn fmt::Display) -> Error {
    let version = (log.strip_prefix("leasehold-sql/"))
        .and_then(|body| body.split_once('\n')?.0.parse::<u32>().ok());
    match version {
        Some(version) => build_layout_version_error(location, &version.to_string()),
        None => build_foreign_data_error(location),
    }
}
