"""From a tool's text to feedback, and from a solution's source to a tool's build."""

import contextlib
import threading
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from judging import eventually
from kbench.build import plain_name, variants
from kbench.build.spec import inline_spec
from kbench.judge.diagnostics import bottleneck, findings, sanitizer_log
from kbench.judge.sharing.turns import Seat, Turns
from kbench.protocol.session import Place
from kbench.schema.solution import MAIN_FILE, Solution
from kbench.schema.verdict import CompiledKernel

KERNEL = """
__global__ void total(float* y) {
  __shared__ float s[64];
  s[threadIdx.x] = y[threadIdx.x];
  y[0] = s[63];
}"""
WRITE, READ = 7, 8  # In cuda.cu, after the three lines that load_inline adds.
MEMCHECK = f"""========= COMPUTE-SANITIZER
========= Invalid __global__ read of size 4 bytes
=========     at __ldg(const float *)+0x70 in sm_32_intrinsics.hpp:134
=========     by thread (4,0,0) in block (95,0,0)
=========     Access to 0x7f6510c09600 is out of bounds
=========     and is 1 bytes after the nearest allocation at 0x7f6510c00000 of size 38,400 bytes
=========         Device Frame: void <unnamed>::total<float>(T1 *)+0x30 in cuda.cu:{WRITE}
=========
========= ERROR SUMMARY: 1 error
"""


def race(severity, file="cuda.cu"):
    return (
        f"========= {severity}: Race reported between Read access at total(float *)+0x90 in "
        f"{file}:{READ}\n=========     and Write access at total(float *)+0x10 in cuda.cu:{WRITE} "
        "[1,024 hazards]\n"
    )


def describe(tool, log, kernel=KERNEL):
    code = Solution(files={MAIN_FILE: f'import torch\nCUDA = """{kernel}"""\n'})
    specs = [inline_spec("other", "", "\n\n\n\nint unrelated;"), inline_spec("e", "", kernel)]
    reports = sanitizer_log.reports(log)
    for report in reports:
        report.places[:] = [variants.locate(place, specs, code) for place in report.places]
    return findings.describe(tool, reports, code, {"total"}, "a case")


def test_an_access_inside_a_header_is_traced_to_the_solutions_own_line():
    (found,) = describe("memcheck", MEMCHECK * 2)
    assert (found.level, found.line) == ("error", 5)
    assert found.message == (
        "memcheck, in `total`: Invalid __global__ read of size 4 bytes at line 5 by thread (4,0,0) "
        "in block (95,0,0); the address is out of bounds and is 1 bytes after the nearest "
        "allocation of size 38,400 bytes. This happened on a case."
    )


def test_what_compute_sanitizer_2025_3_printed_on_an_h200():
    access, between_warps = sanitizer_log.reports("""========= COMPUTE-SANITIZER
========= Invalid __global__ read of size 4 bytes
=========     at copy+0x60 in raw.cu:19
=========     by thread (64,0,0) in block (0,0,0)
=========     Access to 0x7efec0800100 is out of bounds
=========     and is 1 bytes after the nearest allocation at 0x7efec0800000 of size 256 bytes
=========
========= Warning: Race reported between Read access at miss+0x170 in raw.cu:8
=========     and Write access at miss+0x190 in raw.cu:9 [4 hazards]
""")
    assert access.places == [Place(function="copy", file="raw.cu", line=19)]
    assert access.address.endswith("1 bytes after the nearest allocation of size 256 bytes")
    assert [(place.function, place.line) for place in between_warps.places] == [
        ("miss", 8),
        ("miss", 9),
    ]
    assert between_warps.accesses == ["read", "write"]


def test_beside_wgmma_only_a_bad_access_to_global_memory_fails():
    kernel = KERNEL + 'asm("wgmma.fence");'
    logs = MEMCHECK, MEMCHECK.replace("__global__", "__shared__")
    assert [describe("memcheck", log, kernel)[0].level for log in logs] == ["error", "warning"]


def test_a_librarys_kernel_is_not_the_solutions_fault():
    assert describe("initcheck", MEMCHECK.replace("total", "gemm").replace("cuda.cu", "x.cu")) == []


@pytest.mark.parametrize(
    ("log", "kernel", "level"),
    [
        (race("Error"), KERNEL, "error"),
        (race("Warning"), KERNEL, "error"),
        (race("Warning"), KERNEL + " // Not volatile s; and no mbarrier.", "error"),
        (race("Warning"), KERNEL.replace("__shared__", "volatile __shared__"), "warning"),
        (race("Error"), KERNEL.replace("__shared__", "volatile __shared__"), "warning"),
        (race("Warning", "mma.hpp"), KERNEL, "warning"),
        (race("Error"), KERNEL + 'asm("mbarrier.init");', "warning"),
    ],
)
def test_which_races_are_real(log, kernel, level):
    (found,) = describe("racecheck", log, kernel)
    assert (found.level, found.line) == (level, 5) and "the write at line 5" in found.message
    assert ("__syncthreads" in found.hint) == ("mbarrier.init" not in kernel)


def test_a_place_in_another_file_keeps_that_files_name():
    code = Solution(files={MAIN_FILE: "import torch", "src/total.cu": KERNEL})
    place = variants.locate(Place(function="total", file="total.cu", line=5), [], code)
    assert (place.file, place.line, place.text) == ("src/total.cu", 5, "  y[0] = s[63];")


def test_a_tool_in_trouble_has_not_passed():
    log = "========= Error: Device not supported. Please refer to the manual\n"
    assert sanitizer_log.complaint(log).startswith("Device not supported")
    assert not sanitizer_log.is_complete(log) and sanitizer_log.is_complete(MEMCHECK)


@given(st.lists(st.sampled_from((MEMCHECK + race("Error")).split(" ")) | st.text(max_size=5)))
def test_any_log_gives_printable_findings(pieces):
    log = "========= " + " ".join(pieces) + "\n"
    for tool in ("memcheck", "racecheck"):
        for found in describe(tool, log):
            assert found.message.startswith(tool) and "\x1b" not in found.message


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_Z5scalePf", "scale"),
        ("_Z5scale6float4", "scale"),
        ("_ZN39_GLOBAL__N__0f1e2d3c_7_cuda_cu_012345675scaleIfEEvPT_", "scale"),
        ("scale_2", "scale_2"),
    ],
)
def test_plain_names(symbol, name):
    assert plain_name(symbol) == name


@given(st.sampled_from(["", "_Z", "_ZN", "_Z0"]), st.text())
def test_any_symbol_has_a_plain_name(start, rest):
    CompiledKernel(name=plain_name(start + rest), registers=0, local_bytes=0, shared_bytes=0)


def test_few_blocks_changes_only_the_kernels_and_moves_no_line():
    source = (
        "// a __global__ function\nint host() { return 1; }\n__global__ void declared(int);\n"
        "__global__ void __launch_bounds__(64) k(int a,  // rows; {x}\n int b /* n */) {\n}"
    )
    lines = variants.of(inline_spec("e", "", source), "few_blocks").sources[1].text.split("\n")[3:]
    changed = [new for old, new in zip(source.split("\n"), lines, strict=True) if new != old]
    assert len(changed) == 1 and changed[0].startswith(" int b /* n */) { if (")


@pytest.mark.parametrize(
    ("words", "unit"),
    [
        ('asm("cp.async.bulk.shared::cluster.global");', "blockIdx"),
        ('asm("barrier.cluster.arrive;");', "__clusterIdx"),
        ("this_grid().sync();", None),
    ],
)
def test_few_blocks_keeps_together_those_that_wait_for_each_other(words, unit):
    source = f"__global__ void k() {{ {words} }}"
    text = variants.of(inline_spec("e", "", source), "few_blocks").sources[1].text
    assert [name for name in ("blockIdx", "__clusterIdx") if name in text] == [unit] * bool(unit)
    assert variants.skips_blocks(source) == bool(unit)


HEALTHY = dict.fromkeys(bottleneck.METRICS, 0) | {
    **{"ns": 1e5, "cycles": 1.5e5, "dram": 30, "memory": 30, "compute": 20, "possible": 100},
    **{"blocks": 4096, "sms": 132, "sectors": 4e6, "ideal_sectors": 4e6, "bytes": 1e8},
    **{"by_registers": 8, "by_shared": 4, "by_blocks": 32},
}


@pytest.mark.parametrize(
    ("limit", "change"),
    [
        ("latency", {}),
        ("launch", {"ns": 2500, "blocks": 1}),
        ("small_grid", {"blocks": 16}),
        ("bandwidth", {"dram": 90, "memory": 90}),
        ("uncoalesced", {"dram": 90, "memory": 90, "sectors": 3e7}),
        ("spills", {"dram": 90, "memory": 90, "local_sectors": 4e6}),
        ("bank_conflicts", {"wavefronts": 1.6e7, "ideal_wavefronts": 1e6}),
        ("latency", {"wavefronts": 16e3, "ideal_wavefronts": 1e3}),  # Too few to matter.
        ("occupancy", {"possible": 12.5}),
        ("tensor_cores", {"possible": 12.5, "tensor": 80, "compute": 80}),
        ("idle_tensor_cores", {"ffma": 1e10, "compute": 70}),
        ("float64", {"fp64": 80, "compute": 80}),
        ("compute", {"compute": 80}),
        ("cache", {"memory": 80}),
    ],
)
def test_what_limits_a_kernel(limit, change):
    assert bottleneck.assess("k", HEALTHY | change).limit == limit


@pytest.mark.parametrize("busy", [30, 84])
def test_a_small_grid_is_told_when_its_own_sms_are_full(busy):
    advice = bottleneck.assess("k", HEALTHY | {"blocks": 64, "l1": busy}).advice
    assert (f"L1 are {busy}% busy" in advice) == (busy == 84)


CELLS = st.sampled_from(["0", "0.001", "12.5", "1,000,000", "9" * 99, "n/a", ""]) | st.text()


@given(st.lists(st.lists(CELLS, min_size=20, max_size=30), max_size=3))
def test_any_table_gives_finite_counters(rows):
    table = [["Kernel Name", *bottleneck.METRICS.values()], *rows]
    log = "\n".join(",".join(f'"{cell}"' for cell in row) for row in table)
    for kernel in bottleneck.read(log):
        assert kernel.model_validate_json(kernel.model_dump_json()) == kernel


@pytest.mark.parametrize("is_running", [True, False])
def test_a_timing_waits_for_a_sanitizer_only_if_its_kernel_is_running(is_running):
    turns, events, tool = Turns(), [], mock.Mock()

    def is_idle():
        return not is_running or "sanitized" in events

    def timer():
        with turns.seated(Seat(lambda: False, contextlib.nullcontext)):
            events.append("asked")
            with turns.alone(is_idle, own_solution_too=False):
                events.append("timed")

    thread = threading.Thread(target=timer)
    with turns.seated(Seat(lambda: False, contextlib.nullcontext)):
        with turns.slow_kernels():
            turns.seat.running.add(tool)
            with turns.waiting():
                thread.start()
                assert eventually(lambda: tool.resume.called)
            events.append("sanitized")  # Like any evaluation, it goes on while a timing waits.
            turns.seat.running.remove(tool)
        with turns.waiting():
            thread.join()
    assert events == ["asked", *(["sanitized", "timed"] if is_running else ["timed", "sanitized"])]
    assert tool.mock_calls == [mock.call.pause(), mock.call.resume()]
