//! Sends and receives notifications with `NOTIFY` and `LISTEN`.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use leasehold_core::backend::WakeUps;
use sqlx::{
    AssertSqlSafe, Postgres,
    postgres::{PgListener, PgPoolOptions},
};
use tokio::time::{sleep, timeout};

use super::options::build_connect_options;
use crate::{
    dialect::{join_with_commas, network::OptionsSource},
    notify::Notification,
};

/// The number of notifications that fit in PostgreSQL's payload limit of 8,000 bytes.
const NOTIFICATIONS_PER_PAYLOAD: usize = 150;

/// Builds the channel name for `client_id`. Each client has a separate channel, so a hand-off
/// notifies no other client. A payload is a comma-separated list of [`Notification`]s.
fn build_channel_name(client_id: u32) -> String {
    format!("leasehold_{client_id:08x}")
}

/// Builds a separate transaction, because `NOTIFY` takes a server-wide lock until the commit.
pub(super) fn build_notify(notifications: &[Notification]) -> String {
    let mut notifications = notifications.to_vec();
    notifications.sort_by_key(|notification| notification.id.client());
    let mut request = "SET LOCAL synchronous_commit = off".to_owned();
    let groups = notifications.chunk_by(|left, right| left.id.client() == right.id.client());
    for chunk in groups.flat_map(|group| group.chunks(NOTIFICATIONS_PER_PAYLOAD)) {
        let channel = build_channel_name(chunk[0].id.client());
        let payload = join_with_commas(chunk.iter().map(Notification::to_string));
        request += &format!("; NOTIFY {channel}, '{payload}'");
    }
    request
}

/// Forwards one client's notifications to the engine.
pub(super) struct Listener {
    pub(super) options: Arc<OptionsSource<Postgres>>,
    pub(super) response_timeout: Duration,
    pub(super) notifier: WakeUps,
}

impl Listener {
    /// Listens indefinitely, and reconnects after each error.
    pub(super) async fn listen_forever(self) {
        loop {
            let Err(error) = self.listen_until_error().await;
            tracing::debug!(%error, "the LISTEN connection failed; reconnecting");
            self.notifier.look_all();
            sleep(self.response_timeout / 8).await;
        }
    }

    async fn listen_until_error(&self) -> sqlx::Result<Infallible> {
        let channel = build_channel_name(self.notifier.client());
        // `PgListener` requires a pool. Each attempt creates a new one, because a pool never
        // discards an unresponsive connection.
        let pool = (PgPoolOptions::new().max_connections(1))
            .max_lifetime(None)
            .idle_timeout(None)
            .connect_lazy_with(build_connect_options(&self.options));
        let mut listener = self.with_timeout(PgListener::connect_with(&pool)).await?;
        listener.eager_reconnect(false);
        self.with_timeout(listener.listen(&channel)).await?;
        self.notifier.look_all();
        loop {
            let Ok(result) = timeout(self.response_timeout, listener.try_recv()).await else {
                // `LISTEN` is idempotent, so it serves as a ping.
                let ping = sqlx::raw_sql(AssertSqlSafe(format!("LISTEN {channel}")));
                self.with_timeout(ping.execute(&mut listener)).await?;
                continue;
            };
            let message = result?.ok_or(io::Error::from(io::ErrorKind::ConnectionReset))?;
            for notification in message.payload().split(',').filter_map(Notification::parse) {
                notification.deliver_to(&self.notifier);
            }
        }
    }

    async fn with_timeout<T>(
        &self,
        request: impl Future<Output = sqlx::Result<T>>,
    ) -> sqlx::Result<T> {
        (timeout(self.response_timeout, request).await).map_err(io::Error::from)?
    }
}
