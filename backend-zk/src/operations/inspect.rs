//! The `inspect` and `list` operations.

use std::time::Duration;

use leasehold_core::{
    Error, Name, Result,
    backend::{Label, Page, Place},
};

use crate::{
    connection::{
        Session, SessionPool,
        bulk::{list_children, read_data},
        queue_reader::read_queues,
    },
    layout::claim_node::NodeKind,
};

/// Whole buckets are added to a page until it contains at least this many queues.
const TARGET_PAGE_SIZE: usize = 512;

pub(crate) async fn inspect_queue(sessions: &SessionPool, name: &Name) -> Result<Vec<Place>> {
    let session = sessions.get_session().await?;
    let server_time = session.write_clock().await?.server_time;
    let mut queues = read_queue_entries(&session, vec![name.clone()], server_time).await?;
    Ok(queues.remove(0).1)
}

/// Returns one page of non-empty queues. `cursor` is the decimal index of the page's first bucket.
pub(crate) async fn list_queues(
    sessions: &SessionPool,
    prefix: &str,
    cursor: Option<&str>,
) -> Result<Page> {
    let session = sessions.get_session().await?;
    let first_bucket = cursor.map_or(Ok(0), str::parse).map_err(|_| {
        Error::invalid_input(format_args!(
            "{cursor:?} is not a valid cursor for {}",
            session.endpoint
        ))
    })?;
    let server_time = session.write_clock().await?.server_time;
    let (mut names, next_bucket) = read_name_page(&session, first_bucket).await?;
    names.retain(|name| name.starts_with(prefix));
    let mut queues = read_queue_entries(&session, names, server_time).await?;
    queues.retain(|(_, entries)| !entries.is_empty());
    Ok(Page {
        lines: queues,
        next: next_bucket.map(|bucket| bucket.to_string()),
    })
}

/// Returns the lock names of the page that starts at `first_bucket`, and the next page's first bucket.
pub(super) async fn read_name_page(
    session: &Session,
    first_bucket: u8,
) -> Result<(Vec<Name>, Option<u8>)> {
    let layout = &session.layout;
    let buckets = first_bucket..=u8::MAX;
    let paths = Vec::from_iter((buckets.clone()).map(|bucket| layout.build_bucket_path(bucket)));
    let (mut page_buckets, mut page_paths) = (Vec::new(), Vec::new());
    let (mut queue_count, mut next_bucket) = (0, None);
    for (bucket, read_result) in buckets.zip(read_data(session, &paths).await) {
        if queue_count >= TARGET_PAGE_SIZE {
            next_bucket = Some(bucket);
            break;
        }
        if let Some((_, stat)) = read_result?
            && stat.num_children > 0
        {
            queue_count += stat.num_children.unsigned_abs() as usize;
            page_buckets.push(bucket);
            page_paths.push(layout.build_bucket_path(bucket));
        }
    }
    let listings = list_children(session, &page_paths).await;
    let mut names = Vec::with_capacity(queue_count);
    for (bucket, listing) in page_buckets.into_iter().zip(listings) {
        for node_name in listing?.unwrap_or_default() {
            names.extend(layout.decode_name(bucket, &node_name));
        }
    }
    Ok((names, next_bucket))
}

/// Returns the entries of each queue in `names`, with the label and ticket of each claim node.
async fn read_queue_entries(
    session: &Session,
    names: Vec<Name>,
    server_time: Duration,
) -> Result<Vec<(Name, Vec<Place>)>> {
    let snapshots_by_name = read_queues(session, Vec::from_iter(&names)).await;
    let (mut snapshots, mut claim_paths) = (Vec::with_capacity(names.len()), Vec::new());
    for name in &names {
        let snapshot = snapshots_by_name.get(name)?;
        snapshot.validate_nodes()?;
        for node in snapshot.nodes() {
            claim_paths.push(session.layout.build_claim_path(name, &node.name));
        }
        snapshots.push(snapshot);
    }
    let mut read_results = read_data(session, &claim_paths).await.into_iter();
    let mut queues = Vec::with_capacity(names.len());
    for (name, snapshot) in names.into_iter().zip(snapshots) {
        let mut entries = Vec::with_capacity(snapshot.nodes().len());
        for (node, read_result) in snapshot.nodes().iter().zip(&mut read_results) {
            let Some((label, stat)) = read_result? else {
                continue;
            };
            let ticket = node.resolve_ticket(session.validate_zxid(stat.czxid)?);
            entries.push(Place {
                id: node.id,
                ticket: (node.kind != NodeKind::Curator).then_some(ticket),
                share: node.share,
                label: Label::from_stored(&String::from_utf8_lossy(&label)),
                time_left: (node.linger_expiry()).map(|expiry| expiry.saturating_sub(server_time)),
                lingering: node.is_lingering(),
            });
        }
        queues.push((name, entries));
    }
    Ok(queues)
}
