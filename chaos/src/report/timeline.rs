//! The geometry of a trial's timeline, with one track per lock and worker. An x coordinate is in
//! thousandths of the width.

use std::{collections::BTreeSet, ops::Range};

use super::trial::TrialReport;
use crate::history::{History, Hold, HoldEnd, Lock, Micros};

const WIDTH: u64 = 1000;

pub(super) struct Timeline {
    pub(super) injection_ranges: Vec<Range<u64>>,
    /// The axis ticks, as (x coordinate, seconds).
    pub(super) ticks: Vec<(u64, u64)>,
    pub(super) tracks_by_lock: Vec<(Lock, Vec<Track>)>,
}

/// Each `*_path` is SVG path data of horizontal lines at y = 5. Each `*_markers` is a set of x
/// coordinates.
pub(super) struct Track {
    pub(super) exclusive_path: String,
    pub(super) shared_path: String,
    /// Covers the time from a hold's last confirmation until its loss was detected or its worker
    /// was killed.
    pub(super) unconfirmed_path: String,
    pub(super) loss_markers: BTreeSet<u64>,
    pub(super) violation_markers: BTreeSet<u64>,
    pub(super) unfenced_loss_markers: BTreeSet<u64>,
}

impl Timeline {
    pub(super) fn new(trial: &TrialReport) -> Self {
        let history = &trial.history;
        let total_seconds = history.duration() / 1_000_000;
        let tick_step = [1, 2, 5, 10, 30, 60, 300]
            .into_iter()
            .find(|step| total_seconds / step < 12);
        let tick_seconds = (0..=total_seconds).step_by(tick_step.unwrap_or(600) as usize);
        let build_tracks =
            |lock| (0..history.worker_count).map(move |worker| Track::new(trial, lock, worker));
        Self {
            injection_ranges: (history.injections.iter())
                .map(|injection| {
                    scale_interval(history, injection.started_at, injection.cleared_at)
                })
                .collect(),
            ticks: tick_seconds
                .map(|seconds| {
                    let timestamp = history.started_at + seconds * 1_000_000;
                    (scale_timestamp(history, timestamp), seconds)
                })
                .collect(),
            tracks_by_lock: Lock::ALL
                .map(|lock| (lock, build_tracks(lock).collect()))
                .into(),
        }
    }
}

impl Track {
    fn new(trial: &TrialReport, lock: Lock, worker: usize) -> Self {
        let history = &trial.history;
        let holds =
            (history.holds.iter()).filter(|hold| (hold.lock, hold.worker) == (lock, worker));
        let build_hold_path = |is_exclusive| {
            let ranges = (holds.clone())
                .filter(|hold| hold.mode.is_exclusive() == is_exclusive)
                .filter_map(|hold| {
                    Some(scale_interval(history, hold.granted_at, hold.confirmed_at?))
                });
            build_svg_path(ranges)
        };
        let unconfirmed_intervals =
            Vec::from_iter(holds.clone().filter_map(get_unconfirmed_interval));
        let unconfirmed_ranges = (unconfirmed_intervals.iter())
            .map(|interval| scale_interval(history, interval.start, interval.end));
        let build_markers = |violates_guarantee| {
            (trial.violations.iter())
                .filter(|violation| {
                    violation.kind.violates_guarantee() == violates_guarantee
                        && violation.lock.is_none_or(|other| other == lock)
                        && violation.worker.is_none_or(|other| other == worker)
                })
                .map(|violation| scale_timestamp(history, violation.timestamp))
                .collect()
        };
        Self {
            exclusive_path: build_hold_path(true),
            shared_path: build_hold_path(false),
            unconfirmed_path: build_svg_path(unconfirmed_ranges),
            loss_markers: (unconfirmed_intervals.iter())
                .map(|interval| scale_timestamp(history, interval.end))
                .collect(),
            violation_markers: build_markers(true),
            unfenced_loss_markers: build_markers(false),
        }
    }
}

fn get_unconfirmed_interval(hold: &Hold) -> Option<Range<Micros>> {
    match hold.end? {
        HoldEnd::Released => None,
        HoldEnd::Lost(ended_at) | HoldEnd::Killed(ended_at) => {
            Some(hold.confirmed_at.unwrap_or(hold.granted_at)..ended_at)
        }
    }
}

/// Converts `timestamp` to an x coordinate in `0..=WIDTH`.
fn scale_timestamp(history: &History, timestamp: Micros) -> u64 {
    let offset = timestamp.saturating_sub(history.started_at);
    (offset * WIDTH / history.duration().max(1)).min(WIDTH)
}

/// Converts a time interval to an x range at least one unit wide, so that it is always visible.
fn scale_interval(history: &History, start: Micros, end: Micros) -> Range<u64> {
    let start_x = scale_timestamp(history, start);
    start_x..scale_timestamp(history, end).max(start_x + 1)
}

/// Merges adjacent `ranges`, so that the size of the path is bounded for any trial duration.
fn build_svg_path(ranges: impl Iterator<Item = Range<u64>>) -> String {
    let coordinates = Vec::from_iter(ranges.flatten().collect::<BTreeSet<_>>());
    coordinates
        .chunk_by(|left, right| left + 1 == *right)
        .map(|segment| format!("M{} 5h{}", segment[0], segment.len()))
        .collect()
}
