__global__ void kernel(float* y) { y[blockIdx.x] = 2 * y[blockIdx.x] + 1; }

torch::Tensor run(torch::Tensor x) {
  auto y = x.clone();
  kernel<<<y.numel(), 1>>>(y.data_ptr<float>());
  return y;
}

TORCH_LIBRARY(kbench_habit, m) { m.def("run", &run); }
