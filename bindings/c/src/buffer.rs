//! Buffers that are made for transfers.

use rowire::Pinned;
use rowire::foreign::{DLDataType, DLDevice, DLTensor, read_shape};

use crate::argument::{free, hand_out, place};
use crate::status::{RowireStatus, guard};
use crate::store::RowireStore;

/// Host memory that links can use in place.
pub struct RowireBuffer(#[expect(dead_code, reason = "it is held only to be dropped")] Pinned);

/// Makes a zeroed buffer, and describes it in `tensor`, whose pointers last as long as the buffer.
/// It is page-aligned and, where the system allows, pinned. RDMA moves it without a copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowire_empty(
    store: *mut RowireStore,
    dtype: DLDataType,
    ndim: i32,
    shape: *const i64,
    buffer: *mut *mut RowireBuffer,
    tensor: *mut DLTensor,
) -> RowireStatus {
    // SAFETY: the header's rule for pointers. Lengths are 64 bits, and came from signed ones.
    guard(|| unsafe {
        hand_out(buffer, "buffer", || {
            let store = RowireStore::read(store)?;
            let shape = read_shape(shape, ndim)?;
            let tensor = place(tensor, "tensor")?;
            let pinned = store.empty(&shape, dtype.dtype()?)?;
            tensor.write(DLTensor {
                data: pinned.as_mut_ptr(),
                device: DLDevice::HOST,
                ndim,
                dtype,
                shape: pinned.shape().as_ptr().cast(),
                strides: std::ptr::null(),
                byte_offset: 0,
            });
            Ok(RowireBuffer(pinned))
        })
    })
}

/// Frees a buffer that no call is using.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowire_buffer_free(buffer: *mut RowireBuffer) {
    // SAFETY: the header's rule for handles.
    unsafe { free(buffer) }
}
