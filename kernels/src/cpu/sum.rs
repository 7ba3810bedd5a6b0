//! Sums, and the way back from a sum to a table's dtype.
//!
//! `dtype` is always that of the values. Sums have the dtype `dtype.summed()`.

use super::number::{Stored, for_dtype};
use super::{elements, elements_mut, lookahead, prefetch, vectorized, with_width};
use crate::{DType, Pick};

/// Sums `terms` from first to last, onto what `sums` holds if `onto` is set.
pub fn sum(dtype: DType, sums: &mut [u8], terms: &[&[u8]], onto: bool) {
    fn typed<T: Stored>(sums: &mut [u8], terms: &[&[u8]], onto: bool) {
        // A block stays in the first-level cache while every term passes through it.
        const BLOCK: usize = 2048;
        let sums: &mut [T::Sum] = elements_mut(sums);
        vectorized(
            #[inline(always)]
            || {
                for (block, sums) in sums.chunks_mut(BLOCK).enumerate() {
                    for (index, term) in terms.iter().enumerate() {
                        let values = &elements(term)[block * BLOCK..][..sums.len()];
                        if onto || index > 0 {
                            T::add_to(sums, values);
                        } else {
                            T::widen(sums, values);
                        }
                    }
                }
            },
        );
    }
    for_dtype!(dtype, typed(sums, terms, onto));
}

/// Adds packed `sums` to the `to` part of `values`.
pub fn add(dtype: DType, values: &mut [u8], to: Pick<'_>, sums: &[u8]) {
    fn typed<T: Stored>(values: &mut [u8], to: Pick<'_>, sums: &[u8]) {
        let (values, sums): (&mut [T], &[T::Sum]) = (elements_mut(values), elements(sums));
        vectorized(
            #[inline(always)]
            || {
                with_width!(
                    to.width,
                    |width| {
                        let (to, ahead) = (Pick { width, ..to }, lookahead(width * size_of::<T>()));
                        for index in 0..to.count() {
                            if index + ahead < to.count() {
                                prefetch(values, to.run(index + ahead));
                            }
                            T::add_from(
                                &mut values[to.run(index)],
                                &sums[index * width..][..width],
                            );
                        }
                    },
                    1
                )
            },
        );
    }
    for_dtype!(dtype, typed(values, to, sums));
}

/// Rounds the `from` part of `sums` into the `to` part of `values`. Either `from` is a span, or
/// the two are the same.
pub fn narrow(dtype: DType, values: &mut [u8], to: Pick<'_>, sums: &[u8], from: Pick<'_>) {
    fn typed<T: Stored>(values: &mut [u8], to: Pick<'_>, sums: &[u8], from: Pick<'_>) {
        let (values, sums): (&mut [T], &[T::Sum]) = (elements_mut(values), elements(sums));
        vectorized(
            #[inline(always)]
            || {
                for (index, run) in to.runs().enumerate() {
                    let packed = from.start + index * to.width;
                    let start = if from.rows.is_some() { from.run(index).start } else { packed };
                    T::narrow(&mut values[run], &sums[start..][..to.width]);
                }
            },
        );
    }
    assert!(to.len() == from.len() && (to.rows.is_some() || from.rows.is_none()));
    for_dtype!(dtype, typed(values, to, sums, from));
}

/// Divides the sums of a floating-point dtype by `divisor`.
pub fn divide(dtype: DType, sums: &mut [u8], divisor: u32) {
    assert!(dtype.is_float(), "only floats have a mean");
    vectorized(
        #[inline(always)]
        || match dtype {
            DType::F64 => {
                elements_mut(sums).iter_mut().for_each(|x: &mut f64| *x /= f64::from(divisor));
            }
            _ => elements_mut(sums).iter_mut().for_each(|x: &mut f32| *x /= divisor as f32),
        },
    );
}
