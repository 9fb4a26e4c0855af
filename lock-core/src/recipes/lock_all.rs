//! Exclusive locks on several names.

use std::{collections::BTreeSet, ops::Deref, sync::Arc, time::Duration};

use futures_util::{
    StreamExt,
    future::{join_all, try_join_all},
    stream::FuturesUnordered,
};

use crate::{
    backend::Share,
    engine::{Engine, run_with_timeout},
    error::{Error, ErrorKind, Result},
    guard::Guard,
    held::{Held, Sealed},
    hold::Hold,
    locks::Locks,
    name::Name,
    request::{Lock, Request, RequestOptions, Target},
    token::Token,
};

impl Locks {
    /// Requests the exclusive locks on all of `names`, or on none.
    ///
    /// Duplicates are merged, and names are awaited in sorted order, so two such requests cannot
    /// deadlock. `max_hold` and `min_hold` count from the grant of the last name.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> leasehold_core::Result<()> {
    /// # let locks = leasehold_core::Locks::builder(leasehold_core::Memory::new()).build();
    /// let guards = locks.lock_all(["account/9", "account/2"]).await?;
    /// assert!(guards.token("account/2").is_some());
    /// guards.release().await?;
    /// # Ok(()) }
    /// ```
    pub fn lock_all(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Request<LockAll> {
        Request::new(LockAll {
            engine: self.engine.clone(),
            names: (names.into_iter().map(|name| Name::new(name.as_ref()))).collect(),
        })
    }
}

/// The target of [`Locks::lock_all`].
#[derive(Debug)]
pub struct LockAll {
    engine: Engine,
    names: Result<BTreeSet<Name>>,
}

impl Sealed for LockAll {}

impl Target for LockAll {
    type Guard = Guards;

    async fn acquire(self, options: RequestOptions) -> Result<Option<Guards>> {
        let names = Vec::from_iter(self.names?);
        if names.is_empty() {
            return Err(Error::invalid_input("lock_all needs at least one name"));
        }
        loop {
            let Some(guards) = acquire_in_order(&self.engine, &names, &options).await? else {
                return Ok(None);
            };
            // An earlier name may have been lost during the wait for a later one.
            if guards.iter().all(|guard| guard.is_held()) {
                for guard in &guards {
                    guard.apply_hold_limits(options.min_hold, options.max_hold);
                }
                let holds = names.into_iter().zip(guards.iter().map(Held::hold));
                let holds = Holds(holds.collect());
                return Ok(Some(Guards { holds, guards }));
            }
        }
    }
}

/// Waits for a name only while it holds earlier names alone, which prevents deadlock.
async fn acquire_in_order(
    engine: &Engine,
    names: &[Name],
    options: &RequestOptions,
) -> Result<Option<Vec<Guard>>> {
    let create_target = |name: &Name| Lock {
        engine: engine.clone(),
        name: Ok(name.clone()),
        share: Share::EXCLUSIVE,
    };
    let try_options = RequestOptions {
        waits: false,
        ..options.clone()
    };
    let mut guards = Vec::with_capacity(names.len());
    // After each awaited name, the next ones are tried in one batch. The window is about twice the
    // number of names that the previous batch acquired, so contended names waste few requests.
    let mut window_size = names.len();
    while let Some(next_name) = names.get(guards.len()) {
        match create_target(next_name).acquire_guard(options).await {
            Ok(Some(guard)) => guards.push(guard),
            Err(error) if error.kind() != ErrorKind::TimedOut => return Err(error),
            busy_result => {
                release_unused(guards, options).await;
                return busy_result.map(|_| None);
            }
        }
        let attempts = (names[guards.len()..].iter().take(window_size))
            .map(|name| create_target(name).acquire_guard(&try_options));
        let mut results = try_join_all(attempts).await?.into_iter();
        let previous_count = guards.len();
        guards.extend(results.by_ref().map_while(|guard| guard));
        window_size = 2 * (guards.len() - previous_count) + 1;
        release_unused(results.flatten().collect(), options).await;
    }
    Ok(Some(guards))
}

/// Releases `guards`, in the background once the timeout has elapsed. The engine logs any error.
async fn release_unused(guards: Vec<Guard>, options: &RequestOptions) {
    run_with_timeout(options.get_release_timeout(), release_all(guards)).await;
}

/// Releases every guard. A `Lost` error takes precedence over any other.
async fn release_all(guards: Vec<Guard>) -> Result<()> {
    let results = join_all(guards.into_iter().map(Guard::release)).await;
    let errors = results.into_iter().filter_map(Result::err);
    (errors.min_by_key(|error| error.kind() != ErrorKind::Lost)).map_or(Ok(()), Err)
}

/// The holds of a [`Locks::lock_all`]. Like a [`Hold`], it does not extend their lifetime.
#[derive(Clone, Debug)]
pub struct Holds(Arc<[(Name, Hold)]>);

impl Holds {
    /// Returns the hold on `name`, if that is one of the names.
    pub fn get(&self, name: impl AsRef<str>) -> Option<&Hold> {
        let index = (self.0).binary_search_by(|(other, _)| other.as_str().cmp(name.as_ref()));
        index.ok().map(|index| &self.0[index].1)
    }

    /// Returns the token of `name`, if that is one of the names.
    pub fn token(&self, name: impl AsRef<str>) -> Option<Token> {
        self.get(name).map(Hold::token)
    }

    /// Iterates over each name and its hold, in sorted order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Name, &Hold)> {
        self.0.iter().map(|(name, hold)| (name, hold))
    }

    /// Returns true if every name is held at this instant.
    pub fn is_held(&self) -> bool {
        self.iter().all(|(_, hold)| hold.is_held())
    }

    /// Returns how long all holds last if no further renewal succeeds.
    pub fn valid_for(&self) -> Duration {
        (self.iter().map(|(_, hold)| hold.valid_for()).min()).unwrap_or_default()
    }

    /// Resolves when any of the holds has ended.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn lost(&self) {
        let mut losses: FuturesUnordered<_> = self.0.iter().map(|(_, hold)| hold.lost()).collect();
        losses.next().await;
    }
}

/// The guard of a [`Locks::lock_all`]. Derefs to its [`Holds`], and dropping it releases them all.
#[derive(Debug)]
#[must_use = "dropping a guard releases the locks"]
pub struct Guards {
    holds: Holds,
    guards: Vec<Guard>,
}

impl Guards {
    /// [Releases](Guard::release) every name. Fails as `Lost` if any hold had ended, and otherwise
    /// with the first error.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future is equivalent to dropping the guard.
    pub async fn release(self) -> Result<()> {
        release_all(self.guards).await
    }
}

impl Deref for Guards {
    type Target = Holds;

    fn deref(&self) -> &Holds {
        &self.holds
    }
}

impl Sealed for Guards {}

impl Held for Guards {
    type Hold = Holds;

    fn hold(&self) -> Holds {
        self.holds.clone()
    }

    fn check_held(&self) -> Result<()> {
        self.guards.iter().try_for_each(Held::check_held)
    }

    async fn wait_for_loss(&self) -> Error {
        let mut losses: FuturesUnordered<_> = self.guards.iter().map(Held::wait_for_loss).collect();
        losses.select_next_some().await
    }

    fn release_guard(self) -> impl Future<Output = Result<()>> + Send {
        self.release()
    }
}
