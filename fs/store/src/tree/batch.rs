//! Nodes on their way to the device.

use super::Node;
use crate::disk::Disk;
use crate::error::Result;
use crate::layout::Run;
use crate::memory::{self, List, Staging};

/// Nodes in their disk form, which are written together.
pub(crate) struct NodeBatch {
    staging: Staging,
    /// One for each node in `staging`.
    checksums: List<u32>,
}

impl NodeBatch {
    pub fn with_capacity(nodes: usize) -> NodeBatch {
        let mut staging = Staging::default();
        staging.grow_to(nodes);
        NodeBatch { staging, checksums: List::default() }
    }

    /// Adds a node, which `fill` packs and seals. Both return the node's checksum.
    pub fn add(&mut self, fill: impl FnOnce(&mut Node) -> u32) -> u32 {
        let checksum = fill(Node::of_mut(self.staging.block(self.checksums.len())));
        self.checksums.push(checksum);
        checksum
    }

    /// Writes the nodes across `runs`, and leaves the batch empty.
    pub fn write(&mut self, disk: &Disk, runs: impl Iterator<Item = Run>, seed: u32) -> Result<()> {
        disk.scatter(runs, &self.staging)?;
        // A node that is intact after its write was so during it. Nothing refers to it yet.
        let checksums = core::mem::take(&mut self.checksums);
        memory::verify("a written node", || {
            checksums.iter().enumerate().all(|(index, checksum)| {
                let seal = Node::of_mut(self.staging.block(index)).unseal(seed);
                seal.is_some_and(|seal| seal.checksum == checksum)
            })
        });
        Ok(())
    }
}
