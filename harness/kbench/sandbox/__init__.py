"""Confinement for everything that runs a solution's code: runners, compilers and linkers.

A confined process may read the system's programs and libraries, the Python installation and the
folders that its policy names. It may write a private work folder. It reaches no network, no file
of the user and no other process, and nothing that it starts outlives it.

    caller ── keeper ── init ── confined process
              │         └ first process of the namespaces: when it ends, all in them end
              └ stays outside: collects output, enforces the limits, kills the tree

Seccomp is always needed, and with it either namespaces or Landlock. Every guard that works on the
host is used, and a guard that then fails to go up stops the run.
The Linux kernel and the GPU driver are trusted.
"""

from kbench.sandbox.command import run
from kbench.sandbox.host import available_guards, sufficient
from kbench.sandbox.keeper import Confined, Finished, spawn, start_keeper
from kbench.sandbox.policy import Limits, Policy

__all__ = [
    "Confined",
    "Finished",
    "Limits",
    "Policy",
    "available_guards",
    "run",
    "spawn",
    "start_keeper",
    "sufficient",
]
