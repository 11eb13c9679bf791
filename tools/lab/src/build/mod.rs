//! The builder: from a file system's crate to a kernel module or a server program.
//!
//! `wrapper` generates the crate that joins a file system to a host, `rust_object` compiles it for
//! the kernel, `checks` refuses what the kernel cannot contain, and `kbuild` makes modules in the
//! guest's Debian tree. `policy` does the same for schedulers. Under Cargo's target directory:
//!
//! ```text
//! lab/crates/ID-KIND/                 the generated crates
//! lab/cargo/                          their target directory for the kernel; core is built once
//! lab/modules/RELEASE/wappa/, ID/     one Kbuild directory for each module
//! ```
//!
//! ID is the package's name and a digest of its path, so two versions can be built side by side.

mod checks;
mod dkms;
mod kbuild;
mod policy;
mod rust_object;
mod rust_src;
mod wrapper;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

pub use self::checks::MAX_FRAME_BYTES;
pub use self::dkms::packaged_module;
use self::kbuild::{Kbuild, Sources};
use self::wrapper::{Host, HostedCrate};
use crate::{Kernel, Lab, files, tool};

const HOST_MODULE: &str = "wappa";
const HOST_SOURCES: &str = "hosts/kernel/module";
const STUB_SOURCE: &str = "hosts/kernel/stub/stub.c";

const fn file_system_host(package: &'static str, dir: &'static str) -> Host {
    Host { package, dir, declaration: "FILE_SYSTEM" }
}

const KERNEL: Host = file_system_host("wappa-kernel", "hosts/kernel");
const SERVER: Host = file_system_host("wappa-server", "hosts/server");
const TESTKIT: Host = file_system_host("wappa-testkit", "tools/testkit");

impl Lab {
    /// Builds `wappa.ko`, which every file system's module needs, and returns its path.
    pub fn host_module(&self, kernel: Kernel) -> Result<PathBuf> {
        let kbuild = Kbuild::open(self, kernel)?;
        kbuild.make(HOST_MODULE, HOST_MODULE, &self.host_sources()?)
    }

    /// Builds the module of the file system whose crate is in `crate_dir`, and returns its path.
    ///
    /// The crate must export `pub static FILE_SYSTEM: wappa::Declaration`. The build fails on a
    /// stack frame over [`MAX_FRAME_BYTES`] and on a writable static outside Wappa's services.
    pub fn file_system_module(&self, crate_dir: &Path, kernel: Kernel) -> Result<PathBuf> {
        let file_system = HostedCrate::at(crate_dir)?;
        let object = rust_object::build(self, &file_system, &KERNEL)?;

        let kbuild = Kbuild::open(self, kernel)?;
        let host = self.host_sources()?;
        kbuild.make(HOST_MODULE, HOST_MODULE, &host)?;

        let name = &file_system.name;
        let stub = self.source.join(STUB_SOURCE);
        let mut sources = Sources::new(stub.with_file_name(""));
        sources.add("stub.c", files::read(&stub)?);
        sources.add("rust.bin", object);
        sources.add("Kbuild", stub_kbuild(name, HOST_MODULE));
        sources.depend_on(&host);
        kbuild.make(&file_system.id, name, &sources)
    }

    /// Builds the server program of the file system in `crate_dir`, and returns its path.
    pub fn server_program(&self, crate_dir: &Path) -> Result<PathBuf> {
        self.program(crate_dir, &SERVER, "wappa_server::main")
    }

    /// Builds the crash explorer for the file system in `crate_dir`, and returns its path.
    pub fn crashtest_program(&self, crate_dir: &Path) -> Result<PathBuf> {
        self.program(crate_dir, &TESTKIT, "wappa_testkit::crash::main")
    }

    /// Builds one of Wappa's own programs, whose package has its name, and returns its path.
    pub fn workspace_program(&self, name: &str) -> Result<PathBuf> {
        let mut cargo = wrapper::cargo();
        cargo.args([
            "build",
            "--release",
            "--locked",
            "--quiet",
            "--package",
            name,
            "--target-dir",
        ]);
        ensure!(
            tool::succeeds(cargo.arg(&self.target).current_dir(&self.source))?,
            "cannot build {name}; scripts/install-deps.sh installs what it needs"
        );
        Ok(self.target.join("release").join(name))
    }

    fn program(&self, crate_dir: &Path, host: &Host, main: &str) -> Result<PathBuf> {
        let hosted = HostedCrate::at(crate_dir)?;
        let wrapper = hosted.program_wrapper(self, host, main)?;
        // The workspace's own target directory has most of the dependencies already.
        let mut cargo = wrapper.cargo("build", &self.target);
        ensure!(tool::succeeds(&mut cargo)?, "cannot build {}; fix the errors above", hosted.name);
        Ok(self.target.join("release").join(&wrapper.name))
    }

    /// Runs clippy, with warnings denied, on a file system and the kernel host as the kernel gets
    /// them.
    pub fn kernel_clippy(&self, crate_dir: &Path) -> Result<()> {
        rust_object::clippy(self, &HostedCrate::at(crate_dir)?, &KERNEL)
    }

    fn build_dir(&self) -> PathBuf {
        self.target.join("lab")
    }

    fn host_sources(&self) -> Result<Sources> {
        Sources::from_dir(&self.source.join(HOST_SOURCES))
    }
}

/// Kbuild wants a `.cmd` file beside each object, so the Rust object arrives by a rule.
fn stub_kbuild(name: &str, host: &str) -> String {
    format!(
        "obj-m := {name}.o\n\
         {name}-y := stub.o rust.o\n\
         ccflags-y := -I$(obj)/../{host}\n\
         KBUILD_EXTRA_SYMBOLS := /mnt/{host}/Module.symvers\n\
         targets += rust.o\n\
         $(obj)/rust.o: $(obj)/rust.bin FORCE\n\
         \t$(call if_changed,copy)\n"
    )
}
