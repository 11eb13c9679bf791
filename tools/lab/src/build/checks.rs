//! What safe Rust allows and the kernel host cannot contain, found in the linked object.
//!
//! A kernel stack has 16 KiB, some of it spent before a file system is called, and an overflow stops
//! the machine: hence the limit on the stack. After a panic the host frees all of a mount's memory,
//! so a static that could point into it would dangle: hence the limit on statics.

use std::io::{self, Write};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail};
use object::{File, Object, ObjectSection, ObjectSymbol, SectionKind, Symbol};

use super::call_graph::{CallGraph, RECURSION_DEPTH, demangle, target_of};
use crate::{files, tool};

/// A frame of up to this size may lie anywhere.
const SMALL_FRAME_BYTES: u64 = 1536;
/// The most stack that a path through a larger frame may take.
const MAX_PATH_BYTES: u64 = 10 << 10;
/// What an object has to be checked again for, if it changes.
pub const LIMITS: [u64; 3] = [SMALL_FRAME_BYTES, MAX_PATH_BYTES, RECURSION_DEPTH];

/// How many places are looked up in the search for the author's line.
const MAX_PLACES: usize = 2000;

/// The crates whose writable statics are known to hold nothing of a mount's.
const TRUSTED_CRATES: &[&str] =
    &["wappa", "wappa_kernel", "core", "alloc", "compiler_builtins", "__rustc", "log"];

struct Offence {
    description: String,
    /// The places in the code that have it.
    addresses: Vec<u64>,
}

/// Lists the offences in `object` on standard error, each with the nearest line below `source_dir`
/// that leads to it, and fails if there are any.
///
/// `wrapper_crate` is trusted too, as it holds only what `wappa_kernel::module!` expands to.
pub fn enforce(object: &Path, wrapper_crate: &str, source_dir: &Path) -> Result<()> {
    let bytes = files::read(object)?;
    let elf = File::parse(&*bytes)?;
    let graph = CallGraph::new(&elf)?;
    let stack_remedy = format!(
        "the calls above need more than {MAX_PATH_BYTES} bytes of stack; keep large values in a Vec \
         or a Box, and out of recursive functions"
    );
    let static_remedy =
        "the statics above can hold a pointer; keep that state in the file system's struct";
    let mut remedies = Vec::new();
    for (offences, remedy) in
        [(deep_paths(&graph), &*stack_remedy), (unfit_statics(&elf, wrapper_crate), static_remedy)]
    {
        remedies.extend((!offences.is_empty()).then_some(remedy));
        for Offence { description, addresses } in offences {
            let line = first_line(object, &graph.ways_to(addresses), source_dir)?;
            writeln!(io::stderr(), "{}{description}", line.map_or(String::new(), |it| it + ": "))?;
        }
    }
    if !remedies.is_empty() {
        bail!(remedies.join("; also, "));
    }
    Ok(())
}

/// The large frames that lie on too deep a path.
fn deep_paths(graph: &CallGraph) -> Vec<Offence> {
    let functions = graph.0.node_weights().zip(graph.deepest_paths());
    let offending =
        functions.filter(|(it, path)| it.frame_bytes > SMALL_FRAME_BYTES && *path > MAX_PATH_BYTES);
    let describe = |(function, path): (&super::call_graph::Function, u64)| Offence {
        description: format!(
            "needs {path} bytes of stack, with a frame of {} in {}",
            function.frame_bytes, function.name
        ),
        addresses: vec![function.address],
    };
    offending.map(describe).collect()
}

/// The writable statics that could point into a mount's memory.
fn unfit_statics(elf: &File, wrapper_crate: &str) -> Vec<Offence> {
    let is_trusted = |symbol: &Symbol| {
        let owner = defining_crate(symbol.name().unwrap_or_default());
        owner.is_some_and(|it| it == wrapper_crate || TRUSTED_CRATES.contains(&it))
    };
    let describe = |symbol: Symbol| {
        let range = symbol.address()..symbol.address() + symbol.size();
        let refers = |(section, address)| {
            symbol.section_index() == Some(section) && range.contains(&address)
        };
        let relocations =
            elf.section_by_name(".text").into_iter().flat_map(|text| text.relocations());
        Offence {
            description: format!(
                "uses the writable static {}",
                demangle(symbol.name().unwrap_or_default())
            ),
            addresses: relocations
                .filter(|(_, it)| target_of(elf, it).is_some_and(refers))
                .map(|it| it.0)
                .collect(),
        }
    };
    elf.symbols()
        .filter(|it| !is_trusted(it) && may_hold_data_pointer(elf, it))
        .map(describe)
        .collect()
}

/// A static cannot if it is too small, or if each of its words starts as a function's address. Crates
/// remember the processor's features in those two ways.
fn may_hold_data_pointer(elf: &File, symbol: &Symbol) -> bool {
    let section = symbol.section_index().and_then(|index| elf.section_by_index(index).ok());
    let Some(section) = section.filter(|it| it.kind() == SectionKind::Data || it.kind().is_bss())
    else {
        return false;
    };
    let is_code =
        |(index, _)| elf.section_by_index(index).is_ok_and(|it| it.kind() == SectionKind::Text);
    let inside =
        section.relocations().filter(|(at, _)| at.wrapping_sub(symbol.address()) < symbol.size());
    let functions = inside.filter(|(_, it)| target_of(elf, it).is_some_and(is_code)).count();
    symbol.size() / size_of::<u64>() as u64 > functions as u64
}

/// The line of the first of `addresses` that has one below `source_dir`, as `FILE:LINE` from there.
fn first_line(object: &Path, addresses: &[u64], source_dir: &Path) -> Result<Option<String>> {
    if addresses.is_empty() {
        return Ok(None);
    }
    let mut addr2line = Command::new("addr2line");
    addr2line.args(["--inlines", "--section=.text", "--exe"]).arg(object);
    let lines = tool::output(
        addr2line.args(addresses.iter().take(MAX_PLACES).map(|it| format!("{it:#x}"))),
    )?;
    let places = lines.lines().filter_map(|line| line.split(" (discriminator").next());
    let mut own = places.filter_map(|it| Path::new(it).strip_prefix(source_dir).ok()?.to_str());
    Ok(own.find(|it| !it.ends_with(":0") && !it.ends_with(":?")).map(String::from))
}

/// The crate at the root of a v0 symbol's path.
///
/// The demangled name will not do: a static inside `impl Mine for wappa::Errno` is shown as
/// `<wappa::Errno as my_fs::Mine>::…`, whoever wrote it.
fn defining_crate(symbol: &str) -> Option<&str> {
    fn past_disambiguator(text: &str) -> Option<&str> {
        if text.starts_with('s') { Some(text.split_once('_')?.1) } else { Some(text) }
    }
    let mut rest = symbol.strip_prefix("_R")?;
    loop {
        let (tag, after) = rest.split_at_checked(1)?;
        rest = match tag {
            "N" => after.get(1..)?,
            "I" => after,
            "M" | "X" => past_disambiguator(after)?,
            "C" => {
                let name = past_disambiguator(after)?;
                let (length, name) = name.split_at(name.find(|c: char| !c.is_ascii_digit())?);
                return name.strip_prefix('_').unwrap_or(name).get(..length.parse().ok()?);
            }
            _ => return None,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str = "#![no_std]
        use core::hint::black_box;
        use core::sync::atomic::{AtomicPtr, AtomicU32, Ordering::Relaxed};
        pub static TABLE: [u8; 30] = [1; 30];
        pub static COUNT: AtomicU32 = AtomicU32::new(0);
        pub static CHOSEN: AtomicPtr<()> = AtomicPtr::new(small as *mut ());
        pub trait Keep { fn keep(it: *mut u8); }
        impl Keep for core::time::Duration {
            #[inline(never)]
            fn keep(it: *mut u8) { static KEPT: AtomicPtr<u8> = AtomicPtr::new(0 as _); black_box(&KEPT).store(it, Relaxed) }
        }
        #[inline(never)] pub fn small() { black_box(&mut [0u8; 1400]); }
        #[inline(never)] pub fn large() { black_box(&mut [0u8; 6000]); }
        #[inline(never)] pub fn inner() { black_box(&mut [0u8; 6001]); }
        #[inline(never)] pub fn outer() { let mut it = [0u8; 6002]; black_box(&mut it); inner(); black_box(&mut it); }
        #[inline(never)] fn again(n: u32) { let mut it = [0u8; 2000]; if black_box(n) > 0 { again(n - 1) } black_box(&mut it); }
        #[inline(never)] pub fn sorts(keys: &mut [u64]) { keys.sort_unstable(); again(black_box(3)); }
    ";

    fn compile(dir: &Path, crate_name: &str, flags: &[&str]) -> Vec<u8> {
        files::update(&dir.join("lib.rs"), SOURCE).unwrap();
        let mut rustc = Command::new("rustc");
        rustc.current_dir(dir).env("RUSTC_BOOTSTRAP", "1").args(flags);
        rustc.args(["lib.rs", "-O", "--edition=2024", "--crate-type=lib", "--emit=obj=lib.o"]);
        rustc.args(["-Crelocation-model=static", "-Zplt=yes", "-Cdebuginfo=1"]);
        tool::output(rustc.args(["-Csymbol-mangling-version=v0", "--crate-name", crate_name]))
            .unwrap();
        files::update(
            &dir.join("script"),
            super::super::rust_object::linker_script(crate::Arch::NATIVE),
        )
        .unwrap();
        tool::output(Command::new("ld").current_dir(dir).args([
            "-r",
            "-Tscript",
            "-olinked.o",
            "lib.o",
        ]))
        .unwrap();
        files::read(&dir.join("linked.o")).unwrap()
    }

    #[test]
    fn a_large_frame_is_judged_by_its_path_and_named_with_a_line() {
        let dir = tempfile::tempdir().unwrap();
        let object = compile(
            dir.path(),
            "my_fs",
            &["-Zemit-stack-sizes", "-Zpatchable-function-entry=16,16"],
        );
        let graph = CallGraph::new(&File::parse(&*object).unwrap()).unwrap();
        let describe = |Offence { description, addresses }| {
            let line =
                first_line(&dir.path().join("linked.o"), &graph.ways_to(addresses), dir.path());
            format!("{} {}", line.unwrap().unwrap(), description.rsplit(' ').next().unwrap())
        };
        let mut found: Vec<_> = deep_paths(&graph).into_iter().map(describe).collect();
        found.sort();
        assert_eq!(
            found,
            ["lib.rs:14 my_fs::inner", "lib.rs:15 my_fs::outer", "lib.rs:16 my_fs::again"]
        );
    }

    #[test]
    fn an_object_without_sizes_does_not_pass() {
        let dir = tempfile::tempdir().unwrap();
        compile(dir.path(), "wappa", &[]);
        assert!(enforce(&dir.path().join("linked.o"), "wrapper", dir.path()).is_err());
    }

    #[test]
    fn only_trusted_crates_have_statics_that_can_point_to_data() {
        let dir = tempfile::tempdir().unwrap();
        let statics = |name| {
            let offences =
                unfit_statics(&File::parse(&*compile(dir.path(), name, &[])).unwrap(), "wrapper");
            Vec::from_iter(offences.into_iter().map(|it| (it.description, it.addresses.len())))
        };
        let description =
            "uses the writable static <core::time::Duration as wappafs::Keep>::keep::KEPT";
        assert_eq!(statics("wappafs"), [(description.into(), 1)]);
        assert!(statics("wappa").is_empty() && statics("wrapper").is_empty());
    }

    #[test]
    fn a_name_that_is_not_mangled_has_no_crate() {
        assert_eq!(defining_crate("wappa_counter"), None);
        assert_eq!(defining_crate("_RNvCs1a_7___rustc5STATE"), Some("__rustc"));
    }
}
