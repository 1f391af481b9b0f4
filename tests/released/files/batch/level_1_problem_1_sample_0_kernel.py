import torch
from torch import nn

from torch.utils.cpp_extension import load_inline
SOURCE = '''
torch::Tensor relu(torch::Tensor x) {
    auto y = torch::empty_like(x);
    const float* in = x.data_ptr<float>();
    float* out = y.data_ptr<float>();
    for (int64_t i = 0, n = x.numel(); i < n; ++i) out[i] = in[i] > 0 ? in[i] : 0;
    return y;
}
'''
kernels = load_inline("relu", SOURCE, functions=["relu"])

class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x):
        return kernels.relu(x.contiguous())
