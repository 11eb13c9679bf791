//! The types of the arguments that C passes.
//!
//! Each pointer here is either plainly bad, such as null, or what libc's manual asks for. Using a
//! bad one declines the call, so that the kernel can answer `EFAULT`. None outlives its call.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::{ptr, slice};

use crate::entry::Call;
use crate::{Result, only_if};

/// The first page is never mapped, and the kernel's half begins after this.
const USER_ADDRESSES: std::ops::Range<usize> = 4096..1 << 56;

/// A call's argument registers that are not taken yet.
pub trait Registers: Iterator<Item = usize> {
    fn word(&mut self) -> usize {
        self.next().unwrap_or(0)
    }
}

impl<T: Iterator<Item = usize>> Registers for T {}

/// Something that is made from a call's next registers.
pub trait Argument<'a> {
    /// # Safety
    ///
    /// The registers must hold what the type describes, for as long as the result lives.
    unsafe fn take(call: Call<'a>, registers: &mut impl Registers) -> Self;
}

/// This takes no register.
impl<'a> Argument<'a> for Call<'a> {
    unsafe fn take(call: Call<'a>, _: &mut impl Registers) -> Self {
        call
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Argument<'_> for $type {
            unsafe fn take(_: Call, registers: &mut impl Registers) -> Self {
                registers.word() as $type
            }
        }
    )*};
}

integers!(c_int, c_uint, i64, usize);

/// The address of one `T`.
pub struct Pointer<T>(*mut T);

impl<T> Argument<'_> for Pointer<T> {
    unsafe fn take(_: Call, registers: &mut impl Registers) -> Self {
        Pointer(ptr::with_exposed_provenance_mut(registers.word()))
    }
}

impl<T> Pointer<T> {
    pub fn checked(&self) -> Result<*mut T> {
        only_if(USER_ADDRESSES.contains(&self.0.addr())).map(|()| self.0)
    }

    pub fn read(&self) -> Result<T>
    where
        T: Copy,
    {
        // SAFETY: It is not plainly bad, so it points to a `T`.
        Ok(unsafe { self.checked()?.read_unaligned() })
    }

    pub fn write(&self, value: T) -> Result<()> {
        let target = self.checked()?;
        // SAFETY: As in `read`.
        unsafe { target.write_unaligned(value) };
        Ok(())
    }
}

/// A terminated string.
pub struct Path(Pointer<c_char>);

impl Argument<'_> for Path {
    unsafe fn take(call: Call, registers: &mut impl Registers) -> Self {
        // SAFETY: The caller's promise covers the string's first byte.
        Path(unsafe { Pointer::take(call, registers) })
    }
}

impl Path {
    pub fn bytes(&self) -> Result<&[u8]> {
        // SAFETY: It is not plainly bad, so it points to a string.
        Ok(unsafe { CStr::from_ptr(self.0.checked()?) }.to_bytes())
    }

    /// Whether it is empty or null, which `AT_EMPTY_PATH` takes for the same.
    pub fn is_empty(&self) -> bool {
        self.0.0.is_null() || matches!(self.0.read(), Ok(0))
    }
}

/// An address, and a count of `T` in the next register. A count is an `int` unless it is of bytes.
#[repr(C)]
pub struct Array<T> {
    start: Pointer<T>,
    count: usize,
}

/// This is also the layout of an `iovec`.
pub type Buffer = Array<u8>;

impl<T> Argument<'_> for Array<T> {
    unsafe fn take(call: Call, registers: &mut impl Registers) -> Self {
        // SAFETY: The caller's promise covers the first element.
        let start = unsafe { Pointer::take(call, registers) };
        let count = registers.word();
        Array { start, count: if size_of::<T>() == 1 { count } else { count as c_int as usize } }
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
        // SAFETY: It is not plainly bad, so that many elements are there.
        Ok(unsafe { slice::from_raw_parts(self.checked()?, self.count) })
    }
}

impl Buffer {
    /// Lends the bytes out for writing. The call must be one that reads into them.
    pub fn fill<R>(&self, fill: impl FnOnce(&mut [u8]) -> Result<R>) -> Result<R> {
        // SAFETY: As in `get`. Buffers may overlap, but they are filled one at a time.
        fill(unsafe { slice::from_raw_parts_mut(self.checked()?, self.count) })
    }
}

impl Argument<'_> for () {
    unsafe fn take(_: Call, _: &mut impl Registers) {}
}

impl<'a, First: Argument<'a>, Rest: Argument<'a>> Argument<'a> for (First, Rest) {
    unsafe fn take(call: Call<'a>, registers: &mut impl Registers) -> Self {
        // SAFETY: The caller's promise covers both.
        unsafe { (First::take(call, registers), Rest::take(call, registers)) }
    }
}
