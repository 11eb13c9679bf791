//! Compares the protocol with `linux/fuse.h`, or with the header that `WAPPA_FUSE_HEADER` names,
//! through a generated C program. That program lists what its header is too old to have.

use std::fmt::Write;
use std::io::Write as _;
use std::process::Command;
use std::{env, fs, io};

use super::{CONSTANTS, ENUMERATORS, STRUCTURES};
use crate::calls::{self, op};

pub struct Layout {
    pub name: &'static str,
    pub since: u32,
    pub size: usize,
    /// Each field's name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

fn probe(header: &str) -> String {
    let mut body = String::new();
    let mut check = |name: &str, guard: String, claims: Vec<String>| {
        let claims: String =
            claims.iter().map(|it| format!("_Static_assert({it}, \"\");\n")).collect();
        write!(body, "#if {guard}\n{claims}#else\nprintf(\" {name}\");\n#endif\n").unwrap();
    };
    let since = |minor| format!("FUSE_KERNEL_MINOR_VERSION >= {minor}");
    for (name, value) in CONSTANTS {
        check(name, format!("defined({name})"), vec![format!("{name} == {value}ULL")]);
    }
    for (name, value, minor) in op::ALL {
        check(name, since(minor), vec![format!("FUSE_{name} == {value}")]);
    }
    for (name, value, minor) in ENUMERATORS {
        check(name, since(minor), vec![format!("{name} == {value}")]);
    }
    let structures = calls::STRUCTURES.iter().copied().flatten().chain(STRUCTURES);
    for Layout { name, since: minor, size, fields } in structures {
        let mut claims = vec![format!("sizeof(struct {name}) == {size}")];
        for (field, offset, size) in fields.iter().filter(|field| !field.0.starts_with('_')) {
            let field = field.trim_start_matches("r#");
            claims.push(format!("offsetof(struct {name}, {field}) == {offset}"));
            claims.push(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
        }
        check(name, since(minor), claims);
    }
    format!(
        "#include <stddef.h>\n#include <stdio.h>\n#include <{header}>\nint main(void) {{\n{body}}}\n"
    )
}

const _: () = assert!(super::FUSE_UNIQUE_RESEND == wappa_core::RESENT);

#[test]
fn the_protocol_matches_the_kernels_header() {
    let header = env::var("WAPPA_FUSE_HEADER").unwrap_or_else(|_| "linux/fuse.h".into());
    let dir = tempfile::tempdir().unwrap();
    let (source, program) = (dir.path().join("probe.c"), dir.path().join("probe"));
    fs::write(&source, probe(&header)).unwrap();
    let built = Command::new("cc").arg(&source).arg("-o").arg(&program).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));

    let missing = String::from_utf8(Command::new(&program).output().unwrap().stdout).unwrap();
    assert!(!missing.contains("fuse_in_header") && !missing.contains("FATTR_MODE"));
    if !missing.is_empty() {
        // Not `eprintln!`, which the test harness would swallow.
        writeln!(io::stderr(), "not compared, since {header} is too old:{missing}").unwrap();
    }
}
