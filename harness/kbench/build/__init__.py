"""Builds of a solution's C++ and CUDA extensions, outside its process and without importing torch.

`builder.py` tells the story of a build. This folder is the stock build, and only `builder.py` adds
the quick routes of `fast/` to it. docs/builds.md explains them.
"""

from kbench.build.builder import build
from kbench.build.diagnosis import Diagnostic, diagnostics
from kbench.build.fast.prelude import headers_ready, warm_up
from kbench.build.machine import toolchain
from kbench.build.prediction import predict
from kbench.build.resources import KernelResources, plain_name
from kbench.build.result import BuildResult
from kbench.build.spec import BuildSpec

__all__ = [
    "BuildResult",
    "BuildSpec",
    "Diagnostic",
    "KernelResources",
    "build",
    "diagnostics",
    "headers_ready",
    "plain_name",
    "predict",
    "toolchain",
    "warm_up",
]
