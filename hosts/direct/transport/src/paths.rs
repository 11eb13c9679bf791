//! The directories that paths have led through. They are pinned, and forgotten all at once when a
//! directory is moved, removed or restricted.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use hashbrown::HashMap;
use wappa::sync::RwLock;
use wappa::{Attr, Errno, Features, Ino};
use wappa_core::{Reference, Request};

const MAX_DIRS: usize = 16 << 10;

/// What decides who may do what in a directory. The times and links in `attr` may be old.
#[derive(Clone, Copy)]
pub struct Dir {
    pub attr: Attr,
    /// The file system's, without extended attributes if this has no ACL to look for.
    pub features: Features,
}

impl Dir {
    pub fn examine(request: &Request, attr: Attr) -> Dir {
        let mut features = request.core.config.features;
        let is_absent =
            |name: &&[u8]| request.fs.getxattr(request.cx, attr.ino, name) == Err(Errno::ENODATA);
        let acls: [&[u8]; 2] = [b"system.posix_acl_access", b"system.posix_acl_default"];
        if features.contains(Features::XATTRS) && acls.iter().all(is_absent) {
            features -= Features::XATTRS;
        }
        Dir { attr, features }
    }
}

#[derive(Default)]
pub struct Paths {
    known: RwLock<Known>,
    /// Whether the file system has changed something by itself.
    is_stale: AtomicBool,
}

#[derive(Default)]
struct Known {
    /// The root has an empty name in itself.
    by_parent: HashMap<Ino, HashMap<Box<[u8]>, Dir>>,
    count: usize,
}

impl Paths {
    #[inline]
    pub fn get(&self, parent: Ino, name: &[u8]) -> Option<Dir> {
        let dir = *self.known.read().by_parent.get(&parent)?.get(name)?;
        (!self.is_stale()).then_some(dir)
    }

    /// Gives the pin back if it does not need it.
    pub fn keep<'a>(
        &self,
        parent: Ino,
        name: &[u8],
        dir: Dir,
        pin: Reference<'a>,
    ) -> Option<Reference<'a>> {
        let known = &mut *self.known.write();
        if known.count >= MAX_DIRS
            || known.by_parent.get(&parent).is_some_and(|it| it.contains_key(name))
        {
            return Some(pin);
        }
        known.by_parent.entry(parent).or_default().insert(name.into(), dir);
        known.count += 1;
        pin.keep();
        None
    }

    #[inline]
    pub fn is_stale(&self) -> bool {
        self.is_stale.load(SeqCst)
    }

    pub fn distrust(&self) {
        self.is_stale.store(true, SeqCst);
    }

    pub fn needs_clearing(&self) -> bool {
        self.is_stale() || self.known.read().count >= MAX_DIRS
    }

    /// The request holds the tree lock exclusively.
    pub fn clear(&self, request: &Request) {
        self.is_stale.store(false, SeqCst);
        let known = std::mem::take(&mut *self.known.write());
        known
            .by_parent
            .values()
            .flat_map(HashMap::values)
            .for_each(|dir| request.unpin(dir.attr.ino));
    }
}
