//! The background task that deletes expired rows.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::lines::Lines;

/// Deletes expired rows immediately, and then once per `interval`.
///
/// `shutdown` takes effect only between pages, so even a short-lived client deletes more rows than
/// it creates.
pub(crate) async fn sweep_rows(
    queues: Arc<Lines>,
    interval: Duration,
    shutdown: CancellationToken,
) {
    let mut cursor = Vec::new();
    loop {
        let next_cursor = queues.rows.sweep(&cursor).await.unwrap_or_else(|error| {
            tracing::debug!(%error, "failed to delete expired rows");
            None
        });
        if next_cursor.is_none() {
            queues.discard_snapshots();
            shutdown.run_until_cancelled(sleep(interval)).await;
        }
        if shutdown.is_cancelled() {
            return;
        }
        cursor = next_cursor.unwrap_or_default();
    }
}
