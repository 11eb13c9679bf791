//! Compiling a file system or a policy into one object file that a kernel can link.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use wappa_os::report;

use super::hosted::HostedCrate;
use super::wrapper::{Host, Wrapper};
use super::{budget, cargo, checks, rust_src};
use crate::{Arch, Lab, files, tool};

/// How code for one architecture's kernel is compiled.
struct Target {
    /// It has the kernel's code model, no red zone and no floating-point registers.
    name: &'static str,
    /// The mitigations and conventions that Debian's kernels are built with.
    flags: &'static [&'static str],
    /// Where the first function of a section begins, as the linker's script says it.
    first_entry: &'static str,
}

const X86: Target = Target {
    name: "x86_64-unknown-none",
    flags: &[
        "-Zretpoline-external-thunk",
        "-Zindirect-branch-cs-prefix",
        "-Zfunction-return=thunk-extern",
        "-Zcf-protection=branch",
        "-Cjump-tables=n",
        "-Zpatchable-function-entry=16,16",
    ],
    // objtool accepts only the entry or the end of a function, so this skips the padding.
    first_entry: "ALIGN(16) + 16",
};

const ARM: Target = Target {
    name: "aarch64-unknown-none-softfloat",
    flags: &["-Zfixed-x18", "-Zbranch-protection=bti,pac-ret", "-Cforce-frame-pointers=yes"],
    first_entry: ".",
};

impl Target {
    fn of(arch: Arch) -> Target {
        if arch == Arch::Amd64 { X86 } else { ARM }
    }

    /// As `CARGO_ENCODED_RUSTFLAGS` takes them.
    fn flags_with(&self, more: &[&str]) -> String {
        [RUSTFLAGS, self.flags, more].concat().join("\x1f")
    }
}

/// The only symbol that the stub sees. With all others local, modules cannot clash.
const ENTRY: &str = "wappa_module_call";

const RUSTFLAGS: &[&str] = &[
    // The module loader has no global offset table.
    "-Crelocation-model=static",
    "-Zplt=yes",
    // Inlining adds frames together, which would break the limit for no fault of the author's.
    "-Cllvm-args=-inline-max-stacksize=256",
    // The kernel does not save vector registers, which these crates would use unless told.
    "--cfg=aes_backend=\"soft\"",
    "--cfg=chacha20_backend=\"soft\"",
    "--cfg=poly1305_backend=\"soft\"",
    "--cfg=curve25519_dalek_backend=\"serial\"",
    // What `checks` reads.
    "-Csymbol-mangling-version=v0",
    "-Zemit-stack-sizes",
];

/// The kernel's versions of these are tuned to the CPU, so Rust's own are kept out of the link.
const FROM_KERNEL: [&str; 5] = ["memcpy", "memmove", "memset", "memcmp", "bcmp"];

/// Folds the section of each function and variable into the four that a module usually has. A
/// relocatable link makes no `__start_` and `__stop_` symbols by itself.
pub fn linker_script(arch: Arch) -> String {
    LINKER_SCRIPT.replace("FIRST_ENTRY", Target::of(arch).first_entry)
}

const LINKER_SCRIPT: &str = "SECTIONS {
    /DISCARD/ : { *(.eh_frame .llvmbc .llvmcmd __patchable_function_entries) }
    .text : {
        *(.text .text.*)
        __start_wappa_defaults = MIN(FIRST_ENTRY, __stop_wappa_defaults);
        *(wappa_defaults)
        __stop_wappa_defaults = .;
    }
    .rodata : { *(.rodata .rodata.*) }
    .data : { *(.data .data.*) }
    .bss : { *(.bss .bss.*) }
}
";

/// Which kernels an object is for.
#[derive(Clone, Copy)]
pub enum Flavor {
    Any,
    /// Only those with lockdep, to which it reports its locks.
    Lockdep,
}

impl Flavor {
    /// Each has its own files, so that building one does not undo the other.
    fn suffix(self) -> &'static str {
        match self {
            Self::Any => "",
            Self::Lockdep => "-lockdep",
        }
    }

    fn flags(self) -> &'static [&'static str] {
        match self {
            Self::Any => &[],
            Self::Lockdep => &["--cfg=wappa_lockdep"],
        }
    }

    fn target_dir(self, lab: &Lab) -> PathBuf {
        lab.build_dir().join(format!("cargo{}", self.suffix()))
    }
}

/// Returns the object's bytes, once it has passed the checks.
pub fn build(lab: &Lab, hosted: &HostedCrate, host: &Host, flavor: Flavor) -> Result<Vec<u8>> {
    let (name, arch) = (&hosted.name, lab.arch);
    ensure!(arch == Arch::Amd64 || !host.has_budget, "schedulers run only on x86-64");
    let wrapper = hosted.module_wrapper(lab, host)?;
    let object = wrapper.dir.join(format!("{}{}.o", arch.cpu(), flavor.suffix()));
    let stamp = object.with_extension("stamp");
    if !object.exists() {
        report::say(format_args!("compiling {name} for the kernel"));
    }
    let assembly = wrapper.dir.join("module.s");
    let subcommand = if host.has_budget { "rustc" } else { "build" };
    let mut cargo = kernel_cargo(lab, &wrapper, subcommand, flavor)?;
    let mut for_rustc = Vec::new();
    if host.has_budget {
        // The policy is inlined into the wrapper, and would lose its lines if that had none.
        for_rustc.push("-Cdebuginfo=line-tables-only".into());
        for_rustc.push(format!("--emit=asm={}", assembly.display()));
    }
    cargo::compile_with(&mut cargo, &for_rustc)
        .with_context(|| format!("cannot compile {name} for the kernel"))?;

    let wrapper_crate = wrapper.name.replace('-', "_");
    let target = Target::of(arch).name;
    let archive = flavor.target_dir(lab).join(format!("{target}/release/lib{wrapper_crate}.a"));
    let built_at = archive.metadata()?.modified()?;
    let digest =
        files::digest((built_at, LINKER_SCRIPT, FROM_KERNEL, checks::LIMITS, budget::VERSION));
    if !files::holds(&stamp, &digest) {
        let linked = wrapper.dir.join("linked.o");
        let checked = host.has_budget.then(|| add_budget(&assembly, &hosted.dir)).transpose()?;
        link(arch, checked.as_deref(), &archive, &linked)?;
        checks::enforce(&linked, &wrapper_crate, &hosted.dir)
            .with_context(|| format!("{name} cannot run in the kernel"))?;
        hide_symbols(arch, &linked, &object)?;
        files::update(&stamp, digest)?;
    }
    files::read(&object)
}

pub fn clippy(lab: &Lab, hosted: &HostedCrate, host: &Host) -> Result<()> {
    let wrapper = hosted.module_wrapper(lab, host)?;
    // Cargo lints only the members of a workspace, and the crates of interest are the wrapper's
    // dependencies. So clippy stands in for rustc everywhere; Cargo silences it on foreign crates.
    let mut check = kernel_cargo(lab, &wrapper, "check", Flavor::Any)?;
    check.arg("--quiet");
    let flags = Target::of(lab.arch).flags_with(&["-Dwarnings"]);
    check.env("RUSTC_WRAPPER", "clippy-driver").env("CARGO_ENCODED_RUSTFLAGS", flags);
    ensure!(
        tool::succeeds(&mut check)?,
        "clippy objects to {} on the kernel target; fix the warnings above",
        hosted.name
    );
    Ok(())
}

fn kernel_cargo(lab: &Lab, wrapper: &Wrapper, subcommand: &str, flavor: Flavor) -> Result<Command> {
    let mut cargo = wrapper.cargo(subcommand, &flavor.target_dir(lab));
    // The flags must also apply to `core` and `alloc`, and a stable compiler hides most of them.
    let target = Target::of(lab.arch);
    cargo.args(["--target", target.name, "-Zbuild-std=core,alloc"]).env("RUSTC_BOOTSTRAP", "1");
    cargo.env("CARGO_ENCODED_RUSTFLAGS", target.flags_with(flavor.flags()));
    rust_src::provide(&mut cargo, &lab.cache)?;
    Ok(cargo)
}

/// Assembles the compiler's output with the budget's checks, and returns the object's path.
fn add_budget(assembly: &Path, source_dir: &Path) -> Result<PathBuf> {
    let (source, object) =
        (assembly.with_file_name("checked.s"), assembly.with_file_name("checked.o"));
    let text = String::from_utf8(files::read(assembly)?)?;
    files::update(&source, budget::add_checks(&text, source_dir))?;
    tool::output(Command::new("as").arg("-o").arg(&object).arg(source))?;
    Ok(object)
}

/// Keeps what the entry point reaches. `checked` takes the place of the archive's main object, and
/// leaves it only the compiler's arithmetic routines to supply.
fn link(arch: Arch, checked: Option<&Path>, archive: &Path, linked: &Path) -> Result<()> {
    let script = linked.with_extension("lds");
    files::update(&script, linker_script(arch))?;
    let mut ld = arch.tool("ld");
    ld.args(["--relocatable", "--gc-sections", "--require-defined", ENTRY]);
    ld.args(FROM_KERNEL.map(|name| format!("--wrap={name}")));
    ld.arg("--script").arg(script).arg("-o").arg(linked);
    tool::output(ld.args(checked).arg(archive)).map(drop)
}

fn hide_symbols(arch: Arch, linked: &Path, object: &Path) -> Result<()> {
    let mut objcopy = arch.tool("objcopy");
    objcopy.args(["--keep-global-symbol", ENTRY, "--remove-section=.stack_sizes", "--strip-debug"]);
    objcopy.args(FROM_KERNEL.map(|name| format!("--redefine-sym=__wrap_{name}={name}")));
    tool::output(objcopy.arg(linked).arg(object)).map(drop)
}
