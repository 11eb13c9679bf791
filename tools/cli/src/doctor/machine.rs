//! Facts about this machine that can be read without changing anything.

use std::path::Path;
use std::{env, fs};

use rustix::fs::Access;
use rustix::thread::{CapabilitySet, capabilities};
use wappa_os::installed;

use crate::modules;

pub struct Machine {
    pub release: String,
    pub is_root: bool,
}

impl Machine {
    pub fn new() -> Machine {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        Machine { release, is_root: rustix::process::geteuid().is_root() }
    }

    pub fn has_linux(&self, major: u32, minor: u32) -> bool {
        let mut numbers = self.release.split(|c: char| !c.is_ascii_digit());
        [(); 2].map(|()| numbers.next().and_then(|it| it.parse().ok()).unwrap_or(0))
            >= [major, minor]
    }
}

pub fn may_administer() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}

pub fn exists(path: &str) -> bool {
    Path::new(path).exists()
}

/// It does not open the device, which could load a module.
pub fn may_use(device: &str) -> bool {
    rustix::fs::access(device, Access::READ_OK | Access::WRITE_OK).is_ok()
}

pub fn has_program(name: &str) -> bool {
    installed::program(name).is_some()
}

/// Whether the module is loaded, or installed for the running kernel.
pub fn has_module(name: &str) -> bool {
    modules::is_loaded(name) || modules::installed(name).is_some()
}

/// Whether one of Wappa's own programs or libraries is there, or can be built on first use.
pub fn has_helper(file: &str, tools: &[&str]) -> bool {
    let own = env::current_exe().unwrap_or_default();
    ["", "../lib/wappa"].iter().any(|dir| own.with_file_name(dir).join(file).exists())
        || tools.iter().all(|tool| has_program(tool))
}

/// Whether the kernel refuses modules that no key of its own has signed.
pub fn demands_signatures() -> bool {
    let says = |file, word| fs::read_to_string(file).is_ok_and(|text| text.contains(word));
    says("/sys/module/module/parameters/sig_enforce", "Y")
        || says("/sys/kernel/security/lockdown", "[integrity]")
        || says("/sys/kernel/security/lockdown", "[confidentiality]")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_compare_by_number() {
        let releases = ["6.12.48+deb13-amd64", "6.9-rc1", "7.0", "6.8.0-45-generic", "5.15.0", ""];
        let is_new = |it: &str| Machine { release: it.into(), is_root: true }.has_linux(6, 9);
        assert_eq!(releases.map(is_new), [true, true, true, false, false, false]);
    }
}
