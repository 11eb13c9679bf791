//! The declaration by which hosts and tools find a policy, and the setup that it is started with.

use alloc::{boxed::Box, format, string::String};
use core::fmt;

use serde::{Deserialize, Serialize};

use crate::host::driver::{self, Policy};
use crate::{Scheduler, Topology};

/// Why a policy cannot start or be upgraded, in one line for the user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure(String);

impl Failure {
    /// A failure with this explanation.
    pub fn new(why: impl Into<String>) -> Failure {
        Failure(why.into())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl core::error::Error for Failure {}

/// What a policy is started with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Setup {
    /// The machine.
    pub topology: Topology,
    options: String,
}

impl Setup {
    /// `options` are as the user gives them: `NAME=NUMBER`, with commas between.
    pub fn new(topology: Topology, options: &str) -> Setup {
        Setup { topology, options: options.into() }
    }

    /// The value of one of the [declared](Declaration::with_options) options, if it was given.
    pub fn option(&self, name: &str) -> Result<Option<u64>, Failure> {
        let parse = |(_, value): (_, &str)| {
            let complaint = |_| Failure(format!("{name} takes a whole number, not {value:?}"));
            value.parse().map_err(complaint)
        };
        self.options().rfind(|(given, _)| *given == name).map(parse).transpose()
    }

    fn options(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> {
        let options = self.options.split(',').filter(|option| !option.is_empty());
        options.map(|option| option.split_once('=').unwrap_or((option, "")))
    }
}

type Init = fn(&Setup) -> Result<Box<dyn Policy>, Failure>;

/// Describes a policy to hosts and tools. A crate exports one as `pub static SCHEDULER`.
#[derive(Clone, Copy)]
pub struct Declaration {
    name: &'static str,
    version: &'static str,
    options: &'static [&'static str],
    init: Init,
    pub(crate) call: driver::DirectCall,
}

impl Declaration {
    /// Declares `S`.
    pub const fn new<S: Scheduler>(version: &'static str) -> Declaration {
        Declaration {
            name: S::NAME,
            version,
            options: &[],
            init: driver::init::<S>,
            call: driver::call::<S>,
        }
    }

    /// Lists the policy's options. Others are refused.
    pub const fn with_options(self, options: &'static [&'static str]) -> Declaration {
        Declaration { options, ..self }
    }

    /// [`Scheduler::NAME`].
    pub const fn name(&self) -> &'static str {
        self.name
    }

    /// The version of the code.
    pub const fn version(&self) -> &'static str {
        self.version
    }

    pub(crate) fn init(&self, setup: &Setup) -> Result<Box<dyn Policy>, Failure> {
        match setup.options().find(|(name, _)| !self.options.contains(name)) {
            None => (self.init)(setup),
            Some((unknown, _)) => Err(Failure(match self.options {
                [] => format!("{} takes no options, but got {unknown:?}", self.name),
                known => format!("{} has no option {unknown:?}, only {known:?}", self.name),
            })),
        }
    }
}
