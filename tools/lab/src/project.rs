//! An author's crate, and its results under `target/wappa`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::build::{self, cargo};
use crate::{Headers, Kernel, Lab, files, manifest, tool};

/// What a project makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    /// A file system.
    Fs,
    /// A CPU scheduling policy.
    Sched,
}

impl Kind {
    /// Whether that kernel of the guest can run it.
    pub fn runs_on(self, kernel: Kernel) -> bool {
        self == Self::Fs || kernel.has_sched_ext()
    }

    /// The oldest that can.
    pub fn usual_kernel(self) -> Kernel {
        Kernel::ALL.into_iter().find(|&kernel| self.runs_on(kernel)).unwrap_or_default()
    }
}

/// A crate that exports a file system or a scheduling policy.
#[derive(Clone, Debug)]
pub struct Project {
    /// The directory with its `Cargo.toml`.
    pub dir: PathBuf,
    /// The name of the package, and so of the results.
    pub name: String,
    /// What it makes.
    pub kind: Kind,
    /// Whether it is a file system that lacks `#![no_std]`, and so runs only in a server.
    pub needs_std: bool,
}

/// What a file system's declaration says.
#[derive(Clone, Debug)]
pub struct Facts {
    /// The type that `mount -t` takes.
    pub name: String,
    /// Whether it lives on a block device.
    pub needs_device: bool,
    /// How many directories its source may name.
    pub max_directories: usize,
    /// Whether it implements no changing call.
    pub is_read_only: bool,
}

impl Project {
    /// The project that the directory `within` belongs to, if any. It asks no Cargo, which a guest
    /// lacks.
    pub fn find(within: &Path) -> Result<Option<Self>> {
        let within = within.canonicalize().context("cannot find the project's directory")?;
        let Some(dir) = within.ancestors().find(|dir| dir.join("Cargo.toml").is_file()) else {
            return Ok(None);
        };
        let manifest = manifest::read(&dir.join("Cargo.toml"))?;
        let text = |section: &str, key: &str| manifest.get(section)?.get(key)?.as_str();
        let root = dir.join(text("lib", "path").unwrap_or("src/lib.rs"));
        let code = code_of(&fs::read_to_string(root).unwrap_or_default());
        let Some((name, kind)) = text("package", "name").zip(kind_of(&code)) else {
            return Ok(None);
        };
        let needs_std = kind == Kind::Fs && !code.lines().any(says_no_std);
        Ok(Some(Self { dir: dir.to_owned(), name: name.to_owned(), kind, needs_std }))
    }

    /// Likewise, where there has to be one.
    pub fn around(within: &Path) -> Result<Self> {
        Self::find(within)?.with_context(|| {
            format!(
                "{} is in no crate that exports FILE_SYSTEM or SCHEDULER; go to one, or make one \
                 with `wappa new`",
                path::absolute(within).as_deref().unwrap_or(within).display()
            )
        })
    }

    /// Compiles it for the kernel and applies the builder's rules, which takes no guest.
    pub fn check(&self, lab: &Lab) -> Result<()> {
        self.refuse_std().and_then(|()| lab.check(self.kind, &self.dir))
    }

    fn refuse_std(&self) -> Result<()> {
        let name = &self.name;
        ensure!(
            !self.needs_std,
            "{name} lacks #![no_std], and the kernel has no `std`; add that, or use --host fuse"
        );
        Ok(())
    }

    /// Builds the host's module and its own into `target/wappa/RELEASE`, and returns their paths.
    pub fn build_modules(&self, lab: &Lab, headers: &Headers) -> Result<[PathBuf; 2]> {
        self.refuse_std()?;
        let built = match self.kind {
            Kind::Fs => lab.file_system_modules(&self.dir, headers.clone()),
            Kind::Sched => lab.policy_modules(&self.dir, headers.clone()),
        }?;
        let dir = self.results().join(headers.release(lab)?);
        let kept = built.each_ref().map(|path| dir.join(path.file_name().unwrap_or_default()));
        for (from, to) in built.iter().zip(&kept) {
            files::update(to, files::read(from)?)?;
        }
        Ok(kept)
    }

    /// Builds a file system's server program into `target/wappa`, and returns its path. For a
    /// debugger, the project's own crate is not optimized.
    pub fn build_server(&self, lab: &Lab, for_debugger: bool) -> Result<PathBuf> {
        let built = if for_debugger {
            lab.program(&self.dir, &build::DEBUG_SERVER)
        } else {
            lab.server_program(&self.dir)
        }?;
        let kept = self.results().join(&self.name);
        files::update(&kept, files::read(&built)?)?;
        fs::set_permissions(&kept, Permissions::from_mode(0o755))
            .with_context(|| format!("cannot make {} executable", kept.display()))?;
        Ok(kept)
    }

    /// The server program that the last build left.
    pub fn last_server(&self) -> Result<PathBuf> {
        let path = self.results().join(&self.name);
        ensure!(path.exists(), "there is no {}; run `wappa build` first", path.display());
        Ok(path)
    }

    /// The module that the last build left for the kernel with this release.
    pub fn last_module(&self, release: &str) -> Result<PathBuf> {
        let path = self.results().join(release).join(format!("{}.ko", self.name));
        ensure!(
            path.exists(),
            "there is no {}; run `wappa build` first, with `--headers /lib/modules/{release}/build` \
             unless this is the guest",
            path.display()
        );
        Ok(path)
    }

    /// Asks a file system's declaration.
    pub fn facts(&self, lab: &Lab) -> Result<Facts> {
        let line = tool::output(&mut Command::new(lab.program(&self.dir, &build::FACTS)?))?;
        let [needs_device, max_directories, is_read_only, name] =
            line.splitn(4, ' ').collect::<Vec<_>>()[..]
        else {
            bail!("the declaration has no name");
        };
        Ok(Facts {
            name: name.to_owned(),
            needs_device: needs_device.parse()?,
            max_directories: max_directories.parse()?,
            is_read_only: is_read_only.parse()?,
        })
    }

    /// Runs `cargo test`, and returns whether all passed. All projects share one build of the test kit.
    pub fn passes_own_tests(&self, lab: &Lab) -> Result<bool> {
        let tests = || {
            let mut cargo = cargo::command(&self.dir);
            cargo.arg("test").arg("--target-dir").arg(&lab.target);
            cargo
        };
        cargo::compile(tests().arg("--no-run"))?;
        let mut cargo = tests();
        let status = cargo.arg("--quiet").status();
        Ok(status.map_err(|error| tool::not_started(&cargo, error))?.success())
    }

    fn results(&self) -> PathBuf {
        self.dir.join("target/wappa")
    }
}

/// A source file without its comments.
fn code_of(source: &str) -> String {
    source.lines().filter_map(|line| line.split("//").next()).collect::<Vec<_>>().join("\n")
}

/// Whether a line is `#![no_std]`, perhaps under a condition.
fn says_no_std(line: &str) -> bool {
    line.split_once("#![").is_some_and(|(_, attribute)| attribute.contains("no_std"))
}

/// What a library exports, by the first public item in its root that has one of the two names.
fn kind_of(code: &str) -> Option<Kind> {
    let items = ["pub static ", "pub use "].into_iter().flat_map(|it| code.split(it).skip(1));
    let heads = items.filter_map(|item| item.split(['=', ';']).next());
    let mut words = heads.flat_map(|head| head.split(|c: char| !c.is_alphanumeric() && c != '_'));
    words.find_map(|word| match word {
        "FILE_SYSTEM" => Some(Kind::Fs),
        "SCHEDULER" => Some(Kind::Sched),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_export_makes_a_project() {
        assert_eq!(kind_of("pub static FILE_SYSTEM: Declaration = x;"), Some(Kind::Fs));
        assert_eq!(kind_of("pub use a::{\n    B,\n    SCHEDULER,\n};"), Some(Kind::Sched));
        for other in [
            "//! pub static SCHEDULER: Declaration",
            "pub static ALL: [D; 1] = [wappafs::FILE_SYSTEM];",
            "pub static MY_SCHEDULER: u8 = 1;",
        ] {
            assert_eq!(kind_of(&code_of(other)), None, "{other}");
        }
    }
}
