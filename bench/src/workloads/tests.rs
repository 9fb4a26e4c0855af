//! Checks that the workloads reject incorrect locks.

use async_trait::async_trait;
use tokio::sync::Semaphore;

use super::*;
use crate::contenders::{Client, ReleaseFuture};

const ROUND_DURATION: Duration = Duration::from_secs(1);

/// Allows one holder per permit. A release returns its permit only if `returns_permits` is true.
struct SemaphoreClient {
    permits: Semaphore,
    returns_permits: bool,
}

#[async_trait]
impl Client for SemaphoreClient {
    async fn acquire_lock<'a>(&'a self, _name: &'a str) -> Result<ReleaseFuture<'a>> {
        self.permits.acquire().await?.forget();
        Ok(Box::pin(async {
            self.permits.add_permits(self.returns_permits.into());
            Ok(())
        }))
    }
}

fn build_group(permit_count: usize, returns_permits: bool) -> ClientGroup {
    let permits = Semaphore::new(permit_count);
    let client: Arc<dyn Client> = Arc::new(SemaphoreClient {
        permits,
        returns_permits,
    });
    ClientGroup {
        clients: vec![client; 2],
        tasks_per_client: 10,
    }
}

#[track_caller]
fn assert_error_contains<T: std::fmt::Debug>(result: Result<T>, expected_message: &str) {
    let error = result
        .expect_err("the workload must reject the lock")
        .to_string();
    assert!(error.contains(expected_message), "{error}");
}

#[tokio::test]
async fn exclusion_check_detects_two_holders_and_a_no_op_release() {
    check_mutual_exclusion(&build_group(1, true)).await.unwrap();
    assert_error_contains(
        check_mutual_exclusion(&build_group(2, true)).await,
        "a second client",
    );
    assert_error_contains(
        check_mutual_exclusion(&build_group(1, false)).await,
        "a released lock was not granted",
    );
}

#[tokio::test]
async fn contended_workloads_detect_a_holder_above_the_limit() -> Result<()> {
    let counter_store = CounterStore::start().await?;
    let sample =
        run_contended_bursts(&build_group(1, true), &counter_store, ROUND_DURATION).await?;
    assert!(sample.cycle_count >= 20 && sample.cycle_count.is_multiple_of(20));
    assert_error_contains(
        run_contended_bursts(&build_group(2, true), &counter_store, ROUND_DURATION).await,
        "lost updates",
    );
    let run_loop = async |permits, limit| {
        run_contended_loop(
            &build_group(permits, true),
            &counter_store,
            limit,
            ROUND_DURATION,
            LateGrants::Counted,
        )
        .await
    };
    assert_error_contains(run_loop(2, 1).await, "lost updates");
    assert_error_contains(
        run_loop(4, 3).await,
        "4 concurrent holders exceeded the limit of 3",
    );
    Ok(())
}

#[tokio::test]
async fn starved_waiter_records_its_full_wait_time() -> Result<()> {
    let sample = run_contended_loop(
        &build_group(1, false),
        &CounterStore::start().await?,
        1,
        ROUND_DURATION,
        LateGrants::Ignored,
    )
    .await?;
    assert!(sample.cycle_count <= 1);
    assert!(sample.wait_times.iter().any(|wait| *wait > ROUND_DURATION));
    Ok(())
}
