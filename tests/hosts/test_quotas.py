import os

import pytest
from kbench import quotas
from kbench.devices import cards
from kbench.sandbox.policy import GIB, Limits

MACHINE = 64, 1024 * GIB
HOSTS = {
    "no quota": ("0::/user", {"user/cpu.max": "max 100000", "user/memory.max": "max"}, MACHINE),
    "no quota, version 1": (
        "4:memory:/\n2:cpu,cpuacct:/\n0::/",
        {
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 9223372036854771712,
        },
        MACHINE,
    ),
    "a container": ("0::/", {"cpu.max": "250000 100000", "memory.max": 40 * GIB}, (3, 40 * GIB)),
    "a container, version 1": (
        "4:memory:/docker/ab\n2:cpu,cpuacct:/docker/ab",
        {
            "cpu/cpu.cfs_quota_us": 400000,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 20 * GIB,
        },
        (4, 20 * GIB),
    ),
    "a step of a job": (
        "0::/slurm/job:7/step",
        {
            "slurm/job:7/cpu.max": "800000 100000",
            "slurm/job:7/memory.max": 30 * GIB,
            "slurm/job:7/step/memory.max": 50 * GIB,
            "slurm/job:8/memory.max": 10 * GIB,
        },
        (8, 30 * GIB),
    ),
    "a step of a job, version 1": (
        "4:memory:/job/step\n3:cpuset:/other\n2:cpu:/job/step",
        {
            "cpu/job/cpu.cfs_quota_us": 100000,
            "cpu/job/cpu.cfs_period_us": 50000,
            "memory/job/memory.limit_in_bytes": 30 * GIB,
        },
        (2, 30 * GIB),
    ),
}


@pytest.mark.parametrize("host", HOSTS)
def test_pools_and_the_limit_on_memory_follow_the_cgroup(host, tmp_path, monkeypatch):
    memberships, files, (cores, memory) = HOSTS[host]
    for name, text in {"memberships": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(quotas, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(quotas, "_MOUNTS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(MACHINE[0])))
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 1024, "SC_PAGE_SIZE": GIB}.get)
    assert len(cards.cores()) == cores
    assert Limits().memory == memory * 3 // 5


@pytest.mark.parametrize(("count", "spared"), [(1, 0), (4, 0), (8, 1), (16, 3)])
def test_compilers_leave_cores_for_a_timing(count, spared, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(2, 2 + count)))
    assert quotas.compilers_cores() == list(range(2 + spared, 2 + count))
