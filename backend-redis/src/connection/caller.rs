//! A connection on the caller's runtime, which saves two thread switches per request.
//!
//! Only tasks of that runtime use it, and never for renewals. So a runtime that blocks or shuts
//! down costs no hold. A request that is in flight when its runtime blocks delays that one name until
//! the response timeout.

use std::sync::Arc;

use leasehold_core::backend::runtime;
use parking_lot::Mutex;
use tokio::runtime::{Handle, Id};

use super::lazy::{Connector, Session};

/// The number of consecutive requests from one runtime that justifies a connection handshake.
const MIN_REQUEST_COUNT: u32 = 64;

pub(super) struct CallerConnection {
    connector: Arc<Connector>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    session: Option<(Id, Session)>,
    /// The runtime of the latest requests that did not use `session`, and their number.
    candidate: Option<(Id, u32)>,
}

impl CallerConnection {
    pub(super) fn new(connector: Arc<Connector>) -> Self {
        Self {
            connector,
            state: Mutex::default(),
        }
    }

    /// Returns the session of the current runtime if it is open. Otherwise counts the request, and
    /// at [`MIN_REQUEST_COUNT`] starts a session that replaces that of any other runtime.
    pub(super) fn find_session(&self) -> Option<Session> {
        let handle = Handle::try_current().ok()?;
        let runtime_id = handle.id();
        if runtime_id == runtime::get_handle().ok()?.id() {
            return None;
        }
        let state = &mut *self.state.lock();
        if let Some((owner_id, session)) = &state.session
            && *owner_id == runtime_id
            && session.is_open()
        {
            state.candidate = None;
            return Some(session.clone());
        }
        let request_count = match state.candidate {
            Some((candidate_id, count)) if candidate_id == runtime_id => count + 1,
            _ => 1,
        };
        state.candidate = Some((runtime_id, request_count % MIN_REQUEST_COUNT));
        if request_count == MIN_REQUEST_COUNT {
            state.session = Some((runtime_id, self.connector.start_session(&handle)));
        }
        None
    }

    pub(super) fn close(&self) {
        *self.state.lock() = State::default();
    }
}
