//! The kinds of lock that a request can be for.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    backend::{Label, Share, errors::UNRESPONSIVE_AFTER},
    engine::{self, AcquireParams, Engine},
    error::{Error, Result},
    guard::Guard,
    held::{Held, Sealed},
    name::Name,
};

/// The kind of lock that a [`Request`](crate::Request) is for. It cannot be implemented outside
/// this crate.
pub trait Target: Sealed + Send + 'static {
    /// The guard that the request returns.
    type Guard: Held;

    #[doc(hidden)]
    fn acquire(
        self,
        options: RequestOptions,
    ) -> impl Future<Output = Result<Option<Self::Guard>>> + Send;
}

/// The options of a request.
#[derive(Clone, Debug, Default)]
pub struct RequestOptions {
    pub(crate) timeout: Option<Duration>,
    pub(crate) is_fair: bool,
    pub(crate) max_hold: Option<Duration>,
    pub(crate) min_hold: Option<Duration>,
    pub(crate) label: Option<Result<Label>>,
    pub(crate) waits: bool,
    /// Shared by all names of a request, so that one timeout covers them.
    pub(crate) started_at: Option<Instant>,
}

impl RequestOptions {
    pub(super) fn start_request(self, waits: bool) -> Self {
        Self {
            waits,
            started_at: Some(Instant::now()),
            ..self
        }
    }

    /// Returns how long a release may be awaited, so that the request ends at most
    /// [`UNRESPONSIVE_AFTER`] after its timeout.
    pub(crate) fn get_release_timeout(&self) -> Duration {
        match (self.timeout, self.started_at) {
            (Some(Duration::ZERO), _) => UNRESPONSIVE_AFTER,
            (Some(timeout), Some(started_at)) => {
                (timeout.saturating_add(UNRESPONSIVE_AFTER)).saturating_sub(started_at.elapsed())
            }
            _ => Duration::MAX,
        }
    }

    /// Returns true if an option requires a claim that no other task shares.
    fn needs_private_claim(&self) -> bool {
        self.is_fair || self.max_hold.is_some() || self.min_hold.is_some() || self.label.is_some()
    }
}

/// The target of [`Locks::lock`](crate::Locks::lock) and [`Locks::read`](crate::Locks::read).
#[derive(Debug)]
pub struct Lock {
    pub(crate) engine: Engine,
    pub(crate) name: Result<Name>,
    pub(crate) share: Share,
}

impl Lock {
    pub(crate) fn new(engine: &Engine, name: &str, share: Share) -> Self {
        Self {
            engine: engine.clone(),
            name: Name::new(name),
            share,
        }
    }

    /// Acquires the lock, but does not yet [apply](Guard::apply_hold_limits) `min_hold` and
    /// `max_hold`.
    pub(crate) async fn acquire_guard(self, options: &RequestOptions) -> Result<Option<Guard>> {
        if options.max_hold == Some(Duration::ZERO) {
            return Err(Error::invalid_input("max_hold must be more than zero"));
        }
        if let Some(min_hold) = options.min_hold {
            (self.engine.guarantees()).check_linger("min_hold", min_hold)?;
        }
        let params = AcquireParams {
            name: self.name?,
            share: self.share,
            label: (options.label.clone()).unwrap_or_else(|| Ok(Label::this_process()))?,
            shares_claim: self.share == Share::EXCLUSIVE && !options.needs_private_claim(),
            waits: options.waits,
            started_at: options.started_at.unwrap_or_else(Instant::now),
            timeout: options.timeout,
        };
        let acquired = engine::acquire(&self.engine, &params).await?;
        acquired.map(Guard::new).transpose()
    }
}

impl Sealed for Lock {}

impl Target for Lock {
    type Guard = Guard;

    async fn acquire(self, options: RequestOptions) -> Result<Option<Guard>> {
        let guard = self.acquire_guard(&options).await?;
        Ok(guard.inspect(|guard| guard.apply_hold_limits(options.min_hold, options.max_hold)))
    }
}

/// The target of [`Locks::semaphore`](crate::Locks::semaphore).
#[derive(Debug)]
pub struct Semaphore(pub(crate) Lock);

impl Sealed for Semaphore {}

impl Target for Semaphore {
    type Guard = Guard;

    async fn acquire(self, options: RequestOptions) -> Result<Option<Guard>> {
        let Share { permits, limit } = self.0.share;
        if !(1..=limit).contains(&permits) {
            return Err(Error::invalid_input(format_args!(
                "{permits} of a semaphore's {limit} permits can never be granted: permits must be \
                 from 1 to the limit"
            )));
        }
        self.0.acquire(options).await
    }
}
