//! The calls on a directory's names.

use core::ops::ControlFlow;

use wappa::{
    Attr, DeviceNumber, Errno, Handle, Ino, InodeFlags, Mode, Name, NewInode, Rename, RenameMode,
    Result, Xattr,
};

use super::{Call, inodes};
use crate::abi;

fn import_inode(inode: &abi::NewInode) -> Result<NewInode> {
    let mode = Mode::from_bits(inode.mode).ok_or(Errno::EINVAL)?;
    let mut new = NewInode::new(mode, inode.uid, inode.gid);
    new.rdev = DeviceNumber(inode.rdev);
    new.flags = InodeFlags::from_bits_truncate(inode.flags);
    for xattr in inode.xattrs() {
        new.xattrs.push(Xattr { name: xattr.name.get().into(), value: xattr.value.get().into() });
    }
    Ok(new)
}

pub fn answer(entry: &abi::Entry, attr: &Attr) {
    // SAFETY: the operations that return attributes come with room for them.
    unsafe { entry.attr.write(inodes::export_attr(attr)) }
}

#[inline(never)]
pub fn lookup(call: &Call, entry: &abi::Entry) -> Result<()> {
    let found = call.fs.lookup(call.cx, call.ino, Name::new(entry.name.get())?);
    found.map(|attr| answer(entry, &attr))
}

#[inline(never)]
pub fn make(&Call { fs, cx, ino: dir }: &Call, op: u32, entry: &abi::Entry) -> Result<()> {
    // SAFETY: the operations that make an inode come with its description.
    let new = import_inode(unsafe { &*entry.inode })?;
    let name = || Name::new(entry.name.get());
    let made = match op {
        abi::MKNOD => fs.mknod(cx, dir, name()?, &new),
        abi::MKDIR => fs.mkdir(cx, dir, name()?, &new),
        abi::SYMLINK => fs.symlink(cx, dir, name()?, &new, entry.target.get()),
        _ => fs.tmpfile(cx, dir, &new),
    };
    made.map(|attr| answer(entry, &attr))
}

#[inline(never)]
pub fn relink(&Call { fs, cx, ino: dir }: &Call, op: u32, entry: &abi::Entry) -> Result<()> {
    let name = Name::new(entry.name.get())?;
    match op {
        abi::LINK => fs.link(cx, Ino(entry.linked), dir, name).map(drop),
        abi::UNLINK => fs.unlink(cx, dir, name),
        _ => fs.rmdir(cx, dir, name),
    }
}

#[inline(never)]
pub fn rename(call: &Call, args: &abi::Rename) -> Result<()> {
    let (from, to) = (Name::new(args.from.get())?, Name::new(args.to.get())?);
    let mut rename = Rename::new(call.ino, from, Ino(args.to_dir), to);
    rename.mode = match args.mode {
        abi::RENAME_REPLACE => RenameMode::Replace,
        abi::RENAME_NOREPLACE => RenameMode::NoReplace,
        abi::RENAME_EXCHANGE => RenameMode::Exchange,
        _ => return Err(Errno::EINVAL),
    };
    // SAFETY: the pointer is null or valid.
    rename.whiteout = unsafe { args.whiteout.as_ref() }.map(import_inode).transpose()?;
    call.fs.rename(call.cx, &rename)
}

#[inline(never)]
pub fn readdir(call: &Call, listing: &mut abi::Listing) -> Result<u64> {
    const HEADER_BYTES: usize = size_of::<abi::Dirent>();
    let (buffer, mut len, mut full) = (listing.entries.get(), 0, false);
    call.fs.readdir(call.cx, call.ino, Handle(listing.handle), listing.position, &mut |entry| {
        let name = entry.name.as_bytes();
        let end = len + HEADER_BYTES + name.len().next_multiple_of(align_of::<abi::Dirent>());
        // A file system that goes on after a break must not make the listing skip an entry.
        let Some(record) = buffer.get_mut(len..end).filter(|_| !full) else {
            full = true;
            return ControlFlow::Break(());
        };
        let header = abi::Dirent {
            ino: entry.ino.0,
            next: entry.next,
            name_len: name.len() as u32,
            file_type: entry.file_type as u32,
        };
        // SAFETY: the record is longer than its header.
        unsafe { record.as_mut_ptr().cast::<abi::Dirent>().write_unaligned(header) };
        record[HEADER_BYTES..][..name.len()].copy_from_slice(name);
        len = end;
        ControlFlow::Continue(())
    })?;
    listing.more = full.into();
    Ok(len as u64)
}
