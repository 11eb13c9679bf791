//! What `wappa inspect` shows of a store.

use alloc::{string::ToString, vec, vec::Vec};

use wappa::{Fact, Failure, Mount, Result};

use crate::engine::Engine;
use crate::log::Replay;
use crate::walk::{Visit, WalkEvent};
use crate::{Schema, open, superblock};

pub(crate) fn inspect(
    mount: &Mount,
    schema: &Schema,
) -> Result<Vec<(&'static str, Fact)>, Failure> {
    let disk = open::disk(mount)?;
    let superblock = superblock::find(&disk, schema)?.superblock;
    let mut facts = vec![("superblock", superblock.describe())];
    match Engine::at_checkpoint(mount, schema, disk, superblock) {
        Ok(engine) => {
            facts.extend([("tree", engine.describe_tree()?), ("log", engine.describe_log()?)])
        }
        Err(failure) => facts.push(("damage", Fact::text(failure.to_string()))),
    }
    Ok(facts)
}

impl Engine {
    fn describe_tree(&self) -> Result<Fact> {
        let (mut nodes, mut damages) = (Vec::new(), Vec::new());
        let (mut items, mut value_bytes) = (0, 0);
        self.walk(&mut |event| match event {
            WalkEvent::Node(step, visit) => {
                nodes.resize(nodes.len().max(step.level + 1), 0);
                nodes[step.level] += u64::from(visit == Visit::First);
            }
            WalkEvent::Item { value, .. } => {
                (items, value_bytes) = (items + 1, value_bytes + value.len() as u64)
            }
            WalkEvent::Damage(_, damage) => damages.push(Fact::text(damage.to_string())),
        })?;
        Ok(Fact::Record(vec![
            ("nodes_by_level", Fact::List(nodes.into_iter().map(Fact::Number).collect())),
            ("items", Fact::Number(items)),
            ("value_bytes", Fact::Number(value_bytes)),
            ("damage", Fact::List(damages)),
        ]))
    }

    fn describe_log(&self) -> Result<Fact> {
        let mut commits = Vec::new();
        let outcome = self.read_log(Replay::Everything, &mut |commit| {
            commits.push(Fact::Record(vec![
                ("block", Fact::Number(commit.block.get())),
                ("first_transaction", Fact::Number(commit.first_sequence.get())),
                ("transactions", Fact::Number(commit.records().count() as u64)),
                ("bytes", Fact::Number(commit.payload.len() as u64)),
            ]));
            Ok(())
        });
        let damage = outcome.err().map(|damage| Fact::text(damage.to_string()));
        Ok(Fact::Record(vec![
            ("commits", Fact::List(commits)),
            ("damage", Fact::List(damage.into_iter().collect())),
        ]))
    }
}
