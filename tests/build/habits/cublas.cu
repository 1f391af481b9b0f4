// libraries: -lcublas
#include <ATen/cuda/CUDAContext.h>
#include <cublas_v2.h>

__global__ void add_one(float* y) { y[blockIdx.x] += 1; }

torch::Tensor run(torch::Tensor x) {
  auto y = x.clone();
  float two = 2;
  cublasSscal(at::cuda::getCurrentCUDABlasHandle(), y.numel(), &two, y.data_ptr<float>(), 1);
  add_one<<<y.numel(), 1>>>(y.data_ptr<float>());
  return y;
}
