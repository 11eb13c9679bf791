//! One test on one volume, through its remounts and power cuts.

use fastrand::Rng;
use wappa::op::Op;
use wappa::{Attr, Ino, StatFs, SyncLevel};

use super::history::Durability;
use super::host::{Caches, Host, Model};
use super::{Driving, Failing, Rig, Step, Verdict, tree::Tree, volume::Volume};
use crate::{Event, Image, Recording, SimDisk};

/// A new volume with its model, to be taken through [`Step`]s.
pub struct Run {
    volume: Volume,
    model: Model,
    caches: Caches,
    /// Seeds each mount, so that no two draw the same random numbers.
    rng: Rng,
    empty_free_blocks: u64,
    next_failure: Option<(Failing, u32)>,
    has_met_failure: bool,
}

/// An unmounted volume with its model, from which any number of runs can start.
pub struct Origin {
    image: Image,
    model: Model,
    empty_free_blocks: u64,
}

impl Origin {
    /// A new volume after `steps`.
    pub fn new(rig: &Rig, steps: &[Step]) -> Verdict<Origin> {
        let mut run = Run::new(rig, 0)?;
        steps.iter().chain([&Step::Remount]).try_for_each(|&step| run.take(step))?;
        run.volume.must::<()>(&Op::Destroy)?;
        let image = run.volume.device(0)?.power_cut(0);
        Ok(Origin { image, model: run.model, empty_free_blocks: run.empty_free_blocks })
    }

    pub fn mount(&self, rig: &Rig, seed: u64) -> Verdict<Run> {
        let mut rng = Rng::with_seed(seed);
        let volume = Volume::recover(rig, self.image.clone(), rng.u64(..))?;
        let model = self.model.holding(self.model.tree.clone());
        Ok(Run::on(volume, model, rng, self.empty_free_blocks))
    }
}

impl Run {
    /// Formats and mounts.
    pub fn new(rig: &Rig, seed: u64) -> Verdict<Run> {
        let mut rng = Rng::with_seed(seed);
        let volume = Volume::create(rig, rng.u64(..))?;
        let model = Model::new(&volume, Ino::ROOT)?;
        let empty_free_blocks = volume.must::<StatFs>(&Op::Statfs)?.blocks_free;
        Ok(Run::on(volume, model, rng, empty_free_blocks))
    }

    fn on(volume: Volume, model: Model, rng: Rng, empty_free_blocks: u64) -> Run {
        let (caches, next_failure, has_met_failure) = Default::default();
        Run { volume, model, caches, rng, empty_free_blocks, next_failure, has_met_failure }
    }

    /// Takes a step, and compares what the file system answers with the model.
    pub fn take(&mut self, step: Step) -> Verdict {
        self.end_shadow_before(step)?;
        let failure = self.next_failure.take();
        match step {
            Step::Fail(what, nth) => {
                self.next_failure = Some((what, nth));
                Ok(())
            }
            Step::Shadow(steps) => self.volume.start_shadow(steps),
            Step::Remount if self.volume.disk.is_some() => self.remount(),
            Step::PowerCut(seed) if self.volume.disk.is_some() => self.power_cut(seed),
            Step::Upgrade => self.volume.upgrade(),
            _ => match failure {
                Some((what, nth)) => self.take_failing(step, what, nth),
                None => self.host().take(step),
            },
        }
    }

    /// Whether a [`Step::Fail`] has found its request.
    pub fn has_met_failure(&self) -> bool {
        self.has_met_failure
    }

    /// What the disk did since it was formatted, or since the last [`Step::PowerCut`].
    pub fn recording(&self) -> Verdict<Recording> {
        Ok(self.volume.device(0)?.recording())
    }

    /// The present, as a place in the recording.
    pub fn position(&self) -> usize {
        self.volume.position()
    }

    /// Recovers a copy of the disk as [`Recording::power_cut`] leaves it, and judges the result.
    /// This run can go on, and so can the one that it returns, whose recording has the recovery.
    pub fn examine_cut(&self, recording: &Recording, position: usize, seed: u64) -> Verdict<Run> {
        let mut rng = self.rng.clone().fork();
        let (volume, mut trees) =
            examine_cut(&self.volume.rig, &[&self.model], recording, position, seed, rng.u64(..))?;
        let model = self.model.holding(trees.remove(0));
        Ok(Run::on(volume, model, rng, self.empty_free_blocks))
    }

    /// Compares everything, then deletes it, and expects all the space back.
    pub fn finish(mut self) -> Verdict {
        self.take(Step::Remount)?;
        self.host().remove_all(Ino::ROOT)?;
        self.host().strip_root()?;
        self.host().audit()?;
        self.take(Step::Sync(SyncLevel::Settled))?;
        let free = self.volume.must::<StatFs>(&Op::Statfs)?.blocks_free;
        let expected = self.empty_free_blocks;
        let slack = self.volume.rig.slack_blocks + self.volume.private_blocks()?;
        ensure!(free.abs_diff(expected) <= slack, "{free} blocks are free, of {expected} at first");
        self.take(Step::Remount)
    }

    pub fn tree(&self) -> &Tree {
        &self.model.tree
    }

    fn host(&mut self) -> Host<'_> {
        Host { volume: &self.volume, model: &mut self.model, caches: &mut self.caches }
    }

    fn take_failing(&mut self, step: Step, what: Failing, nth: u32) -> Verdict {
        self.volume.injector.arm(what, nth);
        let mut verdict = self.host().take(step);
        let Some(failed) = self.volume.injector.disarm() else { return verdict };
        if let Err(errno) = self.volume.ask::<()>(&Op::Sync(SyncLevel::Durable)) {
            ensure!(failed != Failing::Allocation, "a lack of memory failed the volume: {errno:?}");
            verdict = self.power_cut(nth.into());
        }
        self.has_met_failure = true;
        verdict
    }

    /// The files with no name must come through that whole, with all their space.
    fn end_shadow_before(&mut self, step: Step) -> Verdict {
        if !self.volume.is_shadow() {
            return Ok(());
        }
        let nameless = |run: &Run| -> Verdict<Vec<Attr>> {
            let nodes = run.model.tree.nodes.iter().filter(|(_, node)| node.meta.attr.nlink == 0);
            nodes.map(|(&ino, _)| run.volume.must(&Op::Getattr { ino })).collect()
        };
        let before = nameless(self)?;
        self.volume.end_shadow_before(step)?;
        let change = before.into_iter().zip(nameless(self)?).find(|(old, new)| old != new);
        change.map_or(Ok(()), |(old, new)| bail!("resuming has made {new:?} of {old:?}"))
    }

    fn remount(&mut self) -> Verdict {
        self.host().close_all()?;
        self.volume.must::<()>(&Op::Destroy)?;
        self.model.tree.nodes.retain(|_, node| node.meta.attr.nlink > 0);
        self.host().note(Durability::Everything);
        let (rig, disk) = (&self.volume.rig, self.volume.device(0)?);
        Volume::check(rig, disk.power_cut(0))?;
        self.volume = Volume::mount(rig, self.volume.disk.clone(), self.rng.u64(..))?;
        self.caches = Caches::default();
        self.host().audit()
    }

    fn power_cut(&mut self, seed: u64) -> Verdict {
        self.volume.must::<()>(&Op::Shutdown)?;
        let (rig, mut rng) = (&self.volume.rig, Rng::with_seed(seed));
        let recording = self.recording()?;
        for position in cut_positions(&recording, rig.cuts, &mut rng) {
            self.examine_cut(&recording, position, rng.u64(..1000))?;
        }
        let position = recording.events().len().saturating_sub(rng.usize(..3).pow(3));
        *self = self.examine_cut(&recording, position, seed)?;
        Ok(())
    }
}

/// Up to `count` places, most of them just before a flush, where the most is at stake.
pub fn cut_positions(recording: &Recording, count: usize, rng: &mut Rng) -> Vec<usize> {
    let events = recording.events();
    let flushes = (0..events.len()).filter(|&index| events[index] == Event::Flush);
    let mut positions = rng.choose_multiple(flushes, count - count / 3);
    positions.extend((0..count / 3).map(|_| rng.usize(..=events.len())));
    positions
}

/// Returns the recovered volume, with what each model has become.
pub fn examine_cut(
    rig: &Rig,
    models: &[&Model],
    recording: &Recording,
    position: usize,
    seed: u64,
    mount_seed: u64,
) -> Verdict<(Volume, Vec<Tree>)> {
    let judge = |volume: &Volume| {
        let eager_zeros = rig.driving == Driving::PageCache;
        let judge = |model: &&Model| model.history.judge(volume, model.root, position, eager_zeros);
        models.iter().map(judge).collect::<Verdict<Vec<Tree>>>()
    };
    let examine = |image: Image| {
        Volume::check(rig, image.clone())?;
        if seed % 4 == 3 {
            let disk = SimDisk::holding(image.clone());
            judge(&Volume::mount_read_only(rig, disk.clone())?)?;
            ensure!(disk.counts().writes == 0, "a read-only mount wrote to its disk");
        }
        let volume = Volume::recover(rig, image, mount_seed)?;
        judge(&volume).map(|trees| (volume, trees))
    };
    let events = recording.events().len();
    examine(recording.power_cut(position, seed))
        .map_err(|why| format!("power cut after {position} of {events} events, seed {seed}: {why}"))
}
