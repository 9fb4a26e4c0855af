//! Work that must succeed once.

use std::{sync::Arc, time::Duration};

use sha2::{Digest, Sha256};
use tokio::time::Instant;

use crate::{
    backend::Share,
    error::{Error, Result},
    guard::Guard,
    held::{Held, finish_hold, limit_wait, run_while_held},
    hold::Hold,
    locks::Locks,
    name::Name,
    request::Request,
    telemetry,
};

const RECORD_SUFFIX: &str = "#done";

impl Locks {
    /// Runs `work` under the lock `name` until one caller succeeds, and records that for `keep`.
    ///
    /// The other callers wait, and the next takes over after an `Err` or a crash. `Ok(Ok(None))`
    /// means that another caller succeeded.
    ///
    /// The record is a lingering claim on the name with `#done` appended, or on the name's SHA-256
    /// in hex if that would be too long. [Force-release](Self::force_release) it to run the work
    /// again. After a crash or outage right after the work, or
    /// [data loss](crate::Guarantees::can_forget) in the store, the work can run twice. Work that
    /// must not should also check the token or be idempotent.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let send_report = async |_hold| Ok::<_, std::io::Error>("sent");
    /// let day = Duration::from_hours(24);
    /// assert_eq!(locks.once("report", day, send_report).await?.unwrap(), Some("sent"));
    /// assert_eq!(locks.once("report", day, send_report).await?.unwrap(), None);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The outer error is the lock's, as for [`Request::run`]. Work whose hold was lost is not
    /// recorded. The inner error is the work's.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops unfinished work, and the next caller takes over. A success is
    /// recorded in the background.
    pub async fn once<T, E, F>(
        &self,
        name: impl AsRef<str>,
        keep: Duration,
        work: impl FnOnce(Hold) -> F,
    ) -> Result<Result<Option<T>, E>>
    where
        F: Future<Output = Result<T, E>>,
    {
        self.lock(name).once(keep, work).await
    }
}

impl Request {
    /// Like [`Locks::once`], with this request's options. With a zero [`timeout`](Self::timeout) it
    /// does not wait for another caller's attempt.
    ///
    /// The timeout covers everything up to the grant. It applies again to the read of the record
    /// after the grant, and to the write after the work.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let request = locks.lock("migration/7").timeout(Duration::from_secs(30));
    /// let result = request.once(Duration::from_hours(1), async |_hold| Ok::<_, String>(7)).await?;
    /// assert_eq!(result, Ok(Some(7)));
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// As for [`Locks::once`].
    pub async fn once<T, E, F>(
        self,
        keep: Duration,
        work: impl FnOnce(Hold) -> F,
    ) -> Result<Result<Option<T>, E>>
    where
        F: Future<Output = Result<T, E>>,
    {
        let Some(attempt) = OnceAttempt::begin(self, keep).await? else {
            return Ok(Ok(None));
        };
        let result = run_while_held(&attempt.guard, work).await?;
        attempt.finish(result.is_ok()).await?;
        Ok(result.map(Some))
    }
}

/// The hold under which one caller runs the work.
pub(crate) struct OnceAttempt {
    pub(crate) guard: Guard,
    record: CompletionRecord,
}

impl OnceAttempt {
    /// Acquires the lock of `request`. Returns `None` if the work has already succeeded.
    pub(crate) async fn begin(mut request: Request, keep: Duration) -> Result<Option<Self>> {
        let (record, started_at) = (CompletionRecord::new(&request, keep)?, Instant::now());
        if record.exists().await? {
            return Ok(None);
        }
        if let Some(timeout) = record.timeout.filter(|timeout| !timeout.is_zero()) {
            // A zero timeout would allow one attempt of any duration.
            let remaining = timeout.saturating_sub(started_at.elapsed());
            request = request.timeout(remaining.max(Duration::from_nanos(1)));
        }
        let guard = request.await?;
        if record.exists().await? {
            limit_wait(record.timeout, guard.release()).await;
            return Ok(None);
        }
        Ok(Some(Self { guard, record }))
    }

    /// Writes the record if the work has succeeded, and releases the lock. Fails if the hold was lost.
    pub(crate) async fn finish(self, has_succeeded: bool) -> Result<()> {
        let Self { guard, record } = self;
        let timeout = record.timeout;
        if !has_succeeded {
            return finish_hold(guard, timeout).await;
        }
        guard.check_held()?;
        let executor = record.locks.engine.transport().executor.clone();
        let task = executor.spawn(record_success(guard, record));
        limit_wait(timeout, task).await.flatten().unwrap_or(Ok(()))
    }
}

/// Writes `record` and releases `guard`. Fails if the claim was removed from the store. The work has
/// finished, so an expiry during an outage in these steps is not a loss.
async fn record_success(guard: Guard, record: CompletionRecord) -> Result<()> {
    let claim = Arc::clone(&guard.claim);
    let check_stored = || {
        if claim.was_removed() {
            return Err(Error::lost(&claim.name));
        }
        Ok(())
    };
    // Otherwise later callers would skip work that ran without the lock.
    guard.renew_claim().await;
    check_stored()?;
    if let Err(error) = record.write().await {
        telemetry::log_once_record_failure(&claim.name, &error);
    }
    if guard.is_held() {
        return finish_hold(guard, None).await;
    }
    check_stored()
}

/// The record that the work has succeeded.
struct CompletionRecord {
    locks: Locks,
    /// The name of the lingering claim.
    name: String,
    keep: Duration,
    /// The request's timeout, which also bounds each read of the record.
    timeout: Option<Duration>,
}

impl CompletionRecord {
    fn new(request: &Request, keep: Duration) -> Result<Self> {
        let engine = request.target.engine.clone();
        engine.guarantees().check_linger("once", keep)?;
        if request.target.share != Share::EXCLUSIVE {
            return Err(Error::invalid_input(
                "once needs an exclusive lock, because every reader would run the work",
            ));
        }
        Ok(Self {
            locks: Locks { engine },
            name: build_record_name(&request.target.name.clone()?),
            keep,
            timeout: request.options.timeout,
        })
    }

    /// Probes with a read lock, which only the claim of a caller that succeeded conflicts with.
    async fn exists(&self) -> Result<bool> {
        let (mut probe, started_at) = (self.locks.read(&self.name), Instant::now());
        probe.options.timeout = self.timeout;
        let Some(guard) = probe.try_acquire().await? else {
            return Ok(true);
        };
        let remaining = (self.timeout).map(|timeout| timeout.saturating_sub(started_at.elapsed()));
        limit_wait(remaining, guard.release()).await;
        Ok(false)
    }

    async fn write(&self) -> Result<()> {
        // Long enough for an outage, and for the probe of a crashed caller to expire.
        let timeout = self.locks.engine.max_outage() + self.locks.ttl();
        let request = self.locks.lock(&self.name).label("done").timeout(timeout);
        request.await?.detach(self.keep).await.map(drop)
    }
}

fn build_record_name(name: &Name) -> String {
    if name.len() + RECORD_SUFFIX.len() <= Name::MAX_LEN {
        return [name, RECORD_SUFFIX].concat();
    }
    const_hex::encode(Sha256::digest(name.as_bytes())) + RECORD_SUFFIX
}
