//! The resources of a running trial, and the operations that all faults share.

use std::{fs, path::PathBuf, process::Command, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;
use leasehold::Settings;
use leasehold_conformance::{
    Store, client_url,
    proxy::FaultProxies,
    supervise::{FAKETIME, Folder},
};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

use super::{recorder::Recorder, worker_handle::WorkerHandle};
use crate::{
    fault::Fault,
    history::{Clock, History, Hold, Lock, Micros},
    matrix::TrialSpec,
    options::Timing,
    plan::{InjectionPlan, SeededRng, WORKER_COUNT},
    worker::protocol::{PinRequest, Request, WorkerConfig},
};

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The number of attempts that the target worker has to hold all its pinned locks simultaneously.
const MAX_PIN_ATTEMPTS: usize = 5;

pub(super) struct Harness<'a> {
    // Fields drop in declaration order, and the workers must exit before the proxies and the store.
    pub(super) workers: Vec<WorkerHandle>,
    /// The fault proxies between each worker and the store, by worker index.
    pub(super) proxies: Vec<FaultProxies>,
    pub(super) store: Box<dyn Store>,
    directory: Folder,
    pub(super) spec: &'a TrialSpec,
    pub(super) timing: Timing,
    pub(super) clock: Clock,
    rng: SeededRng,
    pub(super) recorder: Arc<Mutex<Recorder>>,
}

/// The times and evidence of a fault that has been injected and cleared.
pub(super) struct FaultObservation {
    pub(super) started_at: Micros,
    pub(super) cleared_at: Micros,
    pub(super) evidence: String,
}

impl<'a> Harness<'a> {
    /// Starts the store and its fault proxies. Returns `None` if the fault requires a network and
    /// the store has no endpoints.
    pub(super) async fn start_store(spec: &'a TrialSpec, timing: Timing) -> Result<Option<Self>> {
        let store = spec.subject.topology.start().await;
        let store = store.context("failed to start the store")?;
        if spec.fault.requires_network() && store.endpoints().is_empty() {
            return Ok(None);
        }
        Ok(Some(Self {
            workers: Vec::new(),
            proxies: try_join_all((0..WORKER_COUNT).map(|_| FaultProxies::open(&*store))).await?,
            store,
            directory: Folder::new()?,
            spec,
            timing,
            clock: Clock::new(),
            rng: SeededRng::seed_from_u64(!spec.seed),
            recorder: Arc::default(),
        }))
    }

    /// Spawns a worker process, which connects through `proxies[worker_index]` if that exists.
    pub(super) fn spawn_worker(&mut self, worker_index: usize) -> Result<WorkerHandle> {
        let proxies = self.proxies.get(worker_index);
        let endpoints = proxies.map_or_else(|| self.store.endpoints(), FaultProxies::endpoints);
        let mut settings = Settings::default();
        (settings.ttl, settings.grace) = (self.timing.ttl, self.timing.ttl);
        let config = WorkerConfig {
            subject_name: self.spec.subject.name.clone(),
            url: client_url(&*self.store, &endpoints, &settings),
            seed: self.rng.random(),
            clock: self.clock,
        };
        let log_path = self.build_worker_path(worker_index, "log");
        let mut command = WorkerHandle::build_command(&config, &log_path)?;
        if self.spec.fault == Fault::ClockSkew {
            self.preload_faketime(worker_index, &mut command)?;
        }
        WorkerHandle::spawn(command, worker_index, self.clock, self.recorder.clone())
    }

    /// Makes the target worker acquire and pin `plan.pinned_locks`. Returns the time at which it
    /// holds all of them.
    pub(super) async fn pin_locks(&self, plan: &InjectionPlan) -> Result<Micros> {
        let target_worker = plan.target_worker;
        for _ in 0..MAX_PIN_ATTEMPTS {
            let requested_at = self.clock.now();
            self.workers[target_worker].send_request(Request::Pin(PinRequest {
                locks: plan.pinned_locks.clone(),
                skip_guard_check: self.spec.fault == Fault::HolderFrozen,
            }));
            let is_newly_pinned = |hold: &Hold| hold.is_pinned && hold.granted_at >= requested_at;
            let has_pinned_hold = |&lock: &Lock| {
                self.has_recent_hold(|hold| is_newly_pinned(hold) && hold.lock == lock)
            };
            let timeout_message =
                format!("worker {target_worker} did not acquire the locks to pin");
            self.wait_for_grant(
                || plan.pinned_locks.iter().all(has_pinned_hold),
                timeout_message,
            )
            .await?;
            // The worker may have lost the first lock while it waited for the second.
            if !self.has_recent_hold(|hold| is_newly_pinned(hold) && hold.end.is_some()) {
                return Ok(self.clock.now());
            }
            self.workers[target_worker].send_request(Request::Unpin);
        }
        bail!(
            "worker {target_worker} lost a pinned lock before the fault in all {MAX_PIN_ATTEMPTS} attempts"
        )
    }

    /// Waits for a grant that the injection requires. On timeout, records `timeout_message` in the
    /// history and returns an error.
    pub(super) async fn wait_for_grant(
        &self,
        is_granted: impl Fn() -> bool,
        timeout_message: String,
    ) -> Result<()> {
        if !self.wait_until(is_granted).await? {
            self.update_history(|history| history.missing_grant = Some(timeout_message));
            bail!(
                "the injection was aborted: no grant within {:?}",
                self.timing.grant_timeout
            );
        }
        Ok(())
    }

    /// Polls `condition`. Returns false if it is still false after the grant timeout.
    pub(super) async fn wait_until(&self, condition: impl Fn() -> bool) -> Result<bool> {
        // The timeout is counted in polls, so a stall of this process does not consume it.
        for _ in 0..self.timing.grant_timeout.as_millis() / POLL_INTERVAL.as_millis() {
            self.check_workers()?;
            if condition() {
                return Ok(true);
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(false)
    }

    /// Returns an error if a worker has exited or has sent an invalid message.
    pub(super) fn check_workers(&self) -> Result<()> {
        for (worker_index, worker) in self.workers.iter().enumerate() {
            if let Some(status) = worker.process.status()? {
                bail!("worker {worker_index} exited unexpectedly with {status}");
            }
        }
        let protocol_error = self.recorder.lock().protocol_error.clone();
        protocol_error.map_or(Ok(()), |message| bail!(message))
    }

    /// Returns true if a hold granted since the last recorded injection satisfies `predicate`.
    pub(super) fn has_recent_hold(&self, predicate: impl Fn(&Hold) -> bool) -> bool {
        self.recorder.lock().recent_holds().iter().any(predicate)
    }

    pub(super) fn update_history(&self, update: impl FnOnce(&mut History)) {
        update(&mut self.recorder.lock().history);
    }

    /// Replaces the worker's libfaketime offset file by a rename, so that it never reads a partial
    /// file.
    pub(super) fn write_clock_offset(&self, worker_index: usize, offset_hours: i32) -> Result<()> {
        let temporary_path = self
            .directory
            .write("clock.tmp", format!("{offset_hours:+}h\n"))?;
        let offset_path = self.build_worker_path(worker_index, "clock");
        Ok(fs::rename(temporary_path, offset_path)?)
    }

    pub(super) fn collect_logs(&self) -> String {
        let mut log = format!("== servers\n{}", self.store.log());
        for worker_index in 0..=WORKER_COUNT {
            let log_path = self.build_worker_path(worker_index, "log");
            let worker_log = fs::read_to_string(log_path).unwrap_or_default();
            log += &format!("== worker {worker_index}\n{worker_log}");
        }
        log
    }

    /// Configures `command` so that every wall-clock read applies the worker's offset file.
    fn preload_faketime(&self, worker_index: usize, command: &mut Command) -> Result<()> {
        self.write_clock_offset(worker_index, 0)?;
        let offset_path = self.build_worker_path(worker_index, "clock");
        command
            .env("LD_PRELOAD", FAKETIME.find()?)
            .env_remove("FAKETIME")
            .env("FAKETIME_TIMESTAMP_FILE", offset_path)
            .env("FAKETIME_NO_CACHE", "1")
            .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        Ok(())
    }

    fn build_worker_path(&self, worker_index: usize, extension: &str) -> PathBuf {
        let file_name = format!("worker-{worker_index}.{extension}");
        self.directory.path().join(file_name)
    }
}
