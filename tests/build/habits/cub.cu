#include <cooperative_groups.h>

#include <cub/block/block_reduce.cuh>
namespace cg = cooperative_groups;
using Reduce = cub::BlockReduce<float, 64>;

__global__ void kernel(const float* x, float* y) {
  __shared__ Reduce::TempStorage storage;
  float sum = Reduce(storage).Sum(threadIdx.x < 2 ? x[blockIdx.x] : 0.f);
  if (cg::this_thread_block().thread_rank() == 0) y[blockIdx.x] = sum + 1;
}

torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  kernel<<<x.numel(), 64>>>(x.data_ptr<float>(), y.data_ptr<float>());
  return y;
}
