//! Applies the fault settings to one connection, or to one call on a store with no socket.

use std::{
    future::pending,
    io,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use tokio::time::{Instant, sleep_until};

use super::controls::{FaultControls, ProxyState, TrafficMode};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Requests,
    Replies,
}

pub(crate) struct FaultChannel {
    controls: FaultControls,
    /// The proxy's generation numbers at the creation of the channel.
    reset_generation: u64,
    blackhole_generation: u64,
    /// If true, the next reply is dropped.
    drops_next_reply: AtomicBool,
}

impl FaultChannel {
    pub(crate) fn new(controls: &FaultControls) -> Self {
        let state = controls.0.borrow();
        Self {
            controls: controls.clone(),
            reset_generation: state.reset_generation,
            blackhole_generation: state.blackhole_generation,
            drops_next_reply: AtomicBool::new(false),
        }
    }

    /// Runs `request`, and applies the faults before and after it as for one network round trip.
    pub(crate) async fn transmit<T>(&self, request: impl Future<Output = T>) -> io::Result<T> {
        self.run_until_reset(async {
            self.wait_for_delivery(Direction::Requests, self.schedule_request(&[]))
                .await;
            let reply = request.await;
            self.wait_for_delivery(Direction::Replies, self.schedule_reply()?)
                .await;
            Ok(reply)
        })
        .await
    }

    pub(super) async fn run_until_reset<T>(
        &self,
        future: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let is_reset = |state: &ProxyState| {
            state.reset_generation != self.reset_generation || state.mode == TrafficMode::Reject
        };
        tokio::select! {
            biased;
            () = self.wait_until(is_reset) => Err(io::ErrorKind::ConnectionReset.into()),
            result = future => result,
        }
    }

    /// Applies the drop rule to the request in `bytes`, and returns its delivery time.
    pub(super) fn schedule_request(&self, bytes: &[u8]) -> Instant {
        self.controls.0.send_if_modified(|state| {
            match &mut state.drop_rule {
                Some(drop_rule) if find_subslice(bytes, &drop_rule.pattern).is_none() => {}
                Some(drop_rule) if drop_rule.skip_count > 0 => drop_rule.skip_count -= 1,
                drop_rule => {
                    _ = self
                        .drops_next_reply
                        .fetch_or(drop_rule.take().is_some(), SeqCst)
                }
            }
            false
        });
        Instant::now() + self.controls.0.borrow().request_delay
    }

    /// Returns the delivery time of a reply, or a reset error if the reply must be dropped.
    pub(super) fn schedule_reply(&self) -> io::Result<Instant> {
        if self.drops_next_reply.load(SeqCst) {
            (self.controls.0).send_modify(|state| state.dropped_reply_count += 1);
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        Ok(Instant::now() + self.controls.0.borrow().reply_delay)
    }

    /// Waits until `delivery_time` has passed and traffic in `direction` is not blocked.
    pub(super) async fn wait_for_delivery(&self, direction: Direction, delivery_time: Instant) {
        if delivery_time > Instant::now() {
            sleep_until(delivery_time).await;
        }
        let is_forwarding = |state: &ProxyState| match state.mode {
            TrafficMode::Forward => true,
            TrafficMode::PauseReplies => direction == Direction::Requests,
            TrafficMode::Blackhole | TrafficMode::Reject => false,
        };
        self.wait_until(|state| {
            state.blackhole_generation == self.blackhole_generation && is_forwarding(state)
        })
        .await;
    }

    async fn wait_until(&self, condition: impl FnMut(&ProxyState) -> bool) {
        let mut state = self.controls.0.subscribe();
        if state.wait_for(condition).await.is_err() {
            pending().await
        }
    }
}

pub(super) fn find_subslice(bytes: &[u8], pattern: &[u8]) -> Option<usize> {
    if pattern.is_empty() {
        return Some(0);
    }
    bytes
        .windows(pattern.len())
        .position(|window| window == pattern)
}
