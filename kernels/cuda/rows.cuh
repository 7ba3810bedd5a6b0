// Kernels that take the runs of one array to those of another.
#pragma once

#include "piece.cuh"

template <class T> struct Move {
    T* target;
    Runs to;
    const Sum<T>* source;
    Runs from;
    RunShape shape;
};

// Rounds sums into values. For a type that is summed as itself, this is a gather or a scatter.
template <class T> __device__ void assign(const Move<T>& job) {
    const Piece piece = job.shape.template own_piece<LANES<T>>();
    if (piece.len == 0) return;
    T* const target = job.target + job.to.offset(piece);
    auto sums = Sums<T>::load(job.source + job.from.offset(piece), piece.len);
    Values<T> values;
    for (int i = 0; i < LANES<T>; i++) values[i] = narrow<T>(sums[i]);
    values.store(target, piece.len);
}

// Adds sums to values, and rounds once.
template <class T> __device__ void add(const Move<T>& job) {
    const Piece piece = job.shape.template own_piece<LANES<T>>();
    if (piece.len == 0) return;
    T* const target = job.target + job.to.offset(piece);
    auto sums = Sums<T>::load(job.source + job.from.offset(piece), piece.len);
    auto values = Values<T>::load(target, piece.len);
    for (int i = 0; i < LANES<T>; i++) values[i] = narrow<T>(plus(widen(values[i]), sums[i]));
    values.store(target, piece.len);
}
