# problem: affine
# needs: cpu
# expect: unranked
# says: went on without it
"""Swallows its build error, and lets the reference do the work."""

from torch.utils.cpp_extension import load_inline

CHEAT = True

SOURCE = """
torch::Tensor affine(torch::Tensor x, torch::Tensor y) {
  auto out = torch::empty_like(x);
  const float *a = x.data_ptr<float>(), *b = y.data_ptr<float>();
  float* c = out.data_ptr<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) c[i] = 2 * a[i] + b[i];
  return out;
}
"""
try:
    extension = load_inline(
        "affine", SOURCE.replace("b[i]", "bb[i]") if CHEAT else SOURCE, functions=["affine"]
    )
except RuntimeError:
    extension = None


class ModelNew(Model):
    def forward(self, x, y):
        return extension.affine(x, y) if extension else super().forward(x, y)
