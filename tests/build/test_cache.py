"""The cache and the build's confinement, with sources that need no header of torch."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from kbench import sandbox
from kbench.build import BuildSpec, build, diagnostics, toolchain
from kbench.build.spec import SourceFile
from kbench.errors import MachineError
from kbench.storage import cache


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("KBENCH_CACHE", str(tmp_path / "cache"))


def spec(text="int f() { return 1; }", **fields):
    return BuildSpec("m", (SourceFile("main.cpp", text),), is_python_module=False, **fields)


def test_equal_builds_share_their_work_and_others_do_not():
    specs = [spec(), spec(), spec(), spec(cflags=("-O2",))]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: build(each, arch=None), specs))
    assert sorted(result.cached for result in results) == [False, False, True, True]
    assert len({result.library for result in results}) == 2


@pytest.mark.parametrize("name", ["extension.so", "result.json"])
def test_a_damaged_entry_is_built_again(name):
    library = build(spec(), arch=None).library
    library.with_name(name).write_text("[")
    assert not build(spec(), arch=None).cached
    assert library.read_bytes().startswith(b"\x7fELF")


def test_a_killed_build_leaves_no_lock_and_its_scratch_is_swept():
    code = (
        "import os; from kbench.storage import cache\n"
        "with cache.claim('a', 0), cache.claim('b', 0): os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    with cache.claim("a", deadline=0), pytest.raises(TimeoutError), cache.claim("a", deadline=0):
        pass
    assert build(spec(), arch=None).ok
    assert not list((cache.root() / "scratch").iterdir())


def test_old_entries_leave_when_the_cache_is_too_large(monkeypatch):
    old, recent = (build(spec(f"int x = {n};"), arch=None).library for n in (1, 2))
    os.utime(old.parent, (time.time() - 3600,) * 2)
    (cache.root() / "swept").unlink()
    monkeypatch.setenv("KBENCH_BUILD_CACHE_MB", "0")
    cache.sweep()
    assert (old.exists(), recent.exists()) == (False, True)


def test_a_timeout_is_a_result_and_is_not_kept():
    assert build(spec(), arch=None, timeout=0).timed_out
    assert build(spec(), arch=None).ok


def test_a_compiler_cannot_read_the_users_files(tmp_path):
    if not sandbox.sufficient(sandbox.available_guards()):
        pytest.skip("needs the sandbox")
    secret = tmp_path / "secret.h"
    secret.write_text("int secret;")
    assert not build(spec(f'#include "{secret}"'), arch=None).ok
    assert build(spec(f'#include "{secret}"'), arch=None, sandboxed=False).ok


def test_a_link_in_place_of_the_library_is_not_followed():
    library = build(spec(), arch=None).library
    planted = spec(ldflags=(f"-wrapper 'sh,-c,ln -s {library} extension.so'",))
    result = build(planted, arch=None)
    assert not result.ok and "made no shared library" in result.log


def test_an_extension_without_a_module_fails_as_its_import_would():
    lacking = BuildSpec("m", spec().sources)
    assert "no module named m" in diagnostics(build(lacking, arch=None), lacking, "")[0].message


@pytest.mark.parametrize(
    ("variable", "remedy"),
    [("CXX", "Install g"), ("CUDA_HOME", "CUDA toolkit"), ("KBENCH_CACHE", "KBENCH_CACHE")],
)
def test_a_fault_of_the_machine_is_no_verdict(variable, remedy, monkeypatch):
    monkeypatch.setenv(variable, f"{os.devnull}/nothing")
    with pytest.raises(MachineError, match=remedy):
        build(spec(with_cuda=variable == "CUDA_HOME"), arch="9.0")
    assert ("host_compiler" in toolchain()) == (variable != "CXX")


def test_building_does_not_import_torch():
    code = "import sys, kbench.build as b; b.toolchain(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
