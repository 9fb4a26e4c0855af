//! The [`Backend`](leasehold_core::Backend) contract. These cases bypass the engine, which could
//! mask a violation.

use std::time::Duration;

use anyhow::{Context as _, Result};
use futures_util::future::try_join_all;
use leasehold_core::backend::{Answer, Claim, Release, Share, Standing};
use tokio::time::{Instant, sleep};

use super::{
    direct::{
        build_claim, build_exclusive_claim, expect_held, expect_waiting, get_effective_ttl,
        get_expiry_bound, poll_until_held,
    },
    support::{STALL_ALLOWANCE, check, check_eq},
};
use crate::{
    case::Case,
    cases,
    context::Context,
    wait::{retry_while_unavailable, with_timeout},
};

const NO_LINGER: Duration = Duration::ZERO;

pub(super) fn list_cases() -> Vec<Case> {
    cases![
        acquire_is_idempotent,
        acquire_renews_an_existing_claim,
        release_is_idempotent,
        concurrent_acquires_grant_at_most_one_claim,
        failed_try_leaves_no_queue_entry,
        release_of_an_unknown_claim_does_not_affect_the_holder,
        renew_never_creates_a_claim,
        renew_never_restores_an_expired_claim,
        renewals_do_not_accumulate,
        renew_raises_a_limit_and_never_lowers_it,
        lowest_limit_in_the_queue_applies,
        largest_shares_do_not_overflow,
        tickets_increase_after_the_queue_empties,
        batch_results_are_in_request_order,
        linger_keeps_the_queue_entry_until_it_expires,
        any_client_can_release_a_lingering_claim,
        maximum_linger_does_not_overflow,
    ]
}

async fn acquire_is_idempotent(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let backend = cx.backend().await?;
    let (first, second, third) = (
        build_exclusive_claim(&cx)?,
        build_exclusive_claim(&cx)?,
        build_exclusive_claim(&cx)?,
    );
    let ticket = expect_held(backend.acquire(&first).await?)?;
    check_eq!(expect_held(backend.acquire(&first).await?)?, ticket);
    expect_waiting(backend.acquire(&second).await?)?;
    expect_waiting(backend.acquire(&third).await?)?;
    expect_waiting(backend.acquire(&second).await?)?;
    check_eq!(expect_held(backend.acquire(&first).await?)?, ticket);

    check!(backend.release(&first, NO_LINGER).await?);
    check!(expect_held(backend.acquire(&second).await?)? > ticket);
    check!(backend.release(&second, NO_LINGER).await?);
    expect_held(backend.renew(&third).await?).map(drop)
}

/// The engine measures a lease from the acquire attempt that received a response, which may be a
/// retry.
async fn acquire_renews_an_existing_claim(cx: Context) -> Result<()> {
    let backend = cx.backend().await?;
    let holder = build_exclusive_claim(&cx)?;
    let ticket = expect_held(backend.acquire(&holder).await?)?;
    let initial_expiry = Instant::now() + get_expiry_bound(&cx, &*backend);
    loop {
        sleep(get_effective_ttl(&cx, &*backend) / 10).await;
        let send_time = Instant::now();
        let repeated_ticket = expect_held(backend.acquire(&holder).await?)?;
        check!(
            repeated_ticket == ticket,
            "the claim expired and was enqueued again"
        );
        if send_time > initial_expiry {
            return Ok(());
        }
    }
}

async fn release_is_idempotent(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let backend = cx.backend().await?;
    let (holder, waiter) = (build_exclusive_claim(&cx)?, build_exclusive_claim(&cx)?);
    expect_held(backend.acquire(&holder).await?)?;
    expect_waiting(backend.acquire(&waiter).await?)?;
    for claim in [&waiter, &holder] {
        check!(backend.release(claim, NO_LINGER).await?);
        check!(!backend.release(claim, NO_LINGER).await?);
        check!(!backend.release(claim, cx.settings().ttl).await?);
    }
    expect_held(backend.acquire(&build_exclusive_claim(&cx)?).await?).map(drop)
}

async fn concurrent_acquires_grant_at_most_one_claim(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let backends = try_join_all((0..4).map(|_| cx.backend())).await?;
    for round in 0..20 {
        let acquire_tasks = backends.iter().cloned().map(|backend| {
            let claim = build_claim(&cx, &format!("race/{round}"), Share::EXCLUSIVE);
            tokio::spawn(async move { anyhow::Ok(backend.acquire(&claim?).await?.standing) })
        });
        let statuses = try_join_all(acquire_tasks)
            .await?
            .into_iter()
            .collect::<Result<Vec<_>>>()?;
        let winners = statuses
            .iter()
            .filter(|status| matches!(status, Standing::Held { .. }));
        check!(
            winners.count() <= 1,
            "more than one claim was granted: {statuses:?}"
        );
        check!(
            !statuses.contains(&Standing::Absent),
            "a claim was not enqueued: {statuses:?}"
        );
    }
    Ok(())
}

async fn failed_try_leaves_no_queue_entry(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let backend = cx.backend().await?;
    let build_try_claim = || {
        Ok::<_, anyhow::Error>(Claim {
            waits: false,
            ..build_exclusive_claim(&cx)?
        })
    };
    let (winner, loser) = (build_try_claim()?, build_try_claim()?);
    let ticket = expect_held(backend.acquire(&winner).await?)?;
    check_eq!(expect_held(backend.acquire(&winner).await?)?, ticket);
    let response = backend.acquire(&loser).await?;
    if response.standing != Standing::Absent {
        expect_waiting(response)?;
        backend.release(&loser, NO_LINGER).await?;
    }
    check!(backend.release(&winner, NO_LINGER).await?);
    expect_held(backend.acquire(&build_try_claim()?).await?).map(drop)
}

async fn release_of_an_unknown_claim_does_not_affect_the_holder(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (backend_a, backend_b) = (cx.backend().await?, cx.backend().await?);
    let holder = build_exclusive_claim(&cx)?;
    let ticket = expect_held(backend_a.acquire(&holder).await?)?;
    for (backend, linger) in [
        (&backend_a, NO_LINGER),
        (&backend_b, NO_LINGER),
        (&backend_b, Duration::from_secs(1)),
    ] {
        let was_present = backend
            .release(&build_exclusive_claim(&cx)?, linger)
            .await?;
        check!(
            !was_present,
            "release returned true for a claim that was never enqueued"
        );
    }
    check_eq!(expect_held(backend_a.renew(&holder).await?)?, ticket);
    Ok(())
}

async fn renew_never_creates_a_claim(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let backend = cx.backend().await?;
    let (unknown_claim, released_claim) =
        (build_exclusive_claim(&cx)?, build_exclusive_claim(&cx)?);
    expect_held(backend.acquire(&released_claim).await?)?;
    check_eq!(
        backend.renew(&unknown_claim).await?.standing,
        Standing::Absent
    );
    check!(backend.release(&released_claim, NO_LINGER).await?);
    let absent_claims = [unknown_claim, released_claim];
    for response in [
        backend.renew_all(&absent_claims).await,
        backend.look_all(&absent_claims).await,
    ]
    .concat()
    {
        check_eq!(response?.standing, Standing::Absent);
    }
    expect_held(backend.acquire(&build_exclusive_claim(&cx)?).await?).map(drop)
}

async fn renew_never_restores_an_expired_claim(cx: Context) -> Result<()> {
    let (backend_a, proxies) = cx.proxied_backend().await?;
    let (uncontended_claim, contended_claim) = (
        build_claim(&cx, "untouched", Share::EXCLUSIVE)?,
        build_exclusive_claim(&cx)?,
    );
    expect_held(backend_a.acquire(&uncontended_claim).await?)?;
    let old_ticket = expect_held(backend_a.acquire(&contended_claim).await?)?;
    // The client is also disconnected, because on some stores an open connection keeps a claim
    // alive.
    proxies.reject_connections();
    sleep(get_expiry_bound(&cx, &*backend_a) + STALL_ALLOWANCE).await;
    let (backend_b, next_claim) = (cx.backend().await?, build_exclusive_claim(&cx)?);
    let new_ticket =
        expect_held(backend_b.acquire(&next_claim).await?).context("the lease did not expire")?;
    check!(
        new_ticket > old_ticket,
        "ticket {new_ticket} is not greater than {old_ticket}"
    );
    proxies.clear_faults();

    for claim in [&uncontended_claim, &contended_claim] {
        let response = retry_while_unavailable("a reconnect", || backend_a.renew(claim)).await?;
        check!(
            response.standing == Standing::Absent,
            "renew restored an expired claim: {response:?}"
        );
        let was_present =
            retry_while_unavailable("a reconnect", || backend_a.release(claim, NO_LINGER));
        check!(!was_present.await?, "released an expired claim");
    }
    Ok(())
}

async fn renewals_do_not_accumulate(cx: Context) -> Result<()> {
    let ((backend_a, proxies), backend_b) = (cx.proxied_backend().await?, cx.backend().await?);
    let holder = build_exclusive_claim(&cx)?;
    expect_held(backend_a.acquire(&holder).await?)?;
    let mut renewal_time = Instant::now();
    for _ in 0..100 {
        renewal_time = Instant::now();
        let response = backend_a.renew(&holder).await?;
        renewal_time = response.counts_from.unwrap_or(renewal_time);
        expect_held(response)?;
    }
    proxies.reject_connections();
    let timeout = get_expiry_bound(&cx, &*backend_a) + STALL_ALLOWANCE;
    with_timeout(
        timeout,
        "the lease to expire",
        poll_until_held(&*backend_b, &build_exclusive_claim(&cx)?),
    )
    .await??;
    let (elapsed, ttl) = (renewal_time.elapsed(), get_effective_ttl(&cx, &*backend_a));
    check!(
        elapsed >= ttl.mul_f64(0.98),
        "a lease of {ttl:?} lasted {elapsed:?}"
    );
    Ok(())
}

async fn renew_raises_a_limit_and_never_lowers_it(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let backend = cx.backend().await?;
    let (writer, reader) = (
        build_exclusive_claim(&cx)?,
        build_claim(&cx, "x", Share::READ)?,
    );
    let ticket = expect_held(backend.acquire(&writer).await?)?;
    expect_waiting(backend.acquire(&reader).await?)?;
    let downgraded = Claim {
        share: Share::READ,
        ..writer.clone()
    };
    check_eq!(expect_held(backend.renew(&downgraded).await?)?, ticket);
    expect_held(backend.renew(&reader).await?)?;

    // A heartbeat that was sent before the downgrade may arrive after it.
    check_eq!(expect_held(backend.renew(&writer).await?)?, ticket);
    expect_held(backend.renew(&reader).await?)?;
    expect_held(
        backend
            .acquire(&build_claim(&cx, "x", Share::READ)?)
            .await?,
    )
    .map(drop)
}

async fn lowest_limit_in_the_queue_applies(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let backend = cx.backend().await?;
    let build_permit_claim = |limit| build_claim(&cx, "x", Share { permits: 1, limit });
    let (low_limit_claim, second, third) = (
        build_permit_claim(2)?,
        build_permit_claim(5)?,
        build_permit_claim(5)?,
    );
    expect_held(backend.acquire(&low_limit_claim).await?)?;
    expect_held(backend.acquire(&second).await?)?;
    expect_waiting(backend.acquire(&third).await?)?;
    check!(backend.release(&low_limit_claim, NO_LINGER).await?);
    expect_held(backend.renew(&third).await?)?;
    expect_waiting(backend.acquire(&build_permit_claim(2)?).await?)
}

async fn largest_shares_do_not_overflow(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let backend = cx.backend().await?;
    let build_weighted_claim = |permits| {
        build_claim(
            &cx,
            "x",
            Share {
                permits,
                limit: u32::MAX,
            },
        )
    };
    expect_held(
        backend
            .acquire(&build_weighted_claim(u32::MAX - 1)?)
            .await?,
    )?;
    expect_held(backend.acquire(&build_weighted_claim(1)?).await?)?;
    expect_waiting(backend.acquire(&build_weighted_claim(1)?).await?)?;
    expect_waiting(backend.acquire(&build_weighted_claim(u32::MAX)?).await?)
}

async fn tickets_increase_after_the_queue_empties(cx: Context) -> Result<()> {
    let backends = [cx.backend().await?, cx.backend().await?];
    let mut previous_ticket = None;
    for backend in backends.iter().cycle().take(40) {
        let claim = build_exclusive_claim(&cx)?;
        let ticket = Some(poll_until_held(&**backend, &claim).await?);
        check!(
            ticket > previous_ticket,
            "ticket {ticket:?} is not greater than {previous_ticket:?}"
        );
        previous_ticket = ticket;
        check!(backend.release(&claim, NO_LINGER).await?);
    }
    Ok(())
}

async fn batch_results_are_in_request_order(cx: Context) -> Result<()> {
    const NAME_COUNT: usize = 7;
    let cx = cx.with_long_ttl();
    let backend = cx.backend().await?;
    let one_of_two = Share {
        permits: 1,
        limit: 2,
    };
    let claims = (0..backend.batch_size().min(200))
        .map(|index| build_claim(&cx, &format!("batch/{}", index % NAME_COUNT), one_of_two))
        .collect::<Result<Vec<_>>>()?;
    let collect_tickets = |responses: Vec<leasehold_core::Result<Answer>>| {
        check_eq!(responses.len(), claims.len());
        let mut tickets = Vec::new();
        for (index, response) in responses.into_iter().enumerate() {
            match index / NAME_COUNT {
                0 | 1 => tickets.push(expect_held(response?)?),
                _ => expect_waiting(response?)?,
            }
        }
        Ok(tickets)
    };
    let granted_tickets = collect_tickets(backend.acquire_all(&claims).await)?;
    check!(
        granted_tickets
            .iter()
            .zip(granted_tickets.iter().skip(NAME_COUNT))
            .all(|(first, second)| first < second)
    );
    check_eq!(
        collect_tickets(backend.acquire_all(&claims).await)?,
        granted_tickets
    );
    check_eq!(
        collect_tickets(backend.renew_all(&claims).await)?,
        granted_tickets
    );
    for response in backend
        .look_all(claims.get(2 * NAME_COUNT..).unwrap_or_default())
        .await
    {
        expect_waiting(response?)?;
    }

    // Every third claim is already released, which must not affect the others in the batch.
    for claim in claims.iter().step_by(3) {
        check!(backend.release(claim, NO_LINGER).await?);
    }
    let expected_presence: Vec<_> = (0..claims.len()).map(|index| index % 3 != 0).collect();
    let renew_results = (backend.renew_all(&claims).await.into_iter())
        .map(|response| Ok(response?.standing != Standing::Absent));
    check_eq!(
        renew_results.collect::<Result<Vec<_>>>()?,
        expected_presence
    );
    let releases: Vec<_> = (claims.into_iter())
        .map(|claim| Release {
            claim,
            linger: NO_LINGER,
        })
        .collect();
    let release_results = backend.release_all(&releases).await.into_iter();
    check_eq!(
        release_results.collect::<Result<Vec<_>, _>>()?,
        expected_presence
    );
    Ok(())
}

async fn linger_keeps_the_queue_entry_until_it_expires(cx: Context) -> Result<()> {
    let (backend_a, backend_b) = (cx.backend().await?, cx.backend().await?);
    let (holder, linger) = (build_exclusive_claim(&cx)?, 2 * cx.settings().ttl);
    let old_ticket = expect_held(backend_a.acquire(&holder).await?)?;
    let release_time = Instant::now();
    check!(backend_a.release(&holder, linger).await?);
    check_eq!(backend_a.renew(&holder).await?.standing, Standing::Absent);
    backend_a.close().await;
    drop(backend_a);

    let timeout = linger + backend_b.guarantees().expiry_slack + STALL_ALLOWANCE;
    let new_ticket = with_timeout(
        timeout,
        "the linger to expire",
        poll_until_held(&*backend_b, &build_exclusive_claim(&cx)?),
    )
    .await??;
    let elapsed = release_time.elapsed();
    check!(
        elapsed >= linger.mul_f64(0.98),
        "a linger of {linger:?} lasted {elapsed:?}"
    );
    check!(new_ticket > old_ticket);
    Ok(())
}

async fn any_client_can_release_a_lingering_claim(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let (backend_a, backend_b) = (cx.backend().await?, cx.backend().await?);
    let (holder, waiter, linger) = (
        build_exclusive_claim(&cx)?,
        build_exclusive_claim(&cx)?,
        cx.settings().ttl,
    );
    expect_held(backend_a.acquire(&holder).await?)?;
    expect_waiting(backend_b.acquire(&waiter).await?)?;
    check!(backend_a.release(&holder, linger).await?);
    check!(
        backend_a.release(&holder, linger).await?,
        "a repeated release returned false during the linger"
    );
    expect_waiting(backend_b.renew(&waiter).await?)?;

    let receipt_claim = Claim {
        id: holder.id,
        lease: NO_LINGER,
        ..build_exclusive_claim(&cx)?
    };
    check!(backend_b.release(&receipt_claim, NO_LINGER).await?);
    expect_held(backend_b.renew(&waiter).await?).map(drop)
}

/// memcached interprets an expiry above 30 days as a timestamp, and narrow integer types overflow.
async fn maximum_linger_does_not_overflow(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let backend = cx.backend().await?;
    let max_linger = backend.guarantees().max_linger;
    let one_month = Duration::from_hours(31 * 24);
    for linger in [one_month, max_linger] {
        let name = format!("linger/{}", rand::random::<u32>());
        let holder = build_claim(&cx, &name, Share::EXCLUSIVE)?;
        expect_held(backend.acquire(&holder).await?)?;
        check!(backend.release(&holder, linger.min(max_linger)).await?);
        let waiter = build_claim(&cx, &name, Share::EXCLUSIVE)?;
        expect_waiting(backend.acquire(&waiter).await?)?;
        check!(backend.release(&holder, NO_LINGER).await?);
        expect_held(backend.renew(&waiter).await?)?;
    }
    Ok(())
}
