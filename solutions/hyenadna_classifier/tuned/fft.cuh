// Fourier transforms of up to 32 points in registers, and passes of longer ones in shared memory.
#pragma once

#include "hopper.cuh"

INLINE float2 times(float2 a, float2 b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }

// cos(2π k / 32), for k from −8 to 16.
INLINE float cosine(int k) {
    constexpr float QUARTER[] = {1.0f,         0.980785280f, 0.923879533f,
                                 0.831469612f, 0.707106781f, 0.555570233f,
                                 0.382683432f, 0.195090322f, 0.0f};
    return k > 8 ? -QUARTER[16 - k] : QUARTER[k < 0 ? -k : k];
}

// A Fourier transform in one thread's registers. SIGN is −1 forwards and 1 backwards.
template <int SIGN, int N>
INLINE void fft(float2 (&x)[N]) {
    if constexpr (N > 1) {
        float2 even[N / 2], odd[N / 2];
#pragma unroll
        for (int k = 0; k < N / 2; ++k) even[k] = x[2 * k], odd[k] = x[2 * k + 1];
        fft<SIGN>(even), fft<SIGN>(odd);
#pragma unroll
        for (int k = 0; k < N / 2; ++k) {
            const float2 e = even[k], o = k ? float2{-SIGN * odd[k].y, SIGN * odd[k].x} : odd[k];
            if (k == 0 || 4 * k == N) {
                x[k] = {e.x + o.x, e.y + o.y}, x[k + N / 2] = {e.x - o.x, e.y - o.y};
            } else {
                const float c = cosine(32 / N * k), s = cosine(32 / N * k - 8);
                x[k] = {e.x + c * odd[k].x + s * o.x, e.y + c * odd[k].y + s * o.y};
                x[k + N / 2] = {2.0f * e.x - x[k].x, 2.0f * e.y - x[k].y};
            }
        }
    }
}

// One factor of 32 of a transform of SIZE, on values that lie SIZE / 32 apart, from `first` on.
// Only the first INPUTS are read, the rest being zero, and only the first OUTPUTS are written.
template <int SIGN, int SIZE, int INPUTS = 32, int OUTPUTS = 32>
INLINE void fft_pass(float2* first) {
    constexpr int STRIDE = SIZE / 32 / 16 * 17;
    float2 x[32] = {}, root;
    sincospif(SIGN * 2.0f / SIZE * (threadIdx.x % (SIZE / 32)), &root.y, &root.x);
#pragma unroll
    for (int k = 0; k < INPUTS; ++k) x[k] = first[k * STRIDE];
    if (SIGN < 0) fft<SIGN>(x);
    float2 twiddle = root;
#pragma unroll
    for (int k = 1; k < 32; ++k, twiddle = times(twiddle, root)) x[k] = times(x[k], twiddle);
    if (SIGN > 0) fft<SIGN>(x);
#pragma unroll
    for (int k = 0; k < OUTPUTS; ++k) first[k * STRIDE] = x[k];
}
