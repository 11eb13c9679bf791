//! Embeds Wappa's source, if that may be gone by the time the program runs.
//!
//! So it is with `cargo install --git`, whose checkout Cargo removes when it likes. Anywhere else
//! nothing is embedded, so an edit rebuilds no more than it must.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// Cargo leaves this at the top of each of its checkouts, which never change.
const CARGO_MARK: &str = ".cargo-ok";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let mut names = Vec::new();
    if top.join(CARGO_MARK).exists() {
        collect(&top, Path::new(""), &mut names)?;
    }
    names.sort();

    let (mut files, mut hasher) = (String::new(), DefaultHasher::new());
    for name in names {
        let path = top.join(&name);
        (&name, fs::read(&path)?).hash(&mut hasher);
        files += &format!("({name:?}, include_bytes!({path:?})),\n");
    }
    let digest = hasher.finish() >> 16;
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    let embedded = format!("Embedded {{ digest: \"{digest:012x}\", files: &[{files}] }}");
    fs::write(out.join("embedded.rs"), embedded)
}

fn collect(top: &Path, dir: &Path, names: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(top.join(dir))? {
        let name = dir.join(entry?.file_name());
        if [".git", CARGO_MARK, "target"].iter().any(|unwanted| name == Path::new(unwanted)) {
            continue;
        }
        if top.join(&name).is_dir() { collect(top, &name, names)? } else { names.push(name) }
    }
    Ok(())
}
