//! A RocksDB database whose keys are all in memory.
//!
//! The library is loaded when it is needed, so that the workspace builds without it. The usual crate
//! would compile RocksDB from source.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use anyhow::{Context, Result, bail, ensure};
use libloading::Library;

type Handle = *mut c_void;
/// Where RocksDB puts a message if a call fails.
type Complaint = *mut *mut c_char;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The functions of `rocksdb/c.h`, without their prefix.
        #[expect(non_snake_case, reason = "the names are RocksDB's")]
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _library: Library,
        }

        impl Functions {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: RocksDB's initializers need nothing of us, the types are those of its
                // header, and the library stays loaded for as long as the pointers exist.
                unsafe {
                    let library = Library::new("librocksdb.so")?;
                    Ok(Self {
                        $($name: *library.get(concat!("rocksdb_", stringify!($name)).as_bytes())?,)*
                        _library: library,
                    })
                }
            }
        }
    };
}

functions! {
    options_create() -> Handle;
    options_set_create_if_missing(Handle, u8);
    options_destroy(Handle);
    readoptions_create() -> Handle;
    readoptions_destroy(Handle);
    writeoptions_create() -> Handle;
    writeoptions_disable_WAL(Handle, i32);
    writeoptions_destroy(Handle);
    open(Handle, *const c_char, Complaint) -> Handle;
    close(Handle);
    put(Handle, Handle, *const u8, usize, *const u8, usize, Complaint);
    get(Handle, Handle, *const u8, usize, *mut usize, Complaint) -> *mut c_void;
    create_iterator(Handle, Handle) -> Handle;
    iter_seek(Handle, *const u8, usize);
    iter_valid(Handle) -> u8;
    iter_next(Handle);
    iter_destroy(Handle);
    free(*mut c_void);
}

const VALUE: [u8; 100] = [b'v'; _];

/// Its handles are valid until it is dropped.
pub struct Database {
    c: Functions,
    handle: Handle,
    read_options: Handle,
    pub keys: u32,
}

// SAFETY: RocksDB lets threads share a database, and options that nobody changes.
unsafe impl Sync for Database {}

impl Database {
    /// Makes a database with the keys from zero to `keys`, which must fit in its write buffer.
    pub fn create(path: &Path, keys: u32) -> Result<Self> {
        let c = Functions::load().context("cannot load RocksDB; install librocksdb-dev")?;
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: each handle comes from RocksDB and is not used after its destruction. The path
        // ends with a zero, and each length is that of its array.
        unsafe {
            let options = (c.options_create)();
            (c.options_set_create_if_missing)(options, 1);
            let handle = checked(|complaint| (c.open)(options, path.as_ptr(), complaint));
            (c.options_destroy)(options);
            let db = Self { handle: handle?, read_options: (c.readoptions_create)(), c, keys };

            let options = (db.c.writeoptions_create)();
            (db.c.writeoptions_disable_WAL)(options, 1);
            let filled = (0..keys).map(u32::to_be_bytes).try_for_each(|key| {
                let (key, value) = (key.as_ptr(), VALUE.as_ptr());
                checked(|it| (db.c.put)(db.handle, options, key, 4, value, VALUE.len(), it))
            });
            (db.c.writeoptions_destroy)(options);
            filled.map(|()| db)
        }
    }

    pub fn get(&self, key: u32) -> Result<()> {
        let (Self { c, handle, read_options, .. }, bytes, mut len) = (self, key.to_be_bytes(), 0);
        // SAFETY: the handles are valid, the key has four bytes, and the value is ours to free.
        unsafe {
            let get = |it| (c.get)(*handle, *read_options, bytes.as_ptr(), 4, &mut len, it);
            (c.free)(checked(get)?);
        }
        ensure!(len == VALUE.len(), "RocksDB has lost key {key}");
        Ok(())
    }

    /// Visits the keys from `first` on, and from zero again after the last, until `is_done`.
    pub fn scan(&self, first: u32, mut is_done: impl FnMut() -> bool) -> Result<()> {
        let Self { c, handle, read_options, .. } = self;
        // SAFETY: the handles are valid, the keys have four bytes, and only a valid iterator moves on.
        let is_valid = unsafe {
            let iterator = (c.create_iterator)(*handle, *read_options);
            (c.iter_seek)(iterator, first.to_be_bytes().as_ptr(), 4);
            while (c.iter_valid)(iterator) != 0 && !is_done() {
                (c.iter_next)(iterator);
                if (c.iter_valid)(iterator) == 0 {
                    (c.iter_seek)(iterator, [0; 4].as_ptr(), 4);
                }
            }
            let is_valid = (c.iter_valid)(iterator) != 0;
            (c.iter_destroy)(iterator);
            is_valid
        };
        ensure!(is_valid, "a scan of RocksDB has found no key");
        Ok(())
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        // SAFETY: the handles are valid, and this is their last use.
        unsafe {
            (self.c.readoptions_destroy)(self.read_options);
            (self.c.close)(self.handle);
        }
    }
}

/// # Safety
///
/// `call` must leave null in its argument, or a C string.
unsafe fn checked<T>(call: impl FnOnce(Complaint) -> T) -> Result<T> {
    let mut complaint = ptr::null_mut();
    let result = call(&mut complaint);
    if complaint.is_null() {
        return Ok(result);
    }
    // SAFETY: the caller guarantees a C string.
    bail!("RocksDB: {}", unsafe { CStr::from_ptr(complaint) }.to_string_lossy())
}
