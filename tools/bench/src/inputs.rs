//! What is prepared once for all the trials of a run.

use std::path::{self, PathBuf};
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use wappa_lab::Lab;
use wappa_os::report;

use crate::options::{Host, Plan};
use crate::store::Store;
use crate::subject::Source;
use crate::workloads::{self, Sources};

/// Each part is there if the plan needs it.
#[derive(Default)]
pub struct Inputs<'a> {
    sources: Option<&'a Sources>,
    store: Option<Store>,
    /// The server program of the subject that is an example. A run has at most one such subject.
    pub server: Option<PathBuf>,
}

impl<'a> Inputs<'a> {
    pub fn of(sources: Option<&'a Sources>) -> Self {
        Self { sources, ..Self::default() }
    }

    pub fn prepare(
        plan: &Plan,
        sources: Option<&'a Sources>,
        interrupted: &AtomicBool,
    ) -> Result<Self> {
        let example = plan.example().filter(|_| plan.options.host != Host::Kernel);
        let server = match (&plan.options.server, example) {
            (Some(given), _) => Some(path::absolute(given)?),
            (None, Some(example)) => {
                report::say(format_args!("building {example}"));
                let lab = Lab::new()?;
                Some(lab.server_program(&lab.source_dir().join(example))?)
            }
            (None, None) => None,
        };
        let store = (plan.source() == Source::Bucket).then(Store::start).transpose()?;
        store.iter().try_for_each(|store| workloads::fill_bucket(store, plan, interrupted))?;
        Ok(Self { sources, store, server })
    }

    pub fn sources(&self) -> Result<&'a Sources> {
        self.sources.context("the script has not asked for a source tree")
    }

    pub fn store(&self) -> Result<&Store> {
        self.store.as_ref().context("the script has not asked for a bucket")
    }
}
