//! Selects the trials that the command line requests and the installed programs allow.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use leasehold_conformance::supervise::FAKETIME;

use crate::{
    fault::{FAULTS, Fault},
    options::Options,
    subject::Subject,
};

/// The parameters of one trial.
#[derive(Clone)]
pub(crate) struct TrialSpec {
    pub(crate) subject: Arc<Subject>,
    pub(crate) fault: Fault,
    pub(crate) seed: u64,
}

pub(crate) struct Matrix {
    pub(crate) subjects: Vec<Arc<Subject>>,
    pub(crate) seeds: Vec<u64>,
    pub(crate) trials: Vec<TrialSpec>,
    /// One message for each skipped backend or fault, which names the package to install.
    pub(crate) skip_reasons: Vec<String>,
}

impl Matrix {
    /// A missing program is an error if `options` names the backend or fault that requires it.
    /// Otherwise that backend or fault is skipped.
    pub(crate) fn from_options(options: &Options, all_subjects: &[Arc<Subject>]) -> Result<Self> {
        options.timing.validate_grant_timeout()?;
        let named_subjects = options.select_subjects(all_subjects)?;
        let named_faults = options.select_faults()?;
        let seeds = options.parse_seeds()?;
        let mut skip_reasons = Vec::new();
        let mut can_run = |name: &str, is_named: bool, lookup_error: Option<anyhow::Error>| {
            match lookup_error {
                Some(error) if is_named => bail!("cannot run {name}: {error}"),
                Some(error) => skip_reasons.push(format!("{name}: {error}")),
                None => return Ok(true),
            }
            Ok(false)
        };

        let mut subjects = Vec::new();
        for subject in named_subjects.as_deref().unwrap_or(all_subjects) {
            let Subject { name, topology, .. } = &**subject;
            ensure!(
                topology.is_throwaway(),
                "backend {name} uses an external store; faults are injected only into temporary servers"
            );
            let name_count = all_subjects
                .iter()
                .filter(|other| other.name == *name)
                .count();
            ensure!(name_count == 1, "{name_count} backends are named {name}");
            let programs = topology.programs();
            let lookup_error = programs.iter().find_map(|program| program.find().err());
            if can_run(name, named_subjects.is_some(), lookup_error)? {
                subjects.push(subject.clone());
            }
        }
        let all_faults = FAULTS.map(|descriptor| descriptor.fault);
        let mut faults = Vec::new();
        for &fault in named_faults.as_deref().unwrap_or(&all_faults) {
            let lookup_error = FAKETIME.find().err().filter(|_| fault == Fault::ClockSkew);
            if can_run(fault.name(), named_faults.is_some(), lookup_error)? {
                faults.push(fault);
            }
        }

        // Backends are interleaved, so that the resource-intensive servers do not all start at
        // once.
        let mut trials = Vec::new();
        for &seed in &seeds {
            for &fault in &faults {
                let applicable_subjects = subjects.iter().filter(|subject| match fault {
                    Fault::Server(fault) => subject.topology.faults().contains(&fault),
                    _ => true,
                });
                trials.extend(applicable_subjects.cloned().map(|subject| TrialSpec {
                    subject,
                    fault,
                    seed,
                }));
            }
        }
        Ok(Self {
            subjects,
            seeds,
            trials,
            skip_reasons,
        })
    }
}
