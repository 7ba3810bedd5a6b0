// Packing and unpacking tensors of any strides. Each thread moves one word, which the host has
// made as wide as the tensor's alignment allows.
#pragma once

#include "piece.cuh"

struct Axis {
    u64 len;
    long long stride;  // In bytes.
};

template <class Word> struct Strided {
    char* tensor;
    Word* packed;
    u64 words, rank;
    Axis axes[32];  // The innermost first.

    // The tensor's `index`th word in row-major order.
    __device__ Word& at(u64 index) const {
        char* address = tensor;
#pragma unroll 1
        for (u64 axis = 0; axis + 1 < rank; axis++) {
            const u64 outer = index / axes[axis].len;
            address += (long long)(index - outer * axes[axis].len) * axes[axis].stride;
            index = outer;
        }
        return *reinterpret_cast<Word*>(address + (long long)index * axes[rank - 1].stride);
    }
};

template <class Word> __device__ void pack(const Strided<Word>& job) {
    const u64 index = thread_index();
    if (index < job.words) job.packed[index] = job.at(index);
}

template <class Word> __device__ void unpack(const Strided<Word>& job) {
    const u64 index = thread_index();
    if (index < job.words) job.at(index) = job.packed[index];
}

// A framework's bools may hold only zero and one.
__device__ inline void unpack_flags(const Strided<u8>& job) {
    const u64 index = thread_index();
    if (index < job.words) job.at(index) = job.packed[index] != 0;
}
