//! An answer in W3C PROV-JSON. Runs are activities, users are agents, and the rest are entities.

use std::io::{self, Write};

use serde_json::{Value, json};
use wappa_prov::Subject;

use crate::{Answer, Out, text};

pub fn write(answer: &Answer, out: &mut Out) -> io::Result<()> {
    let nodes = &answer.lineage.nodes;
    let mut document = json!({ "prefix": { "wappa": "urn:x-wappa:" } });
    let mut add = |kind: &str, id: String, record: Value| document[kind][id] = record;
    let id = |index: usize| format!("wappa:n{index}");
    let is_run = |index: usize| matches!(nodes[index].subject, Subject::Run(_));

    for (index, node) in nodes.iter().enumerate() {
        let own = id(index);
        match &node.subject {
            Subject::Version(version) => {
                let mut entity = json!({
                    "prov:type": "file",
                    "wappa:inode": version.ino,
                    "wappa:generation": version.generation,
                    "wappa:version": version.number,
                    "wappa:standing": text::standing(version),
                });
                if let Some(path) = version.paths.first() {
                    entity["prov:label"] = text::unicode(path).into();
                }
                add("entity", own.clone(), entity);
            }
            Subject::Run(run) => {
                let run = answer.history.run(*run);
                let mut activity = json!({
                    "prov:startTime": text::time(run.started_ms),
                    "prov:label": text::unicode(&run.name),
                    "wappa:pid": run.pid,
                });
                if let Some(command) = &run.command {
                    activity["wappa:command"] = text::words(&command.arguments).into();
                    activity["wappa:directory"] = text::unicode(&command.directory).into();
                }
                let agent = format!("wappa:user{}", run.uid);
                add("activity", own.clone(), activity);
                add("agent", agent.clone(), json!({ "wappa:uid": run.uid }));
                let association = json!({ "prov:activity": own, "prov:agent": agent });
                add("wasAssociatedWith", format!("_:a{index}"), association);
            }
            Subject::Pipe => add("entity", own.clone(), json!({ "prov:type": "pipe" })),
            Subject::Terminal => add("entity", own.clone(), json!({ "prov:type": "terminal" })),
            _ => add("entity", own.clone(), json!({ "prov:type": "elsewhere" })),
        }
        for &input in &node.inputs {
            let (kind, own_role, input_role) = match (is_run(index), is_run(input)) {
                (true, true) => ("wasInformedBy", "prov:informed", "prov:informant"),
                (true, false) => ("used", "prov:activity", "prov:entity"),
                (false, true) => ("wasGeneratedBy", "prov:entity", "prov:activity"),
                (false, false) => ("wasDerivedFrom", "prov:generatedEntity", "prov:usedEntity"),
            };
            add(
                kind,
                format!("_:e{index}-{input}"),
                json!({ own_role: own, input_role: id(input) }),
            );
        }
    }
    let gaps: Vec<_> = answer.lineage.gaps.iter().map(|gap| gap.name()).collect();
    if !gaps.is_empty() {
        add(
            "entity",
            "wappa:answer".into(),
            json!({ "prov:label": "may be incomplete", "wappa:gap": gaps }),
        );
    }
    writeln!(out, "{document}")
}
