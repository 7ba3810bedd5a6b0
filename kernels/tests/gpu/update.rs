use rowire_kernels::cpu::{self, OptimizerArrays};
use rowire_kernels::cuda::{DeviceRows, Span, skipped_len};
use rowire_kernels::{DType, Method, OptimizerSettings};

use crate::support::Machine;
use crate::twin::{Case, HEIGHT, Part, for_each_case, read};

const ROWWISE: Method = Method::Adagrad { eps: 1e-8, rowwise: true };

/// Takes a step on each of `parts` in turn, plainly and with every option, from fresh state.
fn matches_its_twin(method: Method, parts: impl Fn(&mut Case) -> Vec<Part>) {
    settings_match_their_twin(OptimizerSettings::new(method, 0.1), parts);
}

fn settings_match_their_twin(plain: OptimizerSettings, parts: impl Fn(&mut Case) -> Vec<Part>) {
    let tuned = OptimizerSettings { grad_scale: 0.7, clip: 1.5, weight_decay: 0.03, ..plain };
    for_each_case(&[DType::F32, DType::F64], |case| {
        let (dtype, width) = (case.dtype, case.width);
        // A wide row would nearly always hold a NaN or a huge number, which would hide its sum.
        let tame = plain.needs_whole_rows();
        for (optimizer, tame) in [(plain, tame), (tuned, tame), (tuned, false)] {
            case.tame = tame;
            let mut values = case.random(dtype, HEIGHT * width);
            let lens = optimizer.state_lens(HEIGHT, width);
            let mut state = lens.map(|len| case.twin(dtype, &vec![0; len * dtype.size()]));
            for (at, round) in parts(case).iter().zip(1..) {
                let gradients = case.random(dtype, at.pick().len());
                let skipped = case.random(DType::U64, skipped_len(HEIGHT).div_ceil(8));

                let spans = state.each_ref().map(|state| state.span());
                let (target, rows, pushed) = (values.span(), at.rows(), gradients.span());
                // SAFETY: twins wait for the stream when dropped, and parts are within them.
                unsafe {
                    case.gpu.step(
                        dtype,
                        &optimizer,
                        round,
                        target,
                        spans,
                        width,
                        rows,
                        pushed,
                        skipped.span(),
                    )
                }
                .unwrap();
                let slices = state.each_mut().map(|state| state.host_mut());
                let weights = OptimizerArrays { values: values.host_mut(), state: slices, width };
                let count =
                    cpu::step(dtype, &optimizer, round, weights, at.pick(), gradients.host());
                if optimizer.skip_nonfinite {
                    assert_eq!(read(&case.gpu, skipped.span())[..8], count.to_le_bytes());
                }
                [&values, &state[0], &state[1]].iter().for_each(|twin| twin.assert_same());
            }
        }
    });
}

fn whole_rows(case: &mut Case) -> Vec<Part> {
    let ([_, rows, _], width) = (case.parts(), case.width);
    vec![case.part(None, 3 * width..(HEIGHT - 1) * width), rows, case.part(None, 0..width)]
}

fn any_parts(case: &mut Case) -> Vec<Part> {
    case.parts().into_iter().chain(case.parts()).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn sgd_matches_its_twin() {
    matches_its_twin(Method::Sgd { momentum: 0.0 }, any_parts);
    matches_its_twin(Method::Sgd { momentum: 0.9 }, any_parts);
}

#[test]
#[ignore = "needs a GPU"]
fn adagrad_matches_its_twin() {
    matches_its_twin(Method::Adagrad { eps: 1e-8, rowwise: false }, any_parts);
}

#[test]
#[ignore = "needs a GPU"]
fn rowwise_adagrad_matches_its_twin() {
    matches_its_twin(ROWWISE, whole_rows);
}

#[test]
#[ignore = "needs a GPU"]
fn the_same_rows_are_skipped_and_counted() {
    for method in [
        Method::Sgd { momentum: 0.0 },
        Method::Sgd { momentum: 0.9 },
        Method::Adagrad { eps: 1e-8, rowwise: false },
        ROWWISE,
        Method::Adam { beta1: 0.9, beta2: 0.999, eps: 1e-8, decoupled: true },
    ] {
        let plain = OptimizerSettings::new(method, 0.1);
        settings_match_their_twin(OptimizerSettings { skip_nonfinite: true, ..plain }, whole_rows);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn adam_matches_its_twin() {
    for decoupled in [false, true] {
        matches_its_twin(
            Method::Adam { beta1: 0.9, beta2: 0.999, eps: 1e-8, decoupled },
            any_parts,
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_step_that_cannot_be_taken_is_refused() {
    let machine = Machine::take();
    let gpu = machine.gpu(0);
    let memory = gpu.alloc(256).unwrap();
    let (all, none) = (memory.span(), Span::default());
    let refusal = |dtype, method, state, at| {
        let optimizer = OptimizerSettings::new(method, 0.1);
        // SAFETY: nothing is queued.
        let result = unsafe {
            gpu.step(dtype, &optimizer, 1, all, state, 4, DeviceRows::span(at), all, none)
        };
        result.unwrap_err().to_string()
    };
    let adam = Method::Adam { beta1: 0.9, beta2: 0.999, eps: 1e-8, decoupled: false };
    assert!(refusal(DType::F16, adam, [all; 2], 0..4).ends_with("not float16"));
    assert!(refusal(DType::F32, adam, [all, none], 0..4).starts_with("0 bytes cannot hold"));
    assert!(refusal(DType::F32, ROWWISE, [all, none], 2..6).contains("needs whole rows"));
}

#[test]
#[ignore = "needs a GPU"]
fn moments_are_flushed_as_their_twins_are() {
    let adam = |eps| Method::Adam { beta1: 0.9, beta2: 0.9, eps, decoupled: false };
    for_each_case(&[DType::F32, DType::F64], |case| {
        let (dtype, width) = (case.dtype, case.width);
        // Numbers of either sign from zero up to some powers of two above the least moment.
        let tiny = |case: &mut Case| {
            let fraction = if dtype == DType::F32 { 23 } else { 52 };
            let bits =
                |_| case.rng.u64(..30 << fraction) | case.rng.u64(..2) << (8 * dtype.size() - 1);
            let words: Vec<_> = (0..width).map(bits).map(u64::to_le_bytes).collect();
            let bytes: Vec<u8> =
                words.iter().flat_map(|word| &word[..dtype.size()]).copied().collect();
            case.twin(dtype, &bytes)
        };
        for method in [Method::Sgd { momentum: 0.9 }, adam(1e-8), adam(0.0)] {
            let optimizer = OptimizerSettings::new(method, 0.1);
            let [mut values, mut first, mut second, gradients] = [(); 4].map(|()| tiny(case));
            let (at, state) = (case.part(None, 0..width), [first.span(), second.span()]);
            let (target, pushed, none) = (values.span(), gradients.span(), Span::default());
            // SAFETY: twins wait for the stream when dropped, and the part is within them.
            unsafe {
                case.gpu.step(dtype, &optimizer, 9, target, state, width, at.rows(), pushed, none)
            }
            .unwrap();
            let state = [first.host_mut(), second.host_mut()];
            let weights = OptimizerArrays { values: values.host_mut(), state, width };
            cpu::step(dtype, &optimizer, 9, weights, at.pick(), gradients.host());
            [values, first, second].iter().for_each(|twin| twin.assert_same());
        }
    });
}
