//! The runner's handle to a worker process and its standard input and output.

use std::{
    env,
    fs::File,
    path::Path,
    process::{Command, ExitStatus, Stdio},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use leasehold_conformance::{WAIT_TIMEOUT, supervise::Process};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{ChildStdin, ChildStdout},
    sync::mpsc::{self, UnboundedReceiver, UnboundedSender},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use super::recorder::Recorder;
use crate::{
    history::Clock,
    worker::protocol::{Message, Request, Response, WORKER_CONFIG_VARIABLE, WorkerConfig},
};

pub(super) struct WorkerHandle {
    pub(super) index: usize,
    pub(super) process: Process,
    request_sender: UnboundedSender<Request>,
    response_receiver: UnboundedReceiver<Response>,
    reader_task: AbortOnDropHandle<()>,
    _writer_task: AbortOnDropHandle<()>,
}

impl WorkerHandle {
    /// Builds the command for a worker that appends its standard error to `log_path`.
    pub(super) fn build_command(config: &WorkerConfig, log_path: &Path) -> Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        command.env(WORKER_CONFIG_VARIABLE, serde_json::to_string(config)?);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        command.stderr(File::options().create(true).append(true).open(log_path)?);
        Ok(command)
    }

    /// Spawns the worker process. Its first response is `Connected`.
    pub(super) fn spawn(
        mut command: Command,
        index: usize,
        clock: Clock,
        recorder: Arc<Mutex<Recorder>>,
    ) -> Result<Self> {
        let process = Process::spawn(&mut command)?;
        let (stdin, stdout) = process
            .take_pipes()
            .context("the worker's stdin and stdout are not piped")?;
        let (stdin, stdout) = (ChildStdin::from_std(stdin)?, ChildStdout::from_std(stdout)?);
        let (request_sender, request_receiver) = mpsc::unbounded_channel();
        let (response_sender, response_receiver) = mpsc::unbounded_channel();
        let reader = MessageReader {
            worker_index: index,
            clock,
            recorder,
            request_sender: request_sender.clone(),
            response_sender,
        };
        Ok(Self {
            index,
            process,
            request_sender,
            response_receiver,
            reader_task: AbortOnDropHandle::new(tokio::spawn(reader.read_messages(stdout))),
            _writer_task: AbortOnDropHandle::new(tokio::spawn(write_requests(
                request_receiver,
                stdin,
            ))),
        })
    }

    /// Queues `request`. A request to an exited worker is discarded, because the harness detects
    /// the exit from the process status.
    pub(super) fn send_request(&self, request: Request) {
        let _ = self.request_sender.send(request);
    }

    /// Returns the next response. `extra_timeout` extends `WAIT_TIMEOUT` for slow requests.
    pub(super) async fn receive_response(&mut self, extra_timeout: Duration) -> Result<Response> {
        let (index, total_timeout) = (self.index, extra_timeout + WAIT_TIMEOUT);
        match timeout(total_timeout, self.response_receiver.recv()).await {
            Ok(Some(Response::Failed(message))) => bail!(message),
            Ok(Some(response)) => Ok(response),
            Ok(None) => bail!("worker {index} exited unexpectedly"),
            Err(_) => bail!("worker {index} did not respond within {total_timeout:?}"),
        }
    }

    /// Kills the process, and returns after all of its messages have been recorded.
    pub(super) async fn kill(&mut self) -> Result<ExitStatus> {
        self.process.kill()?;
        (&mut self.reader_task).await?;
        self.process.wait().await
    }
}

async fn write_requests(mut request_receiver: UnboundedReceiver<Request>, mut stdin: ChildStdin) {
    while let Some(request) = request_receiver.recv().await {
        let line =
            serde_json::to_string(&request).expect("`Request` has no non-string map keys") + "\n";
        if stdin.write_all(line.as_bytes()).await.is_err() {
            return;
        }
    }
}

struct MessageReader {
    worker_index: usize,
    clock: Clock,
    recorder: Arc<Mutex<Recorder>>,
    request_sender: UnboundedSender<Request>,
    response_sender: UnboundedSender<Response>,
}

impl MessageReader {
    async fn read_messages(self, stdout: ChildStdout) {
        let mut lines = BufReader::new(stdout).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            if let Err(error) = self.dispatch_message(&line) {
                let message = format!(
                    "worker {} sent the invalid message {line:?}: {error}",
                    self.worker_index
                );
                self.recorder.lock().protocol_error.get_or_insert(message);
            }
        }
    }

    /// Send errors are ignored: they occur only after the worker has exited or the trial has ended.
    fn dispatch_message(&self, line: &str) -> Result<()> {
        match serde_json::from_str(line)? {
            Message::Response(response) => _ = self.response_sender.send(response),
            Message::Event { task_index, event } => {
                let now = self.clock.now();
                let mut recorder = self.recorder.lock();
                if let Some(values) =
                    recorder.record_event(now, self.worker_index, task_index, event)?
                {
                    let _ = self
                        .request_sender
                        .send(Request::CounterResult { task_index, values });
                }
            }
        }
        Ok(())
    }
}
