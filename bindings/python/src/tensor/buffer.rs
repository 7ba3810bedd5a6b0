//! The buffer protocol: NumPy's arrays and scalars, `memoryview`, `array.array`, `ctypes`.

use std::ffi::CStr;
use std::ptr::NonNull;

use pyo3::ffi;
use pyo3::prelude::*;
use rowire::DType;
use rowire::foreign::MemoryAccess;

use super::{Imported, Owner};
use crate::Object;
use crate::error::{Result, bail, type_name};

/// A buffer that an object has lent. It is on the heap because it may point into itself.
///
/// PyO3's own wrapper will not do: it refuses scalars, whose `shape` is null.
pub struct Export(NonNull<ffi::Py_buffer>);

impl Export {
    fn of(object: &Object<'_>) -> PyResult<Export> {
        let export = Export(NonNull::from(Box::leak(Box::new(ffi::Py_buffer::new()))));
        let (exporter, view) = (object.as_ptr(), export.0.as_ptr());
        // SAFETY: we hold the GIL, and both pointers are valid. A failure leaves `obj` null.
        match unsafe { ffi::PyObject_GetBuffer(exporter, view, ffi::PyBUF_RECORDS_RO) } {
            0 => Ok(export),
            _ => Err(PyErr::fetch(object.py())),
        }
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: we hold the GIL, and this is the one release. It does nothing if `obj` is null.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(self.0.as_ptr()) });
        // SAFETY: the pointer came from a `Box`, and this is its last use.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

pub fn is_offered(object: &Object<'_>) -> bool {
    // SAFETY: we hold the GIL and a reference to the object.
    unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

/// `None` if the elements are byte-swapped.
pub fn import(object: &Object<'_>) -> Result<Option<Imported>> {
    import_as(object, DType::U16)
}

/// [`import`], but unsigned 16-bit integers are taken to be the bits of `of_u16`, which is as wide.
fn import_as(object: &Object<'_>, of_u16: DType) -> Result<Option<Imported>> {
    assert_eq!(of_u16.size(), DType::U16.size());
    let export = match Export::of(object) {
        Ok(export) => export,
        // The protocol has no code for it, so NumPy lends it only as integers.
        Err(_) if dtype_name(object).as_deref() == Some("bfloat16") => {
            return import_as(&object.call_method1("view", ("uint16",))?, DType::BF16);
        }
        Err(why) => bail!(DType, "this {} does not lend its elements ({why})", type_name(object)),
    };
    // SAFETY: the exporter has filled it in, and it stays as it is until its release.
    let view = unsafe { export.0.as_ref() };
    // SAFETY: as above. Each of the three is null or of the size that the protocol gives it.
    let (shape, strides, format) = unsafe {
        let format = if view.format.is_null() { c"B" } else { CStr::from_ptr(view.format) };
        (axes(view.shape, view.ndim), axes(view.strides, view.ndim), format)
    };
    let dtype = match format.to_bytes() {
        [code] | [b'@' | b'=' | b'<' | b'^', code] => dtype_of(*code, view.itemsize),
        [b'>' | b'!', _] => return Ok(None),
        _ => None,
    };
    let Some(dtype) = dtype else {
        let name = dtype_name(object).unwrap_or_else(|| format!("the buffer format {format:?}"));
        bail!(DType, "no table holds {name}");
    };
    let Some(shape) = shape else { bail!(Shape, "this {} has no shape", type_name(object)) };
    let shape = shape.iter().map(|&len| len as usize).collect();
    let dtype = if dtype == DType::U16 { of_u16 } else { dtype };
    let access = if view.readonly == 0 { MemoryAccess::Writable } else { MemoryAccess::ReadOnly };
    // SAFETY: the exporter described these elements, and keeps them while we hold its export. As
    // for any native code that releases the GIL, the user leaves them alone during a call.
    Ok(Some(unsafe {
        Imported::on_host(view.buf.cast(), dtype, shape, strides, access, Owner::Buffer(export))
    }))
}

/// An exporter's list of one number for each axis, which may be null if there are none.
///
/// # Safety
///
/// Unless it is null, `first` must point to `ndim` numbers that last for `'a`.
unsafe fn axes<'a>(first: *const isize, ndim: i32) -> Option<&'a [isize]> {
    match usize::try_from(ndim).ok()? {
        0 => Some(&[]),
        _ if first.is_null() => None,
        // SAFETY: our caller's promise.
        ndim => Some(unsafe { std::slice::from_raw_parts(first, ndim) }),
    }
}

/// The dtype of a code of the `struct` module, whose integers vary in size.
fn dtype_of(code: u8, size: isize) -> Option<DType> {
    let family: &[DType] = match code {
        b'e' | b'f' | b'd' => &[DType::F32, DType::F64, DType::F16],
        b'b' | b'h' | b'i' | b'l' | b'q' | b'n' => &[DType::I64, DType::I32, DType::I16, DType::I8],
        b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' => &[DType::U64, DType::U32, DType::U16, DType::U8],
        b'?' => &[DType::Bool],
        _ => &[],
    };
    family.iter().copied().find(|dtype| dtype.size() as isize == size)
}

fn dtype_name(object: &Object<'_>) -> Option<String> {
    Some(object.getattr("dtype").ok()?.to_string())
}
