//! The types of a system call's arguments.
//!
//! A bad pointer makes the library decline the call, so that the kernel answers `EFAULT`. No
//! pointer outlives its call.

use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::{ptr, slice};

use crate::intercept::{self, catch_fault};
use crate::{Result, descriptors, only_if, paths};

/// The first page is never mapped, and the kernel's half begins after this.
const USER_ADDRESSES: std::ops::Range<usize> = 4096..1 << 56;

/// A call's remaining argument registers.
pub trait Registers: Iterator<Item = usize> {
    fn word(&mut self) -> usize {
        self.next().unwrap_or(0)
    }
}

impl<T: Iterator<Item = usize>> Registers for T {}

/// A kind of argument, which takes up one register or two.
pub trait Argument {
    type Value;

    /// Reads the argument from the next registers.
    ///
    /// # Safety
    ///
    /// The registers must belong to a call that takes such an argument, and the value must not
    /// outlive that call.
    unsafe fn take(registers: &mut impl Registers) -> Self::Value;

    /// Makes the argument valid for the kernel, by promoting any placeholder that it refers to.
    fn hand_over(_: Self::Value) -> Result<()> {
        Ok(())
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Argument for $type {
            type Value = $type;

            unsafe fn take(registers: &mut impl Registers) -> $type {
                registers.word() as $type
            }
        }
    )*};
}

integers!(c_int, c_uint, i64, usize);

/// A descriptor, which may be a placeholder.
pub enum Fd {}

impl Argument for Fd {
    type Value = RawFd;

    unsafe fn take(registers: &mut impl Registers) -> RawFd {
        registers.word() as RawFd
    }

    fn hand_over(fd: RawFd) -> Result<()> {
        descriptors::hand_over(fd)
    }
}

/// The address of a `T`, for which any bits are valid.
pub struct Pointer<T>(*mut T);

impl<T> Argument for Pointer<T> {
    type Value = Self;

    unsafe fn take(registers: &mut impl Registers) -> Self {
        Pointer(ptr::with_exposed_provenance_mut(registers.word()))
    }
}

impl<T> Pointer<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    fn checked(&self) -> Result<*mut T> {
        only_if(USER_ADDRESSES.contains(&self.0.addr())).map(|()| self.0)
    }

    /// The address of a later element of the same array.
    pub fn element(&self, index: usize) -> Pointer<T> {
        Pointer(self.0.wrapping_add(index))
    }

    /// The address of its first field.
    pub fn cast<First>(&self) -> Pointer<First> {
        Pointer(self.0.cast())
    }

    pub fn read(&self) -> Result<T> {
        let (source, mut value) = (self.checked()?, MaybeUninit::<T>::uninit());
        // SAFETY: The call reads a `T` there, and the copy is whole unless it faults.
        unsafe {
            catch_fault(|| {
                intercept::copy(value.as_mut_ptr().cast(), source.cast(), size_of::<T>())
            })?;
            Ok(value.assume_init())
        }
    }

    pub fn read_unless_null(&self) -> Result<Option<T>> {
        (!self.is_null()).then(|| self.read()).transpose()
    }

    pub fn write(&self, value: T) -> Result<()> {
        let target = self.checked()?;
        // SAFETY: The call writes a `T` there.
        catch_fault(|| unsafe {
            intercept::copy(target.cast(), (&raw const value).cast(), size_of::<T>())
        })
    }
}

/// A NUL-terminated string.
pub struct Path(Pointer<u8>);

impl Argument for Path {
    type Value = Path;

    unsafe fn take(registers: &mut impl Registers) -> Path {
        Path(Pointer(ptr::with_exposed_provenance_mut(registers.word())))
    }

    fn hand_over(path: Path) -> Result<()> {
        path.bytes().map_or(Ok(()), paths::hand_over)
    }
}

impl Path {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn bytes(&self) -> Result<&[u8]> {
        let start = self.0.checked()?;
        // SAFETY: The call reads a string there, and all of it has been read unless that faults.
        unsafe { Ok(slice::from_raw_parts(start, catch_fault(|| intercept::string_len(start))?)) }
    }
}

/// A string that is no path, and so refers to no descriptor.
pub enum Text {}

impl Argument for Text {
    type Value = Path;

    unsafe fn take(registers: &mut impl Registers) -> Path {
        // SAFETY: The caller's promise is the same.
        unsafe { Path::take(registers) }
    }
}

/// An address, and a count of `T` in the next register.
#[repr(C)]
pub struct Array<T> {
    start: Pointer<T>,
    count: usize,
}

/// This is also the layout of an `iovec`.
pub type Buffer = Array<u8>;

impl<T> Argument for Array<T> {
    type Value = Self;

    unsafe fn take(registers: &mut impl Registers) -> Self {
        Array {
            start: Pointer(ptr::with_exposed_provenance_mut(registers.word())),
            count: registers.word(),
        }
    }
}

impl<T> Array<T> {
    pub fn len(&self) -> usize {
        self.count
    }

    fn checked(&self) -> Result<*mut T> {
        if self.count == 0 {
            return Ok(ptr::dangling_mut());
        }
        only_if(self.count <= c_int::MAX as usize && self.start.0.is_aligned())?;
        self.start.checked()
    }

    pub fn get(&self) -> Result<&[T]> {
        let start = self.checked()?;
        // SAFETY: The call reads that many elements there, and each of their pages can be read.
        unsafe {
            if self.count > 0 {
                catch_fault(|| intercept::probe(start.cast(), self.count * size_of::<T>()))?;
            }
            Ok(slice::from_raw_parts(start, self.count))
        }
    }
}

impl Buffer {
    /// Lets `fill` write to the buffer, and declines if that faults. The program's call must be one
    /// that writes to it.
    pub fn fill<R>(&self, fill: impl FnOnce(&mut [u8]) -> Result<R>) -> Result<R> {
        // SAFETY: The call writes there, and a copy to a bad page is caught. Buffers may overlap,
        // but they are filled one at a time.
        let bytes = unsafe { slice::from_raw_parts_mut(self.checked()?, self.count) };
        catch_fault(|| fill(bytes))?
    }
}
