//! Prints an answer in Wappa's own JSON format. An answer can be large, so it is streamed.

use std::borrow::Cow;
use std::io::{self, Write};

use serde::Serialize;
use wappa_prov::{History, Node, Run, Subject};

use crate::{Answer, Out, text};

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Described<'a> {
    File {
        paths: Vec<Cow<'a, str>>,
        inode: u64,
        generation: u32,
        version: u32,
        standing: &'static str,
        written: Option<String>,
    },
    Process(Process),
    Pipe,
    Terminal,
    Elsewhere,
}

#[derive(Serialize)]
struct Process {
    name: String,
    pid: u32,
    uid: u32,
    started: String,
    program: Option<String>,
    arguments: Option<Vec<String>>,
    directory: Option<String>,
    exit_status: Option<i32>,
}

impl From<Run> for Process {
    fn from(run: Run) -> Process {
        let command = run.command.as_ref();
        Process {
            name: text::unicode(&run.name).into(),
            pid: run.pid,
            uid: run.uid,
            started: text::time(run.started_ms),
            program: command.map(|it| text::unicode(&it.program).into()),
            arguments: command
                .map(|it| it.arguments.iter().map(|word| text::unicode(word).into()).collect()),
            directory: command.map(|it| text::unicode(&it.directory).into()),
            exit_status: run.status.and_then(|status| status.code()),
        }
    }
}

#[derive(Serialize)]
struct Entry<'a> {
    #[serde(flatten)]
    described: Described<'a>,
    inputs: &'a [usize],
}

fn entry<'a>(history: &History, node: &'a Node) -> Entry<'a> {
    let described = match &node.subject {
        Subject::Version(version) => Described::File {
            paths: version.paths.iter().map(text::unicode).collect(),
            inode: version.ino,
            generation: version.generation,
            version: version.number,
            standing: text::standing(version),
            written: version.written_ms.map(text::time),
        },
        Subject::Run(id) => Described::Process(history.run(*id).into()),
        Subject::Pipe => Described::Pipe,
        Subject::Terminal => Described::Terminal,
        _ => Described::Elsewhere,
    };
    Entry { described, inputs: &node.inputs }
}

pub fn write(answer: &Answer, out: &mut Out) -> io::Result<()> {
    let lineage = answer.lineage;
    write!(out, r#"{{"complete":{}"#, lineage.gaps.is_empty())?;
    write_list(out, r#","gaps":"#, lineage.gaps.iter().map(|gap| gap.name()))?;
    write_list(out, r#","files":"#, answer.scope.files(lineage).into_iter().map(text::unicode))?;
    write_list(out, r#","roots":"#, &lineage.roots)?;
    write_list(out, r#","nodes":"#, lineage.nodes.iter().map(|node| entry(answer.history, node)))?;
    writeln!(out, "}}")
}

pub fn write_list(
    out: &mut Out,
    before: &str,
    items: impl IntoIterator<Item: Serialize>,
) -> io::Result<()> {
    out.write_all(before.as_bytes())?;
    Ok(serde::Serializer::collect_seq(&mut serde_json::Serializer::new(out), items)?)
}
