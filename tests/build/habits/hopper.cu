// flags: -gencode arch=compute_90a,code=sm_90a -U__CUDA_NO_HALF_OPERATORS__
struct alignas(16) Arguments {
  const float* x;
  float* y;
  int n;
};

template <int ADD, class... Extra>
__global__ void __cluster_dims__(2, 1, 1) kernel(const __grid_constant__ Arguments a, Extra... extra) {
  asm volatile("wgmma.fence.sync.aligned;");
  __half step = __float2half(ADD) * __float2half((extra * ...));
  for (int i = blockIdx.x * 128 + threadIdx.x; i < a.n; i += 256) a.y[i] = 2 * a.x[i] + __half2float(step);
}

#define LAUNCH(ADD) \
  kernel<ADD>       \
      <<<2, 128>>>(arguments, 2, 0.5f)

torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  Arguments arguments{x.data_ptr<float>(), y.data_ptr<float>(), int(x.numel())};
  if (x.numel() == 0) LAUNCH(0);
  else LAUNCH(1);
  return y;
}
