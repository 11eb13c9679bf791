//! Making a generated crate resolve its dependencies as the hosted crate does.
//!
//! It gets that crate's patches and its `Cargo.lock`. What only the host needs is added from
//! Wappa's, so those are the versions that Wappa is tested with.

use std::path::Path;

use anyhow::Result;
use toml::{Table, Value};

use super::hosted::HostedCrate;
use crate::manifest;

/// How to depend on the crate at `dir` in the hosted crate's Wappa.
pub fn dependency(hosted: &HostedCrate, dir: &str) -> Result<Table> {
    match &hosted.git {
        Some(source) => Ok(git_dependency(source)),
        None => {
            Ok(Table::from_iter([("path".into(), manifest::path_value(&hosted.wappa.join(dir))?)]))
        }
    }
}

/// To Cargo, another spelling of the same commit is another source. So this keeps the branch, tag or
/// revision as it was written, and the lock file gives the commit.
fn git_dependency(source: &str) -> Table {
    let source = source.strip_prefix("git+").unwrap_or(source);
    let address = source.rsplit_once('#').map_or(source, |(address, _)| address);
    let (url, query) = address.split_once('?').unwrap_or((address, ""));
    let reference = form_urlencoded::parse(query.as_bytes()).into_owned();
    let keys = reference.chain([("git".into(), url.into())]);
    keys.map(|(key, value)| (key, value.into())).collect()
}

/// The `[patch]` sections of the hosted crate's workspace, for a manifest elsewhere.
pub fn patches(hosted: &HostedCrate) -> Result<String> {
    let mut root = manifest::read(&hosted.workspace.join("Cargo.toml"))?;
    root.retain(|key, _| key == "patch");
    let sources = root.iter_mut().flat_map(|(_, patch)| children(patch));
    for path in sources.flat_map(children).filter_map(|patch| patch.get_mut("path")) {
        *path = manifest::path_value(&hosted.workspace.join(path.as_str().unwrap_or_default()))?;
    }
    Ok(root.to_string())
}

fn children(table: &mut Value) -> impl Iterator<Item = &mut Value> {
    table.as_table_mut().into_iter().flatten().map(|(_, child)| child)
}

/// The lock file to start from. Cargo drops what is not needed.
pub fn lock_file(hosted: &HostedCrate) -> Result<String> {
    let read = |dir: &Path| manifest::read(&dir.join("Cargo.lock"));
    Ok(merge(read(&hosted.workspace)?, read(&hosted.wappa)?, hosted.git.as_deref()).to_string())
}

fn merge(mut own: Table, mut wappas: Table, git: Option<&str>) -> Table {
    let take_packages = |lock: &mut Table| match lock.remove("package") {
        Some(Value::Array(packages)) => packages,
        _ => Vec::new(),
    };
    let mut packages = take_packages(&mut own);
    for mut package in take_packages(&mut wappas) {
        let is_wappas = package.get("source").is_none();
        let stands_in = |other: &Value| {
            text(other, "name") == text(&package, "name")
                && (is_wappas || series(other) == series(&package))
        };
        if packages.iter().any(stands_in) {
            continue;
        }
        // Were the host missing from the lock file, Cargo would move the whole source to its newest
        // commit.
        if let (true, Some(git), Some(package)) = (is_wappas, git, package.as_table_mut()) {
            package.insert("source".into(), git.into());
        }
        packages.push(package);
    }
    own.insert("package".into(), packages.into());
    own
}

fn text<'a>(package: &'a Value, key: &str) -> &'a str {
    package.get(key).and_then(Value::as_str).unwrap_or_default()
}

/// A version up to its first part that is not zero. A build has one version from each such series.
fn series(package: &Value) -> Vec<&str> {
    let parts = text(package, "version").split('.');
    parts.clone().take(parts.take_while(|&part| part == "0").count() + 1).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lock(packages: &[(&str, &str, &str)]) -> Table {
        let entry = |(name, version, source): &(_, _, &str)| {
            let source = if source.is_empty() { "".into() } else { format!("source = '{source}'") };
            format!("[[package]]\nname = '{name}'\nversion = '{version}'\n{source}\n")
        };
        packages.iter().map(entry).collect::<String>().parse().unwrap()
    }

    #[test]
    fn the_crates_versions_win_and_the_host_is_pinned_to_its_commit() {
        let own = [("wfq", "2.0.0", ""), ("log", "0.4.1", "r"), ("rand", "0.8.0", "r")];
        let wappas = [
            ("wfq", "0.1.0", ""),
            ("log", "0.4.9", "r"),
            ("rand", "0.9.0", "r"),
            ("host", "1", ""),
        ];
        let added = [("rand", "0.9.0", "r"), ("host", "1", "git+u#c")];
        let merged = merge(lock(&own), lock(&wappas), Some("git+u#c"));
        assert_eq!(merged, lock(&[&own[..], &added].concat()));
    }

    #[test]
    fn a_git_source_is_spelled_as_it_was() {
        let parse = |text: &str| text.parse::<Table>().unwrap();
        assert_eq!(git_dependency("git+file:///a%20b#12"), parse("git = 'file:///a%20b'"));
        assert_eq!(
            git_dependency("git+file:///w?branch=new%2Fx#12"),
            parse("git = 'file:///w'\nbranch = 'new/x'")
        );
    }
}
