//! Grant notifications on PostgreSQL.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use leasehold_conformance::{Case, Context, Need, WAIT_TIMEOUT, cases, wait_until};
use leasehold_core::Locks;
use leasehold_sql::SqlBackend;
use tokio::time::timeout;

use crate::support::*;

pub(crate) fn list_direct_cases() -> Vec<Case> {
    cases![grant_is_notified_before_and_after_reconnect: Need::OwnStore]
}

pub(crate) fn list_pooler_cases() -> Vec<Case> {
    cases![waiter_behind_pooler_polls_and_does_not_listen: Need::OwnStore]
}

const LISTENER_PID_QUERY: &str =
    "SELECT pid FROM pg_stat_activity WHERE query LIKE 'LISTEN%' AND state = 'idle'";

/// Connects a client whose heartbeat interval is too long to detect a grant during the case.
async fn connect_with_slow_heartbeat(context: &Context) -> Result<Locks> {
    let backend = SqlBackend::connect(context.clone().with_long_ttl().url()?.parse()?).await?;
    Ok(Locks::builder(backend).ttl(LONG_LEASE).connect().await?)
}

/// Enqueues more readers than fit in one `NOTIFY` payload behind a writer, awaits `before_release`,
/// releases the writer, and checks that all readers acquire the lock.
async fn check_hand_off(
    context: &Context,
    locks: &Locks,
    before_release: impl Future<Output = Result<()>>,
) -> Result<()> {
    const READER_COUNT: usize = 200;
    let (writer_client, writer) = (
        context.clone().with_long_ttl().backend().await?,
        build_claim("job"),
    );
    writer_client.acquire(&writer).await?;
    let acquire_readers = async {
        let requests = (0..READER_COUNT).map(|_| locks.read("job").into_future());
        anyhow::Ok(timeout(WAIT_TIMEOUT, try_join_all(requests)).await??)
    };
    let release_writer = async {
        wait_until("the readers to be enqueued", || async {
            ensure!(writer_client.inspect(&writer.name).await?.len() > READER_COUNT);
            Ok(())
        })
        .await?;
        before_release.await?;
        Ok(writer_client.release(&writer, Duration::ZERO).await?)
    };
    let (guards, _) = tokio::try_join!(acquire_readers, release_writer)?;
    try_join_all(guards.into_iter().map(|guard| guard.release())).await?;
    Ok(())
}

async fn grant_is_notified_before_and_after_reconnect(context: Context) -> Result<()> {
    let (server, locks) = (
        get_server(&context)?,
        connect_with_slow_heartbeat(&context).await?,
    );
    let wait_for_new_listener = async |old_pid: &str| {
        wait_until("a listener", || async {
            let pid = server.execute_sql(LISTENER_PID_QUERY).await?;
            ensure!(!pid.is_empty() && pid != old_pid);
            Ok(pid)
        })
        .await
    };
    let first_pid = wait_for_new_listener("").await?;
    check_hand_off(&context, &locks, async { Ok(()) }).await?;

    let force_reconnect = async {
        server
            .execute_sql(&format!("SELECT pg_terminate_backend({first_pid})"))
            .await?;
        wait_for_new_listener(&first_pid).await.map(drop)
    };
    check_hand_off(&context, &locks, force_reconnect).await
}

async fn waiter_behind_pooler_polls_and_does_not_listen(context: Context) -> Result<()> {
    check_hand_off(
        &context,
        &connect_with_slow_heartbeat(&context).await?,
        async { Ok(()) },
    )
    .await?;
    // The pooler assigns its server connections round-robin, so this loop queries all of them.
    for _ in 0..20 {
        let query = "SELECT count(*) FROM pg_listening_channels()";
        assert_eq!(execute_sql::<sqlx::Postgres>(&context, query).await?, "0");
    }
    check_server_log(&context)
}
