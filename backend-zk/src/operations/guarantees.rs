//! The guarantees and cautions that depend on the negotiated ttl and the servers' tick.

use leasehold_core::{Caution, Guarantees, Result};

use crate::connection::SessionPool;

pub(crate) fn build_guarantees(sessions: &SessionPool) -> Guarantees {
    Guarantees {
        store: sessions.endpoint().to_string(),
        // A follower reports a session's last request up to half a tick late, and the leader
        // rounds the expiry time up to a multiple of the tick.
        expiry_slack: sessions.estimate_tick() * 3 / 2,
        negotiated_ttl: Some(sessions.config.ttl),
        can_list: true,
        ..Guarantees::default()
    }
}

/// Returns a caution if the servers are replicated and the ttl is less than four ticks.
pub(crate) async fn collect_cautions(sessions: &SessionPool) -> Result<Vec<Caution>> {
    let (ttl, tick) = (sessions.config.ttl, sessions.estimate_tick());
    let is_replicated = sessions.get_session().await?.is_replicated();
    let caution = (is_replicated && tick > ttl / 4).then(|| Caution {
        risk: format!(
            "the ensemble's tick shortens each lease of ttl={ttl:?} by {tick:?}, so a short outage \
             ends holds"
        ),
        fix: format!("set ttl={:?} or more", tick * 5),
    });
    Ok(Vec::from_iter(caution))
}
