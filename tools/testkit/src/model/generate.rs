//! Random steps that mostly make sense for the model as it stands.

use fastrand::Rng;
use wappa::{Fallocate, FileType, RenameMode, Seek, Span, SyncLevel, XattrMode};

use super::tree::{Node, Tree};
use super::{At, Failing, Id, Label, Rig, Step, Writing};

const FILE_TYPES: [FileType; 5] = [
    FileType::Symlink,
    FileType::Fifo,
    FileType::Socket,
    FileType::CharDevice,
    FileType::BlockDevice,
];

/// A copy can double the model, so a larger one gets none.
const MOST_COPIED_NODES: usize = 400;

pub struct Generator {
    rng: Rng,
    /// How many more steps to make. A burst counts as one.
    left: usize,
    last_id: u32,
    /// The rest of a burst, last step first.
    queued: Vec<Step>,
    /// The file of the last step on data, to which the next one tends to return.
    focus: Id,
    /// How many names a directory can have. Each seed has its own, as with the shares.
    labels: u32,
    /// The percentages of steps on names, attributes and data. The rest are on the volume.
    shares: [u32; 3],
    fills: bool,
    power_cuts: bool,
    upgrades: bool,
    upgrades_format: bool,
    shares_blocks: bool,
    subvolumes: bool,
    shadows: bool,
    failures: bool,
}

impl Generator {
    pub fn new(rig: &Rig, seed: u64) -> Generator {
        let mut rng = Rng::with_seed(seed);
        let labels = [4, 8, 24, 400][rng.usize(..4)];
        let shares = [[35, 15, 40], [70, 15, 10], [8, 4, 80], [25, 50, 20]];
        let (shares, fills, power_cuts) = (shares[rng.usize(..4)], rig.fills, rig.power_cuts);
        Generator {
            rng,
            left: rig.steps,
            last_id: 0,
            queued: Vec::new(),
            focus: Id::ROOT,
            labels,
            shares,
            fills,
            power_cuts,
            upgrades_format: rig.upgrades_format,
            shares_blocks: rig.shares_blocks,
            subvolumes: rig.subvolumes,
            upgrades: rig.upgrades,
            shadows: rig.shadow().is_some(),
            failures: rig.failures,
        }
    }

    pub fn next(&mut self, tree: &Tree) -> Option<Step> {
        if self.queued.is_empty() {
            self.left = self.left.checked_sub(1)?;
            self.queued = match self.rng.u32(..250) {
                _ if self.left == 0 && self.power_cuts => {
                    vec![Step::PowerCut(self.rng.u64(..1000))]
                }
                0 => self.burst(tree),
                1..15 if self.upgrades => vec![Step::Upgrade],
                15..35 if self.shadows => vec![Step::Shadow(self.one_of([0, 0, 0, 1, 8, 40]))],
                35..110 if self.failures => self.failure(tree),
                110..116 if self.upgrades_format => vec![Step::Scrub, Step::UpgradeFormat],
                116..118 => vec![Step::Scrub],
                118..121 if self.subvolumes => self.burst(tree),
                121..140 if self.subvolumes => {
                    // Only the nodes that a checkpoint has written can be shared.
                    let settle = self.rng.bool().then_some(Step::Sync(SyncLevel::Settled));
                    [self.on_subvolumes(tree)].into_iter().chain(settle).collect()
                }
                _ => vec![self.single(tree)],
            };
        }
        self.queued.pop()
    }

    fn single(&mut self, tree: &Tree) -> Step {
        let ([names, attributes, data], roll) = (self.shares, self.rng.u32(..100));
        match roll {
            _ if self.subvolumes && self.rng.u8(..25) == 0 => self.on_subvolumes(tree),
            _ if roll < names => self.on_names(tree),
            _ if roll < names + attributes => self.on_attributes(tree),
            _ if roll < names + attributes + data => self.on_data(tree),
            _ => self.on_volume(tree),
        }
    }

    /// A step with a failure. After a checkpoint, the file system has the most to read and to copy.
    fn failure(&mut self, tree: &Tree) -> Vec<Step> {
        let (what, most) = (self.one_of(Failing::ALL), self.one_of([1, 3, 12]));
        let mut steps = vec![self.single(tree), Step::Fail(what, self.rng.u32(1..=most))];
        steps.extend(self.rng.bool().then_some(Step::Sync(SyncLevel::Settled)));
        steps
    }

    /// Many like steps, for the sizes at which trees split, logs wrap and deletions go in parts.
    fn burst(&mut self, tree: &Tree) -> Vec<Step> {
        let (At(dir, _), count) = (self.place(tree), self.rng.u32(20..200));
        let file = self.node(tree, |node| node.meta.file_type() == FileType::Regular).id;
        let (kind, how) = (self.rng.u8(..7), self.one_of([Writing::Cached, Writing::Direct]));
        self.focus = file;
        let step = |index: u32| match (kind, At(dir, Label(index))) {
            (0, at) => Step::Make(self.new_id(), at, FileType::Regular, 2 * index),
            (1, at) => Step::Link(file, at),
            (2, _) => Step::Remove(self.entry(tree)),
            (3, _) => Step::SetXattr(file, Label(index % 40), 20 * index, XattrMode::Either),
            (4, _) if index.is_multiple_of(2) => Step::Fsync(file, false),
            (4, _) => Step::SetXattr(file, Label(3), 9000, XattrMode::Either),
            _ => Step::Write(file, Span::new(u64::from(index) * 8192, 100), how),
        };
        (0..count).map(step).collect()
    }

    fn on_names(&mut self, tree: &Tree) -> Step {
        let (at, variety) = (self.place(tree), self.rng.u32(..1000));
        match self.rng.u32(..100) {
            0..22 => Step::Make(self.new_id(), at, FileType::Regular, variety),
            22..30 => Step::Make(self.new_id(), at, FileType::Directory, variety),
            30..34 => Step::Make(self.new_id(), at, FileType::Symlink, variety),
            34..37 => Step::Make(self.new_id(), at, self.one_of(FILE_TYPES), variety),
            37..39 => Step::Tmpfile(self.new_id()),
            39..46 => Step::Link(self.node(tree, |node| !node.meta.attr.mode.is_dir()).id, at),
            46..58 => Step::Remove(self.entry(tree)),
            58..76 => {
                use RenameMode::{Exchange, NoReplace, Replace};
                let to = if self.rng.bool() { at } else { self.entry(tree) };
                let whiteout = (self.rng.u8(..6) == 0).then(|| self.new_id());
                let mode = self.one_of([Replace, Replace, NoReplace, Exchange]);
                Step::Rename(self.entry(tree), to, mode, whiteout)
            }
            76..78 => Step::Lookup(at),
            78..84 => Step::Forget(self.node(tree, |node| node.meta.attr.nlink == 0).id),
            84..87 => Step::Forget(self.node(tree, |_| true).id),
            87..89 => {
                let position = self.rng.u64(..) >> self.rng.u32(1..64);
                Step::ListFrom(at.0, position)
            }
            _ => Step::List(at.0, self.one_of([1, 2, 3, 40])),
        }
    }

    fn on_attributes(&mut self, tree: &Tree) -> Step {
        let (id, label) = (self.node(tree, |_| true).id, Label(self.rng.u32(3..8)));
        match self.rng.u32(..100) {
            0..25 => Step::Change(id, self.rng.u32(..1000)),
            25..60 => {
                use XattrMode::{Create, Either, Replace};
                let most = self.one_of([0, 40, 40, 300, 1100, 5000, 65536]);
                let len = if self.rng.bool() { most } else { self.rng.u32(..=most) };
                Step::SetXattr(id, label, len, self.one_of([Either, Either, Create, Replace]))
            }
            60..72 => Step::RemoveXattr(self.node(tree, |n| !n.meta.xattrs.is_empty()).id, label),
            72..78 => Step::Open(id),
            78..84 => Step::Close(id),
            84..90 => Step::Private(label.0, self.one_of([None, Some(0), Some(30), Some(960)])),
            _ => Step::Inspect(id),
        }
    }

    fn on_data(&mut self, tree: &Tree) -> Step {
        let is_file = |node: &Node| node.meta.file_type() == FileType::Regular;
        let focus = tree.find(self.focus).filter(|_| self.rng.u8(..4) > 0);
        let file = focus.map_or_else(|| self.node(tree, is_file), |ino| &tree.nodes[&ino]);
        if !is_file(file) {
            self.focus = self.new_id();
            return Step::Make(self.focus, self.place(tree), FileType::Regular, 0);
        }
        let (id, span, keep_size) = (file.id, self.span(file), self.rng.bool());
        let wide = if self.rng.bool() { span } else { Span::new(0, 1 << 62) };
        self.focus = id;
        if self.shares_blocks && self.rng.u8(..6) == 0 {
            let to = self.node(tree, is_file);
            let whole = (Span::new(0, file.data.size().min(300_000)), 0);
            let part = (span, self.span(to).offset);
            let (span, offset) = self.one_of([whole, part, part]);
            self.focus = self.one_of([id, to.id]);
            if self.rng.u8(..6) == 0 {
                return Step::Dedupe(id, part.0, to.id);
            }
            return Step::Share(id, span, to.id, offset);
        }
        match self.rng.u32(..100) {
            0..30 => Step::Write(id, span, Writing::Cached),
            30..34 => Step::Write(id, span, Writing::Short),
            34..40 => Step::Write(id, span, Writing::Direct),
            40..50 => Step::Read(id, span),
            50..54 => Step::Seek(id, span.offset, self.one_of([Seek::Data, Seek::Hole])),
            54..63 => Step::Truncate(id, span.offset),
            63..67 => Step::Fallocate(id, span, Fallocate::Allocate { keep_size }),
            67..70 => Step::Fallocate(id, span, Fallocate::Zero { keep_size }),
            70..74 => Step::Fallocate(id, span, Fallocate::Punch),
            74 => Step::Fallocate(id, Span::new(span.offset, 1 << 41), Fallocate::Punch),
            75..84 => Step::WriteBack(id, wide),
            84..87 if self.fills => Step::Fill(id, self.one_of([0, 1, 8, 60])),
            84..87 => Step::FailWriteBack(id, wide),
            87..95 => Step::Complete(id, self.rng.u32(..1000)),
            95 => Step::Inspect(id),
            _ => Step::Fsync(id, keep_size),
        }
    }

    fn on_subvolumes(&mut self, tree: &Tree) -> Step {
        let [root, other] = [(); 2].map(|()| self.node(tree, |it| it.meta.subvolume.is_some()));
        let (dir, at) = (self.node(tree, |node| node.meta.attr.mode.is_dir()).id, self.place(tree));
        match self.rng.u32(..100) {
            0..8 => Step::MakeSubvolume(self.new_id(), at),
            8..45 if tree.nodes.len() < MOST_COPIED_NODES => {
                let source = self.one_of([Id::ROOT, Id::ROOT, root.id, root.id, dir]);
                Step::CopySubvolume(source, self.new_id(), at, self.rng.u8(..3) == 0)
            }
            8..68 => {
                let place = |(dir, name): (_, Vec<u8>)| At(tree.nodes[&dir].id, Label::of(&name));
                Step::DeleteSubvolume(tree.name_of(root.meta.attr.ino).map_or(at, place))
            }
            68..73 => Step::LimitSubvolume(root.id, self.rng.bool()),
            73..86 => Step::CompareSubvolumes(self.one_of([Id::ROOT, other.id]), root.id),
            _ => Step::Swap([self.entry(tree), self.entry(tree), at], self.rng.u8(..4) == 0),
        }
    }

    fn on_volume(&mut self, tree: &Tree) -> Step {
        let id = self.node(tree, |_| true).id;
        match self.rng.u32(..100) {
            0..30 => Step::Fsync(id, self.rng.bool()),
            30..42 => Step::Sync(self.one_of([SyncLevel::Durable, SyncLevel::Settled])),
            42..50 => Step::Remount,
            50..62 if self.power_cuts => Step::PowerCut(self.rng.u64(..1000)),
            62..80 if self.fills => {
                let file = self.node(tree, |node| node.meta.file_type() == FileType::Regular);
                Step::Fill(file.id, self.one_of([0, 1, 8, 60]))
            }
            _ => Step::Probe(id, self.rng.u32(..1000)),
        }
    }

    fn span(&mut self, file: &Node) -> Span {
        let size = file.data.size();
        let pages: Vec<u64> = file.data.pages().collect();
        let page = self.rng.choice(pages).unwrap_or(0) * 4096;
        let offset = match self.rng.u32(..100) {
            0..10 => 0,
            10..30 => size,
            30..40 => size.saturating_sub(self.rng.u64(..6000)),
            40..50 => size.saturating_add(self.rng.u64(..20_000)),
            50..80 => page + self.rng.u64(..8192),
            80..96 => self.rng.u64(..1 << 20),
            _ => {
                self.one_of([1 << 31, 1 << 32, 1 << 40, 1 << 44, i64::MAX as u64])
                    - self.rng.u64(..9000)
            }
        };
        let most = self.one_of([20, 300, 3000, 5000, 20_000, 20_000, 70_000, 150_000]);
        let (len, unit) = (self.rng.u64(1..=most), self.one_of([1, 1, 512, 4096]));
        Span::new(offset.min(i64::MAX as u64) / unit * unit, len.next_multiple_of(unit))
    }

    /// An inode that is `wanted`, or any if none is.
    fn node<'a>(&mut self, tree: &'a Tree, wanted: impl Fn(&Node) -> bool) -> &'a Node {
        let mut nodes: Vec<&Node> = tree.nodes.values().map(|node| &**node).collect();
        if nodes.iter().any(|node| wanted(node)) {
            nodes.retain(|node| wanted(node));
        }
        nodes[self.rng.usize(..nodes.len())]
    }

    /// A name that may or may not exist.
    fn place(&mut self, tree: &Tree) -> At {
        let dir = self.node(tree, |node| node.meta.attr.mode.is_dir()).id;
        At(self.one_of([Id::ROOT, dir, dir]), Label(self.rng.u32(..self.labels) + 3))
    }

    /// A name that exists, if any does.
    fn entry(&mut self, tree: &Tree) -> At {
        let dir = self.node(tree, |node| !node.meta.entries.is_empty());
        let name = self.rng.choice(dir.meta.entries.keys());
        At(dir.id, name.map_or(Label(0), |name| Label::of(name)))
    }

    fn new_id(&mut self) -> Id {
        self.last_id += 1;
        Id(self.last_id)
    }

    fn one_of<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.rng.usize(..N)]
    }
}
