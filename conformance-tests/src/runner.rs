//! The test runner, which registers each case of each subject as a named test.

use std::{
    collections::HashMap,
    env,
    panic::resume_unwind,
    process::{ExitCode, Termination},
    sync::{Arc, LazyLock, OnceLock, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use libtest_mimic::{Arguments, Completion, Failed, Trial};
use tokio::{
    runtime::{Builder, Runtime},
    sync::Semaphore,
};

use crate::{
    case::Case,
    context::{Connector, Context, StoreAccess},
    skip::Skip,
    store::{Store, Topology},
    subject::{StoreSource, Subject},
    supervise::{Program, raise_open_file_limit},
    worker,
};

/// The default for `--test-threads`. It is independent of the CPU count, because cases are mostly
/// idle.
const DEFAULT_THREAD_COUNT: usize = 32;

/// Limits the concurrent tests that start dedicated servers, which can be several JVMs per test.
static DEDICATED_STORE_PERMITS: Semaphore = Semaphore::const_new(3);

/// The runtime for the tasks of stores, which outlive the case that started them.
static STORE_RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(build_runtime);

/// The `main` of a test target that has `harness = false`.
///
/// A test whose server is not installed is ignored with the reason, or fails if
/// `LEASEHOLD_REQUIRE_SERVERS=1` is set.
#[derive(Default)]
#[must_use = "a suite does nothing until it is run"]
pub struct Suite {
    trials: Vec<Trial>,
    /// The connector that a worker process uses, by subject name.
    connectors: HashMap<String, Connector>,
}

impl Suite {
    /// Creates a suite with no tests.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the cases that apply to `subject`, as `SUBJECT::TOPIC::CASE`.
    pub fn subject(mut self, subject: Subject) -> Self {
        let mut cases = subject.select_cases();
        let Subject { name, source, .. } = subject;
        // Cases with a dedicated store take longest, so they start first.
        cases.sort_by_key(|case| !case.needs_dedicated_store());
        // The shared store is dropped with the last trial that references it.
        let shared_store = Arc::new(OnceLock::new());
        let mut programs = Vec::new();
        if let StoreSource::Served(topology, connect) = &source {
            programs = topology.programs();
            self.connectors.insert(name.clone(), connect.clone());
        }
        self.trials.extend(cases.into_iter().map(|case| {
            let (subject, source, shared_store) =
                (name.clone(), source.clone(), shared_store.clone());
            let name = format!("{subject}::{}", case.name);
            let programs = [&*programs, &*case.programs].concat();
            build_trial(name, programs, move || {
                run_case(&subject, case, source, &shared_store)
            })
        }));
        self
    }

    /// Adds the cases of each of `subjects`, which may be an `Option`.
    pub fn subjects(self, subjects: impl IntoIterator<Item = Subject>) -> Self {
        subjects.into_iter().fold(self, Self::subject)
    }

    /// Adds a test that requires `programs` and starts its own servers.
    pub fn test<F>(
        mut self,
        name: &str,
        programs: &[Program],
        body: impl FnOnce() -> F + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Result<()>>,
    {
        let run_test = move || {
            let _permit = block_on(DEDICATED_STORE_PERMITS.acquire())??;
            run_isolated(Case::DEFAULT_TIMEOUT, body)
        };
        (self.trials).push(build_trial(name.to_owned(), programs.to_vec(), run_test));
        self
    }

    /// Runs the tests that the command line selects.
    ///
    /// Some cases run the test binary as a worker process, so `main` must register the same
    /// subjects in every run and must not write to stdout before this call.
    pub fn run(self) -> ExitCode {
        if let Ok(subject_name) = env::var(worker::SUBJECT_ENV_VAR) {
            return self.run_worker(&subject_name).report();
        }
        if let Err(error) = raise_open_file_limit() {
            eprintln!("warning: {error:#}");
        }
        let mut arguments = Arguments::from_args();
        arguments.test_threads.get_or_insert(DEFAULT_THREAD_COUNT);
        libtest_mimic::run(&arguments, self.trials).exit_code()
    }

    fn run_worker(&self, subject_name: &str) -> Result<()> {
        let connect = self.connectors.get(subject_name);
        block_on(worker::run_command_loop(connect.ok_or_else(|| {
            anyhow!("the suite has no subject named {subject_name:?}")
        })?))?
    }
}

fn build_trial(
    name: String,
    programs: Vec<Program>,
    run_test: impl FnOnce() -> Result<()> + Send + 'static,
) -> Trial {
    Trial::ignorable_test(name, move || {
        if let Some(missing_program) = programs.iter().find_map(|program| program.find().err()) {
            return match env::var("LEASEHOLD_REQUIRE_SERVERS").as_deref() {
                Err(_) | Ok("" | "0") => Ok(Completion::ignored_with(missing_program)),
                Ok(_) => Err(missing_program.into()),
            };
        }
        match run_test() {
            Ok(()) => Ok(Completion::Completed),
            Err(error) if error.is::<Skip>() => Ok(Completion::ignored_with(error)),
            Err(error) => Err(Failed::from(format!("{error:#}"))),
        }
    })
}

fn run_case(
    subject_name: &str,
    case: Case,
    source: StoreSource,
    shared_store: &OnceLock<Result<Arc<dyn Store>>>,
) -> Result<()> {
    let permit = case
        .needs_dedicated_store()
        .then(|| block_on(DEDICATED_STORE_PERMITS.acquire()));
    let _permit = permit.transpose()?.transpose()?;
    let subject_name = subject_name.to_owned();
    let create_access: Box<dyn FnOnce() -> StoreAccess + Send> = match source {
        // The store is created inside the case's runtime, because it may spawn tasks.
        StoreSource::InProcess(create_factory) => {
            Box::new(move || StoreAccess::InProcess(create_factory()))
        }
        StoreSource::Served(topology, connect) => {
            let store = if case.needs_dedicated_store() || !topology.is_shared() {
                start_store(&*topology)?
            } else {
                let start_result = shared_store.get_or_init(|| start_store(&*topology));
                start_result
                    .as_ref()
                    .map_err(|error| anyhow!("{error:#}"))?
                    .clone()
            };
            Box::new(|| StoreAccess::Served(store, connect))
        }
    };
    run_isolated(case.timeout, move || {
        (case.body)(Context::new(&subject_name, create_access()))
    })
}

fn start_store(topology: &dyn Topology) -> Result<Arc<dyn Store>> {
    let start_future =
        async { tokio::time::timeout(Case::DEFAULT_TIMEOUT, topology.start()).await };
    match block_on(start_future)? {
        Ok(start_result) => Ok(start_result?.into()),
        Err(_) => bail!("the store did not start within {:?}", Case::DEFAULT_TIMEOUT),
    }
}

/// Runs `body` on a dedicated thread and runtime, so that its tasks cannot outlive the test or
/// delay another test, and so that `timeout` also applies to a test that blocks its thread.
fn run_isolated<F>(timeout: Duration, body: impl FnOnce() -> F + Send + 'static) -> Result<()>
where
    F: Future<Output = Result<()>>,
{
    let build_timeout_error = move || anyhow!("the test timed out after {timeout:?}");
    let (exit_sender, exit_receiver) = mpsc::channel::<()>();
    let thread = thread::spawn(move || {
        let _exit_sender = exit_sender;
        let timed_body = async { tokio::time::timeout(timeout, body()).await };
        build_runtime()?
            .block_on(timed_body)
            .map_err(|_| build_timeout_error())?
    });
    match exit_receiver.recv_timeout(timeout + Duration::from_secs(10)) {
        Err(mpsc::RecvTimeoutError::Timeout) => Err(build_timeout_error()),
        _ => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> Result<T> {
    match &*STORE_RUNTIME {
        Ok(runtime) => Ok(runtime.block_on(future)),
        Err(error) => bail!("cannot start a runtime: {error}"),
    }
}

fn build_runtime() -> std::io::Result<Runtime> {
    (Builder::new_multi_thread().worker_threads(2).enable_all()).build()
}
