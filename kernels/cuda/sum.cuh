// Kernels that make packed sums. One thread makes each sum, in the CPU's order, without atomics.
#pragma once

#include "piece.cuh"

// Adds a piece of values to `sums`. The first term replaces them, because 0 + -0 is not -0.
template <class T> __device__ void take(Sums<T>& sums, const T* term, int len, bool first) {
    auto values = Values<T>::load(term, len);
    for (int i = 0; i < LANES<T>; i++) {
        sums[i] = first ? widen(values[i]) : plus(sums[i], widen(values[i]));
    }
}

template <class T> struct Total {
    Sum<T>* sums;
    const T* terms[8];
    u32 count, onto;
    RunShape shape;
};

template <class T> __device__ void sum(const Total<T>& job) {
    const Piece piece = job.shape.template own_piece<LANES<T>>();
    if (piece.len == 0) return;
    auto sums = job.onto ? Sums<T>::load(job.sums + piece.column, piece.len) : Sums<T>{};
#pragma unroll 1
    for (u32 term = 0; term < job.count; term++) {
        take<T>(sums, job.terms[term] + piece.column, piece.len, term == 0 && !job.onto);
    }
    sums.store(job.sums + piece.column, piece.len);
}

// Each run of `shape` is a group, whose rows are at `places[starts[run]..starts[run + 1]]`.
template <class T> struct Merge {
    Sum<T>* sums;
    const T* source;
    const u64* places;
    const u64* starts;
    RunShape shape;
};

template <class T> __device__ void merge(const Merge<T>& job) {
    const Piece piece = job.shape.template own_piece<LANES<T>>();
    if (piece.len == 0) return;
    const u64 start = job.starts[piece.run], end = job.starts[piece.run + 1];
    Sums<T> sums{};
#pragma unroll 1
    for (u64 entry = start; entry < end; entry++) {
        const T* const row = job.source + job.places[entry] * job.shape.width;
        take<T>(sums, row + piece.column, piece.len, entry == start);
    }
    sums.store(job.sums + job.shape.packed(piece), piece.len);
}

template <class F> struct Divide {
    F* sums;
    u64 divisor;
    RunShape shape;
};

template <class F> __device__ void divide(const Divide<F>& job) {
    const Piece piece = job.shape.template own_piece<LANES<F>>();
    if (piece.len == 0) return;
    auto sums = Values<F>::load(job.sums + piece.column, piece.len);
    for (int i = 0; i < LANES<F>; i++) sums[i] = sums[i] / F(job.divisor);
    sums.store(job.sums + piece.column, piece.len);
}
