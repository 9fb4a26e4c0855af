//! Seeded random schedules of requests, cancellations and network faults.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use leasehold_core::{
    ErrorKind, Guarantees, Guard, Hold, Locks, Name, Token,
    backend::{Share, Waking},
};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::time::{Instant, sleep};

use crate::harness::{Delivery, Network, Operation, TTL, cancel_after_polls, ms};

const SEED_COUNT: u64 = 64;
const NAMES: [&str; 2] = ["x", "y"];
const MAX_DELAY: Duration = ms(5000);

/// Checks mutual exclusion and token order at the start of each hold. A hold that has ended never
/// resumes, so an overlap can only begin at that point.
#[derive(Default)]
struct InvariantChecker {
    holds: Vec<(Name, Share, Hold)>,
    /// For each name, the highest token of any hold and the highest token of an exclusive hold.
    max_tokens: HashMap<Name, (Option<Token>, Option<Token>)>,
    grant_count: usize,
    lost_count: usize,
}

impl InvariantChecker {
    fn record_hold(&mut self, hold: &Hold, share: Share) {
        let (name, token) = (hold.name(), Some(hold.token()));
        if !hold.is_held() {
            return;
        }
        self.grant_count += 1;
        self.holds.retain(|(_, _, hold)| hold.is_held());
        self.holds.push((name.clone(), share, hold.clone()));
        let iter_shares = || {
            (self.holds.iter())
                .filter(|(held_name, _, _)| *held_name == name)
                .map(|(_, share, _)| *share)
        };
        let limit = iter_shares().map(|share| share.limit).min().unwrap();
        assert!(
            iter_shares().map(|share| share.permits).sum::<u32>() <= limit,
            "the held permits exceed the limit: {:#?}",
            self.holds
        );

        let (max_token, max_exclusive_token) = self.max_tokens.entry(name).or_default();
        assert!(
            token
                > if share == Share::EXCLUSIVE {
                    *max_token
                } else {
                    *max_exclusive_token
                },
            "the token did not increase: {hold:?}"
        );
        *max_token = token.max(*max_token);
        if share == Share::EXCLUSIVE {
            *max_exclusive_token = token;
        }
    }
}

/// Returns a random delay that is usually short and occasionally longer than the ttl.
fn sample_delay(rng: &mut StdRng) -> Duration {
    let max_millis =
        [3, 3, 3, 3, 30, 30, 300, MAX_DELAY.as_millis() as u64][rng.random_range(0..8)];
    ms(rng.random_range(0..=max_millis))
}

/// Builds a delivery policy that alternates between normal operation, per-request faults and
/// network partitions.
fn build_fault_policy(mut rng: StdRng) -> impl FnMut(Operation) -> Delivery + Send {
    let (mut fault_mode, mut mode_deadline) = (0, Instant::now());
    move |_| {
        if Instant::now() >= mode_deadline {
            (fault_mode, mode_deadline) = (
                rng.random_range(0..8),
                Instant::now() + ms(rng.random_range(0..4000)),
            );
        }
        match fault_mode {
            0 => Delivery::REJECTED,
            1 => Delivery::RESPONSE_LOST,
            2..5 => Delivery {
                request_delay: Some(sample_delay(&mut rng)),
                response_delay: sample_delay(&mut rng),
                fails: rng.random_bool(0.3),
            },
            _ => Delivery::NORMAL,
        }
    }
}

async fn run_worker(locks: Locks, checker: Arc<Mutex<InvariantChecker>>, mut rng: StdRng) {
    for _ in 0..25 {
        let max_polls = if rng.random_bool(0.25) {
            rng.random_range(0..8)
        } else {
            usize::MAX
        };
        let drop_immediately = rng.random();
        cancel_after_polls(
            run_random_request(&locks, &checker, &mut rng),
            max_polls,
            drop_immediately,
        )
        .await;
        if rng.random() {
            sleep(sample_delay(&mut rng)).await;
        }
    }
}

async fn run_random_request(locks: &Locks, checker: &Mutex<InvariantChecker>, rng: &mut StdRng) {
    let name = NAMES[rng.random_range(0..NAMES.len())];
    let permits = rng.random_range(1..=3);
    let (share, result) = match rng.random_range(0..12) {
        0 => (Share::EXCLUSIVE, locks.try_lock(name).await),
        1 => (
            Share::EXCLUSIVE,
            locks.lock(name).timeout(sample_delay(rng)).await.map(Some),
        ),
        2 => (Share::EXCLUSIVE, locks.lock(name).fair().await.map(Some)),
        3 => (
            Share::EXCLUSIVE,
            locks
                .lock(name)
                .max_hold(ms(20))
                .min_hold(ms(10))
                .await
                .map(Some),
        ),
        4 => (Share::READ, locks.read(name).await.map(Some)),
        5 => (
            Share { permits, limit: 3 },
            locks.semaphore(name, 3).permits(permits).await.map(Some),
        ),
        6 => {
            if let Ok(guards) = locks.lock_all(NAMES).await {
                guards
                    .iter()
                    .for_each(|(_, hold)| checker.lock().record_hold(hold, Share::EXCLUSIVE));
                sleep(sample_delay(rng)).await;
            }
            return;
        }
        _ => (Share::EXCLUSIVE, locks.lock(name).await.map(Some)),
    };
    match result {
        Ok(Some(guard)) => hold_and_release(guard, share, checker, rng).await,
        Ok(None) => {}
        Err(error) => assert!(
            matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Unavailable),
            "{error}"
        ),
    }
}

async fn hold_and_release(
    mut guard: Guard,
    share: Share,
    checker: &Mutex<InvariantChecker>,
    rng: &mut StdRng,
) {
    assert!(guard.is_held(), "acquire returned a guard that is not held");
    checker.lock().record_hold(&guard, share);
    sleep(sample_delay(rng)).await;
    if share == Share::EXCLUSIVE && rng.random_bool(0.2) && guard.downgrade().await.is_ok() {
        checker.lock().record_hold(&guard, Share::READ);
        sleep(sample_delay(rng)).await;
    }
    checker.lock().lost_count += usize::from(!guard.is_held());
    match rng.random_range(0..8) {
        0 => drop(guard.detach(ms(50)).await),
        1..4 => drop(guard),
        _ => drop(guard.release().await),
    }
}

async fn run_schedule(seed: u64) -> InvariantChecker {
    let mut seed_rng = StdRng::seed_from_u64(seed);
    let (network, checker) = (
        Network::default(),
        Arc::new(Mutex::new(InvariantChecker::default())),
    );
    let (mut tasks, mut clients) = (Vec::new(), Vec::new());
    for notification_mode in [Waking::Pushed, Waking::Pushed, Waking::Polled] {
        let (locks, transport) =
            network.create_client_with(notification_mode, Guarantees::default());
        transport.set_policy(build_fault_policy(StdRng::from_rng(&mut seed_rng)));
        for _ in 0..3 {
            tasks.push(tokio::spawn(run_worker(
                locks.clone(),
                Arc::clone(&checker),
                StdRng::from_rng(&mut seed_rng),
            )));
        }
        clients.push((locks, transport));
    }
    let task_results = tokio::time::timeout(1000 * TTL, join_all(tasks)).await;
    for result in task_results.unwrap_or_else(|_| panic!("seed {seed} timed out")) {
        assert!(result.is_ok(), "seed {seed} failed");
    }

    let count_renewals = || {
        clients
            .iter()
            .map(|(_, transport)| transport.get_requests(Operation::Renew).len())
            .sum::<usize>()
    };
    sleep(ms(500)).await;
    let renewal_count = count_renewals();
    sleep(MAX_DELAY + TTL).await;
    assert_eq!(
        count_renewals(),
        renewal_count,
        "seed {seed} renews an orphan"
    );
    assert!(
        network.is_empty().await,
        "seed {seed} leaves an orphaned claim"
    );
    std::mem::take(&mut *checker.lock())
}

#[test]
fn no_schedule_violates_mutual_exclusion_or_fencing_or_leaves_an_orphan() {
    let (mut grant_count, mut lost_count) = (0, 0);
    for seed in 0..SEED_COUNT {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build();
        let checker = runtime.unwrap().block_on(run_schedule(seed));
        (grant_count, lost_count) = (
            grant_count + checker.grant_count,
            lost_count + checker.lost_count,
        );
    }
    assert!(
        grant_count > 50 * SEED_COUNT as usize && lost_count > SEED_COUNT as usize,
        "insufficient coverage: {grant_count} grants, {lost_count} lost holds"
    );
}
