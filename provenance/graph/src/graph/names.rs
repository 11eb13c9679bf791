//! Tracks the files' names. Names do not affect what a file depends on.

use wappa_provenance::event::{Action, Displaced, FileId, Kind, Place};

use super::{Graph, Index, Location, Move, NONE, Step};

impl<'a> Graph<'a> {
    pub(super) fn take_naming(&mut self, action: Action<'a>, process: Index, step: &mut Step) {
        let (id, places) = match action {
            Action::Create { file, place, .. }
            | Action::Link { file, place }
            | Action::Copy { file, place, .. }
            | Action::Erase { file, place }
            | Action::Unlink { file, place, .. } => (file, [place, Place::NOWHERE]),
            Action::Rename { file, from, to, .. } => (file, [from, to]),
            _ => return,
        };
        let locations =
            places.map(|it| (it != Place::NOWHERE).then(|| (self.directory(it.dir), it.name)));
        step.dirs = locations.map(|location| location.map_or(NONE, |(dir, _)| dir));
        if id == FileId::HIDDEN {
            return self.hidden.names.extend(locations.into_iter().flatten());
        }
        if let Action::Rename { displaced: Some((FileId::HIDDEN, _)), .. } = action {
            self.hidden.names.extend(locations[1]);
        }
        let file = match action {
            Action::Create { kind, .. } => self.create(id, kind, process),
            Action::Copy { source, .. } => {
                self.note_copy(source, id.ino);
                self.create(id, Kind::Directory, process)
            }
            _ => self.file(id),
        };
        step.file = file;
        match (action, locations) {
            (Action::Unlink { died, .. }, [location, _]) => self.take_name(file, location, died),
            (Action::Erase { .. }, [location, _]) => {
                self.take_name(file, location, true);
                self.note_erasure(id.ino);
            }
            (Action::Rename { displaced, .. }, [from, to]) => {
                self.take_name(file, from, false);
                if let Some((other, fate)) = displaced.filter(|(other, _)| *other != FileId::HIDDEN)
                {
                    let other = self.file(other);
                    self.take_name(other, to, fate == Displaced::Died);
                    self.give_name(other, from.filter(|_| fate == Displaced::Exchanged));
                }
                self.give_name(file, to);
                self.moves.entry(file).or_default().push(Move {
                    moment: self.moment,
                    run: step.run,
                    from,
                });
            }
            (_, [location, _]) => self.give_name(file, location),
        }
    }

    fn create(&mut self, id: FileId, kind: Kind, process: Index) -> Index {
        let file = self.new_file(id.ino, Some(id.generation), kind);
        self.files[file as usize].born = Some(self.moment);
        self.files[file as usize].sole_user = Some(self.processes[process as usize].run);
        let version = &mut self.versions[self.files[file as usize].version as usize];
        (version.is_blank, version.unix_ms) = (true, Some(self.unix_ms));
        if kind != Kind::File {
            self.write(process, file);
        }
        file
    }

    fn give_name(&mut self, file: Index, location: Option<Location<'a>>) {
        let Some(location) = location else { return };
        let entry = &mut self.files[file as usize];
        entry.locations.push(location);
        // Only an older file can be a predecessor, so that the chain of predecessors cannot loop.
        if let Some(earlier) = self.vacated.remove(&location).filter(|&earlier| earlier < file) {
            entry.predecessor = earlier;
        }
    }

    fn take_name(&mut self, file: Index, location: Option<Location<'a>>, died: bool) {
        let entry = &mut self.files[file as usize];
        entry.is_dead = died;
        let Some(location) = location else { return };
        entry.locations.retain(|other| *other != location);
        entry.last_lost = Some(location);
        self.vacated.insert(location, file);
    }
}
