//! Reading what C passes.
//!
//! Every unsafe function here asks for *the header's rule for pointers*: a pointer is null, or else
//! points to what its type and its count say, for as long as the result is used.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use crate::status::{Result, bail, guard};

/// No structure will grow past this, so a greater `size` was never set.
const LARGEST: usize = 4096;

fn check<T>(pointer: *const T, name: &str) -> Result<()> {
    match pointer {
        _ if pointer.is_null() => bail!(ROWIRE_BAD_ARGUMENT, "{name} is null"),
        _ if !pointer.is_aligned() => bail!(ROWIRE_BAD_ARGUMENT, "{name} is misaligned"),
        _ => Ok(()),
    }
}

pub(crate) unsafe fn required<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: our caller's promise, for a pointer that is aligned and not null.
    check(pointer, name).map(|()| unsafe { &*pointer })
}

/// An array, which may be null if it is empty.
pub(crate) unsafe fn array<'a, T>(first: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    match len {
        0 => Ok(&[]),
        _ if len > u32::MAX as usize => {
            bail!(ROWIRE_BAD_ARGUMENT, "{name} cannot have {len} entries")
        }
        // SAFETY: as in `required`.
        _ => check(first, name).map(|()| unsafe { std::slice::from_raw_parts(first, len) }),
    }
}

pub(crate) unsafe fn bytes<'a>(text: *const c_char, name: &str) -> Result<&'a [u8]> {
    // SAFETY: as in `required`.
    check(text, name).map(|()| unsafe { CStr::from_ptr(text) }.to_bytes())
}

pub(crate) unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: our caller's promise.
    str::from_utf8(unsafe { bytes(text, name) }?)
        .or_else(|_| bail!(ROWIRE_BAD_ARGUMENT, "{name} is not UTF-8"))
}

/// Where a result goes.
pub(crate) unsafe fn place<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: as in `required`.
    check(pointer, name).map(|()| unsafe { &mut *pointer.cast() })
}

/// Gives a result, unless the caller passed null for it.
pub(crate) unsafe fn report<T>(pointer: *mut T, name: &str, value: T) -> Result<()> {
    if !pointer.is_null() {
        // SAFETY: our caller's promise.
        unsafe { place(pointer, name) }?.write(value);
    }
    Ok(())
}

/// Puts a new handle at `out`, or null if there is none.
pub(crate) unsafe fn hand_out<T>(
    out: *mut *mut T,
    name: &str,
    make: impl FnOnce() -> Result<T>,
) -> Result<()> {
    // SAFETY: our caller's promise.
    let out = unsafe { place(out, name) }?.write(std::ptr::null_mut());
    make().map(|made| *out = Box::into_raw(Box::new(made)))
}

/// Takes back a handle from [`hand_out`], which C will not use again.
pub(crate) unsafe fn take_back<T>(handle: *mut T) -> Option<Box<T>> {
    // SAFETY: our caller's promise.
    (!handle.is_null()).then(|| unsafe { Box::from_raw(handle) })
}

/// [`take_back`], and drop.
pub(crate) unsafe fn free<T>(handle: *mut T) {
    guard(|| {
        // SAFETY: our caller's promise.
        drop(unsafe { take_back(handle) });
        Ok(())
    });
}

/// A structure that begins with its size, and may have more fields in a later header.
///
/// # Safety
///
/// It must begin with a `usize`, and be valid with any bytes.
pub(crate) unsafe trait Growing: Sized {
    /// Its size in the first ABI that had it.
    const FIRST_SIZE: usize;

    /// Fields that the caller's header lacks are zero, and those that ours lacks must be.
    unsafe fn read(pointer: *const Self, name: &str) -> Result<Self> {
        // SAFETY: our caller's promise; every version begins with its size.
        let size = *unsafe { required(pointer.cast::<usize>(), name) }?;
        if !(Self::FIRST_SIZE..=LARGEST).contains(&size) {
            bail!(
                ROWIRE_BAD_ARGUMENT,
                "{name}->size is {size}; set it to the sizeof its structure"
            );
        }
        let (known, from) = (size.min(size_of::<Self>()), pointer.cast::<u8>());
        // SAFETY: the structure has `size` bytes, and the fields that were added have no padding.
        let unknown = unsafe { std::slice::from_raw_parts(from.add(known), size - known) };
        if unknown.iter().any(|&byte| byte != 0) {
            bail!(
                ROWIRE_BAD_ARGUMENT,
                "{name} sets a field that is newer than this library; upgrade it"
            );
        }
        let mut copy = MaybeUninit::<Self>::zeroed();
        // SAFETY: both have `known` bytes, and any bytes are valid.
        unsafe {
            from.copy_to_nonoverlapping(copy.as_mut_ptr().cast(), known);
            Ok(copy.assume_init())
        }
    }
}
