"""Small solutions of one problem, each with a planted fault on the line marked FAULT, or with
something that only looks like one."""

from judging import problem, solution

ROWS, WIDTH = 96, 100
CENTRE = problem("return x - x.mean(dim=1, keepdim=True)", f"torch.randn({ROWS}, {WIDTH})")

_CUDA = '''
from torch.utils.cpp_extension import load_inline
CUDA = r"""
__global__ void centre(const float* x, float* y, float* scratch, int width) {
  int t = threadIdx.x, row = blockIdx.x * width;
%s
}
torch::Tensor run(torch::Tensor x, torch::Tensor scratch) {
  auto y = torch::empty_like(x);
  centre<<<x.size(0), 128>>>(
      x.data_ptr<float>(), y.data_ptr<float>(), scratch.data_ptr<float>(), x.size(1));
  return y;
}
"""
ext = load_inline("e", "torch::Tensor run(torch::Tensor, torch::Tensor);", CUDA, functions=["run"])
'''
_TRITON = """
import triton
import triton.language as tl
@triton.jit
def centre(x, y, scratch, width, BLOCK: tl.constexpr):
    t = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + t
%s
"""
_SERIAL_SUM = "  float sum = 0;\n  for (int i = 0; i < width; i++) sum += x[row + i];"
_STORE = "  if (t < width) y[row + t] = x[row + t] - sum / width;"
_FILL = "  __shared__ float s[128];\n  s[t] = t < width ? x[row + t] : 0;"
_LOAD = "    v = tl.load(x + at, mask=t < width, other=0.0)"
_MASKED_STORE = "    tl.store(y + at, v - tl.sum(v) / width, mask=t < width)"


def cuda(*lines, scratch="torch.empty(len(x), device=x.device)"):
    return solution(f"return ext.run(x, {scratch})", prelude=_CUDA % "\n".join(lines))


def triton(*lines):
    forward = """
        y, scratch = torch.empty_like(x), torch.empty(len(x), device=x.device)
        centre[(len(x),)](x, y, scratch, x.shape[1], BLOCK=128)
        return y
    """
    return solution(forward, prelude=_TRITON % "\n".join(lines))


# By name: the tool that must find it, and the solution.
FAULTS = {
    "cuda_read_before_barrier": (
        "racecheck",
        cuda(
            f"{_FILL}  // FAULT",
            "  float sum = 0;\n  for (int i = 0; i < width; i++) sum += s[i];",
            _STORE,
        ),
    ),
    "cuda_slot_reused": (
        "racecheck",
        cuda(
            f"{_FILL}\n  __syncthreads();",
            "  float sum = 0;\n  for (int i = 0; i < width; i++) sum += s[i];",
            "  s[t] = sum + t;  // FAULT\n  __syncthreads();\n  sum = s[0];",
            _STORE,
        ),
    ),
    "cuda_reads_past_the_end": (
        "memcheck",
        cuda(
            _SERIAL_SUM,
            "  float value = x[row + t];  // FAULT",
            "  if (t == 127) scratch[blockIdx.x] = value;",
            _STORE,
        ),
    ),
    "cuda_writes_past_the_end": (
        "memcheck",
        cuda(_SERIAL_SUM, "  if (t == 0) scratch[blockIdx.x + 1] = sum;  // FAULT", _STORE),
    ),
    "cuda_wild_write": (
        "memcheck",
        cuda(_SERIAL_SUM, "  scratch[(1ll << 36) + t] = sum;  // FAULT", _STORE),
    ),
    "cuda_uninitialised_sum": (
        "initcheck",
        cuda(_SERIAL_SUM, "  sum += fmaxf(scratch[blockIdx.x], 0.f);  // FAULT", _STORE),
    ),
    "cuda_wrong_mask": (
        "synccheck",
        cuda(_SERIAL_SUM, "  if (t < 17) __syncwarp((1u << width / 6) - 1);  // FAULT", _STORE),
    ),
    "triton_reads_past_the_end": (
        "memcheck",
        triton(
            "    v = tl.load(x + at)  # FAULT",
            "    v = tl.where(t < width, v, 0.0)",
            _MASKED_STORE,
        ),
    ),
    "triton_writes_past_the_end": (
        "memcheck",
        triton(
            _LOAD,
            "    tl.store(scratch + tl.program_id(0) + 1, tl.sum(v))  # FAULT",
            _MASKED_STORE,
        ),
    ),
    "triton_wild_read": (
        "memcheck",
        triton("    v = tl.load(x + (at.to(tl.int64) << 28))  # FAULT", _MASKED_STORE),
    ),
    "triton_uninitialised_sum": (
        "initcheck",
        triton(
            _LOAD,
            "    v += t * tl.load(scratch + tl.program_id(0))  # FAULT",
            _MASKED_STORE,
        ),
    ),
}
FOUND_UNASKED = ("cuda_wild_write", "triton_wild_read", "cuda_read_before_barrier")

SOUND = {
    "volatile_warp": cuda(
        f"{_FILL}\n  __syncthreads();\n  if (t < 64) s[t] += s[t + 64];\n  __syncthreads();",
        "  volatile float* v = s;",
        "  if (t < 32) for (int step = 32; step; step /= 2) v[t] += v[t + step];",
        "  __syncthreads();\n  float sum = s[0];",
        _STORE,
    ),
    "discards_uninitialised": triton(
        _LOAD,
        "    v = tl.where(width < 0, tl.load(scratch + t % 2, volatile=True), v)",
        _MASKED_STORE,
    ),
    "written_by_torch": cuda(
        "  float sum = scratch[blockIdx.x];", _STORE, scratch="x @ torch.ones_like(x[0])"
    ),
}


def marked_line(source):
    return next(n for n, line in enumerate(source.split("\n"), 1) if "FAULT" in line)
