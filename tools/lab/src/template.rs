//! Making a new project: a copy of one of the examples, under another name.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use toml::{Table, Value};

use crate::{Kind, Lab, files, manifest, source};

/// What the kernel hosts have room for.
const MAX_NAME_BYTES: usize = 31;

/// Rust's keywords and crates, and the parts of a module.
const RESERVED: &str = "abstract alloc as async await become box break const continue core crate do \
    dyn else enum extern false final fn for gen hosted if impl in let loop macro match mod move mut \
    override priv proc_macro pub ref return rust self static std struct stub super test trait true \
    try type typeof unsafe unsized use virtual where while yield";
/// The commonest of the kernel's own file systems and modules.
const IN_KERNEL: &str = "autofs bpf btrfs cgroup cifs configfs debugfs devpts erofs exfat ext2 ext3 \
    ext4 f2fs fat fuse fuseblk kernel minix netfs nfs ntfs overlay proc ramfs squashfs sysfs tmpfs \
    udf vfat xfs zfs";

/// Where a new project finds Wappa.
#[derive(Clone, Debug)]
pub enum Dependency {
    /// At the top of a source tree.
    Path(PathBuf),
    /// In a git repository.
    Git {
        /// Its address.
        url: String,
        /// A commit or a tag. Without one, the project's first build pins the newest commit.
        rev: Option<String>,
    },
}

/// What a new file system starts as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Template {
    /// A file system on a block device, with a journal.
    #[default]
    Disk,
    /// A layer over a backing directory.
    Dir,
    /// A read-only file system that mounts a zip archive.
    Archive,
    /// An S3 bucket, with tokio. It runs only in a server.
    Object,
}

/// The crate to copy, and its main type. Wherever their names stand in its code, the project's take
/// their places.
fn example(kind: Kind, template: Template) -> (&'static str, Option<&'static str>) {
    match (kind, template) {
        (Kind::Sched, _) => ("examples/roundrobin", None),
        (Kind::Fs, Template::Disk) => ("examples/tinyfs", Some("TinyFs")),
        (Kind::Fs, Template::Dir) => ("fs/dirfs", Some("DirFs")),
        (Kind::Fs, Template::Archive) => ("examples/zipfs", Some("ZipFs")),
        (Kind::Fs, Template::Object) => ("examples/objectfs", Some("ObjectFs")),
    }
}

impl Lab {
    /// Makes a project in the new directory `dir`, whose last part is its name.
    pub fn new_project(
        &self,
        kind: Kind,
        template: Template,
        dir: &Path,
        wappa: &Dependency,
    ) -> Result<()> {
        let top = match wappa {
            Dependency::Path(top) => {
                top.canonicalize().ok().filter(|top| source::is_tree(top)).with_context(|| {
                    format!("{} is not Wappa's source; name the top of a checkout", top.display())
                })?
            }
            Dependency::Git { .. } => self.source.canonicalize()?,
        };
        let name = dir.file_name().unwrap_or(dir.as_os_str()).to_string_lossy();
        let versions = manifest::read(&top.join("Cargo.lock"))?;
        check_name(&name, &versions)?;

        let (crate_dir, main_type) = example(kind, template);
        let contents = Example { dir: top.join(crate_dir), top, main_type }.files(&name, wappa)?;
        match fs::create_dir(dir) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                bail!("{} exists already; choose another name, or remove it", dir.display())
            }
            made => made.with_context(|| format!("cannot create {}", dir.display()))?,
        }
        let written =
            contents.iter().try_for_each(|(path, text)| files::update(&dir.join(path), text));
        written.inspect_err(|_| drop(files::remove(dir)))
    }
}

fn check_name(name: &str, versions: &Table) -> Result<()> {
    let fits = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c);
    ensure!(
        name.starts_with(|c: char| c.is_ascii_lowercase())
            && name.chars().all(fits)
            && name.len() <= MAX_NAME_BYTES,
        "{name:?} cannot name a crate and a kernel module; use up to {MAX_NAME_BYTES} of a to z, \
         0 to 9, - and _, with a letter first"
    );
    let is_name = |other: &str| other.replace('-', "_") == name.replace('-', "_");
    let packages = versions.get("package").and_then(Value::as_array).into_iter().flatten();
    let fetched = packages.filter(|package| package.get("source").is_some());
    let owner = if RESERVED.split(' ').any(is_name) {
        "Rust"
    } else if IN_KERNEL.split(' ').any(is_name) {
        "the kernel"
    } else if name.starts_with("wappa") {
        "Wappa"
    } else if fetched.filter_map(|package| package.get("name")?.as_str()).any(is_name) {
        "a crate that Wappa uses"
    } else {
        return Ok(());
    };
    bail!("the name {name} belongs to {owner}; choose another")
}

struct Example {
    top: PathBuf,
    dir: PathBuf,
    main_type: Option<&'static str>,
}

impl Example {
    fn files(&self, name: &str, wappa: &Dependency) -> Result<Vec<(PathBuf, String)>> {
        let mut code = Vec::new();
        self.collect(Path::new("src"), &mut code)?;
        if self.dir.join("tests").exists() {
            self.collect(Path::new("tests"), &mut code)?;
        }
        let word = &*self.dir.file_name().unwrap_or_default().to_string_lossy();
        let types = self.main_type.map(|old| (old, type_name(name, old, &code)));
        let (old_path, new_path) = (format!("{word}::"), format!("{}::", name.replace('-', "_")));
        let rename = |text: &str| {
            let text = ["--fs examples/", "--fs "].iter().fold(text.to_owned(), |text, option| {
                text.replace(&format!("{option}{word}"), "--fs .")
            });
            let parts = text.split(&old_path).map(|it| it.replace(word, name));
            let text = parts.collect::<Vec<_>>().join(&new_path);
            types.iter().fold(text, |text, (old, new)| text.replace(old, new))
        };
        let mut files: Vec<_> =
            code.into_iter().map(|(path, text)| (path, rename(&text))).collect();
        files.push(("Cargo.toml".into(), self.manifest(name, wappa)?));
        files.push((".gitignore".into(), "/target\n".into()));
        // Cargo keeps, of these versions, those that the project needs.
        for shared in ["Cargo.lock", "rustfmt.toml"] {
            files.push((shared.into(), read_text(&self.top.join(shared))?));
        }
        Ok(files)
    }

    fn collect(&self, dir: &Path, code: &mut Vec<(PathBuf, String)>) -> Result<()> {
        for path in files::list(&self.dir.join(dir))? {
            let name = dir.join(path.file_name().unwrap_or_default());
            if path.is_dir() {
                self.collect(&name, code)?;
            } else if path.extension().is_some_and(|it| it == "rs") {
                code.push((name, read_text(&path)?));
            }
        }
        Ok(())
    }

    fn manifest(&self, name: &str, wappa: &Dependency) -> Result<String> {
        let example = manifest::read(&self.dir.join("Cargo.toml"))?;
        let mut text =
            format!("[package]\nname = \"{name}\"\nversion = \"0.1.0\"\nedition = \"2024\"\n");
        for section in ["dependencies", "dev-dependencies"] {
            text += &format!("\n[{section}]\n");
            let packages = example.get(section).and_then(Value::as_table).into_iter().flatten();
            // `wappa build` makes the server, which the example has to make for itself.
            for (package, how) in packages.filter(|(package, _)| *package != "wappa-server") {
                text += &format!("{package} = {}\n", self.relocate(how.clone(), wappa)?);
            }
        }
        for (target, sections) in
            example.get("target").and_then(Value::as_table).into_iter().flatten()
        {
            text += &format!("\n[target.'{target}'.dependencies]\n");
            text += &sections
                .get("dependencies")
                .and_then(Value::as_table)
                .map_or(String::new(), Table::to_string);
        }
        Ok(
            text + "\n[profile.dev]\n# The tests take many thousands of steps.\nopt-level = 1\n\n[workspace]\n"
        )
    }

    /// Makes a dependency on one of Wappa's crates work from anywhere.
    fn relocate(&self, mut how: Value, wappa: &Dependency) -> Result<Value> {
        let Some(keys) = how.as_table_mut() else { return Ok(how) };
        let Some(Value::String(path)) = keys.remove("path") else { return Ok(how) };
        match wappa {
            Dependency::Path(_) => {
                let path = self.dir.join(path).canonicalize()?;
                keys.insert("path".into(), manifest::path_value(&path)?);
            }
            Dependency::Git { url, rev } => {
                keys.insert("git".into(), url.as_str().into());
                keys.extend(rev.as_deref().map(|rev| ("rev".into(), rev.into())));
            }
        }
        Ok(how)
    }
}

fn read_text(path: &Path) -> Result<String> {
    Ok(String::from_utf8(files::read(path)?)?)
}

/// `my-logfs` becomes `MyLogFs`, unless the code has another use for that.
fn type_name(name: &str, old: &str, code: &[(PathBuf, String)]) -> String {
    let words = name.strip_suffix("fs").unwrap_or(name).split(['-', '_']);
    let capitalized = words.filter_map(|word| word.split_at_checked(1));
    let stem: String = capitalized.map(|(first, rest)| first.to_uppercase() + rest).collect();
    let wanted = format!("{stem}Fs");
    let mut used = code.iter().flat_map(|(_, text)| text.split(|c: char| !c.is_alphanumeric()));
    if wanted != old && used.any(|it| it == wanted) { format!("My{wanted}") } else { wanted }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_is_named_after_the_project_and_clashes_with_nothing() {
        let code = [(PathBuf::new(), "use wappa::StatFs; struct TinyFs;".to_owned())];
        let names =
            ["my-logfs", "a__b-", "fs", "tinyfs", "stat"].map(|it| type_name(it, "TinyFs", &code));
        assert_eq!(names, ["MyLogFs", "ABFs", "Fs", "TinyFs", "MyStatFs"]);
    }

    #[test]
    fn a_project_by_git_names_no_path() {
        let (lab, top) = (Lab::new().unwrap(), tempfile::tempdir().unwrap());
        let (url, rev) = ("file:///a \"b\"", "v1");
        let wappa = Dependency::Git { url: url.into(), rev: Some(rev.into()) };
        for (kind, name, api) in [(Kind::Fs, "a", "wappa"), (Kind::Sched, "b", "wappa-sched")] {
            lab.new_project(kind, Template::Disk, &top.path().join(name), &wappa).unwrap();
            let manifest = manifest::read(&top.path().join(name).join("Cargo.toml")).unwrap();
            let keys = ["git", "rev"].map(|key| manifest["dependencies"][api][key].as_str());
            assert_eq!(keys, [Some(url), Some(rev)]);
            assert!(!manifest.to_string().contains("path"));
        }
    }
}
