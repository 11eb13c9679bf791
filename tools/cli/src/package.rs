//! `wappa package`: the packages' files that follow from this program. `packaging/` has the rest.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;
use wappa_lab::Lab;

use crate::release::VERSION;
use crate::{file_systems, mount_helper, sched};

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/wappa"),
    (Shell::Fish, "fish/vendor_completions.d/wappa.fish"),
    (Shell::Zsh, "zsh/vendor-completions/_wappa"),
];

#[derive(clap::Subcommand)]
enum Part {
    /// Manual pages and completions, under a directory such as /usr/share.
    Manuals { share: PathBuf },
    /// The trees for DKMS, under the roots of two packages.
    Dkms { hosts: PathBuf, hosted: PathBuf },
}

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    part: Part,
}

pub fn run(args: &Args) -> Result<()> {
    match &args.part {
        Part::Manuals { share } => write_manuals(share),
        Part::Dkms { hosts, hosted } => {
            let lab = Lab::new()?;
            let policies = sched::BUILT_IN.map(|name| sched::crate_dir(&lab, name));
            lab.dkms_trees(&file_systems::crate_dirs(&lab), &policies, hosts, hosted)
        }
    }
}

fn write_manuals(share: &Path) -> Result<()> {
    // The completions would offer hidden commands too.
    let all = crate::Command::command();
    let mut wappa = clap::Command::new("wappa")
        .version(VERSION)
        .about(all.get_about().cloned().unwrap_or_default())
        .subcommands(all.get_subcommands().filter(|it| !it.is_hide_set()).cloned())
        .subcommand_required(true)
        .disable_help_subcommand(true);

    for (command, name) in [("mkfs", "mkfs.wappafs"), ("fsck", "fsck.wappafs")] {
        let command = all.find_subcommand(command).context("a command is missing")?;
        write_pages(share, "8", &command.clone().name(name))?;
    }
    write_pages(share, "8", &mount_helper::Args::command())?;
    for (shell, path) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut wappa.clone(), "wappa", &mut script);
        write(&share.join(path), &script)?;
    }
    wappa.build();
    write_pages(share, "1", &wappa)
}

/// One for the command, and one for each below it.
fn write_pages(share: &Path, section: &str, command: &clap::Command) -> Result<()> {
    let man = Man::new(command.clone()).section(section).source(format!("Wappa {VERSION}"));
    let mut page = Vec::new();
    man.render(&mut page)?;
    write(&share.join(format!("man/man{section}")).join(man.get_filename()), &page)?;
    command.get_subcommands().try_for_each(|below| write_pages(share, section, below))
}

fn write(path: &Path, contents: &[u8]) -> Result<()> {
    let written =
        fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(path, contents));
    written.with_context(|| format!("cannot write {}", path.display()))
}
