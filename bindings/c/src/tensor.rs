//! Taking in a `DLTensor`.

use std::ffi::c_void;

use rowire::foreign::{DLTensor, ForeignTensor, MemoryAccess};

use crate::argument::required;
use crate::status::{Failure, Result};

/// Checks and copies the description. C itself keeps the elements, so the result has no owner.
///
/// # Safety
///
/// The header's rule for pointers, and its rule for buffers for as long as the result is used.
pub(crate) unsafe fn import(
    tensor: *const DLTensor,
    stream: *mut c_void,
    name: &str,
) -> Result<ForeignTensor> {
    // SAFETY: our caller's promise, which covers the stream too. It makes outputs writable, and
    // nothing else is written.
    let imported = unsafe {
        let tensor = required(tensor, name)?;
        ForeignTensor::from_dlpack(tensor, stream.addr(), MemoryAccess::Writable, ())
    };
    imported.map_err(|bad| Failure::from(bad).within(name))
}

/// [`import`] for a tensor that may be null.
///
/// # Safety
///
/// As for [`import`].
pub(crate) unsafe fn import_optional(
    tensor: *const DLTensor,
    stream: *mut c_void,
    name: &str,
) -> Result<Option<ForeignTensor>> {
    if tensor.is_null() {
        return Ok(None);
    }
    // SAFETY: our caller's promise.
    unsafe { import(tensor, stream, name) }.map(Some)
}
