//! A tree of Linux's source, under the programs that developers use on it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use wappa_os::report;

use super::{Contents, Needs, Script, Sizes, Unit, Workload};
use crate::program;
use crate::trial::Trial;

const UNTAR: Workload = Workload::durable("untar", Unit::Byte);
const GREP: Workload = Workload::plain("grep", Unit::Byte);
const TAR: Workload = Workload::durable("tar", Unit::Byte);
const GIT_CLONE: Workload = Workload::durable("git-clone", Unit::Byte);

pub const UNPACKED: Script = Script::new(&[&UNTAR, &GREP, &TAR], unpacked)
    .needing(Needs { sources: true, ..Needs::programs(&["tar", "grep"], &[]) });
pub const CLONED: Script = Script::new(&[&GIT_CLONE], cloned)
    .needing(Needs { sources: true, ..Needs::programs(&["git"], &[]) });

/// A directory with the tree as `tree.tar` and as `tree.git`, and with what grep must find.
pub struct Sources(pub PathBuf);

impl Sources {
    /// Takes the scale's part of the tree in `tarball`.
    pub fn prepare(dir: &Path, tarball: &Path, sizes: &Sizes) -> Result<Sources> {
        report::say("preparing the source tree");
        let tree = dir.join("tree");
        fs::create_dir(&tree)?;
        let mut tar = program::command("tar")?;
        tar.args(["--extract", "--no-same-owner", "--strip-components=1", "--file"]).arg(tarball);
        tar.args(["--wildcards", "--no-wildcards-match-slash", sizes.source_part]);
        program::run(tar.current_dir(&tree))?;
        run_in(dir, "tar", "--create --owner=0 --group=0 --file=tree.tar tree")?;
        fs::write(dir.join("found"), grep(dir)?)?;
        run_in(dir, "git", "init --quiet --bare tree.git")?;
        let git = "--git-dir=tree.git --work-tree=tree -c user.name=bench -c user.email=bench";
        for step in ["add --force .", "commit --quiet --message=tree", "gc --quiet"] {
            run_in(dir, "git", &format!("{git} -c gc.auto=0 {step}"))?;
        }
        fs::remove_dir_all(tree)?;
        Ok(Sources(dir.to_owned()))
    }

    fn bytes(&self) -> Result<u64> {
        Ok(fs::metadata(self.0.join("tree.tar"))?.len())
    }
}

fn command_in(dir: &Path, name: &str, words: &str) -> Result<Command> {
    let mut command = program::command(name)?;
    command.args(words.split(' ')).current_dir(dir).env("LC_ALL", "C");
    command.env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1");
    Ok(command)
}

fn run_in(dir: &Path, name: &str, words: &str) -> Result<String> {
    program::run(&mut command_in(dir, name, words)?)
}

/// How many lines it finds.
fn grep(dir: &Path) -> Result<String> {
    Ok(run_in(dir, "grep", "--recursive EXPORT_SYMBOL tree")?.lines().count().to_string())
}

fn unpacked(trial: &mut Trial, _: &Sizes, _: &Contents) -> Result<()> {
    let (sources, dir) = (trial.sources()?, trial.path().to_owned());
    let (archive, bytes) = (sources.0.join("tree.tar"), sources.bytes()?);
    let tar = |action, file: &Path| {
        program::run(command_in(&dir, "tar", action)?.arg("--file").arg(file)).map(drop)
    };
    trial.time(&UNTAR, bytes, |_| tar("--extract", &archive))?;
    trial.remount()?;
    tar("--compare", &archive).context("after untar")?;
    trial.sync()?;

    let expected = fs::read_to_string(sources.0.join("found"))?;
    trial.time(&GREP, bytes, |_| {
        let found = grep(&dir)?;
        ensure!(found == expected, "{found} lines were found, not {expected}");
        Ok(())
    })?;

    if trial.includes(&TAR) {
        let again = Path::new("again.tar");
        trial.remount()?;
        trial.time(&TAR, bytes, |_| tar("--create tree", again))?;
        trial.remount()?;
        ensure!(fs::metadata(dir.join(again))?.len() == bytes, "tar made a different archive");
        tar("--compare", again).context("after tar")?;
    }
    Ok(())
}

fn cloned(trial: &mut Trial, _: &Sizes, _: &Contents) -> Result<()> {
    let (sources, dir) = (trial.sources()?, trial.path().to_owned());
    trial.time(&GIT_CLONE, sources.bytes()?, |_| {
        let mut git = command_in(&dir, "git", "clone --quiet --no-hardlinks")?;
        program::run(git.arg(sources.0.join("tree.git")).arg(".")).map(drop)
    })?;
    // With no index, git has to read every file.
    trial.remount()?;
    fs::remove_file(dir.join(".git/index"))?;
    run_in(&dir, "git", "reset --quiet --refresh")?;
    run_in(&dir, "git", "diff --exit-code --stat HEAD").map(drop).context("after git-clone")
}
