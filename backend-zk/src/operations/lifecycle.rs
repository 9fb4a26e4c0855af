//! Startup, readiness check and shutdown of a client.

use std::sync::Arc;

use leasehold_core::{Result, Settings, backend::runtime};
use tokio::time::timeout;

use super::{
    maintenance::{run_final_cleanup, run_maintenance},
    state::ClientState,
};
use crate::{config::EnsembleConfig, connection::SessionPool, incarnation::initialize_namespace};

/// Opens the first session and spawns the maintenance task.
pub(crate) async fn start_client(
    config: EnsembleConfig,
    settings: &Settings,
) -> Result<Arc<ClientState>> {
    let runtime_handle = runtime::get_handle()?;
    let sessions = SessionPool::connect(config, settings, initialize_namespace).await?;
    let state = Arc::new(ClientState::new(sessions, runtime_handle));
    let task = run_maintenance(Arc::clone(&state));
    runtime_handle.spawn(state.shutdown.clone().run_until_cancelled_owned(task));
    Ok(state)
}

/// Returns an error unless the ensemble commits a write.
pub(crate) async fn check_writable(sessions: &SessionPool) -> Result<()> {
    sessions.get_session().await?.write_clock().await.map(drop)
}

/// Stops the background tasks, deletes empty queues and closes the sessions.
pub(crate) async fn close_client(state: &ClientState) {
    state.shutdown.cancel();
    let step_timeout = state.sessions.config.response_timeout;
    // Timeouts are ignored, because the servers eventually delete empty containers and expire
    // the sessions.
    let _ = timeout(step_timeout, run_final_cleanup(state)).await;
    state.claims.clear();
    let _ = timeout(step_timeout, state.sessions.close_sessions()).await;
}
