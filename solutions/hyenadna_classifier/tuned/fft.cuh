// Fourier transforms of up to 32 points in registers, alone or as a factor of a longer one.
#pragma once

#include "hopper.cuh"

INLINE float2 times(float2 a, float2 b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }

// cos(2π k / 128), for k from −32 to 64.
INLINE float cosine(int k) {
    constexpr float QUARTER[] = {
        1.000000000f, 0.998795456f, 0.995184727f, 0.989176510f, 0.980785280f, 0.970031253f,
        0.956940336f, 0.941544065f, 0.923879533f, 0.903989293f, 0.881921264f, 0.857728610f,
        0.831469612f, 0.803207531f, 0.773010453f, 0.740951125f, 0.707106781f, 0.671558955f,
        0.634393284f, 0.595699304f, 0.555570233f, 0.514102744f, 0.471396737f, 0.427555093f,
        0.382683432f, 0.336889853f, 0.290284677f, 0.242980180f, 0.195090322f, 0.146730474f,
        0.098017140f, 0.049067674f, 0.000000000f};
    return k > 32 ? -QUARTER[64 - k] : QUARTER[k < 0 ? -k : k];
}
INLINE float sine(int k) { return cosine(k - 32); }

INLINE float2 turned_by(float turns) {
    float2 unit;
    sincospif(2.0f * turns, &unit.y, &unit.x);
    return unit;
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
                const float c = cosine(128 / N * k), s = sine(128 / N * k);
                x[k] = {e.x + c * odd[k].x + s * o.x, e.y + c * odd[k].y + s * o.y};
                x[k + N / 2] = {2.0f * e.x - x[k].x, 2.0f * e.y - x[k].y};
            }
        }
    }
}

// One factor N of a longer transform. Between it and the rest, x[k] is turned by first · rootᵏ.
template <int SIGN, int N>
INLINE void fft_factor(float2 (&x)[N], float2 first, float2 root) {
    if (SIGN < 0) fft<SIGN>(x);
    float2 twiddle = {first.x, SIGN * first.y};
#pragma unroll
    for (int k = 0; k < N; ++k, twiddle = times(twiddle, {root.x, SIGN * root.y}))
        x[k] = times(x[k], twiddle);
    if (SIGN > 0) fft<SIGN>(x);
}
