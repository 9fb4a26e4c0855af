//! Parses `stats` responses, and detects server settings and states that are unsafe for locks.

use std::{collections::HashMap, fmt::Display, str::FromStr, time::Duration};

use leasehold_core::{
    Caution, Error, Result,
    backend::{errors::build_server_version_error, grace::Finding},
};

/// The oldest tested server version. The meta commands were not stable in earlier versions.
const MIN_VERSION: [u32; 3] = [1, 6, 18];
/// The seconds by which `uptime` can exceed the actual uptime: the counter starts at 2, and its
/// first increment can occur in less than a second.
const MAX_UPTIME_ERROR: u64 = 3;
/// Evicting an item within this many seconds of its last access is a risk, even if the ttl is less.
const MIN_SAFE_EVICTION_AGE: u32 = 60;

/// The response to one `stats` command, as lines of `NAME VALUE`.
#[derive(Debug, Default)]
pub(crate) struct StatsTable(pub(super) String);

impl StatsTable {
    fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.lines().filter_map(|line| line.split_once(' '))
    }

    fn get_value(&self, name: &str) -> Option<&str> {
        (self.0.lines()).find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))
    }

    fn parse_value<T: FromStr>(&self, name: &str) -> Option<T> {
        self.get_value(name)?.parse().ok()
    }
}

/// The responses to `stats`, `stats settings` and `stats items`.
#[derive(Debug, Default)]
pub(crate) struct ServerStats {
    pub(crate) general: StatsTable,
    pub(crate) settings: StatsTable,
    pub(crate) items: StatsTable,
}

impl ServerStats {
    /// Returns a `Config` error if the server is older than [`MIN_VERSION`] or has CAS disabled.
    pub(crate) fn validate_server(&self, endpoint: impl Display) -> Result<()> {
        let version = self.general.get_value("version").unwrap_or_default();
        let components = version
            .split(|character: char| !character.is_ascii_digit())
            .map_while(|digits| digits.parse::<u32>().ok());
        if components.lt(MIN_VERSION) {
            return Err(build_server_version_error(endpoint, version, "1.6.18"));
        }
        if self.settings.get_value("cas_enabled") != Some("yes") {
            return Err(Error::config(format_args!(
                "{endpoint} has CAS disabled, so one client could overwrite another's lock: \
                 start the server without -C"
            )));
        }
        Ok(())
    }

    /// Returns the server's Unix time, in seconds.
    pub(crate) fn server_time(&self) -> Option<u32> {
        self.general.parse_value("time")
    }

    /// Returns the maximum size of an item, in bytes.
    pub(crate) fn max_item_size(&self) -> Option<usize> {
        self.settings.parse_value("item_size_max")
    }

    /// Returns `Untouched` if no flush, eviction or failed write can have removed the marker.
    pub(crate) fn classify_missing_marker(&self) -> Finding {
        match self.general.parse_value::<u64>("uptime") {
            Some(uptime) if self.is_counter_zero("cmd_flush") && !self.has_exhausted_memory() => {
                let uptime = Duration::from_secs(uptime.saturating_sub(MAX_UPTIME_ERROR));
                Finding::Untouched { uptime }
            }
            _ => Finding::Disturbed,
        }
    }

    /// Returns true if the server has ever evicted an item or failed a write for lack of memory.
    pub(crate) fn has_exhausted_memory(&self) -> bool {
        !(self.is_counter_zero("evictions") && self.is_counter_zero("store_no_memory"))
    }

    /// Returns a caution if the server may remove an item that is rewritten every `ttl` seconds.
    pub(crate) fn detect_eviction_risk(&self, ttl: u32) -> Option<Caution> {
        let fix = "increase its memory with -m, or use a dedicated server for locks".to_owned();
        let is_unsafe_age = |seconds: &u32| *seconds < ttl.max(MIN_SAFE_EVICTION_AGE);
        let item_stats: HashMap<_, _> = self.items.iter().collect();
        let get_unsafe_eviction_age = |slab_class: &str| {
            let get_stat = |name| {
                let value = item_stats.get(&*format!("{slab_class}:{name}"))?;
                value.parse::<u64>().ok()
            };
            let get_unsafe_age = |name| u32::try_from(get_stat(name)?).ok().filter(is_unsafe_age);
            get_stat("evicted").filter(|&count| count > 0)?;
            // `evicted_time` describes the last eviction, which may not be recent. So `age`, the
            // age of the next item to be evicted, must be below the threshold too.
            get_unsafe_age("age").and(get_unsafe_age("evicted_time"))
        };
        let slab_classes = (item_stats.keys()).filter_map(|name| name.strip_suffix(":evicted"));
        if let Some(age) = slab_classes.filter_map(get_unsafe_eviction_age).min() {
            let risk = format!(
                "is evicting items {age}s after their last access, so it may evict live locks"
            );
            return Some(Caution { risk, fix });
        }
        let is_eviction_disabled = self.settings.get_value("evictions") == Some("off");
        let has_failed_writes = self.general.parse_value("store_no_memory") > Some(0_u64);
        (is_eviction_disabled && has_failed_writes).then(|| Caution {
            risk: "has run out of memory with eviction disabled (-M), so a failed write deletes \
                   the live lock at its key"
                .to_owned(),
            fix,
        })
    }

    fn is_counter_zero(&self, name: &str) -> bool {
        self.general.parse_value(name) == Some(0_u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_table(rows: &[(&str, &str)]) -> StatsTable {
        let format_row = |(name, value): &(&str, &str)| format!("{name} {value}\n");
        StatsTable(rows.iter().map(format_row).collect())
    }

    #[test]
    fn versions_are_compared_numerically() {
        let is_supported = |version| {
            let stats = ServerStats {
                general: build_table(&[("version", version)]),
                settings: build_table(&[("cas_enabled", "yes")]),
                ..ServerStats::default()
            };
            stats.validate_server("server").is_ok()
        };
        assert_eq!(
            ["1.6.18", "1.6.24 (Ubuntu)", "1.10.0"].map(is_supported),
            [true; 3]
        );
        assert_eq!(["1.6.9", "1.5.22", "unknown"].map(is_supported), [false; 3]);
    }

    #[test]
    fn eviction_risk_requires_recent_eviction_of_recently_accessed_items() {
        let has_risk = |eviction_count, evicted_time, age, ttl| {
            let items = build_table(&[
                ("items:3:evicted", eviction_count),
                ("items:3:evicted_time", evicted_time),
                ("items:3:age", age),
            ]);
            let stats = ServerStats {
                items,
                ..ServerStats::default()
            };
            stats.detect_eviction_risk(ttl).is_some()
        };
        assert!(has_risk("9", "5", "5", 12));
        assert!(has_risk("9", "600", "600", 3600));
        assert!(!has_risk("0", "0", "0", 12));
        assert!(!has_risk("9", "600", "600", 12));
        assert!(!has_risk("9", "5", "600", 12));
    }

    #[test]
    fn uptime_is_used_only_if_all_data_loss_counters_are_zero() {
        let rows = [
            ("uptime", "10"),
            ("cmd_flush", "0"),
            ("evictions", "0"),
            ("store_no_memory", "0"),
        ];
        let classify_rows = |rows: &[_]| {
            let stats = ServerStats {
                general: build_table(rows),
                ..ServerStats::default()
            };
            stats.classify_missing_marker()
        };
        let uptime = Duration::from_secs(7);
        assert_eq!(classify_rows(&rows), Finding::Untouched { uptime });
        for index in 1..rows.len() {
            let mut rows = rows;
            rows[index].1 = "1";
            assert_eq!(classify_rows(&rows), Finding::Disturbed, "{rows:?}");
        }
    }
}
