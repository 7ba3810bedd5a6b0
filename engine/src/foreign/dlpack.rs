//! The structures of `dlpack.h` that describe a tensor. They are the same in versions 0.6 to 1.

#![allow(missing_docs, reason = "the fields are those of dlpack.h")]

use rowire_kernels::{Context, DType};

use crate::error::{Result, bail};

// Device types.
const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const ROCM_HOST: i32 = 11;
const CUDA_MANAGED: i32 = 13;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DLTensor {
    pub data: *mut u8,
    pub device: DLDevice,
    pub ndim: i32,
    pub dtype: DLDataType,
    pub shape: *const i64,
    /// In elements. Before version 1.2, null for row-major order.
    pub strides: *const i64,
    pub byte_offset: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DLDevice {
    pub device_type: i32,
    pub device_id: i32,
}

impl DLDevice {
    pub const HOST: DLDevice = DLDevice { device_type: CPU, device_id: 0 };

    pub fn context(self) -> Result<Context> {
        match (self.device_type, u32::try_from(self.device_id)) {
            (CPU | CUDA_HOST | ROCM_HOST, _) => Ok(Context::Cpu),
            (CUDA | CUDA_MANAGED, Ok(device)) => Ok(Context::Cuda(device)),
            (CUDA | CUDA_MANAGED, _) => bail!(Invalid, "there is no GPU {}", self.device_id),
            (other, _) => bail!(
                Invalid,
                "the tensor is on DLPack's device type {other}; move it to CPU or CUDA"
            ),
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DLDataType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

impl DLDataType {
    pub fn of(dtype: DType) -> DLDataType {
        let code = match dtype {
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => 0,
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => 1,
            DType::BF16 => 4,
            DType::Bool => 6,
            _ => 2,
        };
        DLDataType { code, bits: 8 * dtype.size() as u8, lanes: 1 }
    }

    pub fn dtype(self) -> Result<DType> {
        let DLDataType { code, bits, lanes } = self;
        match DType::ALL.iter().find(|&&dtype| DLDataType::of(dtype) == self) {
            Some(&dtype) => Ok(dtype),
            None if code == 5 => bail!(DType, "no table holds complex{bits}"),
            None => bail!(DType, "no table holds DLPack's type {code} of {lanes} x {bits} bits"),
        }
    }
}
