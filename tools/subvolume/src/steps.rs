//! The steps that turn an old tree into a new one.
//!
//! First the names that go are removed or set aside, deepest first. Then the new names are made,
//! from the top. So no order of renames has to be found. Attributes come last, since the other steps
//! change times, and may need permissions that the end result lacks. But if nothing is set aside, a
//! new file gets them at once, while it is still open on both sides.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use wappa::{Span, Xattr};

use crate::comparison::{Comparison, Origin};
use crate::listing::Node;

/// A larger file may have its blocks only because they are preallocated.
const MAX_DENSE_BYTES: u64 = 64 << 10;

/// The order of the variants and of their fields is the stream's format. A path starts at the root
/// of the tree.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Step<'a> {
    Remove {
        path: &'a [u8],
    },
    /// Takes a name away, and keeps its inode under a number.
    SetAside {
        path: &'a [u8],
        number: u64,
    },
    PutBack {
        path: &'a [u8],
        number: u64,
    },
    /// Of `mode`, only the type is binding.
    Make {
        path: &'a [u8],
        mode: u32,
        device: u64,
        target: &'a [u8],
    },
    Link {
        path: &'a [u8],
        to: &'a [u8],
    },
    /// Also chooses the file for the next two steps.
    Resize {
        path: &'a [u8],
        size: u64,
    },
    Write {
        offset: u64,
        #[serde(with = "serde_bytes")]
        bytes: &'a [u8],
    },
    Punch(Span),
    Attributes {
        path: &'a [u8],
        attributes: Attributes,
    },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Seconds and nanoseconds, as is the next.
    pub atime: (i64, i64),
    pub mtime: (i64, i64),
    pub xattrs: Vec<(ByteBuf, ByteBuf)>,
}

/// Where steps go.
pub trait Sink {
    fn take(&mut self, step: &Step) -> Result<()>;

    /// Gives the chosen file this part of `source`.
    fn copy(&mut self, source: &File, span: Span) -> Result<()>;
}

fn bytes(node: &Node) -> &[u8] {
    node.path.as_os_str().as_bytes()
}

impl Comparison {
    pub fn steps(&self, sink: &mut dyn Sink) -> Result<()> {
        // For each new node, whether a step has disturbed its attributes.
        let mut is_touched = vec![false; self.new.len()];
        let successors = self.successors();
        for (index, node) in self.old.iter().enumerate().rev() {
            let (path, number) = (bytes(node), index as u64);
            match successors[index].map(|new| self.origins[new]) {
                Some(Origin::Moved(_)) => sink.take(&Step::SetAside { path, number })?,
                Some(_) => continue,
                None => sink.take(&Step::Remove { path })?,
            }
            successors[node.parent].inspect(|&parent| is_touched[parent] = true);
        }
        let has_moves = self.origins.iter().any(|origin| matches!(origin, Origin::Moved(_)));
        let (mut filled, mut is_finished) = (HashSet::new(), vec![false; self.new.len()]);
        for (index, node) in self.new.iter().enumerate() {
            let origin = self.origins[index];
            let has_name = matches!(origin, Origin::Kept(_)) || index == 0;
            if !has_name {
                (is_touched[index], is_touched[node.parent]) = (true, true);
            }
            let mut make = || {
                match origin {
                    Origin::Linked(_) => return Ok(()),
                    Origin::Moved(old) => {
                        sink.take(&Step::PutBack { path: bytes(node), number: old as u64 })?
                    }
                    _ if has_name => {}
                    _ if node.is_file() && !has_moves => {
                        is_finished[index] = true;
                        return self.make_file(node, bytes(node), sink);
                    }
                    _ => self.make(node, bytes(node), sink)?,
                }
                let is_stale = self.difference(node).is_none_or(|it| it.size || it.data.is_some());
                if node.is_file() && is_stale && filled.insert(node.ino) {
                    is_touched[index] = true;
                    self.fill(node, origin, sink)?;
                }
                anyhow::Ok(())
            };
            make().with_context(|| node.path.display().to_string())?;
        }
        for (node, origin) in self.new.iter().zip(&self.origins) {
            if let Origin::Linked(first) = *origin {
                sink.take(&Step::Link { path: bytes(node), to: bytes(&self.new[first]) })?;
            }
        }
        // What was set aside has lain in the root.
        is_touched[0] |= has_moves;
        for (index, node) in self.new.iter().enumerate().rev().filter(|it| !is_finished[it.0]) {
            if is_touched[index] || self.difference(node).is_none_or(|it| it.metadata || it.mtime) {
                self.give_attributes(node, bytes(node), sink)?;
            }
        }
        Ok(())
    }

    /// Makes a copy of a new regular file at `path`, with its attributes.
    pub fn make_file(&self, node: &Node, path: &[u8], sink: &mut dyn Sink) -> Result<()> {
        let source = self.top.path.join(&node.path);
        let file = File::open(&source)?;
        let inode = file.metadata()?;
        let (all, attributes) = (Span::new(0, inode.len()), Attributes::of(&source, &inode)?);
        sink.take(&Step::Make { path, mode: inode.mode(), device: 0, target: b"" })?;
        sink.take(&Step::Resize { path, size: all.len })?;
        match is_dense(&inode) {
            true => sink.copy(&file, all)?,
            false => copy_data(&file, all, false, sink)?,
        }
        sink.take(&Step::Attributes { path, attributes })
    }

    pub fn give_attributes(&self, node: &Node, path: &[u8], sink: &mut dyn Sink) -> Result<()> {
        let source = self.top.path.join(&node.path);
        let read = || Attributes::of(&source, &fs::symlink_metadata(&source)?);
        let attributes = read().with_context(|| node.path.display().to_string())?;
        sink.take(&Step::Attributes { path, attributes })
    }

    pub fn make(&self, node: &Node, path: &[u8], sink: &mut dyn Sink) -> Result<()> {
        let source = self.top.path.join(&node.path);
        let inode = fs::symlink_metadata(&source)?;
        let target =
            inode.is_symlink().then(|| fs::read_link(&source)).transpose()?.unwrap_or_default();
        let target = target.as_os_str().as_bytes();
        sink.take(&Step::Make { path, mode: inode.mode(), device: inode.rdev(), target })
    }

    /// Gives a file the data that it does not share with its old copy.
    fn fill(&self, node: &Node, origin: Origin, sink: &mut dyn Sink) -> Result<()> {
        let file = File::open(self.top.path.join(&node.path))?;
        let inode = file.metadata()?;
        let size = inode.len();
        sink.take(&Step::Resize { path: bytes(node), size })?;
        let Some(old) = origin.old() else {
            return copy_data(&file, Span::new(0, size), false, sink);
        };
        let mut next = self.difference(node).and_then(|it| it.data);
        while let Some(span) = next.filter(|span| span.len > 0) {
            match is_dense(&inode) {
                true => sink.copy(&file, span)?,
                false => copy_data(&file, span, true, sink)?,
            }
            if span.end() >= size {
                break;
            }
            let rest = self.top.compare(&[(self.old[old].ino, node.ino)], span.end())?;
            next = rest.first().and_then(|it| it.data);
        }
        Ok(())
    }
}

/// Looking for holes takes two calls, and is of no use in a small file that has all its blocks.
fn is_dense(file: &fs::Metadata) -> bool {
    (1..=MAX_DENSE_BYTES.min(file.blocks() * 512)).contains(&file.len())
}

fn copy_data(file: &File, span: Span, punches: bool, sink: &mut dyn Sink) -> Result<()> {
    let seek = |to| match rustix::fs::seek(file, to) {
        Err(Errno::NXIO) => Ok(span.end()),
        found => found.map(|offset| offset.min(span.end())),
    };
    let mut offset = span.offset;
    while offset < span.end() {
        let start = seek(SeekFrom::Data(offset))?;
        if punches && offset < start {
            sink.take(&Step::Punch(Span::new(offset, start - offset)))?;
        }
        offset = seek(SeekFrom::Hole(start))?;
        if start < offset {
            sink.copy(file, Span::new(start, offset - start))?;
        }
    }
    Ok(())
}

/// The names in what `listxattr` gives.
pub fn xattr_names(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|&byte| byte == 0).filter(|name| !name.is_empty())
}

/// What `call` puts into a buffer that holds any value or list.
pub fn read_xattr(call: impl Fn(&mut [u8]) -> rustix::io::Result<usize>) -> Result<Vec<u8>> {
    // The kernel clears as much as it is offered, and under FUSE pins it.
    let read = |mut buffer: Vec<u8>| call(&mut buffer).map(|len| buffer[..len].to_vec());
    match read(vec![0; 256]) {
        Err(Errno::RANGE) => Ok(read(vec![0; Xattr::MAX_VALUE_BYTES])?),
        outcome => Ok(outcome?),
    }
}

impl Attributes {
    fn of(path: &Path, it: &fs::Metadata) -> Result<Attributes> {
        let list = read_xattr(|buffer| rustix::fs::llistxattr(path, buffer))?;
        let xattr = |name: &[u8]| {
            let value = read_xattr(|buffer| rustix::fs::lgetxattr(path, name, buffer))?;
            Ok((ByteBuf::from(name), value.into()))
        };
        Ok(Attributes {
            mode: it.mode(),
            uid: it.uid(),
            gid: it.gid(),
            atime: (it.atime(), it.atime_nsec()),
            mtime: (it.mtime(), it.mtime_nsec()),
            xattrs: xattr_names(&list).map(xattr).collect::<Result<_>>()?,
        })
    }
}
