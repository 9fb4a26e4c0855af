//! One namespace's lines, kept as logs in rows.

use std::{fmt, sync::OnceLock, time::Duration};

use foldhash::{HashMap, HashSet};
use leasehold_core::{
    Error, Name, Result, Settings,
    backend::{Claim, Page, Place, Standing, WakeUps, group_by_key, restore_order},
};
use parking_lot::Mutex;

use crate::{
    connection::ConnectionRole,
    dialect::Append,
    log::{self, Call, Length, Replay, Verb},
    notify::{Notification, collect_notifications},
    rows::{Row, Rows},
};

/// The most names in a page of a list.
const LIST_PAGE: usize = 500;

/// What came of a call.
#[derive(Clone, Copy)]
pub(crate) struct Outcome {
    pub(crate) standing: Standing,
    /// True if the request was a release and its claim was in the queue.
    pub(crate) released: bool,
}

pub(crate) struct Lines {
    pub(crate) rows: Rows,
    pub(crate) notifier: OnceLock<WakeUps>,
    /// `NAMESPACE:`, which starts every key.
    prefix: String,
    grace: Duration,
    /// Snapshots of long logs, each waiting for this client's next write to its row.
    snapshots: Mutex<HashMap<Name, String>>,
}

/// What a batch leaves to be done. Neither can fail it: both only save time.
#[derive(Default)]
struct Sequel {
    notifications: Vec<Notification>,
    snapshots: Vec<Append>,
}

impl Lines {
    pub(crate) fn new(rows: Rows, settings: &Settings) -> Self {
        Self {
            rows,
            notifier: OnceLock::new(),
            prefix: format!("{}:", settings.namespace),
            grace: settings.grace,
            snapshots: Mutex::default(),
        }
    }

    /// Makes `calls` in one transaction, with one record for each name.
    pub(crate) async fn write(
        &self,
        role: ConnectionRole,
        calls: &[Call<'_>],
    ) -> Vec<Result<Outcome>> {
        if calls.is_empty() {
            return Vec::new();
        }
        let mut groups = group_by_key(calls.iter().copied(), |call| &call.claim.name);
        // Rows are locked in key order, which prevents deadlocks.
        groups.sort_unstable_by_key(|(name, _)| *name);
        let appends: Vec<_> = groups
            .iter()
            .map(|(name, group)| {
                let snapshot = self.snapshots.lock().remove(*name);
                self.append(name, group, snapshot)
            })
            .collect();
        let durable = calls.iter().any(Call::must_last);
        let mut logs = match self.rows.append(role, &appends, durable).await {
            Ok(logs) => logs,
            Err(error) => return vec![Err(error); calls.len()],
        };

        let mut outcomes = Vec::with_capacity(calls.len());
        let mut sequel = Sequel::default();
        for ((name, group), append) in groups.iter().zip(&appends) {
            let log = (logs.remove(&append.key)).filter(|log| log.ends_with(&append.record));
            let answered = match log {
                Some(log) => self.answer(name, &log, group, &mut sequel),
                None => Err(self.why_untouched(name).await),
            };
            outcomes.extend(group.iter().enumerate().map(|(nth, (index, _))| {
                let outcome = answered.as_ref().map(|outcomes| outcomes[nth]);
                (*index, outcome.map_err(Error::clone))
            }));
        }
        self.finish(role, sequel).await;
        restore_order(outcomes)
    }

    fn append(&self, name: &Name, calls: &[(usize, Call<'_>)], snapshot: Option<String>) -> Append {
        let span = calls.iter().map(|(_, call)| call.span()).max();
        Append {
            key: self.key(name),
            record: log::record(calls.iter().map(|(_, call)| *call)),
            // Once the row is gone, only the clock keeps tickets rising. The grace is how far it
            // may step back.
            keep: log::micros(span.unwrap_or_default().saturating_add(self.grace)),
            snapshot,
        }
    }

    /// The outcomes of `calls`, from the `log` whose last record they are.
    fn answer(
        &self,
        name: &Name,
        log: &str,
        calls: &[(usize, Call<'_>)],
        sequel: &mut Sequel,
    ) -> Result<Vec<Outcome>> {
        let (earlier, record) = log.split_at(log.rfind(log::AT).unwrap_or(log.len()));
        let found_at = self.found_at(name);
        let mut replay = Replay::of(name, earlier, &found_at)?;
        let held = replay.line.holding().iter().map(|entry| entry.id);
        let told: HashSet<_> = held.chain(calls.iter().map(|it| it.1.claim.id)).collect();
        let mut released = replay.play(record, &found_at)?.into_iter();

        let outcome = |(_, call): &(usize, Call<'_>)| Outcome {
            standing: replay.line.standing(call.claim.id, replay.now),
            released: matches!(call.verb, Verb::Release { .. }) && released.next() == Some(true),
        };
        let outcomes: Vec<_> = calls.iter().map(outcome).collect();
        let lingers = |(_, call): &(usize, Call<'_>)| matches!(call.verb, Verb::Release { linger } if !linger.is_zero());
        (sequel.notifications).extend(collect_notifications(
            &replay.line,
            &told,
            calls.iter().any(lingers),
        ));

        let will_write_again = outcomes.iter().any(|it| it.standing != Standing::Absent);
        match replay.length() {
            Length::Overlong => {
                let snapshot = Some(replay.snapshot());
                sequel.snapshots.push(self.append(name, &[], snapshot));
            }
            Length::Long if will_write_again => {
                let snapshot = replay.snapshot();
                self.snapshots.lock().insert(name.clone(), snapshot);
            }
            Length::Long | Length::Short => {}
        }
        Ok(outcomes)
    }

    async fn finish(
        &self,
        role: ConnectionRole,
        Sequel {
            mut notifications,
            snapshots,
        }: Sequel,
    ) {
        let pool = &self.rows.pool;
        if let Some(notifier) = self.notifier.get() {
            let ours = notifications.extract_if(.., |notification| {
                notification.id.client() == notifier.client()
            });
            ours.for_each(|notification| notification.deliver_to(notifier));
        }
        if !notifications.is_empty()
            && let Some(request) = self.rows.dialect.build_notify(&notifications)
            && let Err(error) = pool.execute_request(role, request).await
        {
            tracing::debug!(%error, "failed to notify other clients");
        }
        if !snapshots.is_empty()
            && let Err(error) = self.rows.append(role, &snapshots, false).await
        {
            tracing::debug!(%error, "failed to compact a row's log");
        }
    }

    /// Why an append left a row as it was.
    async fn why_untouched(&self, name: &Name) -> Error {
        let changed = || {
            (self.rows.pool).build_unavailable_error(format_args!(
                "the row of {name:?} was replaced concurrently"
            ))
        };
        self.inspect(name).await.err().unwrap_or_else(changed)
    }

    /// Reads where `claims` stand.
    ///
    /// A read cannot rule that a lease has ended, since its renewal may have read the clock in
    /// time and be about to land. Where the answer depends on that, the claim is renewed: the
    /// record puts the two in order for everyone.
    pub(crate) async fn poll_claims(&self, claims: &[Claim]) -> Vec<Result<Standing>> {
        let names: HashSet<_> = claims.iter().map(|claim| &claim.name).collect();
        if names.is_empty() {
            return Vec::new();
        }
        let rows = match self.rows.get(names.iter().map(|it| self.key(it))).await {
            Ok(rows) => rows,
            Err(error) => return vec![Err(error); claims.len()],
        };
        let read = |row: &Row| {
            let name = self.name(row)?;
            let lines = self.replay(&name, row).map(|replay| {
                let mut aged = replay.line.clone();
                aged.expire(row.read_at);
                (replay.line, aged, row.read_at)
            });
            Some((name, lines))
        };
        let lines: HashMap<_, _> = rows.iter().filter_map(read).collect();

        let (mut standings, mut unsure, mut renewals) = (Vec::new(), Vec::new(), Vec::new());
        for claim in claims {
            standings.push(match lines.get(&claim.name) {
                None => Ok(Standing::Absent),
                Some(Err(error)) => Err(error.clone()),
                Some(Ok((stored, aged, now))) => {
                    let standing = aged.standing(claim.id, *now);
                    let waits = matches!(standing, Standing::Waiting { .. });
                    if !waits && standing != stored.standing(claim.id, *now) {
                        let verb = Verb::Renew;
                        unsure.push(standings.len());
                        renewals.push(Call { claim, verb });
                    }
                    Ok(standing)
                }
            });
        }
        let outcomes = self.write(ConnectionRole::General, &renewals).await;
        for (index, outcome) in unsure.into_iter().zip(outcomes) {
            standings[index] = outcome.map(|it| it.standing);
        }
        standings
    }

    pub(crate) async fn inspect(&self, name: &Name) -> Result<Vec<Place>> {
        let rows = self.rows.get([self.key(name)]).await?;
        (rows.first()).map_or(Ok(Vec::new()), |row| self.places(name, row))
    }

    /// The cursor is the last name of the page before.
    pub(crate) async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        let start = cursor.map_or_else(|| self.key(prefix), |it| [self.key(it), vec![0]].concat());
        // No UTF-8 has this byte.
        let end = [self.key(prefix), vec![0xff]].concat();
        let rows = self.rows.scan(&start[..]..&end[..], LIST_PAGE).await?;
        let mut page = Page::default();
        for (name, row) in rows.iter().filter_map(|row| Some((self.name(row)?, row))) {
            page.lines.push((name.clone(), self.places(&name, row)?));
        }
        if rows.len() == LIST_PAGE {
            page.next = page.lines.last().map(|(name, _)| name.to_string());
        }
        Ok(page)
    }

    /// Drops the snapshots that are waiting, since the write that one waits for may never come.
    pub(crate) fn discard_snapshots(&self) {
        *self.snapshots.lock() = HashMap::default();
    }

    fn places(&self, name: &Name, row: &Row) -> Result<Vec<Place>> {
        let mut line = self.replay(name, row)?.line;
        line.expire(row.read_at);
        Ok(line.places(row.read_at))
    }

    fn replay(&self, name: &Name, row: &Row) -> Result<Replay> {
        Replay::of(name, &row.log, &self.found_at(name))
    }

    fn key(&self, name: &str) -> Vec<u8> {
        [self.prefix.as_bytes(), name.as_bytes()].concat()
    }

    fn name(&self, row: &Row) -> Option<Name> {
        let name = row.key.strip_prefix(self.prefix.as_bytes())?;
        Name::new(str::from_utf8(name).ok()?).ok()
    }

    fn found_at(&self, name: &Name) -> impl fmt::Display {
        let (endpoint, table) = (&self.rows.pool.endpoint, &self.rows.table);
        fmt::from_fn(move |f| write!(f, "{endpoint}: the row of {name:?} in {table}"))
    }
}
