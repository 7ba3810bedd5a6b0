//! The functions of NCCL.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use cudarc::nccl::sys::{
    self, cudaStream_t, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclResult_t,
};
use rowire_kernels::cuda::{Error, Result};

/// An `ncclResult_t`, perhaps one that is newer than our bindings.
pub(super) type NcclStatus = u32;

rowire_kernels::function_table! {
    pub(super) struct Nccl from "libnccl.so.2" like sys {
        ncclCommInitAll(*mut ncclComm_t, c_int, *const c_int) -> NcclStatus;
        ncclCommAbort(ncclComm_t) -> NcclStatus;
        ncclCommGetAsyncError(ncclComm_t, *mut ncclResult_t) -> NcclStatus;
        ncclGetErrorString(ncclResult_t) -> *const c_char;
        ncclGroupStart() -> NcclStatus;
        ncclGroupEnd() -> NcclStatus;
        ncclReduce(
            *const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, c_int,
            ncclComm_t, cudaStream_t
        ) -> NcclStatus;
        ncclReduceScatter(
            *const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t
        ) -> NcclStatus;
        ncclBroadcast(
            *const c_void, *mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t
        ) -> NcclStatus;
        ncclAllGather(
            *const c_void, *mut c_void, usize, ncclDataType_t, ncclComm_t, cudaStream_t
        ) -> NcclStatus;
    }
}

impl Nccl {
    /// The library: the framework's own, if it has loaded one. A failure is not remembered, because
    /// the framework may be imported later.
    pub(super) fn get() -> Result<&'static Nccl> {
        static NCCL: OnceLock<Nccl> = OnceLock::new();
        if let Some(nccl) = NCCL.get() {
            return Ok(nccl);
        }
        let advice = "install it, or add its folder to LD_LIBRARY_PATH";
        let nccl =
            Nccl::load().map_err(|why| Error::new(format!("cannot load NCCL: {why}; {advice}")))?;
        Ok(NCCL.get_or_init(|| nccl))
    }

    /// Makes a `Result` of the status that `what` gave.
    pub(super) fn check(&self, what: &str, status: NcclStatus) -> Result<()> {
        if status == ncclResult_t::ncclSuccess as NcclStatus {
            return Ok(());
        }
        type NcclGetErrorString = unsafe extern "C" fn(NcclStatus) -> *const c_char;
        // SAFETY: an `ncclResult_t` is passed as a `u32`, and NCCL has a static string for any.
        let reason = unsafe {
            let describe =
                std::mem::transmute::<*const (), NcclGetErrorString>(self.ncclGetErrorString as _);
            CStr::from_ptr(describe(status)).to_string_lossy()
        };
        Err(Error::new(format!("{what}: {reason} (NCCL error {status})")))
    }
}
