//! Applies seeded random operations to the store and to the reference model [`Line`], and compares
//! the results.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, bail};
use leasehold_core::{
    Backend,
    backend::{Claim, Share, Standing, line::Line},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{
    direct::build_claim,
    support::{check, check_eq},
};
use crate::{case::Case, cases, context::Context};

/// The model's clock is constant, because no lease expires during a history.
const MODEL_TIME: Duration = Duration::ZERO;

const SHARES: [Share; 7] = [
    Share::EXCLUSIVE,
    Share::EXCLUSIVE,
    Share::READ,
    Share::READ,
    Share {
        permits: 1,
        limit: 2,
    },
    Share {
        permits: 1,
        limit: 3,
    },
    Share {
        permits: 2,
        limit: 4,
    },
];

pub(super) fn list_cases() -> Vec<Case> {
    cases![random_histories_match_the_reference_model]
}

async fn random_histories_match_the_reference_model(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let backends = [cx.backend().await?, cx.backend().await?];
    for seed in 0..8 {
        let mut history = History {
            rng: StdRng::seed_from_u64(seed),
            model_queue: Line::default(),
            claims: Vec::new(),
            tickets: HashMap::new(),
            step_log: Vec::new(),
        };
        for _ in 0..50 {
            let share = SHARES[history.rng.random_range(..SHARES.len())];
            let new_claim = build_claim(&cx, &format!("model/{seed}"), share)?;
            let step_result = history.run_step(&backends, new_claim).await;
            step_result.with_context(|| format!("seed {seed}, after {:#?}", history.step_log))?;
        }
        for (backend, claim) in &history.claims {
            backend.release(claim, Duration::ZERO).await?;
        }
    }
    Ok(())
}

struct History {
    rng: StdRng,
    model_queue: Line,
    /// Every claim created so far, with its backend. A claim's index is its ticket in the model.
    claims: Vec<(Arc<dyn Backend>, Claim)>,
    /// Maps each model ticket to the store's ticket.
    tickets: HashMap<u64, u64>,
    step_log: Vec<String>,
}

impl History {
    async fn run_step(&mut self, backends: &[Arc<dyn Backend>], new_claim: Claim) -> Result<()> {
        if self.model_queue.entries.len() < self.rng.random_range(1..6) {
            let backend = backends[self.rng.random_range(..backends.len())].clone();
            let waits = self.rng.random_ratio(3, 4);
            return self
                .acquire_claim(backend, Claim { waits, ..new_claim })
                .await;
        }
        // Selects an enqueued claim 4 times in 5, and otherwise any claim, which may be released.
        let index = if self.rng.random_ratio(4, 5) {
            let entry =
                &self.model_queue.entries[self.rng.random_range(..self.model_queue.entries.len())];
            usize::try_from(entry.ticket)?
        } else {
            self.rng.random_range(..self.claims.len())
        };
        let (backend, mut claim) = self.claims[index].clone();
        let is_held = matches!(
            self.model_queue.standing(claim.id, MODEL_TIME),
            Standing::Held { .. }
        );
        let linger = match self.rng.random_range(0..8) {
            0 if is_held => claim.lease,
            0..=3 => Duration::ZERO,
            choice => {
                if choice == 4 && is_held && claim.share == Share::EXCLUSIVE {
                    claim.share = Share::READ;
                    self.claims[index].1.share = Share::READ;
                }
                self.step_log
                    .push(format!("renew {index} as {:?}", claim.share));
                let expected = self.model_queue.renew(&claim, MODEL_TIME);
                return self.compare_status(backend.renew(&claim).await?.standing, expected);
            }
        };
        self.step_log
            .push(format!("release {index} after {linger:?}"));
        let expected = self.model_queue.release(claim.id, linger, MODEL_TIME);
        check_eq!(backend.release(&claim, linger).await?, expected);
        Ok(())
    }

    async fn acquire_claim(&mut self, backend: Arc<dyn Backend>, claim: Claim) -> Result<()> {
        let index = self.claims.len() as u64;
        (self.step_log).push(format!(
            "acquire {index} as {:?}, waits: {}",
            claim.share, claim.waits
        ));
        self.claims.push((backend.clone(), claim.clone()));
        let expected = self.model_queue.acquire(&claim, MODEL_TIME, || index);
        match backend.acquire(&claim).await?.standing {
            // A store may enqueue a failed try, which the engine then releases.
            Standing::Waiting { .. } if expected == Standing::Absent => {
                check!(backend.release(&claim, Duration::ZERO).await?);
                Ok(())
            }
            actual => self.compare_status(actual, expected),
        }
    }

    fn compare_status(&mut self, actual: Standing, expected: Standing) -> Result<()> {
        match (actual, expected) {
            (
                Standing::Held { ticket },
                Standing::Held {
                    ticket: model_ticket,
                },
            ) => {
                let is_in_order = |(other_model_ticket, other_ticket): (&u64, &u64)| {
                    model_ticket.cmp(other_model_ticket) == ticket.cmp(other_ticket)
                };
                check!(
                    self.tickets.iter().all(is_in_order),
                    "ticket {ticket} (model: {model_ticket}) is out of order with {:?}",
                    self.tickets
                );
                self.tickets.insert(model_ticket, ticket);
            }
            (Standing::Waiting { .. }, Standing::Waiting { .. })
            | (Standing::Absent, Standing::Absent) => {}
            _ => bail!("expected {expected:?} from the model, actual {actual:?}"),
        }
        Ok(())
    }
}
