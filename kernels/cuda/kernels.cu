// Every kernel that Rowire launches. `kernels.ptx` is made from this file by `ci/ptx --write`.
//
// A kernel is called `<operation>_<type>` and takes one structure, which `kernels/src/cuda/`
// mirrors. It runs in blocks of `BLOCK` threads.

#include "rows.cuh"
#include "strided.cuh"
#include "sum.cuh"
#include "update.cuh"

// `__grid_constant__` lets a thread index the structure's arrays without a copy of its own.
#ifdef __CUDACC__
#define KERNEL(name, Job, body)                                                                 \
    extern "C" __global__ void __launch_bounds__(BLOCK) name(const __grid_constant__ Job job) { \
        body(job);                                                                              \
    }
#endif

#define COPY(T) KERNEL(copy_##T, Move<T>, assign)
COPY(u8) COPY(u16) COPY(u32) COPY(u64)

KERNEL(narrow_f16, Move<f16>, assign)
KERNEL(narrow_bf16, Move<bf16>, assign)

#define SUMS(name, T)                 \
    KERNEL(add_##name, Move<T>, add)  \
    KERNEL(sum_##name, Total<T>, sum) \
    KERNEL(merge_##name, Merge<T>, merge)
SUMS(f32, f32) SUMS(f16, f16) SUMS(bf16, bf16) SUMS(f64, f64)
SUMS(u8, u8) SUMS(u16, u16) SUMS(u32, u32) SUMS(u64, u64) SUMS(bool, Flag)

#define UPDATES(F)                                \
    KERNEL(divide_##F, Divide<F>, divide)         \
    KERNEL(mark_##F, OptimizerArrays<F>, mark_nonfinite)   \
    KERNEL(sgd_##F, OptimizerStep<F>, step<Sgd>)           \
    KERNEL(momentum_##F, OptimizerStep<F>, step<Momentum>) \
    KERNEL(adagrad_##F, OptimizerStep<F>, step<Adagrad>)   \
    KERNEL(adam_##F, OptimizerStep<F>, step<Adam>)         \
    KERNEL(rowwise_##F, OptimizerStep<F>, step_rowwise)
UPDATES(f32) UPDATES(f64)

#define PACKING(Word)                        \
    KERNEL(pack_##Word, Strided<Word>, pack) \
    KERNEL(unpack_##Word, Strided<Word>, unpack)
PACKING(u8) PACKING(u16) PACKING(u32) PACKING(u64) PACKING(u128)

KERNEL(unpack_bool, Strided<u8>, unpack_flags)
