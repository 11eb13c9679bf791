//! What `wappa inspect` shows of an inode.

use alloc::{format, vec, vec::Vec};
use core::ops::ControlFlow::Continue;

use wappa::{Context, Errno, Fact, Failure, FileType, Ino, Mount, Result};
use wappa_store::{Store, Tree};

use crate::extents::Overwrite;
use crate::format::{Backing, Checksums, FileExtent, Inode, SCHEMA, keys_from, kind};
use crate::volume::Volume;

pub(crate) fn inspect(cx: &Context, mount: &Mount, ino: Option<Ino>) -> Result<Fact, Failure> {
    let Some(ino) = ino else { return Store::inspect(mount, &SCHEMA) };
    let fs = Volume::open(cx, &crate::check::offline(mount, true), Overwrite::InPlace)?;
    fs.inode(ino).and_then(|inode| fs.describe_inode(&inode)).map_err(|errno| match errno {
        Errno::ESTALE => {
            Failure::new(errno, format!("there is no inode {}; `ls -i` shows numbers", ino.0))
        }
        _ => {
            Failure::new(errno, format!("cannot read inode {} ({errno}); run `wappa fsck`", ino.0))
        }
    })
}

fn type_name(file_type: FileType) -> Fact {
    Fact::text(match file_type {
        FileType::Fifo => "fifo",
        FileType::CharDevice => "character device",
        FileType::Directory => "directory",
        FileType::BlockDevice => "block device",
        FileType::Regular => "file",
        FileType::Symlink => "symbolic link",
        FileType::Socket => "socket",
    })
}

impl Volume {
    fn describe_inode(&self, inode: &Inode) -> Result<Fact> {
        let (attr, ino) = (&inode.attr, inode.attr.ino);
        let names = self.xattr_names(ino)?;
        let names = names.split(|&byte| byte == 0).filter(|name| !name.is_empty());
        let own = match inode.file_type() {
            FileType::Regular => vec![
                ("inline_bytes", Fact::Number(self.inline_bytes(ino)?)),
                ("checksummed_blocks", Fact::Number(self.count_checksums(ino)?)),
                ("extents", self.describe_extents(ino)?),
            ],
            FileType::Directory => vec![
                ("parent", Fact::Number(inode.parent.0)),
                ("entries", self.describe_entries(ino)?),
            ],
            FileType::Symlink => vec![("target", Fact::Text(self.link_target(ino)?))],
            _ => vec![("device", Fact::Number(attr.rdev.0.into()))],
        };
        let mut fields = vec![
            ("inode", Fact::Number(ino.0)),
            ("generation", Fact::Number(attr.generation.into())),
            ("type", type_name(inode.file_type())),
            ("permissions", Fact::text(format!("{:04o}", attr.mode.permissions()))),
            ("links", Fact::Number(attr.nlink.into())),
            ("uid", Fact::Number(attr.uid.into())),
            ("gid", Fact::Number(attr.gid.into())),
            ("flags", Fact::Number(attr.flags.bits().into())),
            ("size", Fact::Number(attr.size)),
            ("allocated", Fact::Number(attr.allocated)),
            ("atime", Fact::Time(attr.atime)),
            ("mtime", Fact::Time(attr.mtime)),
            ("ctime", Fact::Time(attr.ctime)),
            ("btime", Fact::Time(attr.btime)),
            ("xattrs", Fact::List(names.map(Fact::text).collect())),
        ];
        fields.extend(own);
        Ok(Fact::Record(fields))
    }

    fn count_checksums(&self, ino: Ino) -> Result<u64> {
        let mut count = 0;
        self.store.scan::<()>(
            Tree::Durable,
            keys_from(ino.0, kind::CHECKSUMS, 0),
            |_, value| {
                count += Checksums::stored(value)
                    .into_iter()
                    .flatten()
                    .filter(|it| it.is_known())
                    .count();
                Continue(())
            },
        )?;
        Ok(count as u64)
    }

    fn describe_extents(&self, ino: Ino) -> Result<Fact> {
        let mut extents = Vec::new();
        self.store.scan::<()>(Tree::Durable, keys_from(ino.0, kind::EXTENT, 0), |key, value| {
            extents.push(FileExtent::decode(Tree::Durable, key, value).map_or(
                Fact::text("malformed"),
                |extent| {
                    Fact::Record(vec![
                        ("file_block", Fact::Number(extent.first)),
                        ("device_block", Fact::Number(extent.run.start)),
                        ("blocks", Fact::Number(extent.blocks())),
                        (
                            "state",
                            Fact::text(if extent.backing == Backing::Written {
                                "written"
                            } else {
                                "unwritten"
                            }),
                        ),
                    ])
                },
            ));
            Continue(())
        })?;
        Ok(Fact::List(extents))
    }

    fn describe_entries(&self, dir: Ino) -> Result<Fact> {
        let mut entries = Vec::new();
        self.list(dir, 0, &mut |entry| {
            entries.push(Fact::Record(vec![
                ("name", Fact::text(entry.name.as_bytes())),
                ("inode", Fact::Number(entry.ino.0)),
                ("type", type_name(entry.file_type)),
            ]));
            Continue(())
        })?;
        Ok(Fact::List(entries))
    }
}
