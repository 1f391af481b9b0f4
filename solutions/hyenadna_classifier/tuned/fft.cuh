// Fourier transforms of up to 32 points in registers, alone or as a factor of a longer one.
#pragma once

#include "hopper.cuh"

INLINE float2 times(float2 a, float2 b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }
INLINE float2 squared(float2 a) { return times(a, a); }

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
INLINE float2 clockwise(int k) { return {cosine(k), -sine(k)}; }

INLINE float2 turned_by(float turns) {
    float2 unit;
    sincospif(2.0f * turns, &unit.y, &unit.x);
    return unit;
}

// Turns x[k] by first · rootᵏ.
template <int N>
INLINE void turn(float2 (&x)[N], float2 first, float2 root) {
#pragma unroll
    for (int k = 0; k < N; ++k, first = times(first, root)) x[k] = times(x[k], first);
}

// e ± w o in six instructions.
INLINE void butterfly(float2& sum, float2& difference, float2 e, float2 o, float2 w) {
    sum = {e.x + w.x * o.x - w.y * o.y, e.y + w.x * o.y + w.y * o.x};
    difference = {fmaf(2.0f, e.x, -sum.x), fmaf(2.0f, e.y, -sum.y)};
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
            const float2 w = {cosine(128 / N * k), SIGN * sine(128 / N * k)};
            if (k == 0 || 4 * k == N)
                x[k] = {e.x + o.x, e.y + o.y}, x[k + N / 2] = {e.x - o.x, e.y - o.y};
            else
                butterfly(x[k], x[k + N / 2], e, odd[k], w);
        }
    }
}

// The same after turning x[k] by rootᵏ, which costs less inside the butterflies than before them.
template <int SIGN, int N>
INLINE void fft(float2 (&x)[N], float2 root) {
    if constexpr (N > 1) {
        float2 even[N / 2], odd[N / 2];
#pragma unroll
        for (int k = 0; k < N / 2; ++k) even[k] = x[2 * k], odd[k] = x[2 * k + 1];
        fft<SIGN>(even, squared(root)), fft<SIGN>(odd, squared(root));
#pragma unroll
        for (int k = 0; k < N / 2; ++k) {
            const int angle = 128 / N * k;
            float2 w = angle % 32 ? times(root, {cosine(angle % 32), sine(angle % 32)}) : root;
            if (angle >= 32) w = {-w.y, w.x};
            butterfly(x[k], x[k + N / 2], even[k], odd[k], {w.x, SIGN * w.y});
        }
    }
}

// Eight real values, turned by a quarter circle over their length, to their frequencies.
INLINE void fft_of_real(float2 (&x)[8], const float (&u)[8]) {
    float2 a[4][2], b[2][4];
    for (int k = 0; k < 4; ++k) {
        const float im = sine(16) * u[k + 4];
        a[k][0] = {u[k] + cosine(16) * u[k + 4], -im}, a[k][1] = {u[k] - cosine(16) * u[k + 4], im};
    }
    for (int k = 0; k < 2; ++k)
        for (int f = 0; f < 2; ++f)
            butterfly(b[k][f], b[k][f + 2], a[k][f], a[k + 2][f], clockwise(8 + 32 * f));
    for (int f = 0; f < 4; ++f) butterfly(x[f], x[f + 4], b[0][f], b[1][f], clockwise(4 + 16 * f));
}
