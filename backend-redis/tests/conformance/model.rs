//! Compares the Lua scripts with the in-memory queue (`Line`) on seeded random operation sequences
//! that include batches, expiry and notifications.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use futures_util::{FutureExt, StreamExt};
use leasehold_conformance::{Case, Context, cases};
use leasehold_core::{
    Backend, Name,
    backend::{Claim, ClaimId, Release, Share, Standing, line::Line},
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use redis::aio::PubSub;

use crate::support::{
    LONG_LEASE, NO_LINGER, RawClient, build_claim, build_exclusive_claim, build_key,
    format_address, get_server,
};

/// A lease or linger that expires before the next step.
const SHORT_LEASE: Duration = Duration::from_millis(1);
/// The amount by which each step advances the model's clock.
const STEP_DURATION: Duration = Duration::from_millis(3);

pub(crate) fn list_cases() -> Vec<Case> {
    cases![lua_scripts_match_the_reference_model]
}

async fn lua_scripts_match_the_reference_model(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let server = get_server(&cx)?;
    let (backend, admin) = (cx.backend().await?, RawClient::connect(server).await?);
    let client = redis::Client::open(format!("redis://{}", format_address(server)))?;
    for seed in 0..12 {
        let mut subscriber = client.get_async_pubsub().await?;
        subscriber.psubscribe(build_key(&cx, "/wake:*")).await?;
        let mut checker = ModelChecker {
            rng: StdRng::seed_from_u64(seed),
            name: format!("model/{seed}"),
            backend: backend.clone(),
            model: Line::default(),
            model_time: Duration::ZERO,
            claims: Vec::new(),
            expected_grants: HashSet::new(),
            reported_grants: HashSet::new(),
        };
        for step in 0..80 {
            let result = checker.run_step(&admin, &mut subscriber).await;
            result.with_context(|| format!("seed {seed}, step {step}: {:#?}", checker.model))?;
        }
    }
    Ok(())
}

/// Applies the same random operations to `backend` and `model`, and compares the results.
struct ModelChecker {
    rng: StdRng,
    name: String,
    backend: Arc<dyn Backend>,
    model: Line,
    model_time: Duration,
    /// Every claim created so far, including released and expired ones.
    claims: Vec<Claim>,
    /// The claims that have held the lock in `model` at any time.
    expected_grants: HashSet<ClaimId>,
    /// The claims that `backend` has reported as held, in a response or a notification.
    reported_grants: HashSet<ClaimId>,
}

impl ModelChecker {
    async fn run_step(&mut self, admin: &RawClient, subscriber: &mut PubSub) -> Result<()> {
        let batch_size = self.rng.random_range(1..4);
        if self.model.entries.len() < self.rng.random_range(1..8) {
            self.acquire_batch(batch_size).await?;
        } else if self.rng.random() {
            self.renew_batch(batch_size).await?;
        } else {
            self.release_batch(batch_size).await?;
        }
        self.advance_time(admin).await?;
        self.compare_queues().await?;
        // Any request on a queue promotes the waiters that an expiry has unblocked. In half of the
        // steps, that promotion is deferred to the next step's request.
        if self.rng.random() {
            self.backend
                .renew(&build_exclusive_claim(&self.name)?)
                .await?;
            self.check_notifications(subscriber).await?;
        }
        Ok(())
    }

    /// Advances `model_time` by one step. If an entry expires in that step, waits until the
    /// server's clock has advanced as far.
    async fn advance_time(&mut self, admin: &RawClient) -> Result<()> {
        self.model_time += STEP_DURATION;
        if self
            .model
            .entries
            .iter()
            .any(|entry| entry.ends < self.model_time)
        {
            let step_micros = u64::try_from(STEP_DURATION.as_micros())?;
            let deadline_micros = admin.get_time_micros().await? + step_micros;
            while admin.get_time_micros().await? < deadline_micros {
                tokio::time::sleep(SHORT_LEASE).await;
            }
        }
        self.model.expire(self.model_time);
        self.record_expected_grants();
        Ok(())
    }

    async fn acquire_batch(&mut self, batch_size: usize) -> Result<()> {
        let mut batch = Vec::new();
        for _ in 0..batch_size {
            let limit = [1, 2, 3, 5, Share::UNLIMITED][self.rng.random_range(..5_usize)];
            let permits = self.rng.random_range(1..=limit.min(2));
            let waits = self.rng.random_ratio(3, 4);
            let has_short_lease = self.rng.random_ratio(1, 6);
            batch.push(Claim {
                waits,
                lease: if has_short_lease {
                    SHORT_LEASE
                } else {
                    LONG_LEASE
                },
                ..build_claim(&self.name, Share { permits, limit })?
            });
            // A short lease can expire while the script runs, so it must be last in its batch.
            if has_short_lease {
                break;
            }
        }
        self.claims.extend(batch.clone());
        if let Some(entry) = self.model.entries.choose(&mut self.rng) {
            let retried_claim = self.claims.iter().find(|claim| claim.id == entry.id);
            batch.splice(0..0, retried_claim.cloned());
        }
        for (claim, response) in batch.iter().zip(self.backend.acquire_all(&batch).await) {
            let expected = self.model.acquire(claim, self.model_time, || 0);
            self.compare_status(claim, response?.standing, expected)?;
        }
        Ok(())
    }

    async fn renew_batch(&mut self, batch_size: usize) -> Result<()> {
        let mut batch = self.sample_claims(batch_size);
        for claim in &mut batch {
            claim.share.limit = self.rng.random_range(1..8);
            claim.lease = if self.rng.random() {
                SHORT_LEASE
            } else {
                LONG_LEASE
            };
        }
        for (claim, response) in batch.iter().zip(self.backend.renew_all(&batch).await) {
            let expected = self.model.renew(claim, self.model_time);
            self.compare_status(claim, response?.standing, expected)?;
        }
        Ok(())
    }

    async fn release_batch(&mut self, batch_size: usize) -> Result<()> {
        let lingers = [NO_LINGER, NO_LINGER, NO_LINGER, SHORT_LEASE, LONG_LEASE];
        let claims = self.sample_claims(batch_size);
        let batch = Vec::from_iter(claims.into_iter().map(|claim| Release {
            claim,
            linger: lingers[self.rng.random_range(..lingers.len())],
        }));
        for (release, actual) in batch.iter().zip(self.backend.release_all(&batch).await) {
            let expected = self
                .model
                .release(release.claim.id, release.linger, self.model_time);
            ensure!(actual? == expected, "expected {expected} from {release:?}");
            self.record_expected_grants();
        }
        Ok(())
    }

    /// Samples up to `count` claims from the queued claims plus one that is no longer queued.
    fn sample_claims(&mut self, count: usize) -> Vec<Claim> {
        let is_queued =
            |claim: &&Claim| self.model.entries.iter().any(|entry| entry.id == claim.id);
        let (mut candidates, removed_claims): (Vec<_>, Vec<_>) =
            self.claims.iter().partition(is_queued);
        candidates.extend(removed_claims.choose(&mut self.rng));
        candidates
            .sample(&mut self.rng, count)
            .map(|&claim| claim.clone())
            .collect()
    }

    fn record_expected_grants(&mut self) {
        self.expected_grants
            .extend(self.model.holding().iter().map(|entry| entry.id));
    }

    fn compare_status(
        &mut self,
        claim: &Claim,
        actual: Standing,
        expected: Standing,
    ) -> Result<()> {
        self.record_expected_grants();
        match (actual, expected) {
            (Standing::Held { .. }, Standing::Held { .. }) => {
                self.reported_grants.insert(claim.id);
            }
            (
                Standing::Waiting {
                    behind: actual_position,
                    ..
                },
                Standing::Waiting {
                    behind: expected_position,
                    ..
                },
            ) if actual_position == expected_position => {}
            (Standing::Absent, Standing::Absent) => {}
            _ => bail!("expected {expected:?} for {claim:?}, got {actual:?}"),
        }
        Ok(())
    }

    /// Checks that the stored queue, sorted by ticket, equals the model's queue in insertion order.
    async fn compare_queues(&self) -> Result<()> {
        let entries = self.backend.inspect(&Name::new(&self.name)?).await?;
        let actual = entries
            .iter()
            .map(|entry| (entry.id, entry.share, entry.lingering));
        let expected = self
            .model
            .entries
            .iter()
            .map(|entry| (entry.id, entry.share, entry.lingering));
        ensure!(
            actual.eq(expected) && entries.is_sorted_by(|left, right| left.ticket < right.ticket),
            "the stored queue differs from the model: {entries:#?}"
        );
        Ok(())
    }

    async fn check_notifications(&mut self, subscriber: &mut PubSub) -> Result<()> {
        // The response to `PING` arrives after every message that was published before it.
        subscriber.ping::<()>().await?;
        while let Some(Some(message)) = subscriber.on_message().next().now_or_never() {
            let payload: String = message.get_payload()?;
            let (claim_id, event) = payload
                .split_once(' ')
                .context("the notification has no claim id")?;
            // The event `look` requests a poll. Every other event is a grant.
            if event != "look" {
                let claim_id = claim_id.parse()?;
                ensure!(
                    self.expected_grants.contains(&claim_id),
                    "claim {claim_id} received a grant that the model did not make"
                );
                self.reported_grants.insert(claim_id);
            }
        }
        for holder in self.model.holding().iter().filter(|entry| !entry.lingering) {
            ensure!(
                self.reported_grants.contains(&holder.id),
                "claim {} holds the lock but was not notified",
                holder.id
            );
        }
        Ok(())
    }
}
