//! A client in a child process, which a case can kill or freeze. The child runs the test binary.
//!
//! The worker reads one command per line from stdin, and prints one response line for each.

mod fork;

use std::{
    env, fs,
    process::{Command, Stdio},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context as _, Result, bail, ensure};
use leasehold_core::backend::StoreUrl;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{ChildStdin, ChildStdout},
};

use crate::{
    api::{Api, ApiGuard, run_on_thread},
    client::Client,
    context::{Connector, Context, connect_when_ready},
    counter::FileCounter,
    recording::RecordingBackend,
    supervise::Process,
};

/// The environment variable with the name of the subject under test. It is set only in workers.
pub(crate) const SUBJECT_ENV_VAR: &str = "LEASEHOLD_WORKER_SUBJECT";
const URL_ENV_VAR: &str = "LEASEHOLD_WORKER_URL";

/// The parent process's handle to a worker.
pub(crate) struct Worker {
    pub(crate) process: Process,
    stdin: ChildStdin,
    response_lines: Lines<BufReader<ChildStdout>>,
}

impl Worker {
    /// Waits until the store is ready, then starts a worker with the case's settings and
    /// `env_vars`.
    pub(crate) async fn spawn(cx: &Context, env_vars: &[(&str, &str)]) -> Result<Self> {
        cx.backend().await?.close().await;
        let mut command = Command::new(env::current_exe()?);
        command
            .env(SUBJECT_ENV_VAR, cx.subject_name())
            .env(URL_ENV_VAR, cx.url()?)
            .envs(env_vars.iter().copied());
        let process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let (stdin, response_lines) = process
            .take_pipes()
            .context("the worker's stdin and stdout are not piped")?;
        Ok(Self {
            process,
            stdin: ChildStdin::from_std(stdin)?,
            response_lines: BufReader::new(ChildStdout::from_std(response_lines)?).lines(),
        })
    }

    pub(crate) async fn write_command(&mut self, command: &str) -> Result<()> {
        Ok(self
            .stdin
            .write_all(format!("{command}\n").as_bytes())
            .await?)
    }

    pub(crate) async fn read_response(&mut self) -> Result<String> {
        (self.response_lines.next_line().await?).context("the worker exited without a response")
    }

    pub(crate) async fn send_command(&mut self, command: &str) -> Result<String> {
        self.write_command(command).await?;
        self.read_response().await
    }

    /// Closes the worker's stdin, and waits for the worker to close its client and exit.
    pub(crate) async fn shut_down(self) -> Result<()> {
        drop(self.stdin);
        let status = self.process.wait().await?;
        ensure!(status.success(), "the worker exited with {status}");
        Ok(())
    }
}

/// The state of the worker process.
struct WorkerState {
    connect: Connector,
    url: StoreUrl,
    client: Client,
    /// The API with which `guard` is acquired.
    api: Api,
    guard: Option<ApiGuard>,
    start_time: Instant,
}

/// Runs the worker's command loop until stdin is closed.
pub(crate) async fn run_command_loop(connect: &Connector) -> Result<()> {
    unlink_faketime_files();
    let url: StoreUrl = env::var(URL_ENV_VAR)?.parse()?;
    let backend = connect_when_ready(connect, &url).await?;
    let client = Client::new(RecordingBackend::new(backend), url.settings());
    let mut state = WorkerState {
        connect: connect.clone(),
        url,
        client,
        api: Api::Async,
        guard: None,
        start_time: Instant::now(),
    };
    let mut command_lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(command) = command_lines.next_line().await? {
        let response = execute_command(&mut state, &command).await;
        println!(
            "{}",
            response.unwrap_or_else(|error| format!("error: {error:#}").replace('\n', " "))
        );
    }
    state.client.close().await;
    Ok(())
}

/// Unlinks libfaketime's shared memory files, which it removes only on a clean exit. The library
/// has already opened them, so it does not need their paths.
fn unlink_faketime_files() {
    if ["FAKETIME", "FAKETIME_TIMESTAMP_FILE"]
        .iter()
        .any(|name| env::var_os(name).is_some())
    {
        for prefix in ["faketime_shm", "sem.faketime_sem"] {
            let _ = fs::remove_file(format!("/dev/shm/{prefix}_{}", std::process::id()));
        }
    }
}

async fn execute_command(state: &mut WorkerState, command: &str) -> Result<String> {
    let (client, api, guard) = (&state.client, state.api, &mut state.guard);
    let arguments: Vec<_> = command.splitn(4, ' ').collect();
    Ok(match arguments[..] {
        ["use_api", name] => {
            state.api = Api::parse_name(name)?;
            state.api.to_string()
        }
        ["lock", name] => {
            let request = api.wrap_client(client)?.lock(name);
            guard.insert(request.acquire().await?).token().to_string()
        }
        ["lock_and_fork", scenario] => {
            let (connect, url) = (state.connect.clone(), state.url.clone());
            let scenario = scenario.to_owned();
            let lock_and_fork = move || fork::lock_and_fork(&connect, &url, api, &scenario);
            let (parent_guard, response) = run_on_thread(lock_and_fork).await?;
            *guard = Some(parent_guard);
            response
        }
        ["try", name] => client.try_lock(name).await?.is_some().to_string(),
        ["is_held"] => guard
            .as_ref()
            .context("the worker holds no guard")?
            .is_held()
            .to_string(),
        ["release"] => match guard
            .take()
            .context("the worker holds no guard")?
            .release()
            .await
        {
            Ok(()) => "released".to_owned(),
            Err(error) => format!("{:?}", error.kind()),
        },
        ["release_receipt", receipt] => client.release(receipt).await?.to_string(),
        ["enqueue", name, count] => {
            let count: usize = count.parse()?;
            let expected_count = client.enqueue_count() + count;
            for _ in 0..count {
                tokio::spawn(client.lock(name).fair().into_future());
            }
            client.wait_for_enqueued(expected_count).await?;
            "enqueued".to_owned()
        }
        ["append", name, iteration_count, path] => {
            for _ in 0..iteration_count.parse()? {
                let guard = client.lock(name).await?;
                let contents = fs::read_to_string(path)?;
                tokio::time::sleep(Duration::from_millis(1)).await;
                fs::write(path, format!("{contents}{}\n", guard.token()))?;
                guard.release().await?;
            }
            "appended".to_owned()
        }
        ["write", count, is_fenced, path] => {
            let (path, is_fenced) = (path.as_ref(), is_fenced.parse()?);
            let token = guard.as_ref().context("the worker holds no guard")?.token();
            let is_accepted = FileCounter { path, is_fenced }.write_count(count.parse()?, token)?;
            is_accepted.to_string()
        }
        ["clock"] => SystemTime::UNIX_EPOCH.elapsed()?.as_secs().to_string(),
        ["uptime"] => state.start_time.elapsed().as_secs_f64().to_string(),
        _ => bail!("unknown command {command:?}"),
    })
}
