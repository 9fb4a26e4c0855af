//! Leader election.

use std::time::Duration;

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::time::sleep;

use crate::{error::Result, guard::Guard, inspection::Claimant, locks::Locks};

impl Locks {
    /// Returns the election called `name`. Its leader is the holder of the lock with that name.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let election = locks.election("scheduler");
    /// let _term = election.campaign("10.0.0.7:8080").await?;
    /// assert_eq!(election.leader().await?.unwrap().label, "10.0.0.7:8080");
    /// # Ok(()) }
    /// ```
    pub fn election(&self, name: impl AsRef<str>) -> Election {
        Election {
            locks: self.clone(),
            name: name.as_ref().to_owned(),
        }
    }
}

/// One leader at a time, with standbys that take over in FIFO order.
#[derive(Clone, Debug)]
pub struct Election {
    locks: Locks,
    name: String,
}

impl Election {
    /// Waits to become the leader, and retries during any outage. Observers see `value`, such as an
    /// address, as the leader's [`label`](Claimant::label).
    ///
    /// The term lasts until the guard is released or [lost](crate::Hold::lost). Its token is the
    /// term number.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future withdraws the candidate.
    pub async fn campaign(&self, value: impl AsRef<str>) -> Result<Guard> {
        let request = self.locks.lock(&self.name).label(value);
        request.timeout(Duration::MAX).await
    }

    /// Returns the leader, if there is one. A crashed leader is returned until its lease expires.
    ///
    /// # Cancel safety
    ///
    /// It only reads.
    pub async fn leader(&self) -> Result<Option<Claimant>> {
        let inspection = self.locks.inspect(&self.name).await?;
        Ok(inspection.holders.into_iter().next())
    }

    /// Streams the current [`leader`](Self::leader), and then each change. An error does not end
    /// the stream, and the leader is repeated after it.
    ///
    /// It polls 16 times per ttl and at least 4 times per second, so it may miss a shorter term.
    ///
    /// # Cancel safety
    ///
    /// It only reads, and dropping a `next()` future loses no change.
    pub fn watch(&self) -> BoxStream<'static, Result<Option<Claimant>>> {
        let poll_interval = (self.locks.ttl() / 16).min(Duration::from_millis(250));
        let identify_term = |leader: &Option<Claimant>| {
            (leader.as_ref()).map(|leader| (leader.token, leader.label.clone()))
        };
        let changes = stream::unfold(
            (self.clone(), None, false),
            move |(election, previous_term, mut has_polled)| async move {
                loop {
                    if std::mem::replace(&mut has_polled, true) {
                        // No thread drives an inherited timer in a forked child.
                        election.locks.engine.check_process().ok()?;
                        sleep(poll_interval).await;
                    }
                    let leader = election.leader().await;
                    let term = leader.as_ref().ok().map(identify_term);
                    if term.is_none() || term != previous_term {
                        return Some((leader, (election, term, true)));
                    }
                }
            },
        );
        changes.boxed()
    }
}
