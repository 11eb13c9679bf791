//! Reachability in the graph. In both directions, nodes are returned in order of creation.

use super::{Graph, Index};

impl Graph<'_> {
    /// `roots`, and all that they depend on.
    pub fn upstream(&self, roots: &[Index]) -> Vec<Index> {
        self.reach(roots, |node| self.inputs(node))
    }

    /// `roots`, and all that depends on them.
    pub fn downstream(&self, roots: &[Index]) -> Vec<Index> {
        let nodes = 0..self.nodes.len() as Index;
        let mut edges: Vec<_> =
            nodes.flat_map(|it| self.inputs(it).map(move |input| (input, it))).collect();
        edges.sort_unstable();
        self.reach(roots, |node| {
            let first = edges.partition_point(|&(input, _)| input < node);
            edges[first..].iter().take_while(move |(input, _)| *input == node).map(|edge| edge.1)
        })
    }

    fn reach<I: Iterator<Item = Index>>(
        &self,
        roots: &[Index],
        next: impl Fn(Index) -> I,
    ) -> Vec<Index> {
        let (mut is_reached, mut unvisited) = (vec![false; self.nodes.len()], roots.to_vec());
        while let Some(node) = unvisited.pop() {
            if !std::mem::replace(&mut is_reached[node as usize], true) {
                unvisited.extend(next(node));
            }
        }
        (0..).zip(is_reached).filter_map(|(node, is_reached)| is_reached.then_some(node)).collect()
    }
}
