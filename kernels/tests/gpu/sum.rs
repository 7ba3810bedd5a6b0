use rowire_kernels::DType;
use rowire_kernels::cpu::{self, Groups};

use crate::twin::{HEIGHT, Twin, for_each_case};

#[test]
#[ignore = "needs a GPU"]
fn sum_matches_its_twin_for_any_number_of_terms() {
    for_each_case(DType::ALL, |case| {
        let (dtype, len) = (case.dtype, 5 * case.width);
        let terms: Vec<_> = (0..19).map(|_| case.random(dtype, len)).collect();
        for (count, onto) in [0, 1, 2, 8, 9, 19].into_iter().flat_map(|n| [(n, false), (n, true)]) {
            let mut sums = case.random(dtype.summed(), len);
            let slices: Vec<_> = terms[..count].iter().map(Twin::host).collect();
            let spans: Vec<_> = terms[..count].iter().map(Twin::span).collect();
            cpu::sum(dtype, sums.host_mut(), &slices, onto);
            // SAFETY: twins wait for the stream when dropped.
            unsafe { case.gpu.sum(dtype, sums.span(), &spans, onto) }.unwrap();
            sums.assert_same();
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn merge_matches_its_twin_for_all_groups_and_for_some() {
    for_each_case(DType::ALL, |case| {
        let (dtype, width) = (case.dtype, case.width);
        let source = case.random(dtype, HEIGHT * width);
        // Low ids repeat often, and high ones seldom.
        let list: Vec<_> = (0..HEIGHT).map(|_| case.rng.u64(..8) * case.rng.u64(..8)).collect();
        let mut groups = Groups::default();
        groups.build(&list, 64).unwrap();
        let count = groups.ids().len();
        let places = case.words(groups.places(0..count));
        let starts = case.words(bytemuck::cast_slice(groups.starts()));

        for which in [0..count, 2..count - 1, 3..3] {
            let mut sums = case.random(dtype.summed(), which.len() * width);
            let starts = starts.span().slice(8 * which.start..8 * (which.end + 1));
            cpu::merge(dtype, sums.host_mut(), &[source.host()], width, 0..width, &groups, which);
            // SAFETY: twins wait for the stream when dropped, and the places are rows of `source`.
            unsafe {
                case.gpu.merge(dtype, sums.span(), source.span(), width, places.span(), starts)
            }
            .unwrap();
            sums.assert_same();
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn divide_matches_its_twin() {
    for_each_case(&[DType::F32, DType::F16, DType::BF16, DType::F64], |case| {
        for divisor in [1, 3, 64, u32::MAX] {
            let mut sums = case.random(case.dtype.summed(), 5 * case.width);
            cpu::divide(case.dtype, sums.host_mut(), divisor);
            // SAFETY: a twin waits for the stream when dropped.
            unsafe { case.gpu.divide(case.dtype, sums.span(), divisor) }.unwrap();
            sums.assert_same();
        }
    });
}
