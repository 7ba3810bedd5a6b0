// As much of CUDA C++ as the kernels use, for a host compiler.
#pragma once

#include <math.h>

#include <bit>
#include <utility>

#define __device__
// One block runs at a time.
#define __shared__ static

struct alignas(16) uint4 { unsigned x, y, z, w; };

struct Index { unsigned x; };
extern Index blockIdx, threadIdx;

void __syncthreads();

// One thread runs at a time.
inline unsigned long long atomicAdd(unsigned long long* sum, unsigned long long term) {
    return std::exchange(*sum, *sum + term);
}

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

inline float half_to_float(unsigned short bits) { return std::bit_cast<Half>(bits); }
inline unsigned short float_to_half(float value) {
    return std::bit_cast<unsigned short>(Half(value));
}
