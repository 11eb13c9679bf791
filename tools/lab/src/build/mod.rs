//! The builder: from a file system's crate to a kernel module or a server program.
//!
//! `hosted` finds the Wappa that a crate depends on, `wrapper` generates the crate that joins it to
//! a host from there, `rust_object` compiles that for the kernel, `checks` refuses what the kernel
//! cannot contain, and `module` and `kbuild` make the modules. `policy` does the same for
//! schedulers, whose loops and recursion `budget` bounds. All crates share the lab's target directory:
//!
//! ```text
//! lab/crates/ID-KIND/                 the generated crates
//! lab/cargo/                          their target directory for the kernel; core is built once
//! lab/cargo-lockdep/                  the same for kernels with lockdep
//! lab/cross/                          that for programs of another architecture
//! lab/modules/RELEASE/wappa/, ID/     one Kbuild directory for each module
//! release/ID-KIND                     the programs
//! ```
//!
//! ID is the package's name and a digest of its path, so two versions can be built side by side.

mod budget;
mod call_graph;
pub(crate) mod cargo;
mod checks;
mod cross;
mod dkms;
mod headers;
mod hosted;
mod kbuild;
mod module;
mod policy;
mod rust_object;
mod rust_src;
mod versions;
mod wrapper;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use wappa_os::report;

pub use self::dkms::{admission_file, is_admitted, packaged_module};
pub use self::headers::Headers;
use self::hosted::HostedCrate;
use self::kbuild::Sources;
use self::module::KernelHost;
use self::rust_object::Flavor;
use self::wrapper::{Host, Program};
use crate::{Kind, Lab};

const HOST_SOURCES: &str = "hosts/kernel/module";

const fn file_system_host(package: &'static str, dir: &'static str) -> Host {
    Host { package, dir, declaration: "FILE_SYSTEM", has_budget: false }
}

const KERNEL: KernelHost = KernelHost {
    module: "wappa",
    rust: file_system_host("wappa-kernel", "hosts/kernel"),
    sources: |top| Sources::from_dir(&top.join(HOST_SOURCES)),
};

const SERVER_HOST: Host = file_system_host("wappa-server", "hosts/server");
const SERVER: Program = Program {
    kind: "server",
    host: SERVER_HOST,
    main: "wappa_server::main(declaration)",
    opt_level: 3,
};
pub(crate) const DEBUG_SERVER: Program = Program { kind: "debug-server", opt_level: 0, ..SERVER };
/// Prints what the declaration says. With the server's host, it needs nothing more compiled.
pub(crate) const FACTS: Program = Program {
    kind: "description",
    main: r#"let (it, directories) = (declaration, declaration.max_directories());
        print!("{} {} {} {}", it.needs_device(), directories, it.is_read_only(), it.name());
        0.into()"#,
    ..SERVER
};
const CRASHTEST: Program = Program {
    kind: "crash-explorer",
    host: file_system_host("wappa-testkit", "tools/testkit"),
    main: "wappa_testkit::crash::main(declaration)",
    opt_level: 3,
};

fn kernel_host(kind: Kind) -> KernelHost {
    match kind {
        Kind::Fs => KERNEL,
        Kind::Sched => policy::KERNEL,
    }
}

impl Lab {
    /// Builds the file system whose crate is in `crate_dir`. Returns the paths of the `wappa.ko`
    /// that it needs, and of its module.
    ///
    /// The crate must export `pub static FILE_SYSTEM: wappa::Declaration`. The build fails on
    /// `unsafe`, on too deep a stack, and on a static that could point into a mount's memory.
    pub fn file_system_modules(
        &self,
        crate_dir: &Path,
        headers: impl Into<Headers>,
    ) -> Result<[PathBuf; 2]> {
        KERNEL.make(self, &HostedCrate::at(crate_dir)?, headers.into())
    }

    /// Builds the server program of the file system in `crate_dir`, and returns its path.
    pub fn server_program(&self, crate_dir: &Path) -> Result<PathBuf> {
        self.program(crate_dir, &SERVER)
    }

    /// Builds the crash explorer for the file system in `crate_dir`, and returns its path.
    pub fn crashtest_program(&self, crate_dir: &Path) -> Result<PathBuf> {
        self.program(crate_dir, &CRASHTEST)
    }

    /// The path of `file`, a program or library that Wappa's `package` makes. It is the one beside
    /// this program, or else one that is built on first use.
    pub fn helper(package: &str, file: &str) -> Result<PathBuf> {
        let program = env::current_exe().context("cannot find this program; is /proc mounted?")?;
        let beside = program.with_file_name(file);
        if beside.exists() {
            return Ok(beside);
        }
        let built = Lab::new().and_then(|lab| lab.build_helper(package, file));
        built.with_context(|| format!("cannot build {file}"))
    }

    /// Runs clippy, with warnings denied, on a crate and its host as they are compiled for the kernel.
    pub fn clippy(&self, kind: Kind, crate_dir: &Path) -> Result<()> {
        rust_object::clippy(self, &HostedCrate::at(crate_dir)?, &kernel_host(kind).rust)
    }

    /// Compiles a crate for the kernel and checks the result. This needs no kernel headers.
    pub(crate) fn check(&self, kind: Kind, crate_dir: &Path) -> Result<()> {
        let (hosted, host) = (HostedCrate::at(crate_dir)?, kernel_host(kind).rust);
        rust_object::build(self, &hosted, &host, Flavor::Any).map(drop)
    }

    pub(crate) fn program(&self, crate_dir: &Path, program: &Program) -> Result<PathBuf> {
        let hosted = HostedCrate::at(crate_dir)?;
        let wrapper = hosted.program_wrapper(self, program)?;
        let is_native = self.arch.is_native();
        let target_dir = if is_native { self.target.clone() } else { self.cross_dir() };
        let mut cargo = wrapper.cargo("build", &target_dir);
        let target = if is_native { target_dir } else { self.cross_compile(&mut cargo)? };
        let path = target.join("release").join(&wrapper.name);
        if !path.exists() {
            let is_first = !target.join("release").exists();
            let wait = if is_first { ", and Wappa with it; that takes minutes, once" } else { "" };
            report::say(format_args!("compiling the {} of {}{wait}", program.kind, hosted.name));
        }
        cargo::compile(&mut cargo).with_context(|| format!("cannot build {}", hosted.name))?;
        Ok(path)
    }

    fn build_helper(&self, package: &str, file: &str) -> Result<PathBuf> {
        let path = self.target.join("release").join(file);
        if !path.exists() {
            report::say(format_args!("compiling {file}; this happens once"));
        } else if self.is_installed {
            return Ok(path);
        }
        let mut cargo = cargo::command(&self.source);
        cargo.args(["build", "--release", "--locked", "--package", package]);
        cargo.arg("--target-dir").arg(&self.target).env_remove("CARGO_BUILD_TARGET");
        cargo::compile(&mut cargo).map(|()| path)
    }

    fn build_dir(&self) -> PathBuf {
        self.target.join("lab")
    }
}
