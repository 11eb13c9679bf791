//! Reading and writing Cargo's files.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use toml::{Table, Value};

use crate::files;

pub fn read(path: &Path) -> Result<Table> {
    toml::from_slice(&files::read(path)?)
        .map_err(|error| anyhow!("cannot read {}: {}", path.display(), error.message()))
}

pub fn path_value(path: &Path) -> Result<Value> {
    path.to_str().map(Value::from).with_context(|| {
        format!("Cargo cannot build in {}, which is not UTF-8; move it", path.display())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_path_comes_back_from_a_manifest() {
        let path = "/a \"b\"\\'ü\n";
        let line = format!("key = {}", path_value(Path::new(path)).unwrap());
        assert_eq!(line.parse::<Table>().unwrap()["key"].as_str(), Some(path));
    }
}
