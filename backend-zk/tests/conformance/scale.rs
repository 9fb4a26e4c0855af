//! ZooKeeper's size limits for requests, responses and transactions.

use std::collections::HashSet;

use anyhow::Result;
use leasehold_conformance::{Case, Context, Fault, Need, cases};
use leasehold_core::backend::{Claim, Label, Share};

use crate::support::*;

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        server_restarts_after_closing_a_client_with_4_mb_of_paths: Need::Fault(Fault::Crash),
        list_returns_pages_of_bounded_size,
    ]
}

/// The batch is 9 MB. With a single session, the session's close transaction would be 4 MB.
async fn server_restarts_after_closing_a_client_with_4_mb_of_paths(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let backend = context.backend().await?;
    let label = Label::new(&"x".repeat(Label::MAX_LEN))?;
    let build_largest_claim = |index| -> Result<Claim> {
        let mut claim = build_claim(&context, &format!("{index:/>1024}"), Share::EXCLUSIVE)?;
        claim.label = label.clone();
        Ok(claim)
    };
    let claims: Vec<_> = (0..1300).map(build_largest_claim).collect::<Result<_>>()?;
    let responses = [
        backend.acquire_all(&claims).await,
        backend.renew_all(&claims).await,
    ];
    for response in responses.concat() {
        expect_held(response)?;
    }
    backend.close().await;
    drop(backend);

    context.store()?.inject(Fault::Crash).await?;
    context.store()?.recover(Fault::Crash).await?;
    let new_backend = context.backend().await?;
    expect_held(new_backend.acquire(&build_largest_claim(0)?).await).map(drop)
}

async fn list_returns_pages_of_bounded_size(context: Context) -> Result<()> {
    let context = context.with_long_ttl();
    let backend = context.backend().await?;
    let claims: Vec<_> = (0..3000)
        .map(|index| build_claim(&context, &format!("n/{index}"), Share::EXCLUSIVE))
        .collect::<Result<_>>()?;
    for response in backend.acquire_all(&claims).await {
        expect_held(response)?;
    }
    let (mut listed_names, mut cursor) = (HashSet::new(), None);
    loop {
        let page = backend.list("n/", cursor.as_deref()).await?;
        let queue_count = page.lines.len();
        assert!(queue_count < 600, "the page has {queue_count} queues");
        assert!(
            page.lines
                .into_iter()
                .all(|(name, _)| listed_names.insert(name))
        );
        cursor = page.next;
        if cursor.is_none() {
            let expected_names = claims.into_iter().map(|claim| claim.name).collect();
            assert_eq!(listed_names, expected_names);
            return Ok(());
        }
    }
}
