//! A kernel does not check its rows, so a source or a sink must.

use std::ptr;

use rowire_gpu::{GpuSink, GpuSource, Gpus, SourceRows};
use rowire_kernels::cpu::Groups;
use rowire_kernels::{Context, DType, Pick, Tensor};

use crate::support::Machine;

const WIDTH: usize = 8;

#[test]
#[ignore = "needs a GPU"]
fn a_row_beyond_the_tensor_is_refused() {
    let machine = Machine::take();
    let gpu = machine.gpu(0);
    let gpus = Gpus::new(false);
    let memory = gpu.alloc(2 * WIDTH).unwrap();
    let data = ptr::without_provenance(memory.span().address as usize);
    let context = Context::Cuda(gpu.ordinal());
    // SAFETY: `memory` holds the two rows, and outlives the tensor.
    let tensors = [unsafe { Tensor::from_raw(data, DType::U8, context, &[2, WIDTH], None) }];

    for (ids, fits) in [(&[1, 0][..], true), (&[1, 0, 2][..], false)] {
        let rows = Pick::rows(ids, WIDTH);
        let mut groups = Groups::default();
        groups.build(ids, 3).unwrap();
        let merged = SourceRows::Merged { ids, groups: &groups, width: WIDTH };
        // SAFETY: each source and sink is dropped at once, and so before `memory`.
        let errors = unsafe {
            let gather = GpuSource::new(&gpus, &tensors, SourceRows::Rows(rows), None).err();
            let merge = GpuSource::new(&gpus, &tensors, merged, None).err();
            let scatter = GpuSink::new(&gpus, DType::U8, &tensors, rows, None).err();
            [gather, merge, scatter]
        };
        let expected = (!fits).then_some("rows outside an array of 16");
        for error in errors {
            assert_eq!(error.map(|error| error.to_string()).as_deref(), expected);
        }
    }
}
