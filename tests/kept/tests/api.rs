//! Compares the public API of the crates that users write against with its snapshots.
//!
//! `public-api` lists the items from rustdoc's JSON output. This file leaves out the lines that
//! promise nothing, and adds two facts that `public-api` does not print: whether a trait's item is
//! required, and whether a struct has private fields.

#![cfg(test)]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use public_api::PublicItem;
use regex_lite::{Captures, Regex};
use serde_json::Value;

const PACKAGES: [&str; 8] = [
    "wappa",
    "wappa-client",
    "wappa-prov",
    "wappa-sched",
    "wappa-sched-sim",
    "wappa-server",
    "wappa-store",
    "wappa-testkit",
];

/// The version of rustdoc's JSON format that the workspace's `rust-version` writes.
const FORMAT_VERSION: u64 = 57;

/// Marker traits that the compiler implements by itself. Of those, only `Send` and `Sync` are kept.
const IGNORED_TRAITS: [&str; 6] =
    ["Freeze", "RefUnwindSafe", "StructuralPartialEq", "Unpin", "UnsafeUnpin", "UnwindSafe"];

#[test]
fn the_api_matches_its_snapshot() {
    for package in PACKAGES {
        let crate_name = package.replace('-', "_");
        let mut lines = list_api(&crate_name, &run_rustdoc(package, &crate_name));
        if package == "wappa-server" {
            // The rest of that crate is for the `wappa` command.
            lines.retain(|line| line.contains(" wappa_server::main("));
        }
        wappa_kept::compare(package, lines);
    }
}

/// Returns the path of the JSON file. Cargo runs rustdoc only if the crate has changed.
fn run_rustdoc(package: &str, crate_name: &str) -> PathBuf {
    // JSON output is unstable, and RUSTC_BOOTSTRAP unlocks it on a stable compiler. Some build
    // scripts run again when that variable changes, so this build has a target directory of its own.
    let target_dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("api");
    let status = Command::new(env!("CARGO"))
        .args(["rustdoc", "--quiet", "--locked", "--lib", "--package", package])
        .args(["-Zunstable-options", "--output-format=json"])
        // With one set of features for all packages, each dependency is compiled only once.
        .args(["-Zfeature-unification", "--config=resolver.feature-unification='workspace'"])
        .env("CARGO_TARGET_DIR", &target_dir)
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTDOCFLAGS", "--cap-lints=allow")
        .status()
        .unwrap();
    assert!(status.success(), "`cargo rustdoc` failed for {package}; see its messages above");
    target_dir.join(format!("doc/{crate_name}.json"))
}

fn list_api(crate_name: &str, json_path: &Path) -> Vec<String> {
    let json: Value = serde_json::from_slice(&fs::read(json_path).unwrap()).unwrap();
    let version = &json["format_version"];
    let advice = format!(
        "This compiler writes version {version} of rustdoc's JSON format, and the snapshots were \
         made from version {FORMAT_VERSION}. Run this test with Rust {rust} (`cargo +{rust} test \
         --package wappa-kept`), or update `public-api` in tests/kept/Cargo.toml.",
        rust = env!("CARGO_PKG_RUST_VERSION"),
    );
    let api = public_api::Builder::from_rustdoc_json(json_path)
        .omit_blanket_impls(true)
        .build()
        .unwrap_or_else(|error| panic!("{advice}\n{}: {error}", json_path.display()));
    if *version != FORMAT_VERSION {
        // Neighbouring versions can often be read. This is shown only if the test fails.
        println!("If {crate_name} differs in items that you have not changed: {advice}");
    }
    let type_path = Regex::new(r"\b([a-z]\w*)::(?:[a-z]\w*::)*([A-Z]\w*)").unwrap();
    // A type of another crate is printed with the private module that defines it, which may change.
    let shorten = |path: &Captures| match &path[1] {
        "core" | "alloc" | "std" => path[2].to_owned(),
        own if own == crate_name => path[0].to_owned(),
        other => format!("{other}::{}", &path[2]),
    };
    let lines = api.items().filter_map(|item| describe(item, &json["index"]));
    lines.map(|line| type_path.replace_all(&line, shorten).into_owned()).collect()
}

/// Returns the item's line in the snapshot, or `None` if the item is left out.
fn describe(item: &PublicItem, index: &Value) -> Option<String> {
    let details = |id: u32| &index[id.to_string()]["inner"];
    let own = details(item.id().0);
    let parent = item.parent_id().map_or(&Value::Null, |id| details(id.0));

    // The line `impl Trait for Type` already implies the trait's methods.
    let is_trait_method = parent["impl"]["trait"].is_object() && own["function"].is_object();
    let trait_path = own["impl"]["trait"]["path"].as_str().unwrap_or_default();
    if is_trait_method || IGNORED_TRAITS.contains(&trait_path) {
        return None;
    }

    let has_default = own["function"]["has_body"] == true
        || !own["assoc_const"]["value"].is_null()
        || !own["assoc_type"]["type"].is_null();
    let note = if parent["trait"].is_object() && !own["impl"].is_object() && !has_default {
        " // required"
    } else if own["struct"]["kind"]["plain"]["has_stripped_fields"] == true {
        " // has private fields"
    } else {
        ""
    };
    // The section in which a default method lies matters only to the hosts.
    Some(format!("{item}{note}").replace(r#"#[link_section = "wappa_defaults"] "#, ""))
}
