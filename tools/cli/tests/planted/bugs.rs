//! Bugs that strike every time, each with a script that meets it.
//!
//! They depend on the call and on what the volume holds. One that depended on a server's own memory
//! would not outlive that server.

use std::ops::ControlFlow;

use wappa::op::Op;
use wappa::{Attr, Context, Fallocate, FileSystem, Handle, Ino, Name, RenameMode, Span};

pub struct Bug {
    /// Runs in an empty directory. What it prints must not depend on the file system.
    pub script: &'static str,
    pub strikes: fn(&View, &Op) -> bool,
    pub blow: Blow,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Blow {
    Panic,
    /// Likewise, when the call has done its work.
    PanicAfterwards,
    Abort,
    Hang,
}

pub struct View<'a>(pub &'a dyn FileSystem, pub &'a Context<'a>);

impl View<'_> {
    fn is(&self, ino: Ino, test: fn(Attr) -> bool) -> bool {
        self.0.getattr(self.1, ino).is_ok_and(test)
    }

    fn named(&self, dir: Ino, name: Name, test: fn(Attr) -> bool) -> bool {
        self.0.lookup(self.1, dir, name).is_ok_and(test)
    }

    fn entries(&self, dir: Ino) -> usize {
        let mut count = 0;
        let _ = self.0.readdir(self.1, dir, Handle::default(), 0, &mut |_| {
            count += 1;
            ControlFlow::Continue(())
        });
        count
    }

    fn depth(&self, dir: Ino) -> usize {
        let up = |&dir: &Ino| self.0.parent(self.1, dir).ok().filter(|_| dir != Ino::ROOT);
        std::iter::successors(Some(dir), up).count()
    }

    /// Extents and the holes between them.
    fn extents(&self, ino: Ino) -> usize {
        let size = self.0.getattr(self.1, ino).map_or(0, |attr| attr.size);
        let next = |&at: &u64| Some(self.0.map(self.1, ino, Span::new(at, size)).ok()?.span.end());
        std::iter::successors(Some(0), next).take_while(|&at| at < size).count()
    }

    fn xattrs(&self, ino: Ino) -> usize {
        self.0.listxattr(self.1, ino).unwrap_or_default().iter().filter(|&&byte| byte == 0).count()
    }
}

macro_rules! bugs {
    ($($blow:ident: $script:expr, |$view:pat_param| $op:pat if $guard:expr;)*) => {
        &[$(Bug {
            script: $script,
            strikes: |$view, op| matches!(*op, $op if $guard),
            blow: Blow::$blow,
        }),*]
    };
}

#[rustfmt::skip]
pub const BUGS: &[Bug] = bugs! {
    // One call is enough.
    Panic: "test ! -e $'\\xff\\xfe'",
        |_| Op::Lookup { name, .. } if str::from_utf8(name.as_bytes()).is_err();
    Abort: "mkdir $(printf '%0255d' 7)",
        |_| Op::Mkdir { name, .. } if name.as_bytes().len() == Name::MAX_BYTES;
    Panic: "ln -s $(printf '%01000d' 1) link; readlink link",
        |_| Op::Symlink { target, .. } if target.len() > 960;
    Hang: "mkfifo pipe",
        |_| Op::Mknod { ref new, .. } if new.mode.file_type() == wappa::FileType::Fifo;

    // A few.
    Panic: "touch a; touch -d 1960-01-01 a; stat -c %Y a",
        |_| Op::Setattr { changes, .. } if changes.mtime.is_some_and(|time| time.0 < 0);
    Panic: "echo a >a; truncate -s 5G a; stat -c %s a; truncate -s 3 a",
        |_| Op::Setattr { changes, .. } if changes.size > Some(u32::MAX.into());
    Panic: "echo a >a; echo b >b; ln b c; mv a b",
        |it| Op::Rename(ref rename) if it.named(rename.to_dir, rename.to, |old| old.nlink > 1);
    Abort: "mkdir a b; touch a/x; mv -T a b",
        |it| Op::Rename(ref rename) if it.named(rename.to_dir, rename.to, |old| old.mode.is_dir());
    Panic: "mkdir -p a/b c; mv -n a/b c/d; ls -a c/d/..",
        |_| Op::Rename(ref rename) if rename.mode != RenameMode::Exchange && rename.from_dir != rename.to_dir;
    Panic: "exec 3<>a; rm a; echo nameless >&3; sync -d /dev/fd/3; cat /dev/fd/3",
        |it| Op::Written { ino, .. } if it.is(ino, |file| file.nlink == 0);
    PanicAfterwards: "seq 9000 >a; sync a; fallocate -p -o 100 -l 9000 a",
        |_| Op::Fallocate { span, how: Fallocate::Punch, .. } if span.offset % 4096 != 0;
    Hang: "touch a; setfattr -n user.big -v $(printf 'x%02000d' 1) a; getfattr -n user.big a",
        |_| Op::Setxattr { value, .. } if value.len() > 1000;
    Panic: "mkdir a; touch a/b; rmdir a || echo refused",
        |it| Op::Rmdir { dir, name } if it.0.lookup(it.1, dir, name).is_ok_and(|victim| it.entries(victim.ino) > 0);
    Panic: "echo a >a; chmod 4755 a; sync a",
        |it| Op::Fsync { ino, .. } if it.is(ino, |file| file.mode.permissions() & 0o4000 != 0);
    Panic: "seq 200000 >a; sync a; rm a; sleep 0.1; touch b",
        |it| Op::Forget { ino } if it.is(ino, |file| file.nlink == 0 && file.size > 1 << 20);

    // Dozens.
    Abort: "mkdir -p $(seq -s / 21)",
        |it| Op::Mkdir { dir, .. } if it.depth(dir) == 20;
    Panic: "touch a; for n in {1..32}; do ln a $n; done",
        |it| Op::Link { ino, .. } if it.is(ino, |file| file.nlink == 32);
    Panic: "touch a; for n in {1..40}; do setfattr -n user.$n a; done; setfattr -x user.7 a",
        |it| Op::Removexattr { ino, .. } if it.xattrs(ino) == 40;
    PanicAfterwards: "touch a; for n in {1..50}; do setfattr -n user.$n a; done; getfattr a | sort",
        |it| Op::Listxattr { ino } if it.xattrs(ino) == 50;
    Panic: "mkdir a; mkdir a/{1..64}; rmdir a/9",
        |it| Op::Rmdir { dir, .. } if it.is(dir, |parent| parent.nlink == 66);

    // More than a hundred.
    Panic: "mkdir a; touch a/{1..130}",
        |it| Op::Create { dir, .. } | Op::Mknod { dir, .. } if it.entries(dir) == 128;
    Abort: "mkdir a; touch a/{1..150}; ls a",
        |it| Op::Readdir { dir, position: 0, .. } if it.entries(dir) == 150;
    Panic: "mkdir a; touch a/{1..140}; rm a/{1..20}",
        |it| Op::Unlink { dir, .. } if it.entries(dir) == 127;
    Panic: "for n in {0..119}; do echo $n | dd of=a bs=8K seek=$n conv=notrunc status=none; done; sync a",
        |it| Op::Allocate { ino, .. } if it.extents(ino) == 221;
    Hang: "for n in {0..119}; do echo $n | dd of=a bs=8K seek=$n conv=notrunc status=none; done; truncate -s 9000 a",
        |it| Op::Setattr { ino, changes } if changes.size == Some(9000) && it.extents(ino) > 200;
};
