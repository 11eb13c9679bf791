//! What a repair does about each finding.

use alloc::{format, string::String};

use wappa::{Context, Errno, FileType, Ino, Mode, Name, NewInode, Result};
use wappa_store::{Key, Need, Transaction, Tree};

use super::Finding;
use crate::directory::EntrySlot;
use crate::format::{BLOCK_BYTES, Entry, Inode, XattrHead, kind, orphan_key};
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
}

/// `name`, `name.1`, `name.2` and so on.
fn variants(name: &str) -> impl Iterator<Item = String> {
    (0..MAX_VARIANTS)
        .map(move |number| if number == 0 { name.into() } else { format!("{name}.{number}") })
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
            Remedy::Orphan => {
                transaction.put(Tree::Durable, orphan_key(ino), &[]);
                "the next mount deletes it".into()
            }
            Remedy::Recreate(file_type) => {
                let mode = Mode::new(
                    file_type,
                    if file_type == FileType::Directory { 0o700 } else { 0o600 },
                );
                Inode::new(NewInode::new(mode, 0, 0).attr(ino, cx.now()), Ino::ROOT)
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
                kind::ENTRY => Entry::decode(value)?.1,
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
        let (dir, dir_name) = self.lost_and_found(cx)?;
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
                return Ok(format!("it is now /{dir_name}/{name}"));
            }
        }
        Err(Errno::EEXIST)
    }

    fn lost_and_found(&self, cx: &Context) -> Result<(Ino, String)> {
        for name in variants(LOST_AND_FOUND) {
            let checked = Name::new(name.as_bytes())?;
            match self.find(Ino::ROOT, checked)? {
                EntrySlot::Taken(_, entry) if entry.is_dir() => return Ok((entry.ino, name)),
                EntrySlot::Vacant(key) => {
                    let (mut transaction, new) = (
                        Transaction::new(Need::Removal),
                        NewInode::new(Mode::new(FileType::Directory, 0o700), 0, 0),
                    );
                    let inode = self.new_inode(cx, &mut transaction, Ino::ROOT, &new)?;
                    inode.put(&mut transaction);
                    inode.entry().put(&mut transaction, key, checked);
                    self.change_dir(cx, &mut transaction, Ino::ROOT, 1)?;
                    self.store.apply(cx, &transaction)?;
                    return Ok((inode.attr.ino, name));
                }
                _ => {}
            }
        }
        Err(Errno::EEXIST)
    }
}
