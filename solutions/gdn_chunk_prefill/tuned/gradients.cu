// After both scans, the chunks are independent. This kernel takes them on all SMs.

#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

#include "gradients_movers.cuh"
#include "gradients_products.cuh"
#include "tile_map.cuh"

constexpr int GRADIENT_THREADS = 384, PRODUCT_REGISTERS = 232, MOVER_REGISTERS = 40;

__global__ void __launch_bounds__(GRADIENT_THREADS, 1)
chunk_gradients(const __grid_constant__ GradientArguments args) {
    extern __shared__ __align__(1024) unsigned char memory[];
    auto& shared = *reinterpret_cast<Workspace*>(memory);
    if (threadIdx.x == 0) {
        for (SlotControl& control : shared.controls) {
            barrier_init(control.loaded, 1 + 32);  // the values and the gates
            barrier_init(control.scored, 128);
            barrier_init(control.done, 256);
        }
        barrier_init(shared.states_loaded, 1), barrier_init(shared.states_done, 256);
        barrier_init(shared.keys_loaded, 1), barrier_init(shared.keys_done, 256);
        fence_async();
    }
    const int pairs = count_pairs(args), items = pairs * args.group;
    __syncthreads();

    const int warpgroup = warp() / 4, w = warp() % 4;
    if (warpgroup == 0) {
        set_registers<PRODUCT_REGISTERS>();
        for (int pair = 0; pair < pairs; ++pair) query_gradients(shared, args, pair, w);
    } else if (warpgroup == 1) {
        set_registers<PRODUCT_REGISTERS>();
        for (int pair = 0; pair < pairs; ++pair) key_gradients(shared, args, pair, w);
    } else {
        set_registers<MOVER_REGISTERS>();
        if (w == 0) fetch_values(shared, args, items);
        else if (w == 1) fetch_states_and_keys(shared, args, items);
        else if (w == 2) exchange_gates(shared, args, items);
    }
}

// All tensors are contiguous. `dv` comes with the errors' gradients.
void gradients(torch::Tensor q, torch::Tensor k, torch::Tensor dout, torch::Tensor g,
               torch::Tensor beta, torch::Tensor cu_seqlens, torch::Tensor chunk_indices,
               torch::Tensor chunk_offsets, torch::Tensor states, torch::Tensor dstates,
               torch::Tensor errors, torch::Tensor dq, torch::Tensor dk, torch::Tensor dv,
               torch::Tensor dg, torch::Tensor dbeta, int64_t processors) {
    const int key_heads = k.size(2), sequences = chunk_offsets.size(0) - 1;
    const GradientArguments args = {
        tile_map(q), tile_map(k), tile_map(dout), tile_map(dv), g.data_ptr<float>(),
        beta.data_ptr<float>(), cu_seqlens.data_ptr<int>(), chunk_indices.data_ptr<int>(),
        chunk_offsets.data_ptr<int>() + sequences, (SavedState*)states.data_ptr(),
        (SavedState*)dstates.data_ptr(), (SavedErrors*)errors.data_ptr(), (uint4*)dq.data_ptr(),
        (uint4*)dk.data_ptr(), (uint4*)dv.data_ptr(), dg.data_ptr<float>(), dbeta.data_ptr<float>(),
        key_heads, int(dout.size(2) / key_heads)};
    constexpr int BYTES = sizeof(Workspace);
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    cudaFuncSetAttribute(chunk_gradients, cudaFuncAttributeMaxDynamicSharedMemorySize, BYTES);
    chunk_gradients<<<processors, GRADIENT_THREADS, BYTES, stream>>>(args);
    const cudaError_t error = cudaGetLastError();
    TORCH_CHECK(error == cudaSuccess, cudaGetErrorString(error));
}
