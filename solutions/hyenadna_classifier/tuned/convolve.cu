// Along time: short filter, gate, FFT convolution and gate, for one channel, in shared memory.

#include "common.cuh"
#include "fft.cuh"

constexpr int FFT_SIZE = 32 * 16 * 16, FFT_THREADS = FFT_SIZE / 32, BLOCKS_PER_SM = 2;
constexpr int FFT_BYTES = FFT_SIZE / 16 * 17 * sizeof(float2);

// Where position t lies in y or z, from the start of its row and channel.
template <int CHANNELS>
INLINE unsigned place_of(unsigned t) { return t + t / TOKENS * (CHANNELS - 1) * TOKENS; }

enum Part { X0, X1, V };
struct Spot { int row, t; bool is_real; };

// in_proj's result: z, or with TABLE [3 WIDTH, VOCABULARY] and the tokens.
struct Projection {
    const float *z, *taps, *bias;
    const int* tokens;
    int batch, length;
    int shift, groups;  // SHORT rows lie 2^shift apart in one signal, with zeros between them

    INLINE const float* at(Part part, int b, int channel, int t) const {
        const float* row = z + size_t(b) * 3 * WIDTH * length;
        return row + (channel * TOKENS + place_of<3 * WIDTH>(t)) + part * WIDTH * TOKENS;
    }

    // The short filter at t to t + 3.
    template <bool TABLE>
    INLINE void filter(float (&out)[4], Part part, int b, int channel, int t) const {
        const int output = part * WIDTH + channel;
        float4 now;
        float2 before = {};
        if constexpr (TABLE) {
            const float* table = z + output * VOCABULARY;
            const int* here = tokens + b * length + t;
            const int4 ids = __ldg((const int4*)here);
            now = {table[ids.x], table[ids.y], table[ids.z], table[ids.w]};
            if (t) before = {table[here[-2]], table[here[-1]]};
        } else {
            now = __ldg((const float4*)at(part, b, channel, t));
            if (t) before = __ldg((const float2*)at(part, b, channel, t - 2));
        }
        const float in[6] = {before.x, before.y, now.x, now.y, now.z, now.w};
        for (int i = 0; i < 4; ++i) {
            out[i] = __ldg(bias + output);
            for (int k = 0; k < 3; ++k) out[i] += __ldg(taps + 3 * output + k) * in[i + k];
        }
    }

    template <bool TABLE>
    INLINE void gate(float (&u)[4], int b, int channel, int t) const {
        float x1[4];
        filter<TABLE>(x1, X1, b, channel, t);
        filter<TABLE>(u, V, b, channel, t);
        for (int i = 0; i < 4; ++i) u[i] *= x1[i];
    }

    // Blocks that run together take neighbouring channels, which are neighbours in z, of all the
    // rows, which share their spectra.
    INLINE int channel_of(int block) const { return block / (8 * groups) * 8 + block % 8; }
    INLINE int row_of(int block) const { return block / 8 % groups * (FFT_SIZE >> shift); }

    // What lies at a place of the signal that starts with row b. Where it is not real, a block
    // still may load from there.
    template <bool SHORT>
    INLINE Spot spot(int b, int place) const {
        const int row = SHORT ? b + (place >> shift) : b;
        const int t = SHORT ? place & (1 << shift) - 1 : place;
        return {SHORT ? min(row, batch - 1) : b, min(t, length - 4),
                t < length && (!SHORT || row < batch)};
    }
};

// A half warp transforms 256 values, multiplies them by the filter's, and transforms them back.
INLINE void filter_256(float2* values, const float2* __restrict__ h, float2 root) {
    float2 x[16], factors[16];
    for (int k = 0; k < 16; ++k) factors[k] = h[k * FFT_THREADS];
    float2 *column = values + threadIdx.x % 16, *row = values + threadIdx.x % 16 * 17;
    for (int k = 0; k < 16; ++k) x[k] = column[17 * k];
    fft_factor<-1>(x, {1.0f, 0.0f}, root);
    for (int k = 0; k < 16; ++k) column[17 * k] = x[k];
    __syncwarp();
    for (int k = 0; k < 16; ++k) x[k] = row[k];
    fft<-1>(x);
    for (int k = 0; k < 16; ++k) x[k] = times(x[k], factors[k]);
    fft<1>(x);
    for (int k = 0; k < 16; ++k) row[k] = x[k];
    __syncwarp();
    for (int k = 0; k < 16; ++k) x[k] = column[17 * k];
    fft_factor<1>(x, {1.0f, 0.0f}, root);
    for (int k = 0; k < 16; ++k) column[17 * k] = x[k];
}

// y = x0 · (h ∗ u) for one channel of one row. Both h and u are turned by a quarter circle over
// their length. What the circular convolution wraps around then lands in the imaginary part, so no
// zeros need to be appended. The frequencies stay in the order in which the factors leave them, and
// `spectrum` has that order.
template <bool TABLE, bool SHORT>
__global__ void __launch_bounds__(FFT_THREADS, BLOCKS_PER_SM)
convolve_kernel(const Projection in, const float2* __restrict__ spectrum, float* __restrict__ y,
                int processors) {
    extern __shared__ __align__(1024) unsigned char memory[];
    const auto signal = [&](int i) { return (float2*)memory + i + i / 16; };  // spread over banks
    const int channel = in.channel_of(blockIdx.x), b = in.row_of(blockIdx.x), thread = threadIdx.x;

#pragma unroll
    for (int n = 0; n < 8; ++n) {
        const int t = 4 * (n * FFT_THREADS + thread);
        float u[4];
        const Spot at = in.spot<SHORT>(b, t);
        in.gate<TABLE>(u, at.row, channel, at.t);
        // What lies past a lone row cannot reach an earlier position, so any finite value will do.
        for (int i = 0; i < 4; ++i) signal(t)[i].x = SHORT && !at.is_real ? 0.0f : u[i];
    }
    __syncthreads();

    // Ask now for this block's x0, and for the x1 and v of one that starts when it ends.
    if (const int t = 32 * thread; !TABLE && !SHORT && t < in.length) {
        prefetch(in.at(X0, b, channel, t));
        if (const int next = blockIdx.x + BLOCKS_PER_SM * processors; next < gridDim.x)
            for (const Part part : {X1, V})
                prefetch(in.at(part, in.row_of(next), in.channel_of(next), t));
    }

    constexpr int STRIDE = FFT_THREADS / 16 * 17;
    const float turns = float(thread) / FFT_SIZE;
    const float2 first = turned_by(turns / 4), root = turned_by(turns);
    float2 x[32], *own = signal(thread);
#pragma unroll
    for (int k = 0; k < 32; ++k) {
        const float u = own[k * STRIDE].x;
        x[k] = {u * cosine(k), u * -sine(k)};
    }
    fft_factor<-1>(x, first, root);
    for (int k = 0; k < 32; ++k) own[k * STRIDE] = x[k];
    __syncthreads();

    const float2 inner_root = turned_by(thread % 16 / 256.0f);
    const float2* h = spectrum + channel * FFT_SIZE + thread;
#pragma unroll
    for (int half = 0; half < 2; ++half)
        filter_256(signal((16 * half + thread / 16) * 256), h + half * FFT_SIZE / 2, inner_root);
    __syncthreads();

    for (int k = 0; k < 32; ++k) x[k] = own[k * STRIDE];
    fft_factor<1>(x, first, root);
#pragma unroll
    for (int k = 0; k < 32; ++k) own[k * STRIDE].x = x[k].x * cosine(k) - x[k].y * sine(k);

    float x0[8][4];
#pragma unroll
    for (int n = 0; n < 8; ++n) {
        const Spot at = in.spot<SHORT>(b, 4 * (n * FFT_THREADS + thread));
        in.filter<TABLE>(x0[n], X0, at.row, channel, at.t);
    }
    __syncthreads();
    y += size_t(b) * WIDTH * in.length + channel * TOKENS;
#pragma unroll
    for (int n = 0; n < 8; ++n) {
        const int t = 4 * (n * FFT_THREADS + thread);
        float (&out)[4] = x0[n];
        for (int i = 0; i < 4; ++i) out[i] *= signal(t)[i].x;
        const Spot at = in.spot<SHORT>(b, t);
        float* to = SHORT ? y + (at.row - b) * WIDTH * in.length + place_of<WIDTH>(at.t)
                          : y + place_of<WIDTH>(4 * thread) + 4 * n * FFT_THREADS * WIDTH;
        if (at.is_real) __stcs((float4*)to, float4{out[0], out[1], out[2], out[3]});
    }
}

// The same at one position of each row, where the convolution is a dot product: a warp for each.
__global__ void convolve_last_kernel(const Projection in, const float* __restrict__ h,
                                     const int* __restrict__ last, float* __restrict__ y) {
    const int b = blockIdx.x, channel = blockIdx.y * 4 + threadIdx.x / 32, position = last[b];
    float sum = 0.0f, values[4];
#pragma unroll 4
    for (int t = 4 * lane(); t <= position; t += 128) {
        in.gate<false>(values, b, channel, t);
        for (int i = 0; i < 4; ++i)
            if (t + i <= position) sum += h[channel * in.length + position - t - i] * values[i];
    }
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    in.filter<false>(values, X0, b, channel, position / 4 * 4);
    for (int i = 0; i < 4; ++i)
        if (lane() == 0 && i == position % 4) y[b * WIDTH + channel] = values[i] * sum;
}

Projection projection(const torch::Tensor& z, const torch::Tensor& taps, const torch::Tensor& bias,
                      const torch::Tensor& tokens) {
    const int batch = tokens.size(0), length = tokens.size(1);
    int shift = 0;  // A row's response, which is twice as long, must end before the next row.
    while (1 << shift < 2 * length && 1 << shift < FFT_SIZE) ++shift;
    const int rows = FFT_SIZE >> shift;
    return {z.data_ptr<float>(), taps.data_ptr<float>(), bias.data_ptr<float>(),
            tokens.data_ptr<int>(), batch, length, shift, (batch + rows - 1) / rows};
}

template <bool TABLE, bool SHORT>
void launch(const Projection& in, const float2* h, float* y, int processors) {
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    cudaFuncSetAttribute(convolve_kernel<TABLE, SHORT>, SHARED_LIMIT, FFT_BYTES);
    convolve_kernel<TABLE, SHORT><<<in.groups * WIDTH, FFT_THREADS, FFT_BYTES, stream>>>(
        in, h, y, processors);
    check_launch();
}

void convolve(torch::Tensor z, torch::Tensor taps, torch::Tensor bias, torch::Tensor tokens,
              torch::Tensor spectrum, torch::Tensor y, int64_t processors) {
    const Projection in = projection(z, taps, bias, tokens);
    const bool is_short = in.groups < in.batch;
    const auto chosen = z.dim() == 2 ? (is_short ? launch<true, true> : launch<true, false>)
                                     : (is_short ? launch<false, true> : launch<false, false>);
    chosen(in, (const float2*)spectrum.data_ptr(), y.data_ptr<float>(), processors);
}

void convolve_last(torch::Tensor z, torch::Tensor taps, torch::Tensor bias, torch::Tensor tokens,
                   torch::Tensor h, torch::Tensor last, torch::Tensor y) {
    const Projection in = projection(z, taps, bias, tokens);
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    convolve_last_kernel<<<dim3(in.batch, WIDTH / 4), 128, 0, stream>>>(
        in, h.data_ptr<float>(), last.data_ptr<int>(), y.data_ptr<float>());
    check_launch();
}
