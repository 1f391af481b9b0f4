// Along time: the FFT convolution and the gate after it, for one channel, in shared memory.

#include "common.cuh"
#include "fft.cuh"

constexpr int FFT_SIZE = 8 * 32 * 32, FFT_THREADS = FFT_SIZE / 32, BLOCKS_PER_SM = 2;
constexpr int FFT_TILES = FFT_SIZE / TOKENS;

// TOKENS positions of a row. A warp takes them together, four to a thread.
struct Spot { int row, tile; bool is_real; };

// in_proj's result: z, or with TABLE [3 WIDTH, 32] and the windows.
struct Projection {
    const void* z;
    const float4* taps;
    const int* windows;
    int batch, tiles;
    int shift, groups;  // SHORT rows lie 2^shift tiles apart in one signal, with zeros between them

    INLINE const Projected& at(int b, int tile) const {
        return ((const Projected*)z)[unsigned(b * tiles + tile)];
    }

    // Each lane holds one entry of the table, and a shuffle reads five bits of its index.
    INLINE float4 look_up(Part part, int b, int tile, int channel) const {
        const int output = part * WIDTH + channel;
        const float entry = __ldg((const float*)z + output * 32 + lane());
        const int window = __ldg(windows + unsigned((b * tiles + tile) * 32 + lane()));
        const auto of = [&](int i) { return __shfl_sync(~0u, entry, window >> TOKEN_BITS * i); };
        return short_filter(__ldg(taps + output), {of(0), of(1)}, {of(2), of(3), of(4), of(5)});
    }

    template <bool TABLE>
    INLINE float4 x0(int b, int tile, int channel) const {
        if (TABLE) return look_up(X0, b, tile, channel);
        const float4* here = (const float4*)at(b, tile).x0[channel] + lane();
        constexpr int GAP = (sizeof(Projected) - sizeof(float[TOKENS])) / sizeof(float2);
        const float2* earlier = (const float2*)here - (lane() ? 1 : 1 + GAP);
        float2 before = {};
        if (tile || lane()) before = __ldg(earlier);
        return short_filter(__ldg(taps + channel), before, __ldg(here));
    }

    template <bool TABLE>
    INLINE float4 u(int b, int tile, int channel) const {
        if (TABLE) return look_up(X1, b, tile, channel) * look_up(V, b, tile, channel);
        const Projected* here = &at(b, tile);
        float4 u = __ldg((const float4*)here->u[channel] + lane()), tail = {};
        const float4 head = __ldg(&here->heads[channel]);
        if (tile) tail = __ldg(&here[-1].tails[channel]);
        const float2 first = {(head.x + tail.x) * (head.z + tail.z),
                              (head.y + tail.y) * (head.w + tail.w)};
        return {lane() ? u.x : first.x, lane() ? u.y : first.y, u.z, u.w};
    }

    // Blocks that run together take neighbouring channels, which are neighbours in z, of all the
    // rows, which share their spectra.
    INLINE int channel_of(int block) const { return block / (8 * groups) * 8 + block % 8; }
    INLINE int row_of(int block) const { return block / 8 % groups * (FFT_TILES >> shift); }

    // Which tile lies at a place of the signal that starts with row b. Where it is not real, a
    // block still may load from there.
    template <bool SHORT>
    INLINE Spot spot(int b, int place) const {
        const int row = SHORT ? b + (place >> shift) : b;
        const int tile = SHORT ? place & (1 << shift) - 1 : place;
        return {SHORT ? min(row, batch - 1) : b, min(tile, tiles - 1),
                tile < tiles && (!SHORT || row < batch)};
    }
};

// A warp's 1024 values. The padding spreads a column over the banks.
struct Square { float2 rows[32][34]; };
constexpr int FFT_BYTES = 8 * sizeof(Square);

// A thread brings four columns of a row, as two pairs. These lie apart, so that neighbouring
// threads write neighbouring pairs.
INLINE int place_of_column(int c) { return c / 2 % 2 * 16 + c / 4 * 2 + c % 2; }
INLINE int column_at(int place) { return place % 16 / 2 * 4 + place / 16 * 2 + place % 2; }

INLINE void store_pair(float2* to, float2 a, float2 b) { *(float4*)to = {a.x, a.y, b.x, b.y}; }
INLINE void load_pair(const float2* from, float2& a, float2& b) {
    const float4 pair = *(const float4*)from;
    a = {pair.x, pair.y}, b = {pair.z, pair.w};
}

// A warp transforms its square, multiplies it by the filter's, and transforms it back.
INLINE void filter_square(Square& square, const float4* __restrict__ h) {
    const float frequency = threadIdx.x / 32 + 0.25f;
    float2 x[32], *row = square.rows[lane()];
    for (int k = 0; k < 32; ++k) x[k] = square.rows[k][lane()];
    fft<-1>(x, turned_by(frequency / 256));
    for (int k = 0; k < 32; ++k) square.rows[k][lane()] = x[k];
    float4 factors[16];
    for (int k = 0; k < 16; ++k) factors[k] = __ldg(h + k * FFT_THREADS);
    __syncwarp();

    for (int k = 0; k < 32; k += 2) load_pair(row + place_of_column(k), x[k], x[k + 1]);
    fft<-1>(x, turned_by((frequency + 8 * lane()) / FFT_SIZE));
    for (int k = 0; k < 32; k += 2) {
        const float4 pair = factors[k / 2];
        x[k] = times(x[k], {pair.x, pair.y}), x[k + 1] = times(x[k + 1], {pair.z, pair.w});
    }
    fft<1>(x);
    for (int k = 0; k < 32; k += 2) store_pair(row + place_of_column(k), x[k], x[k + 1]);
    __syncwarp();

    for (int k = 0; k < 32; ++k) x[k] = square.rows[k][lane()];
    fft<1>(x, turned_by(column_at(lane()) / 1024.0f));
    for (int k = 0; k < 32; ++k) square.rows[k][lane()] = x[k];
}

// Each thread asks L2 for one line.
INLINE void prefetch_x0(const Projection& in, int block) {
    const int tile = threadIdx.x / 4, line = threadIdx.x % 4;
    if (tile >= in.tiles) return;
    prefetch(&in.at(in.row_of(block), tile).x0[in.channel_of(block)][32 * line]);
}

INLINE void prefetch_u(const Projection& in, int block) {
    const int tile = threadIdx.x / 4, line = threadIdx.x % 4, channel = in.channel_of(block);
    if (tile >= in.tiles || block >= gridDim.x) return;
    const Projected& z = in.at(in.row_of(block), tile);
    prefetch(&z.u[channel][32 * line]);
    if (line < 2) prefetch((line ? z.heads : z.tails) + channel);
}

// y = x0 · (h ∗ u) for one channel of one row. Both h and u are turned by a quarter circle over
// their length. What the circular convolution wraps around then lands in the imaginary part, so no
// zeros need to be appended. The frequencies stay in the order in which the factors leave them, and
// `spectrum` has that order. The factor 8 works on the positions that a thread loads and stores.
template <bool TABLE, bool SHORT>
__global__ void __launch_bounds__(FFT_THREADS, BLOCKS_PER_SM)
convolve_kernel(const Projection in, const float4* __restrict__ spectrum, float4* __restrict__ y,
                int processors) {
    extern __shared__ __align__(1024) unsigned char memory[];
    Square* squares = (Square*)memory;
    const int channel = in.channel_of(blockIdx.x), b = in.row_of(blockIdx.x), thread = threadIdx.x;
    const auto spot = [&, first = warp()](int k) { return in.spot<SHORT>(b, first + 8 * k); };
    const auto own = [&](int k, int i) {
        return &squares[k].rows[thread / 8][thread % 8 * 2 + place_of_column(i)];
    };

    float u[4][8];
#pragma unroll
    for (int k = 0; k < 8; ++k) {
        float4 four = in.u<TABLE>(spot(k).row, spot(k).tile, channel);
        // What lies past a lone row cannot reach an earlier position, so any finite value will do.
        if (SHORT && !spot(k).is_real) four = {};
        u[0][k] = four.x, u[1][k] = four.y, u[2][k] = four.z, u[3][k] = four.w;
    }
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
        float2 x[2][8];
        fft_of_real(x[0], u[i]), fft_of_real(x[1], u[i + 1]);
        for (int k = 0; k < 8; ++k) store_pair(own(k, i), x[0][k], x[1][k]);
    }
    __syncthreads();

    if (!TABLE && !SHORT) prefetch_x0(in, blockIdx.x);
    filter_square(squares[thread / 32], spectrum + channel * (FFT_SIZE / 2) + thread);
    // For a block that starts when this one ends.
    if (!TABLE && !SHORT) prefetch_u(in, blockIdx.x + BLOCKS_PER_SM * processors);

    float out[8][4];
#pragma unroll
    for (int k = 0; k < 8; ++k) {
        const float4 x0 = in.x0<TABLE>(spot(k).row, spot(k).tile, channel);
        out[k][0] = x0.x, out[k][1] = x0.y, out[k][2] = x0.z, out[k][3] = x0.w;
    }
    __syncthreads();

    constexpr float2 ONE_POSITION = {0.999999982f, 1.91747597e-4f};  // a quarter circle / FFT_SIZE
    float2 first = turned_by(float(thread) / FFT_SIZE);
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
        float2 x[2][8];
        for (int k = 0; k < 8; ++k) load_pair(own(k, i), x[0][k], x[1][k]);
#pragma unroll
        for (int j = 0; j < 2; ++j, first = times(first, ONE_POSITION)) {
            turn(x[j], first, squared(squared(first)));
            fft<1>(x[j]);
            for (int k = 0; k < 8; ++k)
                out[k][i + j] *= x[j][k].x * cosine(4 * k) - x[j][k].y * sine(4 * k);
        }
    }
#pragma unroll
    for (int k = 0; k < 8; ++k) {
        const Spot at = spot(k);
        float4* to = y + (size_t(at.row * in.tiles + at.tile) * WIDTH + channel) * 32 + lane();
        if (at.is_real) __stcs(to, {out[k][0], out[k][1], out[k][2], out[k][3]});
    }
}

// The same at one position of each row, where the convolution is a dot product: a warp for each.
__global__ void convolve_last_kernel(const Projection in, const float* __restrict__ h,
                                     const int* __restrict__ last, float* __restrict__ y) {
    const int b = blockIdx.x, channel = blockIdx.y * 4 + threadIdx.x / 32, position = last[b];
    h += channel * in.tiles * TOKENS + position;
    float sum = 0.0f;
#pragma unroll 4
    for (int tile = 0; tile <= position / TOKENS; ++tile) {
        const float4 u = in.u<false>(b, tile, channel);
        const float values[4] = {u.x, u.y, u.z, u.w};
        const int t = tile * TOKENS + 4 * lane();
        for (int i = 0; i < 4; ++i)
            if (t + i <= position) sum += h[-t - i] * values[i];
    }
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    const float4 x0 = in.x0<false>(b, position / TOKENS, channel);
    const float values[4] = {x0.x, x0.y, x0.z, x0.w};
    for (int i = 0; i < 4; ++i)
        if (4 * lane() + i == position % TOKENS) y[b * WIDTH + channel] = values[i] * sum;
}

// x0 and u as [batch, WIDTH, length], for rows that are too long for `convolve_kernel`.
template <bool TABLE>
__global__ void unpack_kernel(const Projection in, float4* x0, float4* u) {
    const int b = blockIdx.x / in.tiles, tile = blockIdx.x % in.tiles;
    const int channel = blockIdx.y * 8 + threadIdx.x / 32;
    const size_t to = (size_t(b * WIDTH + channel) * in.tiles + tile) * 32 + lane();
    x0[to] = in.x0<TABLE>(b, tile, channel), u[to] = in.u<TABLE>(b, tile, channel);
}

Projection projection(const torch::Tensor& z, const torch::Tensor& taps,
                      const torch::Tensor& windows) {
    const int batch = windows.size(0), tiles = 4 * windows.size(1) / TOKENS;
    int shift = 0;  // A row's response, which is twice as long, must end before the next row.
    while (1 << shift < 2 * tiles && 1 << shift < FFT_TILES) ++shift;
    const int rows = FFT_TILES >> shift;
    return {z.data_ptr(), (const float4*)taps.data_ptr(), windows.data_ptr<int>(),
            batch, tiles, shift, (batch + rows - 1) / rows};
}

template <bool TABLE, bool SHORT>
void launch(const Projection& in, const float4* h, float4* y, int processors) {
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    cudaFuncSetAttribute(convolve_kernel<TABLE, SHORT>, SHARED_LIMIT, FFT_BYTES);
    convolve_kernel<TABLE, SHORT><<<in.groups * WIDTH, FFT_THREADS, FFT_BYTES, stream>>>(
        in, h, y, processors);
    check_launch();
}

void convolve(torch::Tensor z, torch::Tensor taps, torch::Tensor windows, torch::Tensor spectrum,
              torch::Tensor y, int64_t processors) {
    const Projection in = projection(z, taps, windows);
    const bool is_short = in.groups < in.batch;
    const auto chosen = z.dim() == 2 ? (is_short ? launch<true, true> : launch<true, false>)
                                     : (is_short ? launch<false, true> : launch<false, false>);
    chosen(in, (const float4*)spectrum.data_ptr(), (float4*)y.data_ptr(), processors);
}

void convolve_last(torch::Tensor z, torch::Tensor taps, torch::Tensor windows, torch::Tensor h,
                   torch::Tensor last, torch::Tensor y) {
    const Projection in = projection(z, taps, windows);
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    convolve_last_kernel<<<dim3(in.batch, WIDTH / 4), 128, 0, stream>>>(
        in, h.data_ptr<float>(), last.data_ptr<int>(), y.data_ptr<float>());
    check_launch();
}

void unpack(torch::Tensor z, torch::Tensor taps, torch::Tensor windows, torch::Tensor x0,
            torch::Tensor u) {
    const Projection in = projection(z, taps, windows);
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    const auto kernel = z.dim() == 2 ? unpack_kernel<true> : unpack_kernel<false>;
    kernel<<<dim3(in.batch * in.tiles, WIDTH / 8), 256, 0, stream>>>(
        in, (float4*)x0.data_ptr(), (float4*)u.data_ptr());
    check_launch();
}
