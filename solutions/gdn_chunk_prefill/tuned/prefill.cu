// The kernel, which gives each warp its role, and its launch.

#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

#include "movers.cuh"
#include "scanners.cuh"
#include "solvers.cuh"

template <int SCANNERS>
__global__ void __cluster_dims__(Plan<SCANNERS>::BLOCKS) __launch_bounds__(THREADS, 1)
delta_rule(const __grid_constant__ Arguments args) {
    using P = Plan<SCANNERS>;
    extern __shared__ __align__(1024) unsigned char memory[];
    auto& shared = *reinterpret_cast<Shared<SCANNERS>*>(memory);
    if (threadIdx.x == THREADS - 1) prefetch(args.k), prefetch(args.q), prefetch(args.v);
    Job job;
    job.sequence = blockIdx.y;
    job.head = blockIdx.x / P::BLOCKS, job.first_half = blockIdx.x % P::BLOCKS;
    job.begin = args.cu_seqlens[job.sequence], job.end = args.cu_seqlens[job.sequence + 1];
    job.chunks = (job.end - job.begin + CHUNK - 1) / CHUNK;
    if (threadIdx.x < P::STAGES) {
        Control& control = shared.controls[threadIdx.x];
        const int solvers = solves<SCANNERS>(job, threadIdx.x) ? 128 : 0;
        barrier_init(control.loaded, 1 + 32);              // the keys and the gates
        barrier_init(control.solved, solvers + SCANNERS);  // and each tile of v
        barrier_init(control.scanned, 128 * SCANNERS);
        barrier_init(control.scanned_there, 4);
        fence_async();
    }
    if (P::BLOCKS > 1) sync_cluster();
    else __syncthreads();

    const int warpgroup = warp() / 4, w = warp() % 4;
    if (warpgroup < SCANNERS) {
        set_registers<P::SCANNER_REGISTERS>();
        scan_sequence(shared, args, job, warpgroup);
    } else if (warpgroup < 3) {
        set_registers<P::SOLVER_REGISTERS>();
        solve_sequence(shared, job, warpgroup - SCANNERS);
    } else {
        set_registers<P::MOVER_REGISTERS>();
        if (w == 0) move_keys(shared, args, job);
        else if (w == 3) move_gates(shared, args, job);
        else if (w <= SCANNERS) move_values(shared, args, job, w - 1);
    }
    if (P::BLOCKS > 1) sync_cluster();  // until then, the other block uses this one's memory
}

// [1, tokens, heads, DIM] as a matrix of tokens × (heads · DIM), cut into tiles.
CUtensorMap tile_map(const torch::Tensor& x) {
    static const auto encode = [] {
        void* function = nullptr;
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, 0, nullptr);
        return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    const cuuint64_t sizes[] = {cuuint64_t(x.size(2) * DIM), cuuint64_t(x.size(1))};
    const cuuint64_t row_bytes[] = {2 * sizes[0]};
    const cuuint32_t tile[] = {64, CHUNK}, steps[] = {1, 1};
    CUtensorMap map;
    const CUresult result = encode(
        &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, x.data_ptr(), sizes, row_bytes, tile, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    TORCH_CHECK(result == CUDA_SUCCESS, "q, k, v and the output must be aligned to 16 bytes");
    return map;
}

void prefill(torch::Tensor q, torch::Tensor k, torch::Tensor v, torch::Tensor g,
             torch::Tensor beta, torch::Tensor initial_state, torch::Tensor cu_seqlens,
             torch::Tensor output, torch::Tensor final_state, int64_t processors) {
    TORCH_CHECK(k.size(3) == DIM && v.size(3) == DIM, "this solution needs K = V = 128");
    TORCH_CHECK(output.is_contiguous(), "core_attn_out must be contiguous");
    q = q.contiguous(), k = k.contiguous(), v = v.contiguous(), g = g.contiguous();
    beta = beta.contiguous(), initial_state = initial_state.contiguous();
    const int sequences = initial_state.size(0), heads = v.size(2);
    const Arguments args = {
        tile_map(q), tile_map(k), tile_map(v), tile_map(output), g.data_ptr<float>(),
        beta.data_ptr<float>(), initial_state.data_ptr<float>(), cu_seqlens.data_ptr<int>(),
        (uint4*)output.data_ptr(), final_state.data_ptr<float>(), heads, int(heads / k.size(2))};
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    constexpr auto LIMIT = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (2 * heads * sequences <= processors) {
        cudaFuncSetAttribute(delta_rule<1>, LIMIT, sizeof(Shared<1>));
        delta_rule<1><<<dim3(2 * heads, sequences), THREADS, sizeof(Shared<1>), stream>>>(args);
    } else {
        cudaFuncSetAttribute(delta_rule<2>, LIMIT, sizeof(Shared<2>));
        delta_rule<2><<<dim3(heads, sequences), THREADS, sizeof(Shared<2>), stream>>>(args);
    }
    const cudaError_t error = cudaGetLastError();
    TORCH_CHECK(error == cudaSuccess, cudaGetErrorString(error));
}
