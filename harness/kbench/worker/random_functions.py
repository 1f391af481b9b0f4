"""The names of torch's functions that draw random numbers."""

import re

NORMAL = ("randn", "randn_like", "normal", "normal_")
UNIFORM = ("rand", "rand_like", "uniform_", "kaiming_uniform_")
SKEWED = ("exponential_", "log_normal_", "cauchy_", "_standard_gamma")
REAL = NORMAL + UNIFORM + SKEWED  # Any value between two that they give is possible too.
_OTHERS = re.compile(
    r"randint(_like)?|randperm|random_|bernoulli_?|multinomial|poisson|geometric_|_sample_dirichlet"
)


def is_random(function: str) -> bool:
    return function in REAL or bool(_OTHERS.fullmatch(function))
