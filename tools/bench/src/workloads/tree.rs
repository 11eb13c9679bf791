//! A tree of Linux's source, under the programs that developers use on it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use wappa_os::report;

use super::{Contents, Needs, Script, Sizes, Unit, Workload, archive};
use crate::program;
use crate::trial::Trial;

const UNTAR: Workload = Workload::durable("untar", Unit::Byte);
const GREP: Workload = Workload::plain("grep", Unit::Byte);
const TAR: Workload = Workload::durable("tar", Unit::Byte);
const COPY_TREE: Workload = Workload::durable("copy-tree", Unit::Byte);
const REMOVE_TREE: Workload = Workload::durable("remove-tree", Unit::Byte);
const GIT_CLONE: Workload = Workload::durable("git-clone", Unit::Byte);
const GIT_STATUS: Workload = Workload::plain("git-status", Unit::Operation);

const STATUSES_IN_A_PASS: u64 = 4;

pub const UNPACKED: Script = Script::new(&[&UNTAR, &GREP, &TAR], unpacked)
    .needing(Needs { sources: true, ..Needs::programs(&["tar", "grep"], &[]) });
pub const COPIED: Script = Script::new(&[&COPY_TREE, &REMOVE_TREE], copied)
    .needing(Needs { sources: true, ..Needs::programs(&["tar", "diff"], &[]) });
pub const CLONED: Script = Script::new(&[&GIT_CLONE, &GIT_STATUS], cloned)
    .needing(Needs { sources: true, ..Needs::programs(&["git"], &[]) });

/// A directory with the tree as `tree.tar` and as `tree.git`, and with what grep must find. For the
/// subjects that read an archive, it also has `tree.zip` and the digest of its files.
pub struct Sources(pub PathBuf);

impl Sources {
    /// Takes the scale's part of the tree in `tarball`.
    pub fn prepare(dir: &Path, tarball: &Path, sizes: &Sizes, is_zipped: bool) -> Result<Sources> {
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
        if is_zipped {
            run_in(dir, "git", &format!("{git} archive --prefix=tree/ --output=tree.zip HEAD"))?;
            fs::write(dir.join("digest"), archive::digest(&tree)?)?;
        }
        fs::remove_dir_all(tree)?;
        Ok(Sources(dir.to_owned()))
    }

    pub fn zip(&self) -> PathBuf {
        self.0.join("tree.zip")
    }

    pub fn digest(&self) -> Result<String> {
        Ok(fs::read_to_string(self.0.join("digest"))?)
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
    let keeps_times = trial.keeps_times();
    let compare = |file: &Path| {
        let output = command_in(&dir, "tar", "--compare --file")?.arg(file).output()?;
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let fault = said.lines().find(|line| keeps_times || !line.ends_with("Mod time differs"));
        ensure!(
            output.status.success() || (fault.is_none() && output.status.code() == Some(1)),
            "tar failed to compare ({}): {}",
            output.status,
            fault.unwrap_or_default()
        );
        Ok(())
    };
    trial.time(&UNTAR, bytes, |_| tar("--extract", &archive))?;
    trial.remount()?;
    compare(&archive).context("after untar")?;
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
        compare(again).context("after tar")?;
    }
    Ok(())
}

fn copied(trial: &mut Trial, _: &Sizes, _: &Contents) -> Result<()> {
    let (sources, dir) = (trial.sources()?, trial.path().to_owned());
    program::run(command_in(&dir, "tar", "--extract --file")?.arg(sources.0.join("tree.tar")))?;
    trial.sync()?;
    trial.time(&COPY_TREE, sources.bytes()?, |_| run_in(&dir, "cp", "-a tree copy").map(drop))?;
    trial.remount()?;
    run_in(&dir, "diff", "--recursive --no-dereference tree copy").context("after copy-tree")?;
    trial.sync()?;
    trial.time(&REMOVE_TREE, sources.bytes()?, |_| run_in(&dir, "rm", "-r copy").map(drop))?;
    ensure!(!dir.join("copy").exists(), "the tree is there after remove-tree");
    Ok(())
}

fn cloned(trial: &mut Trial, sizes: &Sizes, _: &Contents) -> Result<()> {
    let (sources, dir) = (trial.sources()?, trial.path().to_owned());
    trial.time(&GIT_CLONE, sources.bytes()?, |_| {
        let mut git = command_in(&dir, "git", "clone --quiet --no-hardlinks")?;
        program::run(git.arg(sources.0.join("tree.git")).arg(".")).map(drop)
    })?;
    if trial.includes(&GIT_STATUS) {
        // Git reads every file again that is from the same second as its index.
        thread::sleep(Duration::from_secs(1));
    }
    // With no index, git has to read every file.
    trial.remount()?;
    fs::remove_file(dir.join(".git/index"))?;
    run_in(&dir, "git", "reset --quiet --refresh")?;
    run_in(&dir, "git", "diff --exit-code --stat HEAD").context("after git-clone")?;

    if trial.includes(&GIT_STATUS) {
        let status = || {
            let changes = run_in(&dir, "git", "status --porcelain")?;
            ensure!(changes.is_empty(), "git sees changes in a new clone: {changes}");
            Ok(())
        };
        status()?;
        trial.sync()?;
        let times = sizes.passes * STATUSES_IN_A_PASS;
        trial.time(&GIT_STATUS, times, |_| (0..times).try_for_each(|_| status()))?;
    }
    Ok(())
}
