//! Making the module of a file system or a policy, and the host's module that it needs.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::hosted::HostedCrate;
use super::kbuild::{Kbuild, Sources};
use super::wrapper::Host;
use super::{Headers, rust_object};
use crate::{Lab, files};

/// One of the two hosts in the kernel.
pub struct KernelHost {
    /// The name of its module.
    pub module: &'static str,
    /// Its Rust half, whose directory also has `stub/`.
    pub rust: Host,
    /// Its C half, from the top of a source tree.
    pub sources: fn(&Path) -> Result<Sources>,
}

impl KernelHost {
    /// Makes the host's module of the Wappa that the crate depends on, and the crate's own.
    pub fn make(&self, lab: &Lab, hosted: &HostedCrate, headers: Headers) -> Result<[PathBuf; 2]> {
        headers.require_free_name(lab, &hosted.name)?;
        let object = rust_object::build(lab, hosted, &self.rust, headers.flavor()?)?;

        let (own, needed) = ((self.sources)(&lab.source)?, (self.sources)(&hosted.wappa)?);
        let (host_id, host) = if needed.has_files_of(&own) {
            (self.module.to_owned(), own)
        } else {
            (format!("{}-{}", self.module, files::digest(&hosted.wappa)), needed)
        };
        let mut sources = Sources::from_dir(&hosted.wappa.join(self.rust.dir).join("stub"))?;
        sources.add("rust.bin", object);
        sources.add("Kbuild", stub_kbuild(&hosted.name, &host_id));
        sources.depend_on(&host);

        let kbuild = Kbuild::open(lab, headers)?;
        let host = kbuild.make(&host_id, self.module, &host)?;
        Ok([host, kbuild.make(&hosted.id, &hosted.name, &sources)?])
    }
}

/// `host` is the directory of the host's module, beside this one's.
///
/// Kbuild wants a `.cmd` file beside each object, so the Rust object arrives by a rule.
pub fn stub_kbuild(name: &str, host: &str) -> String {
    format!(
        "obj-m := {name}.o\n\
         {name}-y := stub.o rust.o\n\
         ccflags-y := -I$(obj)/../{host}\n\
         KBUILD_EXTRA_SYMBOLS := $(obj)/../{host}/Module.symvers\n\
         targets += rust.o\n\
         $(obj)/rust.o: $(obj)/rust.bin FORCE\n\
         \t$(call if_changed,copy)\n"
    )
}
