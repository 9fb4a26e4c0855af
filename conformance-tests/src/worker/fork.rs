//! Forks a worker that holds a lock, and checks the behaviour of the child processes.

use std::{
    io::{self, Write},
    panic::{AssertUnwindSafe, catch_unwind},
    process,
};

use anyhow::{Context as _, Result, bail, ensure};
use leasehold_core::{Builder, ErrorKind, backend::StoreUrl};
use nix::{
    sys::wait::{WaitStatus, waitpid},
    unistd::{ForkResult, fork},
};
use tokio::runtime::{self, Runtime};

use crate::{
    api::{Api, ApiClient, ApiGuard},
    context::{Connector, connect_when_ready},
};

/// The values of which a child receives copies.
type Holder = (ApiClient, ApiGuard);

/// Acquires `x` with a new client, forks one child for `scenario`, and returns the parent's guard
/// and the child's response after the child has exited. The calling thread must have no runtime context.
pub(super) fn lock_and_fork(
    connect: &Connector,
    url: &StoreUrl,
    api: Api,
    scenario: &str,
) -> Result<(ApiGuard, String)> {
    let connect_client = async || {
        let locks = Builder::new(connect_when_ready(connect, url).await?);
        anyhow::Ok(api.wrap_client(&locks.settings(url.settings()).build())?)
    };
    let holder = build_runtime()?.block_on(async {
        let client = connect_client().await?;
        let guard = client.lock("x").acquire().await?;
        anyhow::Ok((client, guard))
    })?;
    let ((_, guard), response) = run_in_child(holder, |holder| {
        build_runtime()?.block_on(async {
            match scenario {
                "drop" => drop(holder),
                "use" => use_copies(holder).await?,
                "connect" => match connect_client().await {
                    Err(error)
                        if error.downcast_ref().map(leasehold_core::Error::kind)
                            == Some(ErrorKind::Unsupported) =>
                    {
                        return Ok("unsupported");
                    }
                    client => use_new_client(client?).await?,
                },
                _ => bail!("unknown scenario {scenario:?}"),
            }
            Ok("forked")
        })
    })?;
    Ok((guard, response))
}

async fn use_copies((client, guard): Holder) -> Result<()> {
    ensure!(!guard.is_held(), "the child's copy of the guard is held");
    let errors = [
        ("lock", client.lock("y").acquire().await.err()),
        ("try_lock", client.lock("x").try_acquire().await.err()),
        ("inspect", client.inspect("x").await.err()),
        ("force_release", client.force_release("x").await.err()),
        ("release", guard.release().await.err()),
    ];
    for (method, error) in errors {
        ensure!(
            (error.as_ref()).is_some_and(|error| error.kind() == ErrorKind::Unsupported),
            "expected Unsupported from {method} in the child, actual {error:?}"
        );
    }
    client.close().await;
    Ok(())
}

async fn use_new_client(client: ApiClient) -> Result<()> {
    let guard = client.lock("x").try_acquire().await?;
    ensure!(guard.is_none(), "two holders: the parent and the child");
    client.lock("y").acquire().await?.release().await?;
    client.close().await;
    Ok(())
}

/// Calls `body` with a copy of `holder` in a child process. Returns the parent's `holder` with
/// the output of `body`, or its error.
fn run_in_child(
    holder: Holder,
    body: impl FnOnce(Holder) -> Result<&'static str>,
) -> Result<(Holder, String)> {
    let (message_reader, mut message_writer) = io::pipe()?;
    // SAFETY: The child calls functions that are not async-signal-safe, as a forking application
    // does. glibc keeps its allocator usable after `fork`, and any other mutex that was copied in
    // the locked state causes a deadlock, which the case reports as a timeout.
    #[expect(unsafe_code, reason = "`fork` has no safe wrapper")]
    let fork_result = unsafe { fork() }?;
    let ForkResult::Parent { child } = fork_result else {
        let result = catch_unwind(AssertUnwindSafe(|| body(holder)));
        let (message, exit_code) = match result.ok().context("the child panicked").flatten() {
            Ok(output) => (output.to_owned(), 0),
            Err(error) => (format!("{error:#}"), 1),
        };
        let _ = message_writer.write_all(message.as_bytes());
        process::exit(exit_code);
    };
    drop(message_writer);
    let (message, status) = (io::read_to_string(message_reader)?, waitpid(child, None)?);
    ensure!(
        status == WaitStatus::Exited(child, 0),
        "the child failed with {status:?}: {message}"
    );
    Ok((holder, message))
}

fn build_runtime() -> io::Result<Runtime> {
    runtime::Builder::new_current_thread().enable_all().build()
}
