"""One solution with kernels that are each slow for the one reason that they are named after."""

from judging import problem, solution

COPY = problem("return x * 2", "torch.randn(4096, 4096)")
REASONS = (
    "bandwidth",
    "uncoalesced",
    "bank_conflicts",
    "occupancy",
    "spills",
    "small_grid",
    "idle_tensor_cores",
)
_PRELUDE = '''
from torch.utils.cpp_extension import load_inline
CUDA = r"""
constexpr int N = 4096, ALL = N * N;
__global__ void bandwidth(const float4* x, float4* y) {
  int i = blockIdx.x * 256 + threadIdx.x;
  float4 v = x[i];
  y[i] = make_float4(2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w);
}
__global__ void uncoalesced(const float* x, float* y) {
  int i = blockIdx.x * 256 + threadIdx.x, at = i % N * N + i / N;
  y[at] = 2 * x[at];
}
__global__ void bank_conflicts(const float* x, float* y) {
  __shared__ float tile[32][32];
  int a = threadIdx.x, b = threadIdx.y;
  for (int j = b; j < 32; j += 8) tile[j][a] = x[(blockIdx.y * 32 + j) * N + blockIdx.x * 32 + a];
  __syncthreads();
  for (int j = b; j < 32; j += 8) y[(blockIdx.x * 32 + j) * N + blockIdx.y * 32 + a] = tile[a][j];
}
__global__ void occupancy(const float* x, float* y) {
  __shared__ float large[12000];
  int i = blockIdx.x * 64 + threadIdx.x;
  large[threadIdx.x] = x[i];
  __syncthreads();
  y[i] = large[threadIdx.x ^ 1];
}
__global__ void __launch_bounds__(1024, 2) spills(const float* x, float* y) {
  int i = blockIdx.x * 1024 + threadIdx.x;
  float held[64], sum = 0;
#pragma unroll
  for (int j = 0; j < 64; j++) sum += held[j] = __expf(x[j * (ALL / 64) + i]);
#pragma unroll
  for (int j = 0; j < 64; j++) y[j * (ALL / 64) + i] = held[j] * sum;
}
__global__ void small_grid(const float* x, float* y) {
  for (int i = blockIdx.x * 256 + threadIdx.x; i < ALL / 16; i += 4 * 256) y[i] = 2 * x[i];
}
__global__ void idle_tensor_cores(const float* x, float* y) {
  __shared__ float a[32][32], b[32][32];
  int i = threadIdx.y, j = threadIdx.x, row = blockIdx.y * 32 + i, column = blockIdx.x * 32 + j;
  float sum = 0;
  for (int k = 0; k < 1024; k += 32) {
    a[i][j] = x[row * N + k + j];
    b[i][j] = x[(k + i) * N + column];
    __syncthreads();
    for (int n = 0; n < 32; n++) sum += a[i][n] * b[n][j];
    __syncthreads();
  }
  y[row * N + column] = sum;
}
torch::Tensor run(torch::Tensor input) {
  auto output = torch::empty_like(input);
  float *x = input.data_ptr<float>(), *y = output.data_ptr<float>();
  uncoalesced<<<ALL / 256, 256>>>(x, y);
  bank_conflicts<<<dim3(N / 32, N / 32), dim3(32, 8)>>>(x, y);
  occupancy<<<ALL / 64, 64>>>(x, y);
  spills<<<ALL / 64 / 1024, 1024>>>(x, y);
  small_grid<<<4, 256>>>(x, y);
  idle_tensor_cores<<<dim3(32, 32), dim3(32, 32)>>>(x, y);
  bandwidth<<<ALL / 1024, 256>>>((const float4*)x, (float4*)y);
  return output;
}
"""
ext = load_inline("slow", "torch::Tensor run(torch::Tensor input);", CUDA, functions=["run"])
'''
SOLUTION = solution("return ext.run(x)", prelude=_PRELUDE)
