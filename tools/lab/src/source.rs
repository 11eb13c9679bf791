//! Finding the source of this version of Wappa, from which modules and helpers are built.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::files;

/// The tree as `build.rs` found it. It has no files unless Cargo fetched it by git.
struct Embedded {
    digest: &'static str,
    files: &'static [(&'static str, &'static [u8])],
}

static EMBEDDED: Embedded = include!(concat!(env!("OUT_DIR"), "/embedded.rs"));

pub enum Source {
    /// Somebody's working tree, which may change and has a target directory.
    Checkout(PathBuf),
    /// A tree that came with the program. Nothing is ever written there.
    Installed(PathBuf),
}

pub fn find(cache: &Path) -> Result<Source> {
    let packaged = env::current_exe().map(|program| program.with_file_name("source"));
    if let Some(dir) = packaged.ok().filter(|dir| is_tree(dir)) {
        return Ok(Source::Installed(dir));
    }
    if !EMBEDDED.files.is_empty() {
        return EMBEDDED.unpack(cache).map(Source::Installed);
    }
    let built_in = env!("CARGO_MANIFEST_DIR");
    let top = Path::new(built_in).ancestors().nth(2).filter(|dir| is_tree(dir));
    top.map(|dir| Source::Checkout(dir.to_owned())).with_context(|| {
        format!(
            "the source that this program was built from is gone ({built_in}); install it again"
        )
    })
}

/// Whether `dir` is the top of Wappa's source.
pub fn is_tree(dir: &Path) -> bool {
    dir.join("api/wappa/Cargo.toml").is_file()
}

impl Embedded {
    fn unpack(&self, cache: &Path) -> Result<PathBuf> {
        let trees = cache.join("wappa");
        let dir = trees.join(format!("{}-{}", env!("CARGO_PKG_VERSION"), self.digest));
        files::make_once(&dir, &trees, |partial| {
            self.files
                .iter()
                .try_for_each(|(name, bytes)| files::update(&partial.join(name), bytes))
        })?;
        Ok(dir)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_embedded_tree_comes_back_at_the_same_path() {
        let cache = tempfile::tempdir().unwrap();
        let embedded = Embedded { digest: "1", files: &[("api/wappa/Cargo.toml", b"text")] };
        let dir = embedded.unpack(cache.path()).unwrap();
        files::remove(&dir).unwrap();
        assert_eq!(embedded.unpack(cache.path()).unwrap(), dir);
        assert!(is_tree(&dir) && files::holds(&dir.join("api/wappa/Cargo.toml"), "text"));
    }
}
