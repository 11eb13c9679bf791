//! Fits a list of paths into a few lines, by letting a directory stand for the files below it.

use std::path::{Path, PathBuf};

/// One line: a file, or a directory with several of the files.
#[derive(Debug, PartialEq)]
pub struct Group<'a> {
    pub path: PathBuf,
    pub files: &'a [&'a Path],
}

impl<'a> Group<'a> {
    /// `files` are sorted, so what the first and the last have in common, all have.
    fn of(files: &'a [&'a Path]) -> Group<'a> {
        let pairs = files[0].components().zip(files[files.len() - 1].components());
        Group { path: pairs.take_while(|(a, b)| a == b).map(|(a, _)| a).collect(), files }
    }

    /// A group for each entry of the directory.
    fn open(&self) -> Vec<Group<'a>> {
        let depth = self.path.components().count();
        let is_same_entry =
            |a: &&Path, b: &&Path| a.components().nth(depth) == b.components().nth(depth);
        self.files.chunk_by(is_same_entry).map(Group::of).collect()
    }
}

/// Groups sorted and distinct paths into at most `limit` lines, or else into the entries of their
/// common directory. Small directories are opened first: the few files of one's own project say more
/// than the thousands of a library.
pub fn fold<'a>(files: &'a [&'a Path], limit: usize) -> Vec<Group<'a>> {
    if files.is_empty() {
        return Vec::new();
    }
    let (mut unopened, mut settled) = (Group::of(files).open(), Vec::new());
    unopened.sort_by_key(|group| std::cmp::Reverse(group.files.len()));
    while let Some(group) = unopened.pop() {
        let entries = group.open();
        if entries.len() == 1 || settled.len() + unopened.len() + entries.len() > limit {
            settled.push(group);
        } else {
            unopened.extend(entries);
            unopened.sort_by_key(|group| std::cmp::Reverse(group.files.len()));
        }
    }
    settled.sort_by(|a, b| a.path.cmp(&b.path));
    settled
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folded(paths: &[String], limit: usize) -> Vec<(String, usize)> {
        let mut paths: Vec<_> = paths.iter().map(Path::new).collect();
        paths.sort();
        let line = |group: &Group| (group.path.display().to_string(), group.files.len());
        fold(&paths, limit).iter().map(line).collect()
    }

    #[test]
    fn a_large_directory_folds_and_a_small_one_stays_open() {
        let mut paths: Vec<_> = (0..99).map(|it| format!("/m/venv/lib/pip/{it}.py")).collect();
        paths.extend(["/m/src/a.c", "/m/src/b.c", "/m/x.whl"].map(String::from));
        let lines =
            [("/m/src/a.c", 1), ("/m/src/b.c", 1), ("/m/venv/lib/pip", 99), ("/m/x.whl", 1)];
        assert_eq!(folded(&paths, 5), lines.map(|(path, files)| (path.to_owned(), files)));
        assert_eq!(folded(&paths, 3)[0], ("/m/src".to_owned(), 2));
        assert_eq!(folded(&paths, 102).len(), 102);
    }

    /// A deleted file can have the path of a later directory.
    #[test]
    fn no_file_is_lost_or_counted_twice() {
        let paths = ["/m/a", "/m/a/b", "/m/a/c/d", "/m/e"].map(String::from);
        for (len, limit) in (0..=4).flat_map(|len| (1..=5).map(move |limit| (len, limit))) {
            assert_eq!(folded(&paths[..len], limit).iter().map(|it| it.1).sum::<usize>(), len);
        }
    }
}
