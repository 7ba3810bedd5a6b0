//! What the bindings share to take in other languages' tensors. It is no part of the stable API.

mod dlpack;
mod overlap;

pub use self::dlpack::{DLDataType, DLDevice, DLTensor};
pub use self::overlap::Overlaps;
