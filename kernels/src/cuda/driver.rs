//! The functions of the CUDA driver.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::LazyLock;

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent,
    CUflushGPUDirectRDMAWritesScope, CUflushGPUDirectRDMAWritesTarget, CUfunction,
    CUmemRangeHandleType, CUmodule, CUpointer_attribute, CUresult, CUstream,
};

use super::{Error, Library, Result};

/// A `CUresult`, perhaps one that is newer than our bindings.
type Status = u32;

crate::function_table! {
    pub(super) struct Driver from "libcuda.so.1" like sys {
        cuInit(u32) -> Status;
        cuDeviceGet(*mut CUdevice, c_int) -> Status;
        cuDeviceGetCount(*mut c_int) -> Status;
        cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice) -> Status;
        cuDeviceGetName(*mut c_char, c_int, CUdevice) -> Status;
        cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice) -> Status;
        cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice) -> Status;
        cuDevicePrimaryCtxGetState(CUdevice, *mut u32, *mut c_int) -> Status;
        cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> Status;
        cuDevicePrimaryCtxRelease_v2(CUdevice) -> Status;
        cuCtxPushCurrent_v2(CUcontext) -> Status;
        cuCtxPopCurrent_v2(*mut CUcontext) -> Status;
        cuCtxEnablePeerAccess(CUcontext, u32) -> Status;

        cuStreamCreate(*mut CUstream, u32) -> Status;
        cuStreamDestroy_v2(CUstream) -> Status;
        cuStreamSynchronize(CUstream) -> Status;
        cuStreamWaitEvent(CUstream, CUevent, u32) -> Status;
        cuEventCreate(*mut CUevent, u32) -> Status;
        cuEventDestroy_v2(CUevent) -> Status;
        cuEventRecord(CUevent, CUstream) -> Status;
        cuEventQuery(CUevent) -> Status;
        cuEventSynchronize(CUevent) -> Status;

        cuMemAlloc_v2(*mut CUdeviceptr, usize) -> Status;
        cuMemFree_v2(CUdeviceptr) -> Status;
        cuMemHostAlloc(*mut *mut c_void, usize, u32) -> Status;
        cuMemFreeHost(*mut c_void) -> Status;
        cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream) -> Status;
        cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream) -> Status;
        cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream) -> Status;
        cuMemcpyPeerAsync(
            CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, usize, CUstream
        ) -> Status;
        cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream) -> Status;

        cuPointerGetAttributes(
            u32, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr
        ) -> Status;
        cuPointerSetAttribute(*const c_void, CUpointer_attribute, CUdeviceptr) -> Status;
        cuMemGetHandleForAddressRange(
            *mut c_void, CUdeviceptr, usize, CUmemRangeHandleType, u64
        ) -> Status;
        cuFlushGPUDirectRDMAWrites(
            CUflushGPUDirectRDMAWritesTarget, CUflushGPUDirectRDMAWritesScope
        ) -> Status;

        cuModuleLoadData(*mut CUmodule, *const c_void) -> Status;
        cuModuleUnload(CUmodule) -> Status;
        cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char) -> Status;
        cuLaunchKernel(
            CUfunction, u32, u32, u32, u32, u32, u32, u32, CUstream,
            *mut *mut c_void, *mut *mut c_void
        ) -> Status;

        cuGetErrorString(CUresult, *mut *const c_char) -> Status;
    }
}

/// The driver, initialised. A process has only one, however many stores it holds.
pub(super) fn driver() -> Result<&'static Driver> {
    static DRIVER: LazyLock<Result<Driver>> = LazyLock::new(|| {
        let advice = "cannot load the NVIDIA driver, which must support CUDA 12";
        let driver = Driver::load().map_err(|error| error.within(advice))?;
        // SAFETY: no pointers are passed.
        driver.check("cuInit", unsafe { (driver.cuInit)(0) })?;
        Ok(driver)
    });
    DRIVER.as_ref().map_err(Error::clone)
}

/// Calls a function of the driver, and makes a `Result` of its status. With `unless`, that status
/// is no error, but gives `false`.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::cuda::driver::driver()
            .and_then(|driver| driver.check(stringify!($name), (driver.$name)($($argument),*)))
    };
    ($name:ident($($argument:expr),*) unless $harmless:ident) => {
        $crate::cuda::driver::driver().and_then(|driver| match (driver.$name)($($argument),*) {
            status if status == cudarc::driver::sys::CUresult::$harmless as u32 => Ok(false),
            status => driver.check(stringify!($name), status).map(|()| true),
        })
    };
}
pub(super) use call;

impl Driver {
    /// The driver as it is, initialised or not, if the process has loaded it.
    pub(super) fn if_loaded() -> Option<Driver> {
        if Library::is_loaded("libcuda.so.1") { Driver::load().ok() } else { None }
    }

    pub(super) fn check(&self, function: &str, status: Status) -> Result<()> {
        if status == CUresult::CUDA_SUCCESS as Status {
            return Ok(());
        }
        let function = function.trim_end_matches("_v2");
        let reason = self.describe(status);
        Err(Error::of_driver(status, format!("{function}: {reason} (CUDA error {status})")))
    }

    #[cold]
    fn describe(&self, status: Status) -> String {
        type Describe = unsafe extern "C" fn(Status, *mut *const c_char) -> Status;
        let mut text = ptr::null();
        // SAFETY: a `CUresult` is passed as a `u32`. The driver gives a static string, or null.
        unsafe {
            let describe = std::mem::transmute::<*const (), Describe>(self.cuGetErrorString as _);
            describe(status, &mut text);
            let text = if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) };
            text.to_string_lossy().into_owned()
        }
    }
}
