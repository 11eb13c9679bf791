//! The functions in a linked object, their stack frames, and which calls which.
//!
//! Only direct calls are seen. A call through a pointer or a trait object starts a new path.

use anyhow::{Context, Result};
use object::elf::{R_AARCH64_CALL26, R_AARCH64_JUMP26};
use object::{
    Architecture, File, Object, ObjectSection, ObjectSymbol, Relocation, RelocationFlags,
    RelocationKind, RelocationTarget, SectionIndex, SymbolKind,
};
use petgraph::Direction;
use petgraph::algo::tarjan_scc;
use petgraph::graph::{DiGraph, NodeIndex};

use super::budget::HANDLER;

/// How deep a recursion is taken to go. The sorts of `core` halve their input at each level.
pub const RECURSION_DEPTH: u64 = 16;

/// The opcodes of a direct call. arm64's has the distance in words in its other bits.
const X86_CALL: u8 = 0xe8;
const ARM_CALL: u32 = 0b100101 << 26;

pub struct Function {
    pub name: String,
    /// Where it starts in `.text`.
    pub address: u64,
    size: u64,
    pub frame_bytes: u64,
}

/// Each edge has the address of its call. The nodes are in the order of their addresses.
pub struct CallGraph(pub DiGraph<Function, u64>);

pub fn demangle(symbol: &str) -> String {
    format!("{:#}", rustc_demangle::demangle(symbol))
}

/// The section and the address that a relocation refers to.
pub fn target_of(elf: &File, relocation: &Relocation) -> Option<(SectionIndex, u64)> {
    let RelocationTarget::Symbol(symbol) = relocation.target() else { return None };
    let symbol = elf.symbol_by_index(symbol).ok()?;
    // On x86 such an offset counts from its own end.
    let is_relative = elf.architecture() == Architecture::X86_64
        && matches!(relocation.kind(), RelocationKind::Relative | RelocationKind::PltRelative);
    let addend = relocation.addend() + if is_relative { 4 } else { 0 };
    Some((symbol.section_index()?, symbol.address().wrapping_add_signed(addend)))
}

fn is_call(elf: &File, relocation: &Relocation) -> bool {
    match (elf.architecture(), relocation.flags()) {
        (Architecture::Aarch64, RelocationFlags::Elf { r_type }) => {
            matches!(r_type, R_AARCH64_CALL26 | R_AARCH64_JUMP26)
        }
        _ => relocation.kind() != RelocationKind::Absolute,
    }
}

/// Where in its code a function calls its own start.
fn own_call(elf: &File, code: &[u8]) -> Option<usize> {
    if elf.architecture() == Architecture::Aarch64 {
        let is_own = |(word, index): (&[u8; 4], u32)| {
            index > 0 && u32::from_le_bytes(*word) == ARM_CALL | index.wrapping_neg() << 6 >> 6
        };
        return code.as_chunks().0.iter().zip(0..).position(is_own).map(|index| index * 4);
    }
    let is_own =
        |(bytes, end): (&[u8], i32)| bytes[0] == X86_CALL && bytes[1..] == (-end).to_le_bytes();
    code.windows(5).zip(5..).position(is_own)
}

impl CallGraph {
    pub fn new(elf: &File) -> Result<CallGraph> {
        let text = elf.section_by_name(".text").context("the object has no code")?;
        let is_function = |it: &object::Symbol| it.kind() == SymbolKind::Text && it.size() > 0;
        let in_text = elf.symbols().filter(|it| it.section_index() == Some(text.index()));
        let mut symbols: Vec<_> = in_text.filter(is_function).collect();
        symbols.sort_by_key(ObjectSymbol::address);
        symbols.dedup_by_key(|it| it.address());
        let mut graph = CallGraph(DiGraph::new());
        for it in symbols {
            let name = demangle(it.name().unwrap_or_default());
            graph.0.add_node(Function {
                name,
                address: it.address(),
                size: it.size(),
                frame_bytes: 0,
            });
        }
        graph.add_frames(elf)?;

        for (site, relocation) in text.relocations().filter(|(_, it)| is_call(elf, it)) {
            let callee = target_of(elf, &relocation).filter(|it| it.0 == text.index());
            let (caller, callee) = (graph.at(site), callee.and_then(|it| graph.at(it.1)));
            // A panic may seem to recurse, but its few frames come only once.
            let is_panic = |name: &str| name.starts_with("core::panicking") || name == HANDLER;
            let callee = callee.filter(|&it| !is_panic(&graph.0[it].name));
            caller.zip(callee).map(|(caller, callee)| graph.0.add_edge(caller, callee, site));
        }
        // The assembler resolves a function's call of itself, which leaves no relocation.
        for node in graph.0.node_indices() {
            let Function { address, size, .. } = graph.0[node];
            let code = text.data_range(address, size)?.unwrap_or_default();
            if let Some(offset) = own_call(elf, code) {
                graph.0.add_edge(node, node, address + offset as u64);
            }
        }
        Ok(graph)
    }

    fn add_frames(&mut self, elf: &File) -> Result<()> {
        let mut tables = elf.sections().filter(|it| it.name() == Ok(".stack_sizes")).peekable();
        tables.peek().context("the compiler recorded no stack sizes")?;
        for table in tables {
            // An entry is a function's address, which a relocation fills in, and then the size.
            for (offset, relocation) in table.relocations() {
                let size = table.data()?.get(offset as usize + size_of::<u64>()..).and_then(leb128);
                let size = size.context("the table of stack sizes is cut short")?;
                if let Some(node) = target_of(elf, &relocation).and_then(|it| self.at(it.1)) {
                    self.0[node].frame_bytes = size;
                }
            }
        }
        Ok(())
    }

    /// The function at an address, which may lie in the padding before it.
    pub fn at(&self, address: u64) -> Option<NodeIndex> {
        let nodes = self.0.raw_nodes();
        let index = nodes.partition_point(|it| it.weight.address + it.weight.size <= address);
        (index < nodes.len()).then(|| NodeIndex::new(index))
    }

    /// For each function, the bytes of stack on the deepest path through it.
    pub fn deepest_paths(&self) -> Vec<u64> {
        let callees_first = tarjan_scc(&self.0);
        let mut own = vec![0; self.0.node_count()];
        for cycle in &callees_first {
            let frame = |it: &NodeIndex| self.0[*it].frame_bytes + size_of::<u64>() as u64;
            // If a function calls itself, that is taken for the recursion, and the rest of its cycle
            // is passed once. So it is in the stable sort.
            let direct = cycle.iter().filter(|&&it| self.0.contains_edge(it, it)).map(frame).max();
            let mutual = cycle.iter().filter(|_| cycle.len() > 1).map(frame).max();
            let repeated = direct.or(mutual).unwrap_or(0);
            let bytes = cycle.iter().map(frame).sum::<u64>() + (RECURSION_DEPTH - 1) * repeated;
            cycle.iter().for_each(|it| own[it.index()] = bytes);
        }
        let sweep = |cycles: &mut dyn Iterator<Item = &Vec<NodeIndex>>, towards| {
            let mut depths = vec![0; own.len()];
            for cycle in cycles {
                let neighbours =
                    cycle.iter().flat_map(|&it| self.0.neighbors_directed(it, towards));
                let beyond = neighbours.map(|it| depths[it.index()]).max().unwrap_or(0);
                cycle.iter().for_each(|it| depths[it.index()] = beyond + own[it.index()]);
            }
            depths
        };
        let below = sweep(&mut callees_first.iter(), Direction::Outgoing);
        let above = sweep(&mut callees_first.iter().rev(), Direction::Incoming);
        (0..own.len()).map(|index| above[index] + below[index] - own[index]).collect()
    }

    /// `addresses`, and then the calls that lead to them, the nearest first.
    pub fn ways_to(&self, mut addresses: Vec<u64>) -> Vec<u64> {
        let (mut seen, mut next) = (vec![false; self.0.node_count()], 0);
        while let Some(&address) = addresses.get(next) {
            if let Some(node) =
                self.at(address).filter(|it| !std::mem::replace(&mut seen[it.index()], true))
            {
                addresses.extend(
                    self.0.edges_directed(node, Direction::Incoming).map(|it| *it.weight()),
                );
            }
            next += 1;
        }
        addresses
    }
}

fn leb128(bytes: &[u8]) -> Option<u64> {
    let last = bytes.iter().take(9).position(|byte| byte & 0x80 == 0)?;
    Some(bytes[..=last].iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}
