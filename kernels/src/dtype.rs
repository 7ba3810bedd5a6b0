//! Element types, by name at run time and by type at compile time.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that tensors can hold.
pub trait Element: sealed::Sealed + Copy + Default + Send + Sync + 'static {
    /// The type's run-time name.
    const DTYPE: DType;
}

macro_rules! dtypes {
    ($($variant:ident: $type:ty = $name:literal,)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl DType {
            /// Every dtype.
            pub const ALL: &[DType] = &[$(DType::$variant),*];

            /// The bytes of one element.
            pub const fn size(self) -> usize {
                match self {
                    $(DType::$variant => size_of::<$type>(),)*
                }
            }

            /// The name that NumPy and PyTorch use, such as `float32`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(DType::$variant => $name,)*
                }
            }
        }

        $(
            impl sealed::Sealed for $type {}
            impl Element for $type {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

dtypes! {
    F32: f32 = "float32",
    F16: f16 = "float16",
    BF16: bf16 = "bfloat16",
    F64: f64 = "float64",
    I8: i8 = "int8",
    I16: i16 = "int16",
    I32: i32 = "int32",
    I64: i64 = "int64",
    U8: u8 = "uint8",
    U16: u16 = "uint16",
    U32: u32 = "uint32",
    U64: u64 = "uint64",
    Bool: bool = "bool",
}

impl sealed::Sealed for usize {}
impl Element for usize {
    const DTYPE: DType = DType::U64;
}
const _: () = assert!(size_of::<usize>() == 8, "Rowire needs a 64-bit target");

impl DType {
    /// Whether this is one of the four floating-point types.
    pub const fn is_float(self) -> bool {
        matches!(self, DType::F32 | DType::F16 | DType::BF16 | DType::F64)
    }

    /// The dtype in which values of this one are summed: `float32` for the 16-bit floats.
    pub const fn summed(self) -> DType {
        match self {
            DType::F16 | DType::BF16 => DType::F32,
            other => other,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The error of parsing a [`DType`].
#[derive(Debug, thiserror::Error)]
#[error("unknown dtype {0:?}; choose from {names}", names = names())]
pub struct UnknownDType(String);

fn names() -> String {
    DType::ALL.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(", ")
}

impl FromStr for DType {
    type Err = UnknownDType;

    fn from_str(name: &str) -> Result<DType, UnknownDType> {
        let found = DType::ALL.iter().find(|dtype| dtype.name() == name);
        found.copied().ok_or_else(|| UnknownDType(name.to_owned()))
    }
}
