//! The control interface of `wappa_sched.ko`, whose `control.c` lists the commands.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use crate::{modules, project};

pub const SCHED_EXT_DIR: &str = "/sys/kernel/sched_ext";

const MODULE: &str = "wappa_sched";
const DEVICE: &str = "/dev/wappa-sched";

pub fn require_sched_ext() -> Result<()> {
    ensure!(
        Path::new(SCHED_EXT_DIR).exists(),
        "this kernel ({}) has no sched_ext, which schedulers need; try `wappa vm --kernel latest`",
        rustix::system::uname().release().to_string_lossy()
    );
    Ok(())
}

pub struct Control(pub File);

impl Control {
    pub fn open() -> Result<Control> {
        ensure!(
            rustix::process::geteuid().is_root(),
            "only root can change the scheduler; use sudo"
        );
        if !modules::is_loaded(MODULE) {
            modules::probe_or_advise(MODULE, "try it inside `wappa vm --kernel latest`")?;
        }
        let device = File::options().read(true).write(true).open(DEVICE);
        device.map(Control).with_context(|| format!("cannot open {DEVICE}"))
    }

    /// Gives a command. The reply is its result, or else the error.
    pub fn ask(&self, command: &str) -> Result<String> {
        let outcome = (&self.0).write_all(command.as_bytes());
        let mut reply = [0; 256];
        let len = (&self.0).read(&mut reply)?;
        let reply = String::from_utf8_lossy(&reply[..len]).into_owned();
        match outcome {
            Ok(()) => Ok(reply),
            Err(error) if reply.is_empty() => Err(error.into()),
            Err(_) => Err(anyhow!(reply)),
        }
    }
}

/// A policy's loaded module. Dropping this unloads it, unless it has come to run.
pub struct PolicyModule(pub String);

impl PolicyModule {
    pub fn load(policy: &Path) -> Result<PolicyModule> {
        let policy = &project::module_or_name(policy)?;
        if policy.extension().is_some_and(|extension| extension == "ko") {
            return modules::insert(policy, MODULE).map(PolicyModule);
        }
        let is_name = |name: &&str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        let advice = format!(
            "name {} or a .ko file; `wappa vm --sched CRATE` installs others",
            super::BUILT_IN.join(", ")
        );
        let name = policy.to_str().filter(is_name).map(modules::resolve);
        let name = name.with_context(|| format!("there is no policy {policy:?}; {advice}"))?;
        if !modules::is_loaded(&name) {
            modules::probe_or_advise(&name, &advice)?;
        }
        Ok(PolicyModule(name))
    }
}

impl Drop for PolicyModule {
    fn drop(&mut self) {
        // The user may have named a module that is no policy, and is none of our business.
        if Path::new("/sys/module").join(MODULE).join("holders").join(&self.0).exists() {
            modules::unload_if_unused(&self.0);
        }
    }
}
