//! A layer that encrypts the contents of files. `README.md` says what that protects.
//!
//! [`Streamed`] reads and writes wappafs's data blocks, and passes each sector through the cipher.
//! It also handles holes, partial blocks and power cuts, so the layer itself only has to check the
//! key. Over a backing directory, `directory` takes the place of `Streamed`.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod cipher;
mod directory;
mod header;

use alloc::string::String;

use wappa::{
    Context, Declaration, Errno, Failure, FileSystem, Handover, Layer, Layered, Mount, Options,
    Start, Streamed, Takeover,
};
use wappafs::WappaFs;

use crate::cipher::Cipher;
use crate::directory::Encrypted;
use crate::header::Header;

const KEY_OPTION: &str = "keyfile";
const MIN_KEY_BYTES: usize = 32;

/// Describes the file system to hosts and tools.
pub static FILE_SYSTEM: Declaration = Declaration::new::<
    Layered<CryptFs<Layered<Streamed<WappaFs>>>>,
>("cryptfs", env!("CARGO_PKG_VERSION"))
.on_device()
.with_options(&[KEY_OPTION, "commit", "data", "norecovery"]);

/// The same over a backing directory. The crate in `dir/` exports it.
pub static ON_DIRECTORY: Declaration = Declaration::new::<Layered<CryptFs<Layered<Encrypted>>>>(
    "cryptdirfs",
    env!("CARGO_PKG_VERSION"),
)
.on_directory()
.with_options(&[KEY_OPTION]);

/// A base that encrypts file data once it has a cipher.
trait Encrypting: FileSystem {
    fn set_cipher(&mut self, cipher: Cipher) -> Result<(), Failure>;
}

impl Encrypting for Layered<Streamed<WappaFs>> {
    fn set_cipher(&mut self, cipher: Cipher) -> Result<(), Failure> {
        self.0.transform_with(cipher)
    }
}

struct CryptFs<Base> {
    base: Base,
    header: Header,
    key_path: Option<String>,
}

impl<Base: Encrypting> CryptFs<Base> {
    fn unlock(mount: &Mount, mut base: Base, header: Header) -> Result<Self, Failure> {
        base.set_cipher(Cipher::new(&mount.key, &header.salt))?;
        Ok(CryptFs { base, header, key_path: mount.options.get(KEY_OPTION).map(String::from) })
    }
}

impl<Base: Encrypting> Layer for CryptFs<Base> {
    type Base = Base;

    fn start_base(cx: &Context, mount: &Mount) -> Result<Base, Failure> {
        if mount.key.len() < MIN_KEY_BYTES {
            let advice = "cryptfs needs a key; give -o keyfile=FILE, with 32 random bytes or more";
            return Err(Failure::new(Errno::EINVAL, advice));
        }
        Base::init(cx, mount)
    }

    fn wrap(cx: &Context, mount: &Mount, base: Base) -> Result<Self, Failure> {
        let header = Header::for_mount(cx, mount, &base);
        if header.is_err() && mount.start == Start::Mounting {
            base.destroy(cx)?;
        }
        CryptFs::unlock(mount, base, header?)
    }

    /// Called in a live upgrade. The volume cannot be read during a takeover, so the header comes
    /// from the old version's state. The host supplies the key again.
    fn rewrap(_: &Context, mount: &Mount, base: Base, state: &Takeover) -> Result<Self, Failure> {
        let header: Header = state.get()?;
        header.check(&mount.key)?;
        CryptFs::unlock(mount, base, header)
    }

    fn base(&self) -> &Base {
        &self.base
    }

    /// Uses `put` and not `offer`, which makes the state mandatory. An upgrade to a version without
    /// this layer then fails, instead of exposing ciphertext.
    fn hand_over(&self, cx: &Context, handover: &mut Handover) -> Result<(), Failure> {
        handover.put(&self.header)?;
        self.base.hand_over(cx, handover)
    }

    fn remount(&self, cx: &Context, read_only: bool, options: &Options) -> Result<(), Failure> {
        if options.get(KEY_OPTION).is_some_and(|path| Some(path) != self.key_path.as_deref()) {
            return Err(Failure::new(Errno::EINVAL, "the key cannot change; leave keyfile= out"));
        }
        self.base.remount(cx, read_only, options)?;
        if read_only { Ok(()) } else { self.header.store(cx, &self.base) }
    }
}
