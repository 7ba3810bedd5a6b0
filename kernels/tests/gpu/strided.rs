use fastrand::Rng;
use rowire_kernels::{Context, DType, Tensor, TensorMut};

use crate::twin::{Case, Twin, for_each_case};

/// A view of some bytes.
#[derive(Debug)]
struct Layout {
    shape: Vec<usize>,
    strides: Vec<isize>,
    /// Where the first element is.
    origin: usize,
    bytes: usize,
}

impl Layout {
    /// Up to five axes in any order, some reversed and some with gaps. No elements overlap.
    fn random(dtype: DType, width: usize, rng: &mut Rng) -> Layout {
        let mut shape: Vec<_> = (0..rng.usize(..5)).map(|_| rng.usize(1..4)).collect();
        if rng.u8(..10) > 0 {
            shape.push(width);
        }
        let mut order: Vec<_> = (0..shape.len()).rev().collect();
        if rng.bool() {
            rng.shuffle(&mut order);
        }
        let (mut strides, mut origin, mut bytes) = (vec![0; shape.len()], 0, dtype.size());
        for axis in order {
            let stride = bytes + [0, 0, 0, 1, dtype.size(), 16][rng.usize(..6)];
            let reversed = rng.u8(..5) == 0;
            strides[axis] = if reversed { -(stride as isize) } else { stride as isize };
            origin += if reversed { stride * (shape[axis] - 1) } else { 0 };
            bytes = stride * shape[axis];
        }
        Layout { shape, strides, origin, bytes }
    }

    /// Memory for the view, at any byte, and for its packed elements.
    fn memory(&self, case: &mut Case) -> (Twin, Twin) {
        let len = self.shape.iter().product::<usize>() * case.dtype.size();
        (case.random(DType::U8, self.bytes), case.random(DType::U8, len))
    }

    /// # Safety
    ///
    /// The views must not outlive `memory`, which must be from [`Layout::memory`].
    unsafe fn views(&self, case: &Case, memory: &mut Twin) -> (TensorMut<'_>, Tensor<'_>) {
        let (shape, strides) = (&self.shape, Some(&self.strides[..]));
        let host = memory.host_mut().as_mut_ptr().wrapping_add(self.origin);
        let device = std::ptr::without_provenance(memory.span().address as usize + self.origin);
        let context = Context::Cuda(case.gpu.ordinal());
        // SAFETY: every element is within the memory.
        unsafe {
            (
                TensorMut::from_raw(host, case.dtype, Context::Cpu, shape, strides),
                Tensor::from_raw(device, case.dtype, context, shape, strides),
            )
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn pack_matches_its_twin() {
    for_each_case(DType::ALL, |case| {
        for repeat in [false, false, false, false, true, true] {
            let mut layout = Layout::random(case.dtype, case.width, &mut case.rng);
            if repeat && let Some(stride) = case.rng.choice(&mut layout.strides) {
                *stride = 0;
            }
            let (mut memory, mut packed) = layout.memory(case);
            // SAFETY: the views end before the twins, which wait for the stream.
            unsafe {
                let (host, device) = layout.views(case, &mut memory);
                host.as_tensor().pack(packed.host_mut());
                case.gpu.pack(packed.span(), &device).unwrap();
            }
            packed.assert_same();
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn unpack_matches_its_twin_and_leaves_the_gaps_alone() {
    for_each_case(DType::ALL, |case| {
        for _ in 0..6 {
            let layout = Layout::random(case.dtype, case.width, &mut case.rng);
            let (mut memory, packed) = layout.memory(case);
            // SAFETY: the views end before the twins, which wait for the stream.
            unsafe {
                let (mut host, device) = layout.views(case, &mut memory);
                host.unpack(packed.host());
                case.gpu.unpack(&device, packed.span()).unwrap();
            }
            memory.assert_same();
        }
    });
}
