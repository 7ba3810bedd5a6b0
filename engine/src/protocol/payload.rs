//! What comes with a frame: bytes, or within one process, the caller's own memory.

use rowire_gpu::{GpuSink, GpuSource};
use rowire_kernels::DType;

use crate::error::{Result, bail};

/// The payload of a frame to a lane.
///
/// If a table is on a GPU of the worker's own process, a pull, or a push or write from GPUs, is one
/// frame that is handed to its lane by a call. Values on GPUs thus never visit the host.
pub(crate) enum Payload<'a> {
    /// As on a link: the form's ids, padded, and then any values.
    Bytes(&'a [u8]),
    /// The ids of a push or a write, and its values on the table's GPU.
    OnGpu { ids: &'a [u64], values: &'a GpuSource },
    /// The ids of a pull, and where to put its values in place of an answer.
    Into { ids: &'a [u64], to: Destination<'a> },
}

/// Values without gaps.
#[derive(Clone, Copy)]
pub(crate) enum Values<'a> {
    Host(DType, &'a [u8]),
    Gpu(&'a GpuSource),
}

impl<'a> Values<'a> {
    pub fn dtype(self) -> DType {
        match self {
            Values::Host(dtype, _) => dtype,
            Values::Gpu(source) => source.dtype(),
        }
    }

    pub fn on_host(self) -> Result<&'a [u8]> {
        match self {
            Values::Host(_, bytes) => Ok(bytes),
            Values::Gpu(_) => bail!(Server, "the values are on a GPU, and are needed on the host"),
        }
    }
}

/// Room for values without gaps.
pub(crate) enum Destination<'a> {
    Host(&'a mut [u8]),
    Gpu(&'a mut GpuSink),
}

impl<'a> Destination<'a> {
    pub fn on_host(self) -> Result<&'a mut [u8]> {
        match self {
            Destination::Host(bytes) => Ok(bytes),
            Destination::Gpu(_) => bail!(Server, "the output is on a GPU, and the table is not"),
        }
    }
}
