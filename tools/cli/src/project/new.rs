//! `wappa new`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use wappa_lab::{Dependency, Kind, Lab, Template};
use wappa_os::report;

#[derive(clap::Args)]
pub struct Args {
    /// What to make.
    #[arg(value_enum)]
    kind: Kind,
    /// The new directory. Its last part names the crate and the kernel module.
    #[arg(value_name = "NAME")]
    dir: PathBuf,
    /// What a file system starts as [default: disk].
    #[arg(long, value_enum)]
    template: Option<Template>,
    /// Depend on this checkout of Wappa [default: the source of this program].
    #[arg(long, value_name = "DIR")]
    path: Option<PathBuf>,
    /// Depend on Wappa in this git repository.
    #[arg(long, value_name = "URL", conflicts_with = "path", value_parser = parse_url)]
    git: Option<String>,
    /// The commit or tag in that repository [default: the newest, at the first build].
    #[arg(long, requires = "git", conflicts_with = "path", value_parser = NonEmptyStringValueParser::new())]
    rev: Option<String>,
}

pub fn run(Args { kind, dir, template, path, git, rev }: Args) -> Result<()> {
    ensure!(
        kind == Kind::Fs || template.is_none(),
        "a scheduler has only one template; leave out --template"
    );
    let lab = Lab::new()?;
    let wappa = match git {
        Some(url) => Dependency::Git { url, rev },
        None => Dependency::Path(path.unwrap_or_else(|| lab.source_dir().to_owned())),
    };
    lab.new_project(kind, template.unwrap_or_default(), &dir, &wappa)?;
    let options = match template {
        Some(Template::Archive) => " --image FILE.zip",
        Some(Template::Object) => " --image s3://BUCKET",
        _ => "",
    };
    Ok(report::print([format!("made {}; go there, and run `wappa test{options}`", dir.display())])?)
}

/// Cargo takes neither a bare path nor `USER@HOST:PATH`, as git would.
fn parse_url(text: &str) -> Result<String, &'static str> {
    let url = text.contains("://").then(|| text.to_owned());
    url.ok_or("give a URL that starts with https://, ssh:// or file://")
}
