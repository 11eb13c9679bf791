//! What `--fs` can name: a built-in file system, a server program or a crate.

use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use wappa::{Declaration, Layered};
use wappa_lab::Lab;
use wappa_provenance::Provenance;
use wappa_server::Job;
use wappa_shadow::CorrectingShadow;

use crate::project;

/// A file system that is part of this program.
pub struct BuiltIn {
    pub declaration: &'static Declaration,
    /// Its crate, from the top of the source tree.
    pub crate_dir: &'static str,
}

static WAPPAFS: Declaration = wappafs::FILE_SYSTEM.with_shadow::<CorrectingShadow>();
static WAPPAFS_PROV: Declaration =
    wappafs_prov::FILE_SYSTEM.with_shadow::<Layered<Provenance<CorrectingShadow>>>();

pub static BUILT_IN: &[BuiltIn] = &[
    BuiltIn { declaration: &WAPPAFS, crate_dir: "fs/wappafs" },
    BuiltIn { declaration: &WAPPAFS_PROV, crate_dir: "provenance/wappafs-prov" },
    BuiltIn { declaration: &dirfs::FILE_SYSTEM, crate_dir: "fs/dirfs" },
    BuiltIn { declaration: &dirfs_prov::FILE_SYSTEM, crate_dir: "provenance/dirfs-prov" },
    BuiltIn { declaration: &memfs::FILE_SYSTEM, crate_dir: "examples/memfs" },
];

/// The crates of all the built-in file systems.
pub fn crate_dirs(lab: &Lab) -> Vec<PathBuf> {
    BUILT_IN.iter().map(|it| lab.source_dir().join(it.crate_dir)).collect()
}

#[derive(clap::Args)]
pub struct Choice {
    /// The file system: wappafs, wappafs-prov, dirfs, dirfs-prov, memfs, or the path of a server program or of a crate.
    #[arg(long, value_name = "NAME|PATH", default_value = "wappafs")]
    pub fs: PathBuf,
}

impl Choice {
    pub fn built_in(&self) -> Option<&'static Declaration> {
        let mut declarations = BUILT_IN.iter().map(|built_in| built_in.declaration);
        declarations.find(|declaration| self.fs == Path::new(declaration.name()))
    }

    /// Does `job` here, or becomes the program that can.
    pub fn run(&self, job: &Job) -> ExitCode {
        if let Some(declaration) = self.built_in() {
            return job.run(declaration);
        }
        job.fail(&match self.program() {
            Ok(program) => {
                let error = Command::new(&program).args(job.to_arguments()).exec();
                anyhow::Error::new(error).context(format!("cannot run {}", program.display()))
            }
            Err(error) => error,
        })
    }

    /// The server program, for a file system that is not built in.
    pub fn program(&self) -> Result<PathBuf> {
        let shown = self.fs.display();
        let names: Vec<_> = BUILT_IN.iter().map(|built_in| built_in.declaration.name()).collect();
        ensure!(
            self.fs.exists(),
            "there is no file system {shown}; name {}, or the path of a server program or a crate",
            names.join(", ")
        );
        ensure!(
            !self.is_module(),
            "{shown} is a kernel module, which only `wappa mount --host kernel` can use"
        );
        if self.fs.is_dir() {
            return project::server(&self.fs);
        }
        path::absolute(&self.fs).with_context(|| format!("cannot find {shown}"))
    }

    /// The same, with a project's module in place of its directory.
    pub fn for_kernel(&self) -> Result<Choice> {
        project::module_or_name(&self.fs).map(|fs| Choice { fs })
    }

    /// The name of the kernel module, or of its file.
    pub fn module_name(&self) -> Result<&str> {
        let name = if self.is_module() { self.fs.file_stem() } else { Some(self.fs.as_os_str()) };
        let name = name.and_then(|name| name.to_str()).filter(|name| !name.contains('/'));
        let shown = self.fs.display();
        name.with_context(|| {
            format!(
                "{shown} is not a module; `wappa vm --fs CRATE` builds and installs one by name"
            )
        })
    }

    pub fn is_module(&self) -> bool {
        self.fs.extension().is_some_and(|extension| extension == "ko")
    }
}
