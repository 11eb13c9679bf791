//! `inspect`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;
use wappa::{Declaration, Fact, Ino, Mount};
use wappa_os::process::own_context;
use wappa_os::{Image, ImageDevice, Use, report};

/// The arguments of `inspect`.
#[derive(Debug, PartialEq, clap::Args)]
pub struct InspectArgs {
    /// The image file or the block device.
    pub image: PathBuf,

    /// Describe this inode, and not the volume. The root is 1.
    #[arg(long, value_name = "NUMBER")]
    pub inode: Option<u64>,

    /// Print one JSON object.
    #[arg(long)]
    pub json: bool,
}

/// Prints what the file system says of the volume or of one inode.
pub fn run(declaration: &Declaration, args: &InspectArgs) -> Result<()> {
    ensure!(declaration.needs_device(), "{} has no disk to inspect", declaration.name());
    let device = ImageDevice::new(Image::open(&args.image, Use::Read)?)?;
    let mut mount = Mount::new(vec![Arc::new(device)])?;
    mount.read_only = true;
    let fact = declaration
        .inspect(&own_context(), &mount, args.inode.map(Ino))
        .map_err(|failure| anyhow!("cannot inspect {}: {failure}", args.image.display()))?;
    if args.json {
        return Ok(writeln!(io::stdout(), "{}", to_json(&fact))?);
    }
    Ok(report::print(to_lines(&fact))?)
}

fn to_json(fact: &Fact) -> Value {
    match fact {
        Fact::Number(number) => (*number).into(),
        Fact::Time(time) => time.0.into(),
        Fact::Text(text) => String::from_utf8_lossy(text).into(),
        Fact::List(items) => items.iter().map(to_json).collect(),
        Fact::Record(fields) => fields.iter().map(|(name, fact)| (*name, to_json(fact))).collect(),
        _ => Value::Null,
    }
}

/// A line for each field, and for each record of a list. What belongs to a field is indented.
fn to_lines(fact: &Fact) -> Vec<String> {
    let Fact::Record(fields) = fact else { return vec![to_line(fact)] };
    let mut lines = Vec::new();
    for (name, fact) in fields {
        let below = match fact {
            Fact::Record(_) => to_lines(fact),
            Fact::List(items) if matches!(items.first(), Some(Fact::Record(_))) => {
                items.iter().map(to_line).collect()
            }
            _ => {
                lines.push(format!("{name}: {}", to_line(fact)));
                continue;
            }
        };
        lines.push(format!("{name}:"));
        lines.extend(below.iter().map(|line| format!("  {line}")));
    }
    lines
}

fn to_line(fact: &Fact) -> String {
    match fact {
        Fact::Text(text) => match str::from_utf8(text) {
            Ok(text) => format!("{text:?}"),
            Err(_) => format!("\"{}\"", text.escape_ascii()),
        },
        Fact::Time(time) => format!("{} ns", time.0),
        Fact::List(items) => {
            format!("[{}]", items.iter().map(to_line).collect::<Vec<_>>().join(", "))
        }
        Fact::Record(fields) => {
            let fields = fields.iter().map(|(name, fact)| format!("{name}={}", to_line(fact)));
            fields.collect::<Vec<_>>().join(" ")
        }
        _ => to_json(fact).to_string(),
    }
}
