__constant__ float scale[2];
namespace tables {
static __device__ float offset;
}

extern "C" __global__ void kernel(const float* x, float* y, int n) {
  for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = x[i] * scale[1] + tables::offset;
}

torch::Tensor run(torch::Tensor x) {
  const float values[] = {1, 2};
  cudaMemcpyToSymbol(scale, values, sizeof(values));
  cudaMemcpyToSymbol(tables::offset, values, sizeof(float));
  auto y = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  float* out = y.data_ptr<float>();
  int n = x.numel();
  void* arguments[] = {&in, &out, &n};
  cudaLaunchKernel(kernel, dim3(1), dim3(64), arguments);
  return y;
}
