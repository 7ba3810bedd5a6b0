// Optimizers. Every formula has the operations of `cpu/update.rs`, in the same order.
#pragma once

#include "piece.cuh"

__device__ inline f32 root(f32 value) { return sqrtf(value); }
__device__ inline f64 root(f64 value) { return sqrt(value); }

// Subnormal numbers cost a GPU nothing, but the CPU flushes its moments, and the bits must agree.
__device__ inline f32 flush(f32 moment) { return fabsf(moment) < 0x1p-100f ? 0 : moment; }
__device__ inline f64 flush(f64 moment) { return fabs(moment) < 0x1p-996 ? 0 : moment; }
__device__ inline bool is_below_normal(f32 value) { return fabsf(value) < 0x1p-126f; }
__device__ inline bool is_below_normal(f64 value) { return fabs(value) < 0x1p-1022; }

template <class F> struct Settings {
    F scale, clip, decay, rate, keep, beta1, rest1, beta2, rest2, eps;

    // The part that all optimizers share: scale, clip, decay.
    __device__ F gradient(F pushed, F weight) const {
        // Comparisons rather than `min` and `max`, so that a NaN stays one.
        F g = scale * pushed;
        g = g > clip ? clip : g;
        g = g < -clip ? -clip : g;
        // An infinite weight times no decay would be NaN.
        return decay == 0 ? g : g + decay * weight;
    }
};

// The rows that a step leaves as they are. Both are null if it skips none.
struct SkippedRows {
    u64* count;
    u8* marks;

    // Whether `row` is marked. Of all the threads that ask about a row, one must be its `first`.
    __device__ bool has(u64 row, bool first) const {
        if (!marks || !marks[row]) return false;
        if (first) atomicAdd(count, 1ull);
        return true;
    }
};

template <class F> struct OptimizerArrays {
    F* values;
    F* state[2];
    const F* gradients;
    Runs at;
    RunShape shape;
    SkippedRows skipped;
};

// Marks each row that has a NaN or an infinity among its gradients. The marks start as zeros.
template <class F> __device__ void mark_nonfinite(const OptimizerArrays<F>& arrays) {
    const Piece piece = arrays.shape.template own_piece<LANES<F>>();
    if (piece.len == 0) return;
    auto pushed = Values<F>::load(arrays.gradients + arrays.shape.packed(piece), piece.len);
    bool finite = true;
    for (int i = 0; i < LANES<F>; i++) finite &= bool(isfinite(pushed[i]));
    // Threads that race here all store the same byte.
    if (!finite) arrays.skipped.marks[piece.run] = 1;
}

template <class F> struct OptimizerStep {
    OptimizerArrays<F> arrays;
    Settings<F> settings;
};

// Each method updates a weight `w`, and as many of `m` and `v` as it has `STATES`.
struct Sgd {
    static constexpr int STATES = 0;
    template <class F> __device__ static void update(const Settings<F>& s, F g, F& w, F&, F&) {
        w = w - s.rate * g;
    }
};

struct Momentum {
    static constexpr int STATES = 1;
    template <class F> __device__ static void update(const Settings<F>& s, F g, F& w, F& m, F&) {
        m = flush(s.beta1 * m + g);
        w = w - s.rate * m;
    }
};

struct Adagrad {
    static constexpr int STATES = 1;
    template <class F> __device__ static void update(const Settings<F>& s, F g, F& w, F& m, F&) {
        m = m + g * g;
        w = w - s.rate * g / (root(m) + s.eps);
    }
};

struct Adam {
    static constexpr int STATES = 2;
    template <class F> __device__ static void update(const Settings<F>& s, F g, F& w, F& m, F& v) {
        m = flush(s.beta1 * m + s.rest1 * g);
        v = s.beta2 * v + s.rest2 * g * g;
        if (m == 0 && s.eps > 0 && is_below_normal(v)) v = 0;
        w = s.keep * w - s.rate * m / (root(v) + s.eps);
    }
};

template <class Method, class F> __device__ void step(const OptimizerStep<F>& job) {
    const auto& [arrays, settings] = job;
    const Piece piece = arrays.shape.template own_piece<LANES<F>>();
    if (piece.len == 0 || arrays.skipped.has(piece.run, piece.column == 0)) return;
    const u64 at = arrays.at.offset(piece);

    auto pushed = Values<F>::load(arrays.gradients + arrays.shape.packed(piece), piece.len);
    Values<F> w = Values<F>::load(arrays.values + at, piece.len), m, v;
    if (Method::STATES > 0) m = Values<F>::load(arrays.state[0] + at, piece.len);
    if (Method::STATES > 1) v = Values<F>::load(arrays.state[1] + at, piece.len);
    for (int i = 0; i < LANES<F>; i++) {
        Method::update(settings, settings.gradient(pushed[i], w[i]), w[i], m[i], v[i]);
    }
    w.store(arrays.values + at, piece.len);
    if (Method::STATES > 0) m.store(arrays.state[0] + at, piece.len);
    if (Method::STATES > 1) v.store(arrays.state[1] + at, piece.len);
}

// A row's squares are summed in this many interleaved parts, and then the parts in order.
constexpr int PARTS = 16;

// Adagrad with one `h` a row. A team of threads takes each row, and has a lane for each part.
template <class F> __device__ void step_rowwise(const OptimizerStep<F>& job) {
    constexpr int N = LANES<F>, TEAM = PARTS / N;
    __shared__ F block_parts[BLOCK / TEAM][PARTS];

    const auto& [arrays, settings] = job;
    const u64 row = thread_index() / TEAM, width = arrays.shape.width;
    const int first = threadIdx.x % TEAM * N;
    F* const parts = block_parts[threadIdx.x / TEAM];
    // A thread without a row must still come to the barrier.
    const bool has_row = row < arrays.shape.count && !arrays.skipped.has(row, first == 0);
    const u64 at = has_row ? arrays.at.offset({row, 0, 0}) : 0, end = has_row ? width : 0;
    F* const values = arrays.values + at;
    F* const history = arrays.state[0] + at / width;
    const F* const gradients = arrays.gradients + row * width;

    Values<F> squares{};
#pragma unroll 1
    for (u64 column = first; column < end; column += PARTS) {
        const int len = arrays.shape.template piece<N>(row, column).len;
        auto pushed = Values<F>::load(gradients + column, len);
        auto w = Values<F>::load(values + column, len);
        for (int i = 0; i < N; i++) {
            const F g = settings.gradient(pushed[i], w[i]);
            if (i < len) squares[i] = squares[i] + g * g;
        }
    }
    for (int i = 0; i < N; i++) parts[first + i] = squares[i];
    F h = has_row ? *history : 0;

    // The whole team has written its parts, and has read the old `h`.
    __syncthreads();
    if (!has_row) return;

    F total = 0;
    for (int part = 0; part < PARTS; part++) total = total + parts[part];
    h = h + total / F(width);
    if (first == 0) *history = h;
    const F rate = settings.rate / (root(h) + settings.eps);
#pragma unroll 1
    for (u64 column = first; column < end; column += PARTS) {
        const int len = arrays.shape.template piece<N>(row, column).len;
        auto pushed = Values<F>::load(gradients + column, len);
        auto w = Values<F>::load(values + column, len);
        for (int i = 0; i < N; i++) w[i] = w[i] - rate * settings.gradient(pushed[i], w[i]);
        w.store(values + column, len);
    }
}
