//! `run`, `try_run` and `once` never report success for work whose hold was lost.

use anyhow::{Context as _, Result};
use leasehold_core::ErrorKind;

use super::{
    support::{
        STALL_ALLOWANCE, api_cases, check, check_eq, create_inspecting_client, expect_error,
    },
    work::RunningWork,
};
use crate::{
    api::{Api, ApiClient, WorkMethod},
    case::Case,
    context::Context,
    wait::{WAIT_TIMEOUT, with_timeout},
};

pub(super) fn list_cases() -> Vec<Case> {
    api_cases![
        force_release_during_work_returns_lost,
        work_that_outlasts_its_hold_returns_lost,
        one_once_caller_succeeds_after_a_force_release,
        one_once_caller_succeeds_after_a_partition,
        lost_once_work_is_not_recorded,
    ]
}

/// Calls `once` on `x`, and returns true if this client ran the work.
async fn try_run_once(client: &ApiClient) -> Result<bool> {
    let request = client.lock("x").timeout(WAIT_TIMEOUT);
    Ok(request.run_work(WorkMethod::Once, drop).await?)
}

/// The ttl is long, so no heartbeat detects the loss before the work returns.
async fn force_release_during_work_returns_lost(cx: Context, api: Api) -> Result<()> {
    let cx = cx.with_long_ttl();
    let client_b = create_inspecting_client(&cx).await?;
    let client_a = api.wrap_client(&*cx.client().await?)?;
    for method in WorkMethod::ALL {
        let name = format!("{method:?}");
        let work = RunningWork::start(client_a.lock(&name), method).await?;
        check_eq!(client_b.force_release(&name).await?.len(), 1);
        expect_error(work.finish().await?, ErrorKind::Lost).context(name)?;
    }
    Ok(())
}

async fn work_that_outlasts_its_hold_returns_lost(cx: Context, api: Api) -> Result<()> {
    let (client, proxies) = cx.proxied_client().await?;
    let mut running_work = Vec::new();
    for method in WorkMethod::ALL {
        let request = api.wrap_client(&client)?.lock(&format!("{method:?}"));
        running_work.push(RunningWork::start(request, method).await?);
    }
    proxies.reject_connections();
    for work in running_work {
        let (name, timeout) = (work.hold.name(), client.ttl() + STALL_ALLOWANCE);
        with_timeout(timeout, "the hold to be lost", work.hold.lost()).await?;
        expect_error(work.finish().await?, ErrorKind::Lost).context(name)?;
    }
    Ok(())
}

async fn one_once_caller_succeeds_after_a_force_release(cx: Context, api: Api) -> Result<()> {
    let cx = cx.with_long_ttl();
    let client_b = api.wrap_client(&*create_inspecting_client(&cx).await?)?;
    let client_a = api.wrap_client(&*cx.client().await?)?;
    let work = RunningWork::start(client_a.lock("x"), WorkMethod::Once).await?;
    check_eq!(client_b.force_release("x").await?.len(), 1);
    check!(try_run_once(&client_b).await?);
    expect_error(work.finish().await?, ErrorKind::Lost)?;
    check!(!try_run_once(&client_a).await?, "the work ran again");
    Ok(())
}

async fn one_once_caller_succeeds_after_a_partition(cx: Context, api: Api) -> Result<()> {
    let ((client_a, proxies), client_b) = (cx.proxied_client().await?, cx.client().await?);
    let request = api.wrap_client(&client_a)?.lock("x");
    let work = RunningWork::start(request, WorkMethod::Once).await?;
    proxies.reject_connections();
    check!(try_run_once(&api.wrap_client(&client_b)?).await?);
    proxies.clear_faults();
    expect_error(work.finish().await?, ErrorKind::Lost).map(drop)
}

async fn lost_once_work_is_not_recorded(cx: Context, api: Api) -> Result<()> {
    let cx = cx.with_long_ttl();
    let client_b = api.wrap_client(&*create_inspecting_client(&cx).await?)?;
    let client_a = api.wrap_client(&*cx.client().await?)?;
    let work = RunningWork::start(client_a.lock("x"), WorkMethod::Once).await?;
    check_eq!(client_b.force_release("x").await?.len(), 1);
    expect_error(work.finish().await?, ErrorKind::Lost)?;
    check!(
        try_run_once(&client_b).await?,
        "work that returned Lost was recorded as a success"
    );
    Ok(())
}
