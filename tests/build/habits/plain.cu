#include <torch/extension.h>

#include <vector>

#define CHECK_INPUT(x) TORCH_CHECK(x.is_contiguous(), #x " must be contiguous")
#define DEVICE __device__ __forceinline__
const int THREADS = 128;

DEVICE float twice(float v) {
  float out;
  asm("add.f32 %0, %1, %1;" : "=f"(out) : "f"(v));
  return out;
}

static __global__ void __launch_bounds__(THREADS) kernel(const float* __restrict__ x, float* y, int n) {
  extern __shared__ float tile[];
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  tile[threadIdx.x] = i < n ? fmaxf(x[i], -FLT_MAX) : 0;
  if (i < n) y[i] = twice(tile[threadIdx.x]) + 1;
}

torch::Tensor run(torch::Tensor x) {
  CHECK_INPUT(x);
  auto y = torch::zeros({x.size(0)}, x.options().dtype(torch::kFloat32));
  int n = x.numel(), shared = 64 * 1024;
  TORCH_CHECK(!cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared));
  kernel<<<max(1, (n + THREADS - 1) / THREADS), THREADS, shared>>>(
      x.data_ptr<float>(), y.data_ptr<float>(), n);
  return y;
}
