//! What a repair does about each finding.

use alloc::{format, string::String};

use wappa::{Context, Errno, FileType, Ino, Mode, Name, NewInode, Result};
use wappa_store::{Key, Need, Transaction, Tree};

use super::Finding;
use crate::directory::EntrySlot;
use crate::format::{BLOCK_BYTES, Entry, Inode, Record, SubvolumeId, XattrHead, kind, orphan_key};
use crate::volume::Volume;

const LOST_AND_FOUND: &str = "lost+found";
/// How many variants of a name are tried when it is taken.
const MAX_VARIANTS: u32 = 1000;

#[derive(Clone, Copy)]
pub(super) enum Remedy {
    /// Removes the item.
    Drop,
    /// Makes the missing inode anew, for root alone.
    Recreate(FileType),
    /// Lists the inode for deletion.
    Orphan,
    /// Gives the inode a name in `lost+found`.
    Reconnect,
    Recount {
        blocks: u64,
        xattr_list_bytes: u16,
    },
    Grow(u64),
    Relink(u32),
    Reparent(Ino),
    /// Records the subvolume anew, with this root or else an empty one.
    Register(Option<Ino>),
}

/// `name`, `name.1`, `name.2` and so on.
fn variants(name: &str) -> impl Iterator<Item = String> {
    (0..MAX_VARIANTS)
        .map(move |number| if number == 0 { name.into() } else { format!("{name}.{number}") })
}

fn private_directory() -> NewInode {
    NewInode::new(Mode::new(FileType::Directory, 0o700), 0, 0)
}

impl Volume {
    /// Applies a finding's remedy, and says what became of the item.
    pub(super) fn apply_remedy(&self, cx: &Context, finding: &Finding) -> Result<String> {
        let (mut transaction, ino) = (Transaction::new(Need::Removal), Ino(finding.key.object()));
        let mut change = |change: &dyn Fn(&mut Inode)| match self.inode(ino) {
            Ok(mut inode) => {
                change(&mut inode);
                inode.put(&mut transaction);
                Ok("corrected".into())
            }
            Err(Errno::ESTALE) => Ok("it is lost".into()),
            Err(errno) => Err(errno),
        };
        let outcome = match finding.remedy {
            Remedy::Recount { blocks, xattr_list_bytes } => change(&|inode| {
                (inode.attr.allocated, inode.xattr_list_bytes) =
                    (blocks * BLOCK_BYTES, xattr_list_bytes);
            })?,
            Remedy::Grow(size) => change(&|inode| inode.attr.size = size)?,
            Remedy::Relink(links) => change(&|inode| inode.attr.nlink = links)?,
            Remedy::Reparent(parent) => change(&|inode| inode.parent = parent)?,
            Remedy::Drop => self.drop_item(&mut transaction, finding.key)?,
            Remedy::Reconnect => self.reconnect(cx, &mut transaction, ino)?,
            Remedy::Register(root) => {
                self.register(cx, &mut transaction, SubvolumeId(finding.key.index()), root)?
            }
            Remedy::Orphan => {
                transaction.put(Tree::Durable, orphan_key(ino), &[]);
                "the next mount deletes it".into()
            }
            Remedy::Recreate(file_type) => {
                let mode = Mode::new(
                    file_type,
                    if file_type == FileType::Directory { 0o700 } else { 0o600 },
                );
                // Only a subvolume's root has its parent outside.
                let parent = self.root_for(ino)?;
                Inode::new(NewInode::new(mode, 0, 0).attr(ino, cx.now()), parent)
                    .put(&mut transaction);
                "its owner, mode, times and exact size are lost".into()
            }
        };
        self.store.apply(cx, &transaction)?;
        Ok(outcome)
    }

    fn drop_item(&self, transaction: &mut Transaction, key: Key) -> Result<String> {
        let name = self.store.get(Tree::Durable, key, |value| {
            let name = match key.kind() {
                kind::ENTRY => Entry::decode(key, value)?.1,
                kind::XATTR if XattrHead::is_at(key) => XattrHead::decode(value)?.name,
                kind::EXTENT => {
                    transaction.release(self.decode_extent(Tree::Durable, key, value)?.run);
                    return None;
                }
                _ => return None,
            };
            Some(format!("{:?}", String::from_utf8_lossy(name)))
        })?;
        transaction.delete(Tree::Durable, key);
        Ok(format!("{} is lost", name.flatten().as_deref().unwrap_or("it")))
    }

    fn reconnect(&self, cx: &Context, transaction: &mut Transaction, ino: Ino) -> Result<String> {
        let root = self.root_for(ino)?;
        let (dir, dir_name) = self.lost_and_found(cx, root)?;
        let mut inode = self.inode(ino)?;
        for name in variants(&format!("#{}", ino.0)) {
            let checked = Name::new(name.as_bytes())?;
            if let EntrySlot::Vacant(key) = self.find(dir, checked)? {
                inode.parent = dir;
                inode.put(transaction);
                inode.entry().put(transaction, key, checked);
                if inode.attr.mode.is_dir() {
                    self.change_dir(cx, transaction, dir, 1)?;
                }
                return Ok(match SubvolumeId::of(root) {
                    subvolume if subvolume.is_top() => format!("it is now /{dir_name}/{name}"),
                    subvolume => {
                        format!("it is now {dir_name}/{name} in subvolume {}", subvolume.0)
                    }
                });
            }
        }
        Err(Errno::EEXIST)
    }

    fn register(
        &self,
        cx: &Context,
        transaction: &mut Transaction,
        id: SubvolumeId,
        root: Option<Ino>,
    ) -> Result<String> {
        let (root, outcome) = match root {
            Some(root) => (root, "its identity and its limit are lost"),
            None => {
                let inode =
                    self.new_inode_in(cx, transaction, id, Ino::ROOT, &private_directory())?;
                inode.put(transaction);
                (inode.attr.ino, "it has a new one")
            }
        };
        Record::new(cx, root).put(transaction);
        Ok(outcome.into())
    }

    /// The root below which an inode with no name gets one.
    fn root_for(&self, ino: Ino) -> Result<Ino> {
        let root = self.record(SubvolumeId::of(ino))?.map(|record| record.root);
        Ok(root.filter(|&root| root != ino).unwrap_or(Ino::ROOT))
    }

    fn lost_and_found(&self, cx: &Context, root: Ino) -> Result<(Ino, String)> {
        for name in variants(LOST_AND_FOUND) {
            let checked = Name::new(name.as_bytes())?;
            match self.find(root, checked)? {
                EntrySlot::Taken(_, entry)
                    if entry.is_dir() && SubvolumeId::of(entry.ino) == SubvolumeId::of(root) =>
                {
                    return Ok((entry.ino, name));
                }
                EntrySlot::Vacant(key) => {
                    let (mut transaction, id) =
                        (Transaction::new(Need::Removal), SubvolumeId::of(root));
                    let inode =
                        self.new_inode_in(cx, &mut transaction, id, root, &private_directory())?;
                    inode.put(&mut transaction);
                    inode.entry().put(&mut transaction, key, checked);
                    self.change_dir(cx, &mut transaction, root, 1)?;
                    self.store.apply(cx, &transaction)?;
                    return Ok((inode.attr.ino, name));
                }
                _ => {}
            }
        }
        Err(Errno::EEXIST)
    }
}
