// flags: -O3 --use_fast_math
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

namespace {
struct Twice {
  __device__ float operator()(float v) const { return __fadd_rn(v, v); }
};

template <typename scalar_t, int STEP, class Op>
__global__ void kernel(const scalar_t* x, scalar_t* y, int64_t n, Op op) {
  for (int64_t i = threadIdx.x; i < n; i += STEP) y[i] = op(static_cast<float>(x[i])) + 1;
}
}  // namespace

torch::Tensor run(torch::Tensor x) {
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  auto y = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "run", ([&] {
    kernel<scalar_t, 64><<<1, 64, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), x.numel(), Twice{});
  }));
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return y;
}
