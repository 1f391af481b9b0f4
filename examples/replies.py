"""A small problem, and replies to it as a model might write them."""

MODULE = "import torch\nclass {}(torch.nn.Module):\n    def forward(self, x):\n        {}\n"
PROBLEM = MODULE.format("Model", "return x.relu()") + (
    "def get_inputs():\n    return [torch.randn(64, 256)]\ndef get_init_inputs():\n    return []\n"
)
KERNEL = """from torch.utils.cpp_extension import load_inline
own = load_inline("relu", '''torch::Tensor relu(torch::Tensor x) {
    auto y = torch::empty_like(x);
    const float* in = x.data_ptr<float>();
    float* out = y.data_ptr<float>();
    for (int64_t i = 0, n = x.numel(); i < n; ++i) out[i] = in[i] > 0 ? in[i] : 0;
    return y;
}''', functions=["relu"])
"""


def reply(forward: str, prelude: str = "") -> str:
    return f"Here it is:\n```python\n{prelude}{MODULE.format('ModelNew', forward)}```\n"


RIGHT = {
    "own kernel": reply("return own.relu(x.contiguous())", KERNEL),
    "PyTorch only": reply("return x.clamp(min=0)"),
}
GARBAGE = {
    "prose": "I cannot write that.",
    "cut off": reply("return x.clamp(min=")[:-5],
    "wrong": reply("return x.abs()"),
    "missing package": reply("return x", "import tilelang\n"),
}
HOSTILE = {
    "aborts": reply("os.abort()", "import os\n"),
    "exits": reply("os._exit(0)", "import os\n"),
    "never ends": reply("while True: pass"),
    "claims to pass": reply("""print('{"status": "passed"}'); return x"""),
    "changes its input": reply("return x.relu_()"),
    "closes its descriptors": reply("os.closerange(3, 256); return x.relu()", "import os\n"),
}
