// From the input's tokens to windows, and to the position of each row that the head reads.

#include "common.cuh"

constexpr int PAD = 4, READ_THREADS = 1024;

// A block for each row. Every layer is causal, so tokens added at the end change nothing.
__global__ void read_tokens_kernel(const int64_t* __restrict__ ids, int length, int* windows,
                                   int count, int* last) {
    __shared__ int first_pad;
    if (threadIdx.x == 0) first_pad = length;
    __syncthreads();
    ids += size_t(blockIdx.x) * length;
    int found = length;
    for (int n = threadIdx.x; n < count; n += READ_THREADS) {
        int window = 0;
        for (int i = 0; i < WINDOW; ++i) {
            const int t = 4 * n - 2 + i;
            const int token = t < 0 ? VOCABULARY : t < length ? ids[t] & (VOCABULARY - 1) : 0;
            window |= token << TOKEN_BITS * i;
            if (token == PAD) found = min(found, t);
        }
        windows[blockIdx.x * count + n] = window;
    }
    if (found < length) atomicMin(&first_pad, found);
    __syncthreads();
    if (threadIdx.x == 0) last[blockIdx.x] = (first_pad ? first_pad : length) - 1;
}

void read_tokens(torch::Tensor ids, torch::Tensor windows, torch::Tensor last) {
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    read_tokens_kernel<<<ids.size(0), READ_THREADS, 0, stream>>>(
        ids.data_ptr<int64_t>(), ids.size(1), windows.data_ptr<int>(), windows.size(1),
        last.data_ptr<int>());
    check_launch();
}
