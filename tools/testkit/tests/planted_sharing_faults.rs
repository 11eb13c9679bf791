//! The model tests and the crash explorer find the faults planted here in the sharing and the freeing of
//! blocks. Items are those of `docs/internals/format.md`.
#![cfg(test)]

use std::ops::ControlFlow::Break;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use wappa::*;
use wappa_store::{Key, Need, Schema, Store, Transaction, Tree};
use wappa_testkit::crash::Explorer;
use wappa_testkit::model::{Fault, Rig};
use wappafs::WappaFs;

/// A test that puts the given calls over wappafs, and expects `search` to find a fault that says `symptom`.
macro_rules! planted {
    ($test:ident: $search:ident, $symptom:literal, $($calls:item)*) => {
        #[test]
        fn $test() {
            #[allow(dead_code, clippy::allow_attributes)]
            struct Faulty {
                base: WappaFs,
                mount: Mount,
                flag: AtomicBool,
            }

            impl Layer for Faulty {
                type Base = WappaFs;
                const FORWARDS_ALL: bool = true;

                fn wrap(_: &Context, mount: &Mount, base: WappaFs) -> Result<Self, Failure> {
                    Ok(Faulty { base, mount: mount.clone(), flag: false.into() })
                }

                fn base(&self) -> &WappaFs {
                    &self.base
                }

                $($calls)*
            }

            static FAULTY: Declaration = Declaration::new::<Layered<Faulty>>("faulty", "1").on_device();
            let mut rig = Rig::new(&FAULTY);
            (rig.disk_bytes, rig.steps, rig.shares_blocks, rig.subvolumes) = (32 << 20, 60, true, true);
            let fault = $search(&rig).expect_err("the fault went unnoticed");
            println!("{fault}");
            assert!(fault.message.contains($symptom));
        }
    };
}

fn model(rig: &Rig) -> Result<(), Fault> {
    rig.search(0..200)
}

fn explorer(rig: &Rig) -> Result<(), Fault> {
    let mut explorer = Explorer::new(rig);
    (explorer.depth, explorer.long, explorer.threads, explorer.one_in) = (1, 0, 1, 4);
    explorer.run().map(drop).inspect_err(|fault| {
        assert!(fault.message.contains("cut"), "only a power cut should show it: {fault}");
    })
}

/// What `allocate` would give if the file had its blocks to itself.
fn in_place(fs: &WappaFs, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
    match fs.map(cx, ino, span)? {
        mut mapping if mapping.shared && matches!(mapping.extent, Extent::Written(_)) => {
            mapping.shared = false;
            Ok(mapping)
        }
        _ => fs.allocate(cx, ino, span),
    }
}

/// The files that have their names in `dir`.
fn files(fs: &WappaFs, cx: &Context, dir: Ino) -> Result<Vec<(Vec<u8>, Ino)>> {
    let mut found = Vec::new();
    fs.readdir(cx, dir, Handle::default(), 0, &mut |entry| {
        if entry.file_type == FileType::Regular {
            found.push((entry.name.as_bytes().to_vec(), entry.ino));
        }
        std::ops::ControlFlow::Continue(())
    })?;
    Ok(found)
}

/// Adds to the number of owners in the first count that there is.
fn miscount(cx: &Context, mount: &Mount, change: i32) -> Result<(), Failure> {
    const COUNTS: u64 = 3 << 56;
    let mut mount = mount.clone();
    mount.pages = Mount::new(Vec::new())?.pages;
    let store = Store::open(cx, &mount, &Schema::new("wappafs", 2))?;
    let keys = Key::new(COUNTS, 1, 0)..=Key::new(COUNTS, 1, Key::MAX_INDEX);
    let first = store.scan(Tree::Durable, keys, |key, value| Break((key, value.to_vec())))?;
    if let Some((key, value)) = first {
        let mut transaction = Transaction::new(Need::Upkeep);
        match i32::from_le_bytes(value[4..].try_into().unwrap()) + change {
            1 => transaction.delete(Tree::Durable, key),
            owners => {
                transaction.put_joined(Tree::Durable, key, &value[..4], &owners.to_le_bytes())
            }
        }
        store.apply(cx, &transaction)?;
    }
    Ok(store.settle()?)
}

planted! { a_write_in_place_to_a_shared_block: model, "is damaged",
    fn allocate(&self, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        in_place(&self.base, cx, ino, span)
    }
}

planted! { a_clone_of_the_wrong_blocks: model, "byte",
    fn share_range(&self, cx: &Context, from: Ino, span: Span, to: Ino, offset: u64) -> Result<()> {
        self.base.share_range(cx, from, span, to, offset)?;
        if span.len >= 8192 && from != to {
            self.base.share_range(cx, from, Span::new(span.offset, 4096), to, offset + 4096)?;
        }
        Ok(())
    }
}

planted! { a_deleted_subvolume_frees_what_another_has: model, "is damaged",
    fn delete_subvolume(&self, cx: &Context, dir: Ino, name: Name, root: Ino) -> Result<()> {
        let first_blocks = files(&self.base, cx, root).unwrap_or_default().into_iter();
        let first_blocks = first_blocks.map(|(_, ino)| self.base.map(cx, ino, Span::new(0, 1)));
        let mappings = first_blocks.collect::<Result<Vec<_>>>()?;
        self.base.delete_subvolume(cx, dir, name, root)?;
        for mapping in mappings {
            if let Extent::Written(address) = mapping.extent {
                self.mount.devices[0].write(address, &[0x42; 4096])?;
            }
        }
        Ok(())
    }
}

// The store refuses the second release of the block, so its last file stays.
planted! { an_owner_that_is_not_counted: model, "failed with ESTALE",
    fn start_base(cx: &Context, mount: &Mount) -> Result<WappaFs, Failure> {
        miscount(cx, mount, -1).and_then(|()| WappaFs::init(cx, mount))
    }
}

planted! { an_owner_that_never_leaves: model, "blocks are free",
    fn start_base(cx: &Context, mount: &Mount) -> Result<WappaFs, Failure> {
        miscount(cx, mount, 1).and_then(|()| WappaFs::init(cx, mount))
    }
}

planted! { a_change_that_is_not_listed: model, "the changes lack",
    fn next_change(&self, cx: &Context, old: Ino, new: Ino, first: u128) -> Result<Option<ChangedPaths>> {
        self.base.next_change(cx, old, new, first).map(|it| it.filter(|_| first == 0))
    }
}

planted! { an_overwrite_before_the_other_owner_has_gone_for_good: explorer, "power cut",
    fn setattr(&self, cx: &Context, ino: Ino, changes: &SetAttr) -> Result<Attr> {
        self.flag.fetch_or(changes.size == Some(0), Relaxed);
        self.base.setattr(cx, ino, changes)
    }

    fn allocate(&self, cx: &Context, ino: Ino, span: Span) -> Result<Mapping> {
        match self.flag.load(Relaxed) {
            true => in_place(&self.base, cx, ino, span),
            false => self.base.allocate(cx, ino, span),
        }
    }

    // This would make the other owner's going durable.
    fn overwrite(&self, cx: &Context, ino: Ino, span: Span) -> Result<()> {
        if self.flag.load(Relaxed) { Ok(()) } else { self.base.overwrite(cx, ino, span) }
    }
}

planted! { a_subvolume_that_is_emptied_before_it_goes: explorer, "no prefix",
    fn delete_subvolume(&self, cx: &Context, dir: Ino, name: Name, root: Ino) -> Result<()> {
        for (file, _) in files(&self.base, cx, root)? {
            let _ = self.base.unlink(cx, root, Name::new(&file)?);
        }
        self.base.sync(cx, SyncLevel::Durable)?;
        self.base.delete_subvolume(cx, dir, name, root)
    }
}

planted! { moves_that_become_durable_one_by_one: explorer, "no prefix",
    fn move_all(&self, cx: &Context, moves: Moves) -> Result<()> {
        moves.iter().try_for_each(|next| {
            let mut list = Vec::new();
            next?.append_to(&mut list).and_then(|()| self.base.move_all(cx, Moves(&list)))
        })
    }
}
