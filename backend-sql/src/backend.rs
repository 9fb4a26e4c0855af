//! The [`Backend`] implementation, which also owns the sweep and listener tasks.

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use leasehold_core::{
    Backend, Caution, Guarantees, Name, Result, Settings,
    backend::{
        Answer, Claim, Page, Place, Release, Standing, StoreUrl, WakeUps, Waking,
        delegate_to_batch_methods, runtime,
    },
};
use sqlx::Pool;
use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    config::create_dialect,
    connection::{ConnectionPool, ConnectionRole},
    dialect::{Database, Dialect},
    lines::Lines,
    log::{Call, Verb},
    rows::Rows,
    sweep::sweep_rows,
    table::Table,
};

const MIN_SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// A backend that stores locks in a table of PostgreSQL, MySQL, MariaDB or SQLite.
pub struct SqlBackend {
    queues: Arc<Lines>,
    settings: Settings,
    runtime: &'static Handle,
    tasks: TaskTracker,
    shutdown: CancellationToken,
}

impl SqlBackend {
    /// Connects to a `postgres://`, `mysql://` or `sqlite:` URL, and creates the lock table if it
    /// does not exist.
    ///
    /// The URL option `table` sets the table's name. Options that Leasehold does not define are
    /// passed to sqlx.
    pub async fn connect(mut url: StoreUrl) -> Result<Self> {
        let table = url.take("table")?.map(|name| name.parse()).transpose()?;
        let (table, settings) = (table.unwrap_or_default(), url.settings().clone());
        // The driver may read a password file here, which must not block the background runtime.
        let dialect = create_dialect(url, &table)?;
        runtime::run(Self::from_dialect(dialect, table, settings)).await
    }

    /// Connects with the connect options of the application's `pool`.
    ///
    /// The backend opens separate connections and takes none from `pool`. It therefore does not
    /// affect the application's transactions or session settings, and renews holds while `pool` is
    /// exhausted. The pool's `after_connect` hook does not run on those connections: if it sets a
    /// search path, include the schema in `table`.
    pub async fn from_pool<DB: Database>(
        pool: &Pool<DB>,
        table: Table,
        settings: &Settings,
    ) -> Result<Self> {
        let dialect = DB::dialect_from_pool(pool, &table, settings)?;
        runtime::run(Self::from_dialect(dialect, table, settings.clone())).await
    }

    /// Returns the statements that create `table`. Run them in a migration if the application's
    /// database user lacks the permission to create tables.
    pub fn ddl<DB: Database>(table: &Table) -> String {
        DB::build_lock_ddl(table)
    }

    async fn from_dialect(
        dialect: Arc<dyn Dialect>,
        table: Table,
        settings: Settings,
    ) -> Result<Self> {
        let runtime = runtime::get_handle()?;
        let rows = Rows::open(dialect, table, settings.response_timeout()).await?;
        // The renewal connection is opened eagerly, because the server may be at its connection
        // limit when the first renewal is due.
        if let Err(error) = rows.pool.send_ping(ConnectionRole::Renewal).await {
            tracing::debug!(%error, "failed to open the renewal connection at startup");
        }
        let queues = Arc::new(Lines::new(rows, &settings));
        let (tasks, shutdown) = (TaskTracker::new(), CancellationToken::new());
        let sweep_interval = settings.grace.max(MIN_SWEEP_INTERVAL);
        let sweeper = sweep_rows(queues.clone(), sweep_interval, shutdown.clone());
        tasks.spawn_on(sweeper, runtime);
        Ok(Self {
            queues,
            settings,
            runtime,
            tasks,
            shutdown,
        })
    }

    fn pool(&self) -> &ConnectionPool {
        &self.queues.rows.pool
    }

    fn dialect(&self) -> &dyn Dialect {
        &*self.queues.rows.dialect
    }

    fn build_response(&self, status: Standing) -> Answer {
        let mut response = Answer::from(status);
        response.token_offset = self.settings.token_offset;
        response
    }

    /// Applies `verb` to all `claims` in one transaction, and returns their statuses.
    async fn write_claims(
        &self,
        role: ConnectionRole,
        verb: Verb,
        claims: &[Claim],
    ) -> Vec<Result<Answer>> {
        let requests: Vec<_> = claims.iter().map(|claim| Call { claim, verb }).collect();
        let outcomes = self.queues.write(role, &requests).await;
        (outcomes
            .into_iter()
            .map(|outcome| Ok(self.build_response(outcome?.standing))))
        .collect()
    }
}

#[async_trait]
impl Backend for SqlBackend {
    delegate_to_batch_methods!();

    async fn acquire_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        self.write_claims(ConnectionRole::General, Verb::Join, claims)
            .await
    }

    async fn renew_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        self.write_claims(ConnectionRole::Renewal, Verb::Renew, claims)
            .await
    }

    async fn release_all(&self, releases: &[Release]) -> Vec<Result<bool>> {
        let requests: Vec<_> = (releases.iter())
            .map(|Release { claim, linger }| Call {
                claim,
                verb: Verb::Release { linger: *linger },
            })
            .collect();
        let outcomes = self.queues.write(ConnectionRole::General, &requests).await;
        outcomes
            .into_iter()
            .map(|outcome| Ok(outcome?.released))
            .collect()
    }

    async fn look_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        let statuses = self.queues.poll_claims(claims).await;
        statuses
            .into_iter()
            .map(|status| Ok(self.build_response(status?)))
            .collect()
    }

    fn batch_size(&self) -> usize {
        512
    }

    fn attach(&self, notifier: WakeUps) -> Waking {
        self.queues.notifier.get_or_init(|| notifier.clone());
        let Some(listener) = self.dialect().create_listener(notifier) else {
            return Waking::Polled;
        };
        let listener = self.shutdown.clone().run_until_cancelled_owned(listener);
        self.tasks.spawn_on(listener, self.runtime);
        Waking::Pushed
    }

    async fn inspect(&self, name: &Name) -> Result<Vec<Place>> {
        self.queues.inspect(name).await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        self.queues.list(prefix, cursor).await
    }

    async fn ready(&self) -> Result<()> {
        self.pool().send_ping(ConnectionRole::General).await
    }

    async fn cautions(&self) -> Result<Vec<Caution>> {
        self.dialect().fetch_cautions(self.pool()).await
    }

    fn guarantees(&self) -> Guarantees {
        Guarantees {
            store: self.pool().endpoint.to_string(),
            can_list: true,
            ..Guarantees::default()
        }
    }

    fn settings(&self) -> Settings {
        self.settings.clone()
    }

    async fn close(&self) {
        self.shutdown.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.pool().close_idle_connections().await;
    }
}

impl Drop for SqlBackend {
    fn drop(&mut self) {
        self.shutdown.cancel();
    }
}

impl fmt::Debug for SqlBackend {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("SqlBackend")
            .field("store", &self.pool().endpoint)
            .field("table", &self.queues.rows.table)
            .finish_non_exhaustive()
    }
}
