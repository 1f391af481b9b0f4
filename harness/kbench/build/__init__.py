"""Builds of a solution's C++ and CUDA extensions, outside its process and without importing torch.

`builder.py` tells the story of a build, and docs/builds.md explains the routes.
"""

from kbench.build.builder import build
from kbench.build.diagnosis import Diagnostic, diagnostics
from kbench.build.machine import toolchain
from kbench.build.prediction import predict
from kbench.build.prelude import warm_up
from kbench.build.result import BuildResult
from kbench.build.spec import BuildSpec

__all__ = [
    "BuildResult",
    "BuildSpec",
    "Diagnostic",
    "build",
    "diagnostics",
    "predict",
    "toolchain",
    "warm_up",
]
