//! Making a module with a kernel's own build system.
//!
//! Sources are copied into a directory of the module's own, where make rebuilds what changed. A
//! stamp there holds the digest of the last sources that built cleanly; while it matches, nothing
//! is run at all.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Result, bail};
use wappa_os::report;

use super::{Headers, is_admitted};
use crate::{Lab, Series, files, tool};

/// The files of one module, by name.
#[derive(Hash)]
pub struct Sources {
    /// Where the user finds the C files that the compiler's messages speak of.
    origin: PathBuf,
    files: BTreeMap<OsString, Vec<u8>>,
    dependencies: Vec<String>,
    /// Whether BPF programs call into the module. Describing it to them takes seconds.
    pub needs_btf: bool,
}

impl Sources {
    pub fn new(origin: PathBuf) -> Self {
        Self { origin, files: BTreeMap::new(), dependencies: Vec::new(), needs_btf: false }
    }

    pub fn from_dir(dir: &Path) -> Result<Self> {
        let mut sources = Self::new(dir.to_owned());
        for path in files::list(dir)?.iter().filter(|path| is_source(path)) {
            sources.add(path.file_name().unwrap_or_default(), files::read(path)?);
        }
        Ok(sources)
    }

    pub fn add(&mut self, name: impl Into<OsString>, contents: impl Into<Vec<u8>>) {
        self.files.insert(name.into(), contents.into());
    }

    pub fn has_files_of(&self, other: &Self) -> bool {
        self.files == other.files
    }

    /// Makes a change to `other` a reason to build again.
    pub fn depend_on(&mut self, other: &Self) {
        self.dependencies.push(files::digest(other));
    }
}

fn is_source(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let generated = name.starts_with('.') || name.ends_with(".mod.c");
    !generated && (name == "Kbuild" || [".c", ".h", ".S"].iter().any(|end| name.ends_with(end)))
}

/// The locked directory that holds one kernel's modules.
pub struct Kbuild<'a> {
    lab: &'a Lab,
    headers: Headers,
    release: String,
    dir: PathBuf,
    _lock: File,
}

impl<'a> Kbuild<'a> {
    pub fn open(lab: &'a Lab, headers: Headers) -> Result<Self> {
        let release = headers.release(lab)?;
        if !Series::of(&release).is_some_and(is_admitted) {
            report::say(format_args!(
                "Wappa's modules are untested on Linux {release}; load them only in a VM, \
                 until `wappa doctor --test-kernel` has passed"
            ));
        }
        let dir = lab.build_dir().join("modules").join(headers.id(&release)?);
        Ok(Self { lab, headers, release, _lock: files::lock(&dir)?, dir })
    }

    /// Makes `name.ko` in the subdirectory `id`, and returns its path.
    pub fn make(&self, id: &str, name: &str, sources: &Sources) -> Result<PathBuf> {
        let (dir, file_name) = (self.dir.join(id), format!("{name}.ko"));
        // The caller reads the module without the lock, so it gets a copy that changes atomically.
        let module = dir.join("out").join(&file_name);
        let (stamp, digest) = (dir.join("stamp"), files::digest(sources));
        if files::holds(&stamp, &digest) && module.exists() {
            return Ok(module);
        }

        report::say(format_args!("building {file_name} for {}", self.release));
        files::remove(&stamp)?;
        for (name, contents) in &sources.files {
            files::update(&dir.join(name), contents)?;
        }
        let is_gone = |path: &Path| !sources.files.keys().any(|name| path.ends_with(name));
        remove_where(&dir, |path| is_source(path) && is_gone(path))?;

        let (succeeded, messages) = self.run_make(id, sources)?;
        io::stderr().write_all(messages.as_bytes())?;
        if !succeeded {
            bail!("cannot build {file_name} for {}; fix the errors above", self.release);
        }
        if has_warning(&messages) {
            // Otherwise the next make would find nothing to do, and nothing to warn of.
            remove_where(&dir, |path| path.extension().is_some_and(|it| it == "o"))?;
            bail!("{file_name} for {} has warnings, which count as errors; fix them", self.release);
        }
        files::update(&module, files::read(&dir.join(file_name))?)?;
        files::update(&stamp, digest)?;
        Ok(module)
    }

    fn run_make(&self, id: &str, sources: &Sources) -> Result<(bool, String)> {
        let jobs = thread::available_parallelism().map_or(1, NonZero::get);
        let (mut make, modules) = self.headers.make(self.lab, &self.dir)?;
        let dir = modules.join(id).display().to_string();
        make.args(["--silent", &format!("--jobs={jobs}"), "modules", "KCFLAGS=-Werror"]);
        make.arg(format!("M={dir}"));
        make.args((!sources.needs_btf).then_some("CONFIG_DEBUG_INFO_BTF_MODULES="));
        let output = make.output().map_err(|error| tool::not_started(&make, error))?;
        let messages = String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
            .replace(&format!("{dir}/"), &sources.origin.join("").to_string_lossy());
        Ok((output.status.success(), messages))
    }
}

fn remove_where(dir: &Path, unwanted: impl Fn(&Path) -> bool) -> Result<()> {
    files::list(dir)?.iter().filter(|path| unwanted(path)).try_for_each(|path| files::remove(path))
}

/// objtool and modpost only warn, even of what will break in the kernel.
fn has_warning(messages: &str) -> bool {
    messages.to_ascii_lowercase().contains("warning:")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn objtool_and_modpost_warnings_count() {
        assert!(has_warning("memfs.o: warning: objtool: f() falls through to next function g()"));
        assert!(has_warning("WARNING: modpost: missing MODULE_DESCRIPTION() in memfs.o"));
        assert!(!has_warning(""));
    }

    #[test]
    fn what_kbuild_generates_is_no_source() {
        let names = ["Kbuild", "a.c", "a.h", "a.S", "a.o", "wappa.mod.c", ".#a.c", "stamp"];
        let sources: Vec<_> = names.into_iter().filter(|name| is_source(Path::new(name))).collect();
        assert_eq!(sources, names[..4]);
    }
}
