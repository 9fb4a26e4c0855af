//! Every primitive of the blocking API, called from threads that have no runtime.

use std::{
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result, anyhow, bail};
use leasehold_core::{ErrorKind, blocking::Locks};

use super::support::{
    OBSERVATION_PERIOD, SHORT_TIMEOUT, check, check_eq, create_inspecting_client, expect_error,
};
use crate::{
    api::{create_blocking_client, run_on_thread},
    case::Case,
    cases,
    context::Context,
    skip::Skip,
};

const LINGER: Duration = Duration::from_secs(60);

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        threads_are_mutually_exclusive,
        guard_excludes_others_until_it_is_dropped,
        hold_is_renewed_while_its_thread_sleeps,
        wait_until_lost_returns_during_an_outage,
        readers_share_a_downgraded_lock,
        semaphore_enforces_its_limit,
        lock_all_holds_every_name,
        owner_is_reentrant,
        hold_limits_and_receipts_apply,
        once_runs_until_one_caller_succeeds,
        election_reports_each_leader,
        inspect_and_force_release_find_the_holder,
        list_returns_the_held_names,
        close_releases_every_hold,
    ]
}

/// Calls `body` with two clients that have a long ttl.
async fn run_with_clients(cx: Context, body: fn(&Locks, &Locks) -> Result<()>) -> Result<()> {
    let [client_a, client_b] = cx.with_long_ttl().clients().await?;
    run_on_thread(move || {
        body(
            &create_blocking_client(&client_a)?,
            &create_blocking_client(&client_b)?,
        )
    })
    .await
}

fn is_locked(client: &Locks, name: &str) -> Result<bool> {
    Ok(client.try_lock(name)?.is_none())
}

async fn threads_are_mutually_exclusive(cx: Context) -> Result<()> {
    run_with_clients(cx, |client_a, client_b| {
        let counter = AtomicU32::new(0);
        let increment_counter = |_hold| {
            let count = counter.load(SeqCst);
            thread::sleep(Duration::from_millis(1));
            counter.store(count + 1, SeqCst);
        };
        thread::scope(|scope| {
            let threads = [client_a, client_a, client_b, client_b].map(|client| {
                scope.spawn(|| (0..10).try_for_each(|_| client.lock("x").run(increment_counter)))
            });
            threads.into_iter().try_for_each(|thread| {
                anyhow::Ok(thread.join().map_err(|_| anyhow!("a thread panicked"))??)
            })
        })?;
        check_eq!(counter.into_inner(), 40);
        Ok(())
    })
    .await
}

async fn guard_excludes_others_until_it_is_dropped(cx: Context) -> Result<()> {
    run_with_clients(cx, |client_a, client_b| {
        let guard = client_a.lock("x").fair().acquire()?;
        let first_token = guard.token();
        check!(client_b.lock("x").try_run(drop)?.is_none(), "two holders");
        let request = client_b.lock("x").timeout(Duration::ZERO);
        expect_error(request.acquire(), ErrorKind::TimedOut)?;
        drop(guard);
        let token = client_b
            .lock("x")
            .timeout(SHORT_TIMEOUT)
            .run(|hold| hold.token())?;
        check!(token > first_token);
        check!(client_a.lock("x").try_run(|hold| hold.token())? > Some(token));
        Ok(())
    })
    .await
}

async fn hold_is_renewed_while_its_thread_sleeps(cx: Context) -> Result<()> {
    let [client_a, client_b] = cx.clients().await?;
    run_on_thread(move || {
        let guard = create_blocking_client(&client_a)?.lock("x").acquire()?;
        thread::sleep(client_a.expiry() + OBSERVATION_PERIOD);
        check!(guard.is_held() && is_locked(&create_blocking_client(&client_b)?, "x")?);
        Ok(guard.release()?)
    })
    .await
}

async fn wait_until_lost_returns_during_an_outage(cx: Context) -> Result<()> {
    let (client, proxies) = cx.proxied_client().await?;
    run_on_thread(move || {
        let guard = create_blocking_client(&client)?.lock("x").acquire()?;
        proxies.reject_connections();
        guard.wait_until_lost();
        check!(!guard.is_held());
        expect_error(guard.release(), ErrorKind::Lost).map(drop)
    })
    .await
}

async fn readers_share_a_downgraded_lock(cx: Context) -> Result<()> {
    run_with_clients(cx, |client_a, client_b| {
        let mut guard = client_a.lock("x").acquire()?;
        check!(client_b.read("x").try_acquire()?.is_none());
        guard.downgrade()?;
        let reader = client_b.read("x").timeout(SHORT_TIMEOUT).acquire()?;
        check!(guard.is_held() && reader.is_held());
        guard.release()?;
        check!(is_locked(client_a, "x")?);
        Ok(reader.release()?)
    })
    .await
}

async fn semaphore_enforces_its_limit(cx: Context) -> Result<()> {
    run_with_clients(cx, |client_a, client_b| {
        let two_permits = client_a.semaphore("x", 3).permits(2).acquire()?;
        let _third_permit = client_b.semaphore("x", 3).acquire()?;
        check!(client_b.semaphore("x", 3).try_acquire()?.is_none());
        two_permits.release()?;
        let request = client_b.semaphore("x", 3).permits(2);
        check!(request.try_acquire()?.is_some());
        Ok(())
    })
    .await
}

async fn lock_all_holds_every_name(cx: Context) -> Result<()> {
    run_with_clients(cx, |client_a, client_b| {
        let guards = client_a.lock_all(["y", "x"]).acquire()?;
        check!(guards.is_held() && is_locked(client_b, "x")? && is_locked(client_b, "y")?);
        guards.release()?;
        check!(client_b.lock_all(["x", "y"]).try_run(drop)?.is_some());
        Ok(())
    })
    .await
}

async fn owner_is_reentrant(cx: Context) -> Result<()> {
    run_with_clients(cx, |client_a, client_b| {
        let owner = client_a.owner();
        let outer_guard = owner.lock("x").acquire()?;
        owner.lock("x").timeout(SHORT_TIMEOUT).run(drop)?;
        owner.read("x").timeout(SHORT_TIMEOUT).run(drop)?;
        check!(is_locked(client_b, "x")?);
        outer_guard.release()?;
        check!(!is_locked(client_b, "x")?);
        Ok(())
    })
    .await
}

async fn hold_limits_and_receipts_apply(cx: Context) -> Result<()> {
    run_with_clients(cx, |client_a, client_b| {
        client_a.lock("min").min_hold(LINGER).run(drop)?;
        check!(is_locked(client_b, "min")?);

        let guard = client_a
            .lock("max")
            .max_hold(OBSERVATION_PERIOD)
            .acquire()?;
        client_b.lock("max").timeout(SHORT_TIMEOUT).run(drop)?;
        check!(!guard.is_held(), "two holders");

        let receipt = client_a.lock("x").acquire()?.detach(LINGER)?;
        check!(is_locked(client_b, "x")?);
        check!(client_b.release(&receipt)?);
        check!(!is_locked(client_b, "x")?);
        Ok(())
    })
    .await
}

async fn once_runs_until_one_caller_succeeds(cx: Context) -> Result<()> {
    run_with_clients(cx, |client_a, client_b| {
        let run_once =
            |client: &Locks, result: Result<u32, u32>| client.once("x", LINGER, |_hold| result);
        check_eq!(run_once(client_a, Err(1))?, Err(1));
        check_eq!(run_once(client_b, Ok(2))?, Ok(Some(2)));
        check_eq!(run_once(client_a, Ok(3))?, Ok(None));
        Ok(())
    })
    .await
}

async fn election_reports_each_leader(cx: Context) -> Result<()> {
    create_inspecting_client(&cx).await?;
    run_with_clients(cx, |client_a, client_b| {
        let election = client_b.election("x");
        let mut changes = election.watch();
        let mut read_next_leader = || {
            let leader = changes.next().context("the iterator ended")??;
            anyhow::Ok(leader.map(|leader| leader.label))
        };
        check_eq!(read_next_leader()?, None);
        let guard = client_a.election("x").campaign("a")?;
        check_eq!(read_next_leader()?.as_deref(), Some("a"));
        let leader_token = election.leader()?.and_then(|leader| leader.token);
        check_eq!(leader_token, Some(guard.token()));
        guard.release()?;
        check_eq!(read_next_leader()?, None);
        Ok(())
    })
    .await
}

async fn inspect_and_force_release_find_the_holder(cx: Context) -> Result<()> {
    create_inspecting_client(&cx).await?;
    run_with_clients(cx, |client_a, client_b| {
        let guard = client_a.lock("x").label("import").acquire()?;
        let holders = client_b.inspect("x")?.holders;
        let labels = Vec::from_iter(holders.iter().map(|holder| &*holder.label));
        check_eq!(labels, ["import"]);
        check_eq!(client_b.force_release("x")?.len(), 1);
        expect_error(guard.release(), ErrorKind::Lost).map(drop)
    })
    .await
}

async fn list_returns_the_held_names(cx: Context) -> Result<()> {
    run_with_clients(cx, |client_a, client_b| {
        if !client_b.guarantees().can_list {
            bail!(Skip::NotApplicable("the store cannot list its locks"));
        }
        let _guards = client_a.lock_all(["a/1", "a/2", "b/1"]).acquire()?;
        let mut names = (client_b.list("a/"))
            .map(|inspection| Ok(inspection?.name.to_string()))
            .collect::<Result<Vec<_>>>()?;
        names.sort();
        check_eq!(names, ["a/1", "a/2"]);
        Ok(())
    })
    .await
}

async fn close_releases_every_hold(cx: Context) -> Result<()> {
    run_with_clients(cx, |client_a, client_b| {
        client_a.cautions()?;
        let guard = client_a.lock("x").acquire()?;
        client_a.close();
        check!(!guard.is_held());
        client_b.lock("x").timeout(SHORT_TIMEOUT).run(drop)?;
        expect_error(client_a.try_lock("y"), ErrorKind::Unavailable).map(drop)
    })
    .await
}
