//! The fault settings and counters that a proxy shares with its connections.

use std::time::Duration;

use tokio::sync::watch;

/// How the proxy handles traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum TrafficMode {
    #[default]
    Forward,
    Reject,
    Blackhole,
    PauseReplies,
}

#[derive(Debug, Default)]
pub(super) struct ProxyState {
    pub(super) mode: TrafficMode,
    pub(super) request_delay: Duration,
    pub(super) reply_delay: Duration,
    pub(super) drop_rule: Option<ReplyDropRule>,
    /// Incrementing this resets the open connections.
    pub(super) reset_generation: u64,
    /// Incrementing this permanently blackholes the open connections, without closing them.
    pub(super) blackhole_generation: u64,
    pub(super) open_count: usize,
    pub(super) accepted_count: usize,
    pub(super) dropped_reply_count: usize,
}

/// Selects the request whose reply is dropped.
#[derive(Debug)]
pub(super) struct ReplyDropRule {
    pub(super) pattern: Vec<u8>,
    /// The number of matching requests to skip before the reply is dropped.
    pub(super) skip_count: usize,
}

/// The fault controls of one [`FaultProxy`](super::FaultProxy), or of all
/// [`FaultProxies`](super::FaultProxies) of a client.
#[derive(Clone, Debug, Default)]
pub struct FaultControls(pub(super) watch::Sender<ProxyState>);

impl FaultControls {
    /// Resets the open connections. New connections are not affected.
    pub fn reset(&self) {
        self.0.send_modify(|state| state.reset_generation += 1);
    }

    /// Resets the open connections, and resets each new connection immediately.
    pub fn reject_connections(&self) {
        self.0.send_modify(|state| {
            state.mode = TrafficMode::Reject;
            state.reset_generation += 1;
        });
    }

    /// Blocks all traffic in both directions, including connection closes. As after a real network
    /// partition, [`clear_faults`](Self::clear_faults) delivers the buffered data.
    pub fn blackhole(&self) {
        self.0
            .send_modify(|state| state.mode = TrafficMode::Blackhole);
    }

    /// Permanently blocks traffic on the open connections, like a firewall that has dropped their
    /// state. New connections are not affected.
    pub fn blackhole_open_connections(&self) {
        self.0.send_modify(|state| state.blackhole_generation += 1);
    }

    /// Forwards requests, and buffers replies until [`clear_faults`](Self::clear_faults) is called.
    pub fn pause_replies(&self) {
        (self.0).send_modify(|state| state.mode = TrafficMode::PauseReplies);
    }

    /// Delays all requests by `delay`, preserving their order.
    pub fn delay_requests(&self, delay: Duration) {
        self.0.send_modify(|state| state.request_delay = delay);
    }

    /// Delays all replies by `delay`, preserving their order.
    pub fn delay_replies(&self, delay: Duration) {
        self.0.send_modify(|state| state.reply_delay = delay);
    }

    /// Forwards the next request that contains `pattern`, and resets its connection instead of
    /// forwarding the reply. An empty `pattern` matches any request.
    pub fn drop_reply_to(&self, pattern: impl AsRef<[u8]>) {
        self.set_drop_rule(pattern.as_ref(), 0);
    }

    /// Skips `skip_count` requests, forwards the next one, and resets its connection instead of
    /// forwarding the reply.
    pub fn drop_reply_after(&self, skip_count: usize) {
        self.set_drop_rule(&[], skip_count);
    }

    fn set_drop_rule(&self, pattern: &[u8], skip_count: usize) {
        let pattern = pattern.to_vec();
        self.0.send_modify(|state| {
            state.drop_rule = Some(ReplyDropRule {
                pattern,
                skip_count,
            })
        });
    }

    /// Clears all faults. Connections that were permanently blackholed stay blocked.
    pub fn clear_faults(&self) {
        self.0.send_modify(|state| {
            state.mode = TrafficMode::Forward;
            state.request_delay = Duration::ZERO;
            state.reply_delay = Duration::ZERO;
            state.drop_rule = None;
        });
    }

    /// Returns the number of open connections.
    pub fn open_connections(&self) -> usize {
        self.0.borrow().open_count
    }

    /// Returns the total number of accepted connections.
    pub fn accepted_connections(&self) -> usize {
        self.0.borrow().accepted_count
    }

    /// Returns the number of dropped replies.
    pub fn dropped_replies(&self) -> usize {
        self.0.borrow().dropped_reply_count
    }
}
