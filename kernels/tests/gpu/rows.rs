use rowire_kernels::cpu::{self, Cache};
use rowire_kernels::cuda::{DeviceRows, Span};
use rowire_kernels::{Buffer, DType, Pick};

use crate::support::Machine;
use crate::twin::{Case, HEIGHT, Part, for_each_case};

/// Calls `body` with a target and a source: scatters, gathers, and rows to rows with repeats.
fn for_each_pair(case: &mut Case, mut body: impl FnMut(&mut Case, &Part, &Part)) {
    for part in case.parts() {
        let pick = part.pick();
        let start = (HEIGHT * case.width - pick.len()).min(16);
        let packed = case.part(None, start..start + pick.len());
        body(case, &part, &packed);
        body(case, &packed, &part);
        if let Some(rows) = pick.row_ids() {
            let repeats = rows.iter().map(|_| case.rng.u64(..5)).collect();
            let repeats = case.part(Some(repeats), 0..pick.extent().len());
            body(case, &part, &repeats);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn copy_matches_its_twin() {
    for_each_case(DType::ALL, |case| {
        let (dtype, len) = (case.dtype, HEIGHT * case.width);
        let (mut target, source) = (case.random(dtype, len), case.random(dtype, len));
        for_each_pair(case, |case, to, from| {
            cpu::copy(dtype, target.host_mut(), to.pick(), source.host(), from.pick(), Cache::Keep);
            // SAFETY: twins wait for the stream when dropped, and parts are within them.
            unsafe { case.gpu.copy(dtype, target.span(), to.rows(), source.span(), from.rows()) }
                .unwrap();
            target.assert_same();
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn narrow_matches_its_twin_for_any_mix_of_spans_and_rows() {
    for_each_case(DType::ALL, |case| {
        let (dtype, len) = (case.dtype, HEIGHT * case.width);
        let (mut values, sums) = (case.random(dtype, len), case.random(dtype.summed(), len));
        for_each_pair(case, |case, to, from| {
            // The CPU's takes fewer mixes, so it gets the sums packed.
            let (mut packed, len) = (Buffer::default(), from.pick().len());
            packed.resize(len * dtype.summed().size());
            cpu::gather(dtype.summed(), &mut packed, sums.host(), from.pick());
            cpu::narrow(dtype, values.host_mut(), to.pick(), &packed, Pick::span(0..len));
            // SAFETY: twins wait for the stream when dropped, and parts are within them.
            unsafe { case.gpu.narrow(dtype, values.span(), to.rows(), sums.span(), from.rows()) }
                .unwrap();
            values.assert_same();
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn narrow_rounds_every_tie_as_its_twin_does() {
    for_each_case(&[DType::F16, DType::BF16], |case| {
        // The low bits of a float32 that lies halfway between two neighbours of the dtype.
        let half: u32 = if case.dtype == DType::F16 { 1 << 12 } else { 1 << 15 };
        let ties = (0..4096).map(|_| case.rng.u32(..) & !(2 * half - 1) | half);
        let near: Vec<u32> = ties.flat_map(|tie| [tie - 1, tie, tie + 1]).collect();
        let (dtype, all) = (case.dtype, case.part(None, 0..near.len()));
        let sums = case.twin(DType::F32, bytemuck::cast_slice(&near));
        let mut values = case.random(dtype, near.len());
        cpu::narrow(dtype, values.host_mut(), all.pick(), sums.host(), all.pick());
        // SAFETY: twins wait for the stream when dropped.
        unsafe { case.gpu.narrow(dtype, values.span(), all.rows(), sums.span(), all.rows()) }
            .unwrap();
        values.assert_same();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn add_matches_its_twin() {
    for_each_case(DType::ALL, |case| {
        let dtype = case.dtype;
        let mut values = case.random(dtype, HEIGHT * case.width);
        for to in case.parts() {
            let sums = case.random(dtype.summed(), to.pick().len());
            cpu::add(dtype, values.host_mut(), to.pick(), sums.host());
            // SAFETY: twins wait for the stream when dropped, and parts are within them.
            unsafe { case.gpu.add(dtype, values.span(), to.rows(), sums.span()) }.unwrap();
            values.assert_same();
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn parts_that_do_not_fit_are_refused() {
    let machine = Machine::take();
    let gpu = machine.gpu(0);
    let memory = gpu.alloc(256).unwrap();
    let (all, odd) = (memory.span(), memory.span().slice(1..65));
    let rows = |count: usize, width| DeviceRows {
        ids: Some(all.slice(0..8 * count)),
        stride: width,
        start: 0,
        width,
    };
    let refusal = |to, source: Span, from| {
        // SAFETY: nothing is queued.
        unsafe { gpu.copy(DType::F32, all, to, source, from) }.unwrap_err().to_string()
    };
    let (four, beyond) = (DeviceRows::span(0..4), DeviceRows::span(62..66));
    assert_eq!(refusal(four, all, DeviceRows::span(0..5)), "cannot move 5 elements to 4");
    assert_eq!(refusal(rows(2, 2), all, rows(4, 1)), "cannot move 4 rows to 2");
    assert_eq!(refusal(beyond, all, four), "256 bytes cannot hold 66 elements of float32");
    assert!(refusal(four, odd, four).ends_with("is not aligned for float32"));
}
