// The backward pass. S is the state, and R the gradient that later tokens send back to it:
//
//   S[t] = gate[t] · S[t-1] + k[t] v[t]ᵀ        dS[t] = R[t] + q[t] dout[t]ᵀ
//   R[t-1] = gate[t] · dS[t]
//   dq = S dout     dk = dS v     dv = kᵀ dS     dgate[t, j] = Σ_i dS[t][i, j] · S[t-1][i, j]
//
// `boundaries_kernel` finds S before and R after each span of 64 tokens. `gradients_kernel` then
// takes all spans at once, each as four chunks of 16. A state has at most 64 rows, so a span's S
// and R wait in the memory of its own dq and dk, and the pass allocates nothing but its results.

#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

#include "tiles.cuh"

constexpr int DIM = 64, CHUNK = 16, CHUNKS = 4, SPAN = CHUNKS * CHUNK, THREADS = CHUNKS * DIM;

struct Tensors {
    const float *q, *k, *v, *gate, *dout;
    float *dq, *dk, *dv, *dgate;  // with room for whole spans
    int time, spans, heads, dim;

    INLINE Window window(int b, int h, int t, int length) const {
        return {((size_t(b) * length + t) * heads + h) * dim, 4u * heads * dim, length - t, dim};
    }
    INLINE Window inputs(int b, int h, int t) const { return window(b, h, t, time); }
    INLINE Window gradients(int b, int h, int t) const { return window(b, h, t, spans * SPAN); }
};

// Where the work is elementwise, a thread has one column of one chunk: a strip.
using Strip = float[CHUNK];
using Sheet = float[SPAN][DIM + 8];  // the odd width spreads rows over the banks
INLINE int my_chunk() { return threadIdx.x / DIM; }
INLINE int my_column() { return threadIdx.x % DIM; }
INLINE float& mine(Sheet& sheet, int t) { return sheet[my_chunk() * CHUNK + t][my_column()]; }

INLINE void load(Strip& strip, const float* x, Window chunk) {
    for (int t = 0; t < CHUNK; ++t) strip[t] = chunk.read<float>(x, t, my_column());
}

INLINE void write(float* x, Window window, int t, int i, float value) {
    float* to = window.at<float>(x, t, i);
    if (i < window.dim) *to = value;
}

// v as the chunk's end sees it. Both functions return the product of all the chunk's gates.
INLINE float decay_to_end(Sheet& sheet, const Strip& v, const Strip& gate) {
    float product = 1.0f;
    for (int t = CHUNK - 1; t >= 0; product *= gate[t--]) mine(sheet, t) = v[t] * product;
    return product;
}

// dout as the state before the chunk sees it.
INLINE float decay_to_start(Sheet& sheet, const Strip& dout, const Strip& gate) {
    float product = 1.0f;
    for (int t = 0; t < CHUNK; ++t) mine(sheet, t) = dout[t] * (product *= gate[t]);
    return product;
}

// The place of 16 × 8 values of a state, or of its transpose, of which a lane holds four.
struct Tile {
    int top, left;
    bool transposed;

    INLINE int row(int e) const { return top + group() + e / 2 * 8; }
    INLINE int column(int e) const { return left + 2 * pair() + e % 2; }
    INLINE int i(int e) const { return transposed ? column(e) : row(e); }
    INLINE int j(int e) const { return transposed ? row(e) : column(e); }
};

// d += Σ_t a[t][top ..] b(t, ..) over the tokens of chunk c
template <typename B>
INLINE void sum_over_tokens(float (&d)[4], const Sheet& a, int top, int c, B b) {
    for (int h = 0; h < 2; ++h) {
        const int t = 8 * h + pair();
        const float *near = &a[c * CHUNK + t][top + group()], *far = near + 4 * (DIM + 8);
        mma_float32(d, {near[0], near[8], far[0], far[8]}, {b(t, group()), b(t + 4, group())});
    }
}

// Takes a state through chunk c: state = decay · state + aᵀ b
INLINE void advance(float (&state)[4], Tile tile, const Sheet& a, const Sheet& b,
                    const float* decay, int c) {
    float added[4] = {};  // apart from the state, because the tensor cores round towards zero
    sum_over_tokens(added, a, tile.top, c,
                    [&](int t, int n) { return b[c * CHUNK + t][tile.left + n]; });
    for (int e = 0; e < 4; ++e) state[e] = decay[tile.j(e)] * state[e] + added[e];
}

// S from the first span on, or R from the last span back.
template <bool BACK>
INLINE void carry(const Tensors& x, Sheet& keys, Sheet& values, float (&decay)[CHUNKS][DIM]) {
    const int b = blockIdx.x / x.heads, h = blockIdx.x % x.heads, warp = threadIdx.x / 32;
    const auto start = [&](int step) { return SPAN * (BACK ? x.spans - 1 - step : step); };
    const auto tile = [&](int n) { return Tile{warp / 2 * 16, warp % 2 * 32 + 8 * n, false}; };
    Strip key, value, gate;
    const auto load_span = [&](int step) {
        const Window chunk = x.inputs(b, h, start(step) + my_chunk() * CHUNK);
        load(key, BACK ? x.q : x.k, chunk), load(value, BACK ? x.dout : x.v, chunk);
        load(gate, x.gate, chunk);
    };
    load_span(0);

    float state[4][4] = {};
    for (int step = 0;; ++step) {
        const Window span = x.gradients(b, h, start(step));
        for (int n = 0; n < 4; ++n)
            for (int e = 0; e < 4; ++e)
                write(BACK ? x.dk : x.dq, span, tile(n).i(e), tile(n).j(e), state[n][e]);
        if (step == x.spans - 1) return;

        __syncthreads();
        for (int t = 0; t < CHUNK; ++t) mine(keys, t) = key[t];
        decay[my_chunk()][my_column()] =
            BACK ? decay_to_start(values, value, gate) : decay_to_end(values, value, gate);
        if (step + 2 < x.spans) load_span(step + 1);
        __syncthreads();
#pragma unroll
        for (int order = 0; order < CHUNKS; ++order) {
            const int c = BACK ? CHUNKS - 1 - order : order;
            for (int n = 0; n < 4; ++n) advance(state[n], tile(n), keys, values, decay[c], c);
        }
    }
}

__global__ void __launch_bounds__(THREADS, 1) boundaries_kernel(const Tensors x) {
    __shared__ Sheet keys, values;
    __shared__ float decay[CHUNKS][DIM];
    if (blockIdx.y) carry<true>(x, keys, values, decay);
    else carry<false>(x, keys, values, decay);
}

// In the comments below, S is the state before a chunk and R the gradient after it.
struct Span {
    Sheet q, k;
    union { Sheet v_at_end, k_times_r; };
    union { Sheet dout_at_start, q_times_s; };
    float decay[CHUNKS][DIM], s_times_r[CHUNKS][DIM];
    float scores[CHUNKS][CHUNK][CHUNK + 4];      // q[t] · k[s]
    float dscores[CHUNKS][2][CHUNK][CHUNK + 4];  // their gradient, in a part for each 32 columns
};

// Lane n receives the sum of x[n % 16] over the warp. Each round halves what a lane carries.
template <int HALF = CHUNK / 2>
INLINE float sum_over_lanes(Strip& x) {
    const bool upper = lane() & HALF;
#pragma unroll
    for (int n = 0; n < HALF; ++n) {
        const float low = x[n], high = x[n + HALF];
        x[n] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, HALF);
    }
    if constexpr (HALF > 1) return sum_over_lanes<HALF / 2>(x);
    else return x[0] + __shfl_xor_sync(~0u, x[0], CHUNK);
}

// dscores[t][s] = Σ_j dout[t] · v[s] · Π gate[s+1 .. t] for s ≤ t. `v` is used up.
INLINE void differentiate_scores(Span& span, Strip& v, const Strip& gate, const Strip& dout) {
#pragma unroll
    for (int t = 0; t < CHUNK; ++t) {
        Strip terms = {};
#pragma unroll
        for (int s = 0; s <= t; ++s) {
            if (s < t) v[s] *= gate[t];
            terms[s] = dout[t] * v[s];
        }
        const float sum = sum_over_lanes(terms);
        if (lane() < CHUNK) span.dscores[my_chunk()][my_column() / 32][t][lane()] = sum;
    }
}

// d += a b[t ..][left ..]ᵀ, for a tile a and eight tokens of b
INLINE void sum_over_columns(float (&d)[4], const float (&a)[4], const Sheet& b, int t, int left) {
    const float2 both = (const float2&)b[t + group()][left + 2 * pair()];
    mma_float32(d, {a[0], a[2], a[1], a[3]}, {both.x, both.y});
}

// Each of a chunk's two warps takes eight of the keys.
INLINE void score(Span& span) {
    const int first = my_chunk() * CHUNK, keys = my_column() / 32 * 8;
    float sums[4] = {};
    for (int left = 0; left < DIM; left += 8) {
        const Tile tile = {first, left, false};
        float q[4];
        for (int e = 0; e < 4; ++e) q[e] = span.q[tile.row(e)][tile.column(e)];
        sum_over_columns(sums, q, span.k, first + keys, left);
    }
    const Tile tile = {0, keys, false};
    for (int e = 0; e < 4; ++e) span.scores[my_chunk()][tile.row(e)][tile.column(e)] = sums[e];
}

// For 16 rows of the states, and each eight tokens. From transposed states come qᵀ S and kᵀ R.
struct Products {
    float s_dout[2 * CHUNKS][4], r_v[2 * CHUNKS][4], s_r[CHUNKS][2];
};

// Takes S forwards and R backwards through the span, one tile at a time.
INLINE void sweep(Products& sums, const Span& span, const Tensors& x, Window window, Tile tile) {
    const Sheet& k = tile.transposed ? span.v_at_end : span.k;
    const Sheet& v = tile.transposed ? span.k : span.v_at_end;
    const Sheet& q = tile.transposed ? span.dout_at_start : span.q;
    const Sheet& dout = tile.transposed ? span.q : span.dout_at_start;
    const auto read = [&](float (&state)[4], const float* from, Tile at) {
        for (int e = 0; e < 4; ++e) {
            const float* place = window.at<float>(from, at.i(e), at.j(e));
            state[e] = at.i(e) < x.dim && at.j(e) < x.dim ? *place : 0.0f;
        }
    };
    float first[4];
    read(first, x.dq, tile);
#pragma unroll 1
    for (; tile.left < x.dim; tile.left += 8) {
        float s[CHUNKS][4], r[4];
        for (int e = 0; e < 4; ++e) s[0][e] = first[e];
        read(r, x.dk, tile);
#pragma unroll
        for (int c = 0; c < CHUNKS; ++c) {
            for (int n = 2 * c; n < 2 * c + 2; ++n)
                sum_over_columns(sums.s_dout[n], s[c], dout, 8 * n, tile.left);
            if (c == CHUNKS - 1) break;
            for (int e = 0; e < 4; ++e) s[c + 1][e] = s[c][e];
            advance(s[c + 1], tile, k, v, span.decay[c], c);
        }
        read(first, x.dq, {tile.top, tile.left + 8, tile.transposed});
#pragma unroll
        for (int c = CHUNKS - 1; c >= 0; --c) {
            for (int n = 2 * c; n < 2 * c + 2; ++n)
                sum_over_columns(sums.r_v[n], r, v, 8 * n, tile.left);
            for (int e = 0; e < 4; ++e) sums.s_r[c][e / 2] += s[c][e] * r[e];
            if (c > 0) advance(r, tile, q, dout, span.decay[c], c);
        }
    }
}

// dq = S dout + dscores k, and dk = R v + dscoresᵀ q
INLINE void finish_queries_and_keys(Products& sums, const Span& span, const Tensors& x,
                                    Window window, int top) {
#pragma unroll
    for (int n = 0; n < 2 * CHUNKS; ++n) {
        const int c = n / 2, first = n % 2 * 8;
        const auto dscore = [&](int t, int s) {
            return span.dscores[c][0][t][s] + span.dscores[c][1][t][s];
        };
        float(&dq)[4] = sums.s_dout[n], (&dk)[4] = sums.r_v[n];
        sum_over_tokens(dq, span.k, top, c, [&](int s, int t) { return dscore(first + t, s); });
        sum_over_tokens(dk, span.q, top, c, [&](int t, int s) { return dscore(t, first + s); });
        const Tile tile = {top, 8 * n, false};
        for (int e = 0; e < 4; ++e) {
            write(x.dq, window, tile.column(e), tile.row(e), dq[e]);
            write(x.dk, window, tile.column(e), tile.row(e), dk[e]);
        }
    }
}

INLINE void share_with_strips(const Products& sums, Span& span, int top) {
#pragma unroll
    for (int n = 0; n < 2 * CHUNKS; ++n) {
        const Tile tile = {top, 8 * n, false};
        for (int e = 0; e < 4; ++e) {
            span.q_times_s[tile.column(e)][tile.row(e)] = sums.s_dout[n][e];
            span.k_times_r[tile.column(e)][tile.row(e)] = sums.r_v[n][e];
        }
        float sum = sums.s_r[n / 2][n % 2];
        sum += __shfl_xor_sync(~0u, sum, 1);
        sum += __shfl_xor_sync(~0u, sum, 2);
        if (pair() == 0) span.s_times_r[n / 2][tile.row(n % 2 * 2)] = sum;
    }
}

// A column of the state is a weighted sum of S and the chunk's keys. So dv and dgate need only the
// dot products of dS[t] with those, which follow the same recurrence as dS.
INLINE void finish_values_and_gates(Span& span, const Strip& v, const Strip& gate,
                                    const Strip& dout, const Tensors& x, Window chunk) {
    Strip with_key;
    for (int s = 0; s < CHUNK; ++s) with_key[s] = mine(span.k_times_r, s);
    float with_start = span.s_times_r[my_chunk()][my_column()];
#pragma unroll
    for (int t = CHUNK - 1; t >= 0; --t) {
        const float* scores = span.scores[my_chunk()][t];
        with_start += dout[t] * mine(span.q_times_s, t);
        float dgate = with_start;
#pragma unroll
        for (int s = 0; s < t; ++s) {
            with_key[s] += dout[t] * scores[s];
            dgate = dgate * gate[s] + with_key[s] * v[s];
            with_key[s] *= gate[t];
        }
        with_start *= gate[t];
        write(x.dv, chunk, t, my_column(), with_key[t] + dout[t] * scores[t]);
        write(x.dgate, chunk, t, my_column(), dgate);
    }
}

__global__ void __launch_bounds__(THREADS, 2) gradients_kernel(const Tensors x) {
    extern __shared__ __align__(16) unsigned char memory[];
    Span& span = *reinterpret_cast<Span*>(memory);
    const int h = blockIdx.x % x.heads, b = blockIdx.x / x.heads / x.spans;
    const int start = blockIdx.x / x.heads % x.spans * SPAN, own = start + my_chunk() * CHUNK;
    const Window window = x.gradients(b, h, start), chunk = x.inputs(b, h, own);

    Strip q, k, v, gate, dout;
    load(q, x.q, chunk), load(k, x.k, chunk);
    load(v, x.v, chunk), load(gate, x.gate, chunk), load(dout, x.dout, chunk);
    if (const int left = my_chunk() % 2 * 32; left < x.dim)
        prefetch(window.at<float>(my_chunk() / 2 ? x.dq : x.dk, my_column(), left));
    for (int t = 0; t < CHUNK; ++t) mine(span.q, t) = q[t], mine(span.k, t) = k[t];
    decay_to_start(span.dout_at_start, dout, gate);
    span.decay[my_chunk()][my_column()] = decay_to_end(span.v_at_end, v, gate);
    differentiate_scores(span, v, gate, dout);
    __syncthreads();

    // Four warps hold the states by rows, for dq and dk, and four by columns, for dv and dgate.
    const Tile tile = {int(threadIdx.x) / 32 % 4 * 16, 0, threadIdx.x >= THREADS / 2};
    Products sums = {};
    score(span);
    sweep(sums, span, x, window, tile);
    __syncthreads();
    if (tile.transposed) share_with_strips(sums, span, tile.top);
    else finish_queries_and_keys(sums, span, x, window, tile.top);

    // Loaded again, because the sweep needed their registers. The empty statement keeps the
    // compiler from saving the first loads' addresses, which would spill.
    Window again = chunk;
    asm volatile("" : "+r"(again.stride), "+r"(again.tokens), "+l"(again.first));
    load(v, x.v, again), load(gate, x.gate, again), load(dout, x.dout, again);
    __syncthreads();
    finish_values_and_gates(span, v, gate, dout, x, x.gradients(b, h, own));
}

std::vector<torch::Tensor> attend_backward(torch::Tensor q, torch::Tensor k, torch::Tensor v,
                                           torch::Tensor gate, torch::Tensor dout) {
    q = q.contiguous(), k = k.contiguous(), v = v.contiguous(), gate = gate.contiguous();
    dout = dout.contiguous();
    const int batch = q.size(0), time = q.size(1), heads = q.size(2), dim = q.size(3);
    const int spans = (time + SPAN - 1) / SPAN;
    std::vector<torch::Tensor> d;
    for (int n = 0; n < 4; ++n)
        d.push_back(torch::empty({batch, spans * SPAN, heads, dim}, q.options()));
    const Tensors x = {q.data_ptr<float>(),    k.data_ptr<float>(),    v.data_ptr<float>(),
                       gate.data_ptr<float>(), dout.data_ptr<float>(), d[0].data_ptr<float>(),
                       d[1].data_ptr<float>(), d[2].data_ptr<float>(), d[3].data_ptr<float>(),
                       time, spans, heads, dim};
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    constexpr auto LIMIT = cudaFuncAttributeMaxDynamicSharedMemorySize;
    cudaFuncSetAttribute(gradients_kernel, LIMIT, sizeof(Span));
    boundaries_kernel<<<dim3(batch * heads, 2), THREADS, 0, stream>>>(x);
    gradients_kernel<<<batch * spans * heads, THREADS, sizeof(Span), stream>>>(x);
    const cudaError_t error = cudaGetLastError();
    TORCH_CHECK(error == cudaSuccess, cudaGetErrorString(error));
    return d;
}
