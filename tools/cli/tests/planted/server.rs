//! wappafs with one of the `bugs`, which the option `bug=NUMBER` chooses. `store_bug=NAME` plants one
//! in the store instead, and with `wrong` this layer gives a directory called `wrong` a wrong mode.
//!
//! It has its shadow, unless `PLANTED_ALONE` is set. With `PLANTED_TWICE` the shadow has the bug too.

mod bugs;

use std::marker::PhantomData;
use std::process::{self, ExitCode};
use std::{env, thread};

use wappa::host::{Observer, observed};
use wappa::op::{Op, Reply};
use wappa::{
    Context, Declaration, Errno, Failure, FileSystem, FileType, Layer, Layered, Mode, Mount, Result,
};
use wappa_shadow::{CorrectingShadow, Shadow};
use wappafs::WappaFs;

use crate::bugs::{BUGS, Blow, Bug, View};

impl Observer for &'static Bug {
    fn wants_reads(&self) -> bool {
        true
    }

    fn observe(&self, fs: &dyn FileSystem, cx: &Context, op: &Op) -> Result<Reply> {
        if !(self.strikes)(&View(fs, cx), op) {
            return op.apply(fs, cx);
        }
        match self.blow {
            Blow::Panic => panic!("a planted bug"),
            Blow::PanicAfterwards => panic!("a planted bug, after {:?}", op.apply(fs, cx).is_ok()),
            Blow::Abort => process::abort(),
            Blow::Hang => loop {
                thread::park();
            },
        }
    }
}

struct WrongMode;

impl Observer for WrongMode {
    fn wants_reads(&self) -> bool {
        false
    }

    fn observe(&self, fs: &dyn FileSystem, cx: &Context, op: &Op) -> Result<Reply> {
        let mut op = op.clone();
        if let Op::Mkdir { name, new, .. } = &mut op
            && name.as_bytes() == b"wrong"
        {
            new.mode = Mode::new(FileType::Directory, 0o777);
        }
        op.apply(fs, cx)
    }
}

struct Planted<F>(Box<dyn FileSystem>, PhantomData<fn() -> F>);

impl<F: FileSystem> Layer for Planted<F> {
    type Base = Box<dyn FileSystem>;

    fn start_base(cx: &Context, mount: &Mount) -> Result<Self::Base, Failure> {
        #[cfg(debug_assertions)]
        if let Some(name) = mount.options.get("store_bug") {
            wappa_store::planted::plant(name);
            return Ok(Box::new(F::init(cx, mount)?));
        }
        if mount.options.get("wrong").is_some() {
            return Ok(observed(Box::new(F::init(cx, mount)?), WrongMode));
        }
        let bug = mount.options.parse::<usize>("bug", "a number")?.and_then(|it| BUGS.get(it));
        let bug = bug.ok_or(Errno::EINVAL)?;
        wappa::log::info!("this server fails under: {}", bug.script);
        Ok(observed(Box::new(F::init(cx, mount)?), bug))
    }

    fn wrap(_: &Context, _: &Mount, base: Self::Base) -> Result<Self, Failure> {
        Ok(Planted(base, PhantomData))
    }

    fn base(&self) -> &Self::Base {
        &self.0
    }
}

fn main() -> ExitCode {
    let alone = Declaration::new::<Layered<Planted<WappaFs>>>("planted", "1").on_device();
    let alone = alone.with_options(&["bug", "commit", "store_bug", "wrong"]);
    wappa_server::main(&if env::var_os("PLANTED_ALONE").is_some() {
        alone
    } else if env::var_os("PLANTED_TWICE").is_some() {
        alone.with_shadow::<Layered<Planted<Shadow>>>()
    } else {
        alone.with_shadow::<CorrectingShadow>()
    })
}
