//! [`ZooKeeperBackend`], which implements [`Backend`] by delegating to `operations`.

use std::{
    fmt, process,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use leasehold_core::{
    Backend, Caution, Error, Guarantees, Name, Result, Settings,
    backend::{
        Answer, Claim, Page, Place, Release, StoreUrl, WakeUps, Waking, async_trait,
        delegate_to_batch_methods, runtime,
    },
};
use zookeeper_client::{Acls, Connector};

use crate::{
    config::EnsembleConfig,
    operations::{self, ClientState},
    response::ClaimResponse,
};

/// Every batch waits for an fsync on the servers regardless of its size, so batches are large.
const BATCH_SIZE: usize = 1024;

/// Locks on a ZooKeeper server or ensemble.
pub struct ZooKeeperBackend {
    state: Arc<ClientState>,
    settings: Settings,
}

impl ZooKeeperBackend {
    /// Connects to `zookeeper://[user:password@]host[:port][,host...][/chroot]`, and creates the
    /// namespace's nodes if they do not exist.
    ///
    /// # Errors
    ///
    /// Returns `Unavailable` if no server grants a session. Returns `Config` for an invalid `url`,
    /// a wrong password, a missing permission, an untrusted certificate, or foreign data in the
    /// namespace node. Returns `Unsupported` in a child that was forked after a ZooKeeper connection.
    pub async fn connect(url: StoreUrl) -> Result<Self> {
        let settings = url.settings().clone();
        // `from_url` reads the TLS files, which must not block the background runtime.
        Self::from_config(EnsembleConfig::from_url(url)?, settings).await
    }

    /// Connects with the application's `connector`, including its authentication and TLS options.
    ///
    /// The backend takes a connector instead of a client because it must replace expired sessions.
    /// It overrides the connector's timeouts, and `connector` must not resume an existing session.
    /// `servers` is the driver's connect string, such as `zk1:2181,zk2:2181/chroot`. For TLS, prefix
    /// each server with `tcp+tls://`. `acls` apply to the namespace node if the backend creates it.
    ///
    /// # Errors
    ///
    /// Returns the same errors as [`connect`](Self::connect).
    pub async fn from_connector(
        connector: Connector,
        servers: &str,
        acls: Acls<'_>,
        settings: &Settings,
    ) -> Result<Self> {
        Self::from_config(
            EnsembleConfig::new(connector, servers, acls),
            settings.clone(),
        )
        .await
    }

    async fn from_config(config: EnsembleConfig, settings: Settings) -> Result<Self> {
        check_reactor_process()?;
        runtime::run(async move {
            let state = operations::start_client(config, &settings).await?;
            Ok(Self { state, settings })
        })
        .await
    }

    fn convert_responses(&self, responses: Vec<Result<ClaimResponse>>) -> Vec<Result<Answer>> {
        let token_offset = self.settings.token_offset;
        Vec::from_iter(
            (responses.into_iter()).map(|response| Ok(response?.into_answer(token_offset))),
        )
    }
}

/// Returns `Unsupported` if this process was forked from one that had used the driver.
///
/// The driver's sockets and timers use the `async-io` reactor, which starts once. A child inherits
/// it without its thread and shares its epoll instance with the parent, so `connect` would hang.
fn check_reactor_process() -> Result<()> {
    static REACTOR_PID: AtomicU32 = AtomicU32::new(0);
    let pid = process::id();
    match REACTOR_PID.compare_exchange(0, pid, Relaxed, Relaxed) {
        Err(reactor_pid) if reactor_pid != pid => Err(Error::unsupported(
            "the ZooKeeper driver cannot run in a child that was forked after its first \
             connection: fork before connecting, or call exec in the child",
        )),
        _ => Ok(()),
    }
}

#[async_trait]
impl Backend for ZooKeeperBackend {
    delegate_to_batch_methods!();

    async fn acquire_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        self.convert_responses(operations::acquire_claims(&self.state, claims).await)
    }

    async fn renew_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
        let claims = Vec::from_iter(claims);
        // A renewal that waits is sent at the reconnect instead of at the next heartbeat tick.
        let reconnect_timeout = self.state.sessions.config.response_timeout;
        self.convert_responses(
            operations::renew_claims(&self.state, &claims, reconnect_timeout).await,
        )
    }

    async fn release_all(&self, releases: &[Release]) -> Vec<Result<bool>> {
        operations::release_claims(&self.state, releases).await
    }

    fn batch_size(&self) -> usize {
        BATCH_SIZE
    }

    fn attach(&self, notifier: WakeUps) -> Waking {
        self.state.watchers.attach_notifier(notifier)
    }

    async fn inspect(&self, name: &Name) -> Result<Vec<Place>> {
        operations::inspect_queue(&self.state.sessions, name).await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
        operations::list_queues(&self.state.sessions, prefix, cursor).await
    }

    async fn ready(&self) -> Result<()> {
        operations::check_writable(&self.state.sessions).await
    }

    async fn cautions(&self) -> Result<Vec<Caution>> {
        operations::collect_cautions(&self.state.sessions).await
    }

    fn guarantees(&self) -> Guarantees {
        operations::build_guarantees(&self.state.sessions)
    }

    fn settings(&self) -> Settings {
        self.settings.clone()
    }

    async fn close(&self) {
        operations::close_client(&self.state).await;
    }
}

impl Drop for ZooKeeperBackend {
    fn drop(&mut self) {
        self.state.shutdown.cancel();
    }
}

impl fmt::Debug for ZooKeeperBackend {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.state.sessions.endpoint().fmt(formatter)
    }
}
