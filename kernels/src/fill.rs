//! Initial values that servers make for themselves.

use serde::{Deserialize, Serialize};

use crate::{DType, bf16, f16};

/// No normal value is more standard deviations from its mean: `sqrt(-2 ln 2⁻⁵²)`, rounded up.
const WIDEST_NORMAL: f64 = 8.5;

/// How a new table is filled. An element's value depends only on the fill and on the element's
/// place in the table, so it is the same on any number of servers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Fill {
    /// The same number everywhere.
    Constant(f64),
    /// Uniformly random, before rounding to the table's dtype.
    Uniform {
        /// The least value.
        low: f64,
        /// The bound above.
        high: f64,
        /// Tables with the same seed get the same values.
        seed: u64,
    },
    /// Normally distributed.
    Normal {
        /// The mean.
        mean: f64,
        /// The standard deviation.
        std: f64,
        /// Tables with the same seed get the same values.
        seed: u64,
    },
}

impl Fill {
    /// Says why a table of `dtype` cannot be filled like this.
    #[doc(hidden)]
    pub fn check(&self, dtype: DType) -> Result<(), String> {
        let valid = match *self {
            Fill::Constant(value) if holds(dtype, value) => return Ok(()),
            Fill::Constant(value) => return Err(format!("{dtype} cannot hold the fill {value}")),
            Fill::Uniform { low, high, .. } => low <= high && (high - low).is_finite(),
            Fill::Normal { mean, std, .. } => mean.is_finite() && std.is_finite() && std >= 0.0,
        };
        if !dtype.is_float() {
            return Err(format!("a random fill needs a floating-point dtype, not {dtype}"));
        }
        if !valid {
            return Err(format!("{self:?} is not a distribution"));
        }
        let largest = match *self {
            Fill::Constant(value) => value,
            Fill::Uniform { low, high, .. } => low.abs().max(high.abs()),
            Fill::Normal { mean, std, .. } => mean.abs() + WIDEST_NORMAL * std,
        };
        if !stays_finite(dtype, largest) {
            return Err(format!("{dtype} cannot hold the fill, whose values reach {largest:e}"));
        }
        Ok(())
    }
}

fn holds(dtype: DType, value: f64) -> bool {
    let count = 2f64.powi(8 * dtype.size() as i32);
    let range = match dtype {
        DType::F32 | DType::F16 | DType::BF16 | DType::F64 => {
            return !value.is_finite() || stays_finite(dtype, value);
        }
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => -count / 2.0..count / 2.0,
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => 0.0..count,
        DType::Bool => 0.0..2.0,
    };
    value.fract() == 0.0 && range.contains(&value)
}

/// Whether `value` is finite once a fill has rounded it to `dtype`.
fn stays_finite(dtype: DType, value: f64) -> bool {
    match dtype {
        DType::F16 => f16::from_f32(value as f32).is_finite(),
        DType::BF16 => bf16::from_f32(value as f32).is_finite(),
        DType::F32 => (value as f32).is_finite(),
        _ => value.is_finite(),
    }
}
