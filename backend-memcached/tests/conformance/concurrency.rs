//! Concurrent writes to one queue, and the number of round trips of each operation.

use std::{assert_matches, mem, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, ensure};
use futures_util::{FutureExt, future::try_join_all};
use leasehold_conformance::{Case, Context, Need, cases, servers::MemcachedStore};
use leasehold_core::backend::{Claim, Release, Share, Standing};
use parking_lot::Mutex;

use crate::{
    proxy::InterceptingProxy,
    support::{
        NO_LINGER, build_claim, build_read_claim, connect_with_long_ttl, expect_held,
        expect_waiting, poll_claim,
    },
};

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        tickets_increase_in_grant_order_under_contention,
        enqueue_gets_new_ticket_after_cas_conflict,
        batch_tickets_exceed_those_of_concurrently_deleted_queue: Need::OwnStore,
        holder_renews_and_downgrades_despite_conflict_on_every_write,
        delayed_lease_copy_does_not_restore_expired_claim: Need::OwnStore,
        uncontended_batch_takes_one_round_trip_and_one_eviction_check,
        poll_is_read_only_and_reads_only_head_of_queue,
        empty_queue_leaves_no_items: Need::OwnStore,
    ]
}

/// Counts the marker reads in `lines`. Each round trip contains exactly one.
fn count_round_trips(lines: &[String]) -> usize {
    let is_marker_read = |line: &&String| line.starts_with("mg ") && line.contains(":marker ");
    lines.iter().filter(is_marker_read).count()
}

async fn tickets_increase_in_grant_order_under_contention(context: Context) -> Result<()> {
    const ITERATION_COUNT: usize = 25;
    // The last granted ticket, and a flag that is true while its claim holds.
    let last_grant = Arc::new(Mutex::new((0, false)));
    let clients = try_join_all((0..6).map(|_| connect_with_long_ttl(&context, "3s"))).await?;
    let tasks = clients.into_iter().enumerate().map(|(index, client)| {
        let last_grant = last_grant.clone();
        tokio::spawn(async move {
            for iteration in 0..ITERATION_COUNT {
                // Non-waiting claims and batches make the queue be deleted and recreated often.
                let build_contender = |_| Claim {
                    waits: index % 3 != 0,
                    ..build_claim("x")
                };
                let claims: Vec<_> = (0..=iteration % 2).map(build_contender).collect();
                for (claim, result) in claims.iter().zip(client.acquire_all(&claims).await) {
                    let mut response = result?;
                    while matches!(response.standing, Standing::Waiting { .. }) {
                        tokio::time::sleep(Duration::from_millis(1)).await;
                        response = poll_claim(&*client, claim).await?;
                    }
                    if !claim.waits && response.standing == Standing::Absent {
                        continue;
                    }
                    let ticket = expect_held(response)?;
                    let (previous, is_held) = mem::replace(&mut *last_grant.lock(), (ticket, true));
                    ensure!(
                        !is_held,
                        "tickets {ticket} and {previous} hold concurrently"
                    );
                    ensure!(
                        ticket > previous,
                        "ticket {ticket} was granted after {previous}"
                    );
                    ensure!(expect_held(client.renew(claim).await?)? == ticket);
                    last_grant.lock().1 = false;
                    ensure!(client.release(claim, NO_LINGER).await?);
                }
            }
            Ok(())
        })
    });
    try_join_all(tasks.map(async |task| task.await?)).await?;
    Ok(())
}

async fn enqueue_gets_new_ticket_after_cas_conflict(context: Context) -> Result<()> {
    let mut proxy = InterceptingProxy::start(&context).await?;
    let direct_client = connect_with_long_ttl(&context, "3s").await?;
    let proxied_client = proxy.connect_backend(&context).await?;
    expect_held(direct_client.acquire(&build_read_claim("x")).await?)?;
    let mut conflicting_ticket = 0;
    let cause_conflict = async {
        conflicting_ticket = expect_held(direct_client.acquire(&build_read_claim("x")).await?)?;
        Ok(())
    };
    let delayed_claim = build_read_claim("x");
    let acquire = proxied_client.acquire(&delayed_claim);
    let result = proxy
        .run_with_breakpoint(acquire, "leasehold-roll/", cause_conflict)
        .await?;
    ensure!(expect_held(result?)? > conflicting_ticket);
    Ok(())
}

async fn batch_tickets_exceed_those_of_concurrently_deleted_queue(context: Context) -> Result<()> {
    let mut proxy = InterceptingProxy::start(&context).await?;
    let direct_client = connect_with_long_ttl(&context, "3s").await?;
    let proxied_client = proxy.connect_backend(&context).await?;
    let transient_claim = build_claim("x");
    let inspect = proxied_client.inspect(&transient_claim.name);
    let (_, lines) = proxy.record_lines(inspect).await?;
    let queue_key = (lines[0].split(' ').nth(1)).context("the first command has no key")?;

    let mut transient_ticket = 0;
    let acquire_and_release = async {
        transient_ticket = expect_held(direct_client.acquire(&transient_claim).await?)?;
        ensure!(direct_client.release(&transient_claim, NO_LINGER).await?);
        Ok(())
    };
    let readers = ["x"; 3].map(build_read_claim);
    let (acquire, prefix) = (
        proxied_client.acquire_all(&readers),
        format!("ms {queue_key} "),
    );
    let results = proxy
        .run_with_breakpoint(acquire, &prefix, acquire_and_release)
        .await?;
    let tickets = results.into_iter().map(|result| expect_held(result?));
    let tickets = [vec![transient_ticket], tickets.collect::<Result<_>>()?].concat();
    ensure!(
        tickets.is_sorted_by(|left, right| left < right),
        "{tickets:?}"
    );
    Ok(())
}

async fn holder_renews_and_downgrades_despite_conflict_on_every_write(
    context: Context,
) -> Result<()> {
    let mut proxy = InterceptingProxy::start(&context).await?;
    let reader_client = connect_with_long_ttl(&context, "3s").await?;
    let holder_client = proxy.connect_backend(&context).await?;
    let writer = build_claim("x");
    let ticket = expect_held(
        proxy
            .record_lines(holder_client.acquire(&writer))
            .await?
            .0?,
    )?;
    // The hook enqueues a reader before each of the holder's writes.
    let mut write_count = 0;
    let mut cause_conflict = |line: &str| {
        let enqueue_reader = async {
            reader_client.acquire(&build_read_claim("x")).await?;
            Ok(())
        };
        write_count += usize::from(line.starts_with("ms "));
        line.starts_with("ms ").then(|| enqueue_reader.boxed())
    };
    let downgraded = Claim {
        share: Share::READ,
        ..writer.clone()
    };
    for claim in [&writer, &writer, &downgraded] {
        let response = proxy
            .run_with_hook(holder_client.renew(claim), &mut cause_conflict)
            .await??;
        ensure!(expect_held(response)? == ticket);
    }
    ensure!(
        write_count <= 5,
        "expected at most 5 writes for 3 renewals, got {write_count}"
    );
    expect_held(reader_client.acquire(&build_read_claim("x")).await?).map(drop)
}

async fn delayed_lease_copy_does_not_restore_expired_claim(context: Context) -> Result<()> {
    let mut proxy = InterceptingProxy::start(&context).await?;
    let direct_client = connect_with_long_ttl(&context, "3s").await?;
    let proxied_client = proxy.connect_backend(&context).await?;
    let [first_claim, second_claim, third_claim] = ["x"; 3].map(build_claim);
    expect_held(direct_client.acquire(&first_claim).await?)?;
    let store = context.store_as::<MemcachedStore>()?;
    let copy_key_part = format!(":{}.", first_claim.id);
    let expect_second_held =
        || async { expect_held(poll_claim(&*direct_client, &second_claim).await?).map(drop) };
    // Before the proxied client copies the single lease, the direct client copies it, and that
    // copy expires.
    let copy_and_expire = async {
        expect_waiting(direct_client.acquire(&second_claim).await?)?;
        let keys = store.keys(&context.settings().namespace).await?;
        let copy_key = (keys.iter().find(|key| key.contains(&copy_key_part)))
            .context("the direct client did not copy the lease")?;
        store.send_command(&format!("delete {copy_key}")).await?;
        expect_second_held().await
    };
    let mut copy_and_expire = Some(copy_and_expire.boxed());
    let hook = |line: &str| match line.contains(&copy_key_part) {
        true => copy_and_expire.take(),
        false => (line.starts_with("leasehold-roll/")).then(|| expect_second_held().boxed()),
    };
    expect_waiting(
        proxy
            .run_with_hook(proxied_client.acquire(&third_claim), hook)
            .await??,
    )?;
    ensure!(
        copy_and_expire.is_none(),
        "the proxied client did not copy the lease"
    );
    ensure!(direct_client.renew(&first_claim).await?.standing == Standing::Absent);
    Ok(())
}

async fn uncontended_batch_takes_one_round_trip_and_one_eviction_check(
    context: Context,
) -> Result<()> {
    let mut proxy = InterceptingProxy::start(&context).await?;
    let client = proxy.connect_backend(&context).await?;
    for claim_count in [1, client.batch_size()] {
        let claims: Vec<_> = (0..claim_count)
            .map(|index| build_claim(&format!("name {index}")))
            .collect();
        let (results, lines) = proxy.record_lines(client.acquire_all(&claims)).await?;
        for result in results {
            expect_held(result?)?;
        }
        let stats_count = lines
            .iter()
            .filter(|line| line.starts_with("stats"))
            .count();
        ensure!(
            count_round_trips(&lines) == 1 && stats_count == 1,
            "{lines:#?}"
        );

        let linger = NO_LINGER;
        let releases = Vec::from_iter(claims.into_iter().map(|claim| Release { claim, linger }));
        let (results, lines) = proxy.record_lines(client.release_all(&releases)).await?;
        ensure!(results.iter().all(|result| matches!(result, Ok(true))));
        ensure!(lines.len() == claim_count + 1, "{lines:#?}");
    }
    Ok(())
}

async fn poll_is_read_only_and_reads_only_head_of_queue(context: Context) -> Result<()> {
    let mut proxy = InterceptingProxy::start(&context).await?;
    let direct_client = connect_with_long_ttl(&context, "3s").await?;
    let proxied_client = proxy.connect_backend(&context).await?;
    let claims = ["x"; 100].map(build_claim);
    for result in direct_client.acquire_all(&claims).await {
        result?;
    }
    let (result, lines) = proxy
        .record_lines(poll_claim(&*proxied_client, &claims[99]))
        .await?;
    assert_matches!(result?.standing, Standing::Waiting { behind: 99, .. });
    ensure!(
        lines.iter().all(|line| line.starts_with("mg ")),
        "{lines:#?}"
    );
    ensure!(
        count_round_trips(&lines) == 2 && lines.len() == 6,
        "{lines:#?}"
    );
    Ok(())
}

async fn empty_queue_leaves_no_items(context: Context) -> Result<()> {
    let clients = try_join_all((0..6).map(|_| connect_with_long_ttl(&context, "3s"))).await?;
    let (store, namespace) = (
        context.store_as::<MemcachedStore>()?,
        &context.settings().namespace,
    );
    let initial_keys = store.keys(namespace).await?;
    // An enqueue that loses a CAS conflict must delete its lease, to which no index refers.
    let claims: Vec<_> = clients.iter().map(|_| build_claim("x")).collect();
    let acquires = (clients.iter().zip(&claims)).map(|(client, claim)| client.acquire(claim));
    try_join_all(acquires).await?;
    ensure!(store.keys(namespace).await?.len() == initial_keys.len() + 1 + claims.len());
    for claim in &claims {
        ensure!(clients[0].release(claim, NO_LINGER).await?);
    }
    ensure!(store.keys(namespace).await? == initial_keys);
    Ok(())
}
