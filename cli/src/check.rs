//! The `check` subcommand: measures lock latency, and reports guarantees and unsafe settings.

use std::time::{Duration, Instant};

use leasehold::{Caution, Guarantees, Locks, Namespace, backend::StoreUrl};
use serde_json::{Value, json};

use crate::{args::OutputFormat, failure::Failure, format::format_duration, output, store::Store};

/// This lock is acquired in shared mode, so that concurrent checks do not block each other.
const PROBE_LOCK_NAME: &str = "leasehold/check";
/// The median of this many samples excludes the first, which may load scripts or wait for a grace
/// period.
const SAMPLE_COUNT: usize = 9;

struct CheckReport {
    namespace: Namespace,
    connect_latency: Duration,
    /// The median duration of one acquire and release.
    lock_latency: Duration,
    ttl: Duration,
    guarantees: Guarantees,
    cautions: Vec<Caution>,
}

pub(crate) async fn check_store(url: StoreUrl, format: OutputFormat) -> Result<(), Failure> {
    let namespace = url.settings().namespace.clone();
    let started_at = Instant::now();
    let report = Store::with_connection(url, async |Store { locks, backend }| {
        let connect_latency = started_at.elapsed();
        match backend.ready().await {
            Err(error) if error.grace_left().is_some() => {
                output::print_diagnostic(format_args!("waiting: {}", error.message()));
            }
            result => result?,
        }
        Ok(CheckReport {
            namespace,
            connect_latency,
            lock_latency: measure_lock_latency(locks).await?,
            ttl: locks.ttl(),
            guarantees: locks.guarantees().clone(),
            cautions: locks.cautions().await?,
        })
    })
    .await?;
    if format.json {
        output::print_json(&report.to_json())
    } else {
        output::print_table(report.to_rows())
    }
}

async fn measure_lock_latency(locks: &Locks) -> leasehold::Result<Duration> {
    let mut samples = [Duration::ZERO; SAMPLE_COUNT];
    for sample in &mut samples {
        let started_at = Instant::now();
        locks.read(PROBE_LOCK_NAME).await?.release().await?;
        *sample = started_at.elapsed();
    }
    samples.sort_unstable();
    Ok(samples[SAMPLE_COUNT / 2])
}

impl CheckReport {
    fn to_rows(&self) -> impl Iterator<Item = [String; 2]> {
        let guarantees = &self.guarantees;
        let ttl_description = format!(
            "{}; a crashed holder's lease expires within {}",
            format_duration(self.ttl),
            format_duration(self.ttl + guarantees.expiry_slack)
        );
        let grace_description = match guarantees.grace {
            None => "not required: locks persist across a restart".to_owned(),
            Some(Duration::ZERO) => "off: a restart or flush can allow a second holder".to_owned(),
            Some(grace_period) => format!(
                "{}; acquire is rejected for this long after a restart or flush loses data",
                format_duration(grace_period)
            ),
        };
        let list_support = if guarantees.can_list { "yes" } else { "no" };
        let mut rows = vec![
            ("store", guarantees.store.clone()),
            ("namespace", self.namespace.to_string()),
            ("connect", format!("{:.1?}", self.connect_latency)),
            ("lock and release", format!("{:.1?}", self.lock_latency)),
            ("ttl", ttl_description),
            ("grace", grace_description),
            ("longest --once", format_duration(guarantees.max_linger)),
            ("list", list_support.to_owned()),
        ];
        if self.cautions.is_empty() {
            rows.push(("unsafe settings", "none found".to_owned()));
        }
        for Caution { risk, fix } in &self.cautions {
            rows.extend([("unsafe setting", risk.clone()), ("  fix", fix.clone())]);
        }
        rows.into_iter()
            .map(|(label, value)| [label.to_owned(), value])
    }

    fn to_json(&self) -> Value {
        let guarantees = &self.guarantees;
        let to_millis = |duration: Duration| duration.as_micros() as f64 / 1000.0;
        let cautions = self
            .cautions
            .iter()
            .map(|caution| json!({ "risk": caution.risk, "fix": caution.fix }));
        json!({
            "store": guarantees.store,
            "namespace": self.namespace.as_str(),
            "connect_ms": to_millis(self.connect_latency),
            "lock_and_release_ms": to_millis(self.lock_latency),
            "ttl_ms": self.ttl.as_millis(),
            "expiry_slack_ms": guarantees.expiry_slack.as_millis(),
            "grace_ms": guarantees.grace.map(|grace_period| grace_period.as_millis()),
            "max_linger_ms": guarantees.max_linger.as_millis(),
            "can_list": guarantees.can_list,
            "cautions": Value::from_iter(cautions),
        })
    }
}
