//! What later versions must not break. `docs/reference/compatibility.md` has the promises.

use std::collections::BTreeSet;
use std::{env, fs};

/// Where the kept files lie.
pub const DIR: &str = env!("CARGO_MANIFEST_DIR");

/// Compares facts, in any order, with `snapshots/NAME.txt`. Under `make snapshots` it writes them.
///
/// # Panics
///
/// If they differ.
pub fn compare(name: &str, facts: impl IntoIterator<Item = String>) {
    let (path, facts) = (format!("{DIR}/snapshots/{name}.txt"), BTreeSet::from_iter(facts));
    if env::var_os("WAPPA_WRITE_SNAPSHOTS").is_some() {
        let text: String = facts.iter().flat_map(|fact| [fact, "\n"]).collect();
        return fs::write(path, text).expect("the snapshot cannot be written");
    }
    let kept = fs::read_to_string(path).unwrap_or_default().lines().map(String::from).collect();
    let added = facts.difference(&kept).map(|fact| format!("+ {fact}\n"));
    let changes: String =
        kept.difference(&facts).map(|it| format!("- {it}\n")).chain(added).collect();
    assert!(
        changes.is_empty(),
        "{name} differs from its snapshot:\n{changes}\
         A line that goes may break users. If none does, run `make snapshots`."
    );
}
