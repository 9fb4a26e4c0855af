//! Tests of log events and metrics.

use std::{io, sync::Arc};

use leasehold_core::{Locks, Memory};
use parking_lot::Mutex;

#[derive(Clone, Default)]
struct LogBuffer(Arc<Mutex<Vec<u8>>>);

impl io::Write for LogBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn build_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
}

/// This is a single test with a global subscriber, because `tracing` caches callsite interest across
/// threads.
#[test]
fn lost_hold_and_abandoned_release_are_logged_but_clean_close_is_not() {
    let log = LogBuffer::default();
    let writer = log.clone();
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_writer(move || writer.clone())
        .init();
    let (store, runtime) = (Memory::new(), build_runtime());
    runtime.block_on(async {
        let (closed_client, locks) = (
            Locks::builder(store.clone()).build(),
            Locks::builder(store.clone()).build(),
        );
        drop(closed_client.lock("log/clean").await.unwrap());
        closed_client.close().await;
        let _lost_guard = locks.lock("log/lost\n").await.unwrap();
        store.expire("log/lost\n");
        drop(locks.lock("log/abandoned").await.unwrap());
    });
    drop(runtime);

    let log = String::from_utf8(log.0.lock().clone()).unwrap();
    let is_logged = |name: &str, text: &str| {
        log.lines()
            .any(|line| line.contains(name) && line.contains(text))
    };
    assert!(is_logged(r#""log/lost\n""#, "lost a lock"));
    assert!(is_logged("log/abandoned", "Locks::close"));
    assert!(!is_logged("log/clean", ""));
}

#[cfg(feature = "metrics")]
#[test]
fn metrics_count_waits_holds_renewals_and_losses_without_lock_name_labels() {
    use metrics_util::debugging::{DebugValue, DebuggingRecorder};

    let recorder = DebuggingRecorder::new();
    metrics::with_local_recorder(&recorder, || {
        build_runtime().block_on(async {
            let store = Memory::new();
            let locks = Locks::builder(store.clone()).build();
            let _guard = locks.lock("job").await.unwrap();
            assert!(
                locks
                    .lock("job")
                    .timeout(crate::harness::ms(3000))
                    .await
                    .is_err()
            );
            store.expire("job");
        });
    });
    let mut actual_metrics = Vec::from_iter(
        recorder
            .snapshotter()
            .snapshot()
            .into_vec()
            .into_iter()
            .map(|(key, _, _, value)| {
                let labels = String::from_iter(
                    key.key()
                        .labels()
                        .map(|label| format!(" {}={}", label.key(), label.value())),
                );
                match value {
                    DebugValue::Counter(count) => format!("{}{labels} {count}", key.key().name()),
                    DebugValue::Histogram(values) => {
                        format!("{}{labels} {values:?}", key.key().name())
                    }
                    DebugValue::Gauge(_) => unreachable!(),
                }
            }),
    );
    actual_metrics.sort();
    assert_eq!(
        actual_metrics,
        [
            "leasehold_contended_total 1",
            "leasehold_hold_seconds [3.0]",
            "leasehold_lost_total 1",
            "leasehold_renewals_total result=answered 1",
            "leasehold_renewals_total result=failed 0",
            "leasehold_wait_seconds result=granted [0.0]",
            "leasehold_wait_seconds result=timed_out [3.0]",
        ]
    );
}
